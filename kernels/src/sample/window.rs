//! The run of tokens that a search still looks at, and the pass that visits them.

use super::row::{GREATEST, LEAST, Row, Summary, key};
use super::{QUAD, SUBGROUP, TILE, UNROLL};
use crate::block::Block;
use crate::lang::*;

/// The end of a run of the likeliest tokens. It holds every token with a lesser key, and those with this
/// key up to this id.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub key: Var,
    pub token: Var,
}

impl Cut {
    /// Holds all tokens with the key.
    pub fn after_all(key: Val) -> Self {
        Self { key: Var::new(key), token: Var::new(GREATEST) }
    }

    pub fn copy(self) -> Self {
        Self { key: Var::new(self.key.get()), token: Var::new(self.token.get()) }
    }

    /// Drops the tokens with a greater key.
    pub fn tighten(self, key: Val) {
        when(key.lt(self.key.get()), || {
            self.key.set(key);
            self.token.set(GREATEST);
        });
    }

    pub fn holds(self, key: Val, token: Val) -> Val {
        let (last_key, is_past_tie) = (self.key.get(), token.gt(self.token.get()));
        key.le(is_past_tie.select(last_key - 1, last_key))
    }
}

/// The tokens from `first_key` up to `cut` whose ids are from `first_token` to `last_token`.
///
/// They are in the order of their *positions*, and of their ids among equals. A position is a token's key,
/// or with `by_id` the number of its quad.
pub(super) struct Window {
    pub first_key: Var,
    pub cut: Cut,
    pub by_id: Var,
    first_token: Var,
    last_token: Var,
}

/// A window's positions in `count` bins. All but the last hold `1 << shift` positions.
#[derive(Clone, Copy)]
pub(super) struct Bins {
    first: Val,
    last: Val,
    shift: Val,
    count: u32,
}

/// A token that a pass visits.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub token: Val,
    pub logit: Val,
    /// Its position, counted from the window's first.
    pub offset: Val,
    pub is_inside: Val,
}

/// The groups that may have tokens in a window.
#[derive(Clone, Copy)]
pub(super) struct LiveGroups {
    list: Ptr,
    pub count: Val,
}

impl Window {
    pub fn new(vocabulary: u32, first_key: Val, cut: Cut, by_id: Val) -> Self {
        Self {
            first_key: Var::new(first_key),
            cut: cut.copy(),
            by_id: Var::new(by_id),
            first_token: Var::new(0),
            last_token: Var::new(vocabulary - 1),
        }
    }

    pub fn position(&self, key: Val, token: Val) -> Val {
        self.by_id.get().select(token / QUAD, key)
    }

    /// Tokens with one key are in the order of their ids, and only those can part them further.
    pub fn order_ties_by_id(&self) {
        self.by_id.set(self.by_id.get() | self.first_key.get().equals(self.cut.key.get()));
    }

    /// The narrowest `count` bins that cover it. `count` is a power of two.
    pub fn bins(&self, count: u32) -> Bins {
        let first = self.position(self.first_key.get(), self.first_token.get());
        let last = self.position(self.cut.key.get(), self.last_token.get());
        // The shift is the length in bits of this number, which its exponent as a float gives.
        let excess = (last - first) >> count.ilog2();
        let shift = ((excess.to_float().to_bits() >> 23) - 126).max(0);
        Bins { first, last, shift, count }
    }

    pub fn narrow(&self, bins: Bins, bin: Val) {
        let first = bins.first + (bin << bins.shift);
        let is_last_bin = bin.equals(bins.of(bins.last - bins.first));
        let last = is_last_bin.select(bins.last, first + (int(1) << bins.shift) - 1);
        branch(
            self.by_id.get(),
            || {
                self.first_token.set(first * QUAD);
                self.last_token.update(|token| token.min(last * QUAD + (QUAD - 1)));
            },
            || {
                self.first_key.set(first);
                self.cut.tighten(last);
            },
        );
    }

    /// Each thread brings the summary of the group with its own number.
    pub fn live_groups(&self, row: &Row, block: Block, summary: Summary) -> LiveGroups {
        let group = gpu::thread();
        let group_of = |token: Var| token.get() / row.layout.group_tokens();
        let has_keys = summary.best.le(self.cut.key.get()) & summary.worst.ge(self.first_key.get());
        let has_ids = group.ge(group_of(self.first_token)) & group.le(group_of(self.last_token));
        let is_live = has_keys & has_ids;

        let live = block.prefix_sum(is_live.select(1, 0));
        let list = local(4 * block.threads);
        when(is_live, || list.at(live.before, 4).store(I32, group));
        gpu::barrier();
        LiveGroups { list, count: live.all }
    }

