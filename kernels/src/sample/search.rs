//! Finds the token at which a running sum of weights passes a goal, without sorting the row.
//!
//! This is a weighted radix select. A pass sums the weights of the window into bins, and the window shrinks
//! to the bin in which the sum passes the goal. Once its tokens fit in a [`Shortlist`], they are sorted.
//! A window of few tokens, such as top-k leaves, goes there at once.

use super::row::{Row, Summary, key, logit};
use super::shortlist::Shortlist;
use super::window::{Cut, LiveGroups, Window};
use crate::block::Block;
use crate::lang::*;

pub(super) const BINS: u32 = 32;
/// A pass over so few is worth risking on a shortlist that may not fit.
const SHORT_PASS_TOKENS: u32 = 1 << 16;

/// Local memory in which each thread has a word for each bin, so that no sum needs an atomic.
///
/// ```text
///          thread 0   thread 1   ...
/// bin 0    word 0     word 1
/// bin 1    word T     word T + 1
/// ```
#[derive(Clone, Copy)]
pub(super) struct Columns {
    start: Ptr,
    own: Ptr,
    threads: u32,
}

impl Columns {
    pub const HEIGHT: u32 = BINS;

    fn new(threads: u32) -> Self {
        let start = local(4 * Self::HEIGHT * threads);
        Self { start, own: start.at(gpu::thread(), 4), threads }
    }

    pub fn own(self, row: Val) -> Ptr {
        self.own.at(row, 4 * self.threads)
    }
}

/// A token weighs `2 ^ ((logit - maximum) * scale)`. With a scale of zero, weights count tokens.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    pub maximum: Val,
    pub scale: Val,
}

/// The sum to pass: `amount`, plus `share` of the weight of all tokens in the search.
#[derive(Clone, Copy)]
pub(super) struct Goal {
    pub amount: Var,
    pub share: Var,
}

/// Where a running sum over the threads passes the goal.
struct Crossing {
    thread: Val,
    weight: Val,
}

/// The state of a row's searches, each of which is among the tokens that the one before it left.
pub(super) struct Search<'a> {
    row: &'a Row<'a>,
    block: Block,
    /// Of the group with this thread's number.
    summary: Summary,
    best_key: Val,
    columns: Columns,
    shortlist: Shortlist,
    /// The shortlist has every token that is left, so that no search needs to read the row again.
    is_complete: Var,
}

impl<'a> Search<'a> {
    pub fn new(row: &'a Row, block: Block, summary: Summary, best_key: Val) -> Self {
        let columns = Columns::new(block.threads);
        Self {
            row,
            block,
            summary,
            best_key,
            columns,
            shortlist: Shortlist::new(),
            is_complete: Var::new(false),
        }
    }

    /// Moves the cut to the token that passes the goal, or to the last with any weight if none does.
    /// The sum runs over the tokens within the cut: from the likeliest, or from the lowest id with `by_id`.
    pub fn advance(&self, cut: Cut, by_id: Val, weights: Weights, goal: Goal) {
        when(self.is_complete.get() ^ true, || {
            let window = Window::new(self.row.layout.logits.vocabulary, self.best_key, cut, by_id);
            self.narrow_to_shortlist(&window, weights, goal);
        });
        let (token, logit) = (self.shortlist.token.get(), self.shortlist.logit.get());
        let is_left = self.shortlist.has_own() & cut.holds(key(logit), token);
        let crossing = self.cross(is_left.select(self.weight(weights, logit), 0.0), goal);
        let [key, token] = self.block.broadcast(crossing.thread, [key(logit), token]);
        cut.key.set(key);
        cut.token.set(token);
    }

    fn narrow_to_shortlist(&self, window: &Window, weights: Weights, goal: Goal) {
        let capacity = self.block.threads;
        let few_groups = SHORT_PASS_TOKENS.div_ceil(self.row.layout.group_tokens());
        let (is_too_wide, surely_fits) = (Var::new(true), Var::new(false));
        self.is_complete.set(true);
        repeat_while(
            || is_too_wide.get(),
            || {
                window.order_ties_by_id();
                let groups = window.live_groups(self.row, self.block, self.summary);
                when(surely_fits.get() | groups.count.le(few_groups), || {
                    let fits = self.shortlist.fill(self.row, self.block, self.columns, window, groups);
                    is_too_wide.set(fits ^ true);
                });
                when(is_too_wide.get(), || {
                    let weight = self.narrow_to_bin(window, groups, weights, goal);
                    let lightest = self.weight(weights, logit(window.cut.key.get()));
                    surely_fits.set(weight.le(lightest * capacity as f32));
                    self.is_complete.set(false);
                });
            },
        );
    }

    /// Gives the weight of the window that is left.
    fn narrow_to_bin(&self, window: &Window, groups: LiveGroups, weights: Weights, goal: Goal) -> Val {
        let (columns, bins) = (self.columns, window.bins(BINS));
        repeat(BINS, |bin| columns.own(bin).store(F32, 0.0));
        window.pass(self.row, groups, |visit| {
            let weight = visit.is_inside.select(self.weight(weights, visit.logit), 0.0);
            let sum = columns.own(bins.of(visit.offset));
            sum.store(F32, sum.load_float() + weight);
        });
        gpu::barrier();

        // A team of threads adds up each bin, and its first thread stands for the bin.
        let team = self.block.threads / BINS;
        let (bin, member) = (gpu::thread() / team, gpu::thread() % team);
        let words = columns.start.at(bin, 4 * columns.threads);
        let part = Var::new(0.0);
        repeat_range(member * 4, columns.threads, team * 4, |first| {
            let four = words.at(first, 4).load(F32, 4);
            part.set(part.get() + ((four.lane(0) + four.lane(1)) + (four.lane(2) + four.lane(3))));
        });
        let of_bin = gpu::reduce(part.get(), team, |a, b| a + b);

        let crossing = self.cross(member.equals(0).select(of_bin, 0.0), goal);
        window.narrow(bins, crossing.thread / team);
        crossing.weight
    }

    /// Finds the last thread with any weight that the sum reaches without having passed the goal, and makes
    /// the goal relative to that thread. The first with any weight always qualifies, whatever was rounded.
    fn cross(&self, weight: Val, goal: Goal) -> Crossing {
        let sum = self.block.prefix_sum(weight);
        let amount = goal.amount.get() + goal.share.get() * sum.all;
        let is_reached = weight.gt(0.0) & sum.before.le(amount);
        let thread = self.block.reduce(is_reached.select(gpu::thread(), 0), Val::max);
        let [before, weight] = self.block.broadcast(thread, [sum.before, weight]);
        goal.amount.set(amount - before);
        goal.share.set(0.0);
        Crossing { thread, weight }
    }

    fn weight(&self, weights: Weights, logit: Val) -> Val {
        let exponent = (logit - weights.maximum) * weights.scale;
        let power = if self.row.layout.gpu.exponentials { gpu::exp2(exponent) } else { math::exp2(exponent) };
        // The difference may be infinite, and then its product with zero is no number.
        weights.scale.equals(0.0).select(1.0, power)
    }
}
