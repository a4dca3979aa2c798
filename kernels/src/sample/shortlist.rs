//! A window's tokens, once they are so few that each thread can hold one.

use super::row::{GREATEST, Row, key};
use super::search::Columns;
use super::window::{LiveGroups, Window};
use crate::block::Block;
use crate::lang::*;

/// Thread `i` has the token that comes `i`th in the window.
#[derive(Clone, Copy)]
pub(super) struct Shortlist {
    count: Var,
    pub token: Var,
    pub logit: Var,
}

impl Shortlist {
    pub fn new() -> Self {
        Self { count: Var::new(0), token: Var::new(0), logit: Var::new(0.0) }
    }

    pub fn has_own(self) -> Val {
        gpu::thread().lt(self.count.get())
    }

    /// Collects the window's tokens and sorts them, if they fit. Tells whether they did.
    pub fn fill(self, row: &Row, block: Block, columns: Columns, window: &Window, groups: LiveGroups) -> Val {
        let found = Var::new(0);
        window.pass(row, groups, |visit| {
            when(visit.is_inside, || {
                columns.own(found.get() % Columns::HEIGHT).store(I32, visit.token);
                found.set(found.get() + 1);
            });
        });
        // A column that overflowed counts as too many.
        let found = found.get();
        let sum = block.prefix_sum(found.le(Columns::HEIGHT).select(found, block.threads + 1));
        let fits = sum.all.le(block.threads);
        when(fits, || {
            let tokens = local(4 * block.threads);
            repeat(found, |index| tokens.at(sum.before + index, 4).store(I32, columns.own(index).load_int()));
            self.count.set(sum.all);
            self.take(row, tokens);

            let (token, position) =
                (self.token.get(), window.position(key(self.logit.get()), self.token.get()));
            let rank = rank(block, Entry { position, tiebreak: token }, sum.all);
            when(self.has_own(), || tokens.at(rank, 4).store(I32, token));
            self.take(row, tokens);
        });
        fits
    }

    fn take(self, row: &Row, tokens: Ptr) {
        gpu::barrier();
        when(self.has_own(), || {
            self.token.set(tokens.at(gpu::thread(), 4).load_int());
            self.logit.set(row.logit(self.token.get()));
        });
    }
}

/// What one thread brings to be ranked.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub position: Val,
    /// Distinct among equal positions.
    pub tiebreak: Val,
}

/// Sorts by counting: tells each of the first `count` threads how many of their entries come before its own.
pub(super) fn rank(block: Block, own: Entry, count: Val) -> Val {
    const ENTRY_BYTES: u32 = 8;
    const AT_ONCE: u32 = 4;
    let entries = local(ENTRY_BYTES * block.threads);
    let takes_part = gpu::thread().lt(count);
    let words = [own.position, own.tiebreak].map(|word| takes_part.select(word, GREATEST));
    entries.at(gpu::thread(), ENTRY_BYTES).store(I32, vector(&words));
    gpu::barrier();

    let rank = Var::new(0);
    repeat_range(0, takes_part.select(count, 0), AT_ONCE, |first| {
        for index in 0..AT_ONCE {
            let other = entries.at(first, ENTRY_BYTES).at(index, ENTRY_BYTES).load(I32, 2);
            let wins_tie = other.lane(0).equals(own.position) & other.lane(1).lt(own.tiebreak);
            let comes_before = other.lane(0).lt(own.position) | wins_tie;
            rank.set(rank.get() + comes_before.select(1, 0));
        }
    });
    rank.get()
}
