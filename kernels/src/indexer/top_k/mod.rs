//! Chooses each token's most relevant rows, in a block of its own.
//!
//! A relevance becomes a *key*, an integer of the same order. The result holds KV indexes, so that attention
//! needs no page table. Their order depends on the relevances alone.

mod on_cpu;
mod on_gpu;

use sinter_ir::{Operation, Selection, Type};
use sinter_plan::{Grid, RowCount};

use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{positions_row_bytes, relevance_row_bytes};
use crate::{Context, Generated, Target, Task};

/// Below every key.
const ABSENT: u32 = i32::MIN as u32;

/// One token's choice, where it has more rows than it takes.
#[derive(Clone, Copy)]
struct Choice {
    relevance: Ptr,
    rows: Val,
    count: u32,
    list: Ptr,
    /// The entries of the list that each chosen row becomes.
    entries: u32,
}

pub(crate) fn top_k(task: &Task, context: &Context, operation: &Operation) -> Generated {
    let Type::Positions(selection) = *task.ty(operation.result) else {
        unreachable!("a verified result has this type")
    };
    let Selection { count, stride, whole_blocks } = selection;
    let threads = match context.target {
        Target::Cpu(_) => 1,
        Target::Gpu(gpu) => on_gpu::threads(count, gpu),
    };
    Frame::trace("top_k", (task, context), threads, Grid::tiled(1, RowCount::Tokens, 1), |frame| {
        frame.await_inputs();
        frame.with_span_tile(block_y(), 1, |span, token, _| {
            let end = frame.step_word(frame.step.positions, token) + 1;
            let choice = Choice {
                relevance: frame
                    .value(operation.inputs[0])
                    .at_far(token, relevance_row_bytes(stride, context)),
                rows: end / stride,
                count,
                list: frame.value(operation.result).at(token, positions_row_bytes(selection)),
                entries: if whole_blocks { stride } else { 1 },
            };
            let must_choose =
                if context.limits.context / stride > count { choice.rows.gt(count) } else { false.val() };
            when(must_choose, || {
                if frame.is_gpu() { on_gpu::choose(choice, threads) } else { on_cpu::choose(choice) }
            });
            frame.barrier();

            let (taken, entry) = (choice.rows.min(count), |index: Val| choice.list.at(index, 4));
            let store =
                |index: Val, position: Val| entry(index).store(I32, frame.paged_index(span, position));
            frame.share(taken, |rank| {
                let (first, row) = (rank * choice.entries, Var::new(rank));
                when(must_choose, || row.set(entry(first).load_int()));
                let position = row.get() * stride + (stride - choice.entries);
                repeat(choice.entries, |member| store(first + member, position + member));
            });
            if whole_blocks {
                frame.share(end % stride, |member| {
                    store(taken * stride + member, choice.rows * stride + member)
                });
            } else if stride > 1 {
                // Attention reads an entry even where it has no use for any.
                when(taken.equals(0) & frame.thread().equals(0), || store(int(0), int(0)));
            }
        });
    })
}

impl Choice {
    /// Even a NaN has a key, and adding zero makes both zeros one.
    fn key(self, row: Val) -> Val {
        let bits = (self.relevance.at(row, 4).load_float() + 0.0).to_bits();
        (bits ^ (bits.shift_right_signed(31) >> 1)).max(ABSENT + 1)
    }

    fn take(self, rank: Var, row: Val) {
        self.list.at(rank.get(), 4 * self.entries).store(I32, row);
        rank.update(|rank| rank + 1);
    }
}
