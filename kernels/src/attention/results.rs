//! A GPU block's unnormalized results in local memory, and the merging of several blocks' results.

use super::{Attention, NO_SCORE, Queries};
use crate::Argument;
use crate::frame::Frame;
use crate::lang::ir::Access;
use crate::lang::*;

/// The vectors that a merging thread loads before it uses any.
const LOADS_TOGETHER: u32 = 16;

/// A row of results is the head, then the maximum and the sum of its softmax.
#[derive(Clone, Copy)]
pub(super) struct Results<'a> {
    pub attention: &'a Attention<'a>,
    pub frame: &'a Frame<'a>,
    pub queries: &'a Queries,
    pub memory: Ptr,
    pub most_rows: u32,
    /// The most blocks of the launch that publish their results as a *part*.
    pub most_parts: u32,
}

/// A block's place among those that take turns at the positions of the same queries.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub index: Val,
    pub count: Val,
    /// Where the parts of those blocks start, among all of the launch.
    pub first_part: Val,
}

/// Sets of results for the same rows, each from other positions.
pub(super) struct Parts<'a> {
    pub start_of: &'a dyn Fn(Val) -> Ptr,
    pub count: Val,
    pub access: Access,
}

impl Split {
    pub fn whole() -> Self {
        Self { index: int(0), count: int(1), first_part: int(0) }
    }
}

impl Results<'_> {
    pub fn stride(attention: &Attention) -> u32 {
        4 * attention.value_size() + 16
    }

    pub fn row(&self, row: Val) -> Ptr {
        self.memory.at(row, Self::stride(self.attention))
    }

    pub fn softmax(&self, row: Ptr) -> Ptr {
        row.plus(4 * self.attention.value_size())
    }

    /// Runs the epilogue, in the last of the splits to arrive.
    pub fn finish(&self, split: Split) {
        let Self { attention, frame, queries, .. } = *self;
        let finish = || {
            attention.finish(frame, queries, &|row, column| {
                let result = self.row(row);
                let [maximum, total] = [0, 4].map(|field| self.softmax(result).plus(field).load_float());
                let denominator = attention.denominator(frame, queries, row, (total, maximum));
                result.at(column, 4).load(F32, 4) * gpu::reciprocal(denominator)
            });
        };
        if split.count.constant() == Some(1) {
            return finish();
        }
        let finishes = Var::new(1);
        when(split.count.gt(1), || finishes.set(self.merge_splits(split).select(1, 0)));
        when(finishes.get().equals(1), finish);
    }

    /// Combines parts into the block's results. A thread takes `vectors` vectors of a row, from
    /// `together` parts at a time, so that their loads overlap.
    pub fn merge(&self, parts: &Parts, vectors: u32, together: u32) {
        let row_threads = self.attention.value_size() / 4 / vectors;
        self.frame.share(self.queries.rows() * row_threads, |index| {
            let (row, member) = (index / row_threads, index % row_threads);
            let own = |row: Ptr| (0..vectors).map(move |i| row.at(member, 16).plus(16 * row_threads * i));
            let (maximum, total) = (Var::new(NO_SCORE), Var::new(0.0));
            let mixed: Vec<Var> = (0..vectors).map(|_| Var::new(float(0.0).splat(4))).collect();
            repeat_range(0, parts.count, together, |first| {
                let load = |i: u32| {
                    let start = (parts.start_of)((first + i).min(parts.count - 1));
                    let part = start.at(row, Self::stride(self.attention));
                    let softmax = self.softmax(part).load_as(F32, 2, parts.access);
                    let mixed: Vec<Val> =
                        own(part).map(|place| place.load_as(F32, 4, parts.access)).collect();
                    let highest = (first + i).lt(parts.count).select(softmax.lane(0), f32::NEG_INFINITY);
                    (highest, softmax.lane(1), mixed)
                };
                let loaded: Vec<_> = (0..together).map(load).collect();
                let highest = loaded.iter().fold(maximum.get(), |highest, part| highest.max(part.0));
                let decay = self.frame.exp2(maximum.get() - highest);
                maximum.set(highest);
                mixed.iter().chain([&total]).for_each(|sum| sum.update(|sum| sum * decay));
                for (part_maximum, part_total, part_mixed) in loaded {
                    let weight = self.frame.exp2(part_maximum - highest);
                    total.update(|sum| part_total.mul_add(weight, sum));
                    for (sum, part) in mixed.iter().zip(part_mixed) {
                        sum.update(|sum| part.mul_add(weight, sum));
                    }
                }
            });
            own(self.row(row)).zip(&mixed).for_each(|(place, sum)| place.store(F32, sum.get()));
            when(member.equals(0), || self.store_softmax(row, maximum.get(), total.get()));
        });
        gpu::barrier();
    }

    pub fn store_softmax(&self, row: Val, maximum: Val, total: Val) {
        self.softmax(self.row(row)).store(F32, vector(&[maximum, total, total, total]));
    }

    /// Publishes this block's results, and tells whether it was the last to do so. That one
    /// replaces its own by the total, which it adds up in the order of the splits.
    fn merge_splits(&self, split: Split) -> Val {
        let (frame, stride) = (self.frame, Self::stride(self.attention));
        let part_bytes = self.most_rows * stride;
        let all =
            frame.argument(Argument::Temporary { bytes: u64::from(self.most_parts) * u64::from(part_bytes) });
        let start_of = |index: Val| all.at(split.first_part + index, part_bytes);
        frame.share(self.queries.rows() * (stride / 16), |i| {
            start_of(split.index).at(i, 16).store(F32, self.memory.at(i, 16).load(F32, 4))
        });
        let is_last = frame.arrives_last(self.most_parts, split.first_part, split.count);
        when(is_last, || {
            let parts = Parts { start_of: &start_of, count: split.count, access: Access::Coherent };
            // Threads without tensor cores have fewer registers.
            let loads = if frame.context.target.has_mma() { LOADS_TOGETHER } else { LOADS_TOGETHER / 2 };
            let few_rows = (2 * frame.threads / (self.attention.value_size() / 4)).max(1);
            let has_few_rows =
                if self.most_rows <= few_rows { true.val() } else { self.queries.rows().le(few_rows) };
            branch(has_few_rows, || self.merge(&parts, 1, loads), || self.merge(&parts, 4, loads / 4));
        });
        is_last
    }
}