    /// Visits every token of the live groups.
    pub fn pass(&self, row: &Row, groups: LiveGroups, visit: impl Fn(Visit)) {
        let vocabulary = row.layout.logits.vocabulary;
        // Passes by key are the long ones, and a loop of their own spares them the tests of ids.
        branch(
            self.by_id.get(),
            || groups.each_quad(row, |quad| self.visit_by_id(vocabulary, quad, &visit)),
            || groups.each_quad(row, |quad| self.visit_by_key(vocabulary, quad, &visit)),
        );
    }

    fn visit_by_id(&self, vocabulary: u32, quad: Quad, visit: &impl Fn(Visit)) {
        let has_quad = quad.first.ge(self.first_token.get()) & quad.first.le(self.last_token.get());
        let offset = (quad.first - self.first_token.get()) / QUAD;
        for lane in 0..QUAD {
            let (token, logit) = (quad.first + lane, quad.logits.lane(lane));
            let has_key = key(logit).ge(self.first_key.get()) & self.cut.holds(key(logit), token);
            visit(Visit { token, logit, offset, is_inside: has_quad & has_key & token.lt(vocabulary) });
        }
    }

    fn visit_by_key(&self, vocabulary: u32, quad: Quad, visit: &impl Fn(Visit)) {
        let keys_before_last = self.cut.key.get() - self.first_key.get();
        for lane in 0..QUAD {
            let (token, logit) = (quad.first + lane, quad.logits.lane(lane));
            // Where the vocabulary ends with a whole quad, the four lanes share this test.
            let exists = if vocabulary.is_multiple_of(QUAD) { quad.first } else { token }.lt(vocabulary);
            let [without_last, with_last] = [0, 1].map(|last| exists.select(keys_before_last + last, 0));
            let keys = token.gt(self.cut.token.get()).select(without_last, with_last);
            let offset = key(logit) - self.first_key.get();
            visit(Visit { token, logit, offset, is_inside: is_below_unsigned(offset, keys) });
        }
    }
}

fn is_below_unsigned(a: Val, b: Val) -> Val {
    (a ^ LEAST).lt(b ^ LEAST)
}

/// Four tokens.
#[derive(Clone, Copy)]
struct Quad {
    first: Val,
    logits: Val,
}

impl LiveGroups {
    /// Deals the tiles to the subgroups, [`UNROLL`] of one group at a time. The loads of a turn are in flight
    /// during the turn before it.
    fn each_quad(self, row: &Row, visit: impl Fn(Quad)) {
        let (threads, tiles_per_group) = (row.layout.threads, row.layout.tiles_per_group);
        let (subgroup, lane) = (gpu::thread() / SUBGROUP, gpu::thread() % SUBGROUP);
        let tiles = self.count * tiles_per_group;
        let tiles_per_turn = threads / SUBGROUP * UNROLL;

        let next_first = Var::new(0);
        let next_logits = [(); UNROLL as usize].map(|()| Var::new(float(0.0).splat(QUAD)));
        let load = |first_tile: Val| {
            when(first_tile.lt(tiles), || {
                let group = self.list.at(first_tile / tiles_per_group, 4).load_int();
                let tile = group * tiles_per_group + first_tile % tiles_per_group;
                next_first.set(tile * TILE + lane * QUAD);
                for (index, logits) in (0..).zip(next_logits) {
                    logits.set(row.quad(row.logits, next_first.get() + index * TILE));
                }
            });
        };
        load(subgroup * UNROLL);
        repeat_range(subgroup * UNROLL, tiles, tiles_per_turn, |first_tile| {
            let (first, logits) = (next_first.get(), next_logits.map(Var::get));
            load(first_tile + tiles_per_turn);
            for (index, logits) in (0..).zip(logits) {
                visit(Quad { first: first + index * TILE, logits });
            }
        });
    }
}

impl Bins {
    /// Takes a position's offset in the window. One outside it gets any bin.
    pub fn of(self, offset: Val) -> Val {
        (offset >> self.shift) % self.count
    }
}
