//! A GPU block's unnormalized results in local memory, and the merging of several blocks' results.

use super::{Attention, NO_SCORE, Queries};
use crate::Argument;
use crate::frame::Frame;
use crate::lang::ir::Access;
use crate::lang::*;

/// A row of results is the head, then the maximum and the sum of its softmax.
#[derive(Clone, Copy)]
pub(super) struct Results<'a> {
    pub attention: &'a Attention<'a>,
    pub frame: &'a Frame<'a>,
    pub memory: Ptr,
    /// The rows that merge, which are those of one token.
    pub heads: u32,
    /// The most blocks that share a token's positions.
    pub splits: u32,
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

    /// Runs the epilogue, in the last to arrive of the `active` blocks of a group.
    pub fn finish(&self, queries: &Queries, group: (Val, u32), (split, active): (Val, Val)) {
        let finish = || {
            self.attention.finish(self.frame, queries, &|row, column| {
                let result = self.row(row);
                let [maximum, total] = [0, 4].map(|field| self.softmax(result).plus(field).load_float());
                let denominator = self.attention.denominator(self.frame, queries, row, (total, maximum));
                result.at(column, 4).load(F32, 4) * gpu::reciprocal(denominator)
            });
        };
        branch(active.equals(1), finish, || self.merge_splits(group, (split, active), finish));
    }

    /// Combines `count` sets of results, at most `most`, into the block's.
    pub fn merge(&self, parts: Ptr, part_bytes: u32, (count, most): (Val, u32), access: Access) {
        let frame = self.frame;
        let pieces = self.attention.value_size() / 4;
        frame.share(self.heads * pieces, |index| {
            let (row, piece) = (index / pieces, index % pieces);
            let (maximum, total, mixed) = (Var::new(NO_SCORE), Var::new(0.0), Var::new(float(0.0).splat(4)));
            // Several parts at a time, so that their loads overlap.
            let together = most.min(8);
            repeat_range(0, count, together, |first| {
                let load = |i: u32| {
                    let part = parts
                        .at((first + i).min(count - 1), part_bytes)
                        .at(row, Self::stride(self.attention));
                    let softmax = self.softmax(part).load_as(F32, 2, access);
                    let highest = (first + i).lt(count).select(softmax.lane(0), f32::NEG_INFINITY);
                    (highest, softmax.lane(1), part.at(piece, 16).load_as(F32, 4, access))
                };
                let loaded: Vec<_> = (0..together).map(load).collect();
                let highest = loaded.iter().fold(maximum.get(), |highest, part| highest.max(part.0));
                let decay = gpu::exp2(maximum.get() - highest);
                maximum.set(highest);
                [total, mixed].iter().for_each(|sum| sum.update(|sum| sum * decay));
                for (part_maximum, part_total, part_mixed) in loaded {
                    let weight = gpu::exp2(part_maximum - highest);
                    total.update(|sum| part_total.mul_add(weight, sum));
                    mixed.update(|sum| part_mixed.mul_add(weight, sum));
                }
            });
            self.row(row).at(piece, 16).store(F32, mixed.get());
            when(piece.equals(0), || {
                self.softmax(self.row(row)).store(F32, vector(&[maximum.get(), total.get()]))
            });
        });
        gpu::barrier();
    }

    /// Publishes this block's results. The last block of the group replaces its own by the total, and goes on.
    fn merge_splits(&self, (group, groups): (Val, u32), (split, active): (Val, Val), finish: impl FnOnce()) {
        let frame = self.frame;
        let part_bytes = self.heads * Self::stride(self.attention);
        let bytes = u64::from(groups * self.splits) * u64::from(part_bytes);
        let parts = frame.argument(Argument::Temporary { bytes }).at(group, self.splits * part_bytes);
        frame.share(part_bytes / 16, |i| {
            parts.at(split, part_bytes).at(i, 16).store(F32, self.memory.at(i, 16).load(F32, 4))
        });
        when(frame.arrives_last(groups, group, active), || {
            self.merge(parts, part_bytes, (active, self.splits), Access::Coherent);
            finish();
        });
    }
}
