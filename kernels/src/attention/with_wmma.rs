//! Flash attention for prefill, on GPUs whose wgmmas are made of WMMAs or MFMAs.
//!
//! Their local memory is small, and their copies and multiplications end before they return. So the
//! queries stay in registers, 16 rows to a subgroup, and local memory holds one *stage*: a page of keys
//! and of values.

use sinter_plan::PAGE_POSITIONS;

use super::results::{Results, Split};
use super::schedule::{Bound, Schedule};
use super::softmax::Softmax;
use super::staging::{Layout, Source, Staged, Stager};
use super::{Attention, SPARE_LOCAL_BYTES};
use crate::frame::Frame;
use crate::lang::gpu::Left;
use crate::lang::ir::GpuOp;
use crate::lang::*;
use crate::{Generated, Gpu};

const THREADS: u32 = 256;
const MOST_ROWS: u32 = THREADS / 2;

/// The queries and sums of wider heads would not fit a thread's registers.
pub(super) fn suits(attention: &Attention, gpu: Gpu) -> bool {
    gpu.wmma.is_some()
        && attention.context.mostly_prefills(attention.task.rows())
        && attention.parts.len() == 1
        && attention.gather.is_none()
        && [attention.key_size(), attention.value_size()].iter().all(|size| [64, 128].contains(size))
}

pub(super) fn generate(attention: &Attention, gpu: Gpu) -> Generated {
    let most_rows = ((gpu.local_bytes - SPARE_LOCAL_BYTES) / Results::stride(attention)).min(MOST_ROWS);
    let heads = attention.heads_per_block(most_rows);
    let schedule = Schedule {
        attention,
        heads,
        tile_tokens: most_rows / heads,
        stage_positions: PAGE_POSITIONS,
        processors: gpu.processors,
        bound: Bound::Arithmetic,
    };
    let stage_bytes = PAGE_POSITIONS * 2 * (attention.key_size() + attention.value_size());
    Frame::trace("attention", (attention.task, attention.context), THREADS, schedule.grid(), |frame| {
        // The stage, and afterwards the results.
        let memory = local(stage_bytes.max(most_rows * Results::stride(attention)));
        schedule.with_share(frame, |queries, split| {
            let results =
                Results { attention, frame, queries, memory, most_rows, most_parts: schedule.most_parts() };
            attend(results, split);
            results.finish(split);
        });
    })
}

/// Leaves the unnormalized results of a split's stages in local memory.
fn attend(results: Results, split: Split) {
    let Results { attention, frame, queries, memory, most_rows, .. } = results;
    let (key_size, value_size) = (attention.key_size(), attention.value_size());
    let keys =
        Staged { start: memory, layout: Layout::Swizzled { group: PAGE_POSITIONS, columns: key_size } };
    let values = Staged {
        start: memory.plus(PAGE_POSITIONS * 2 * key_size),
        layout: Layout::Swizzled { group: 16, columns: value_size },
    };
    frame.await_inputs();
    let (stager, first_row) = (Stager { attention, frame, queries }, gpu::thread() / 32 * 16);
    let operands = stager.query_operands(first_row, most_rows);
    let softmax = Softmax::new(results, first_row, value_size);

    let position = Var::new(split.index * PAGE_POSITIONS);
    repeat_while(
        || position.get().lt(queries.positions()),
        || {
            let pages = &[queries.page(frame, position.get())];
            for (cache, to) in [(attention.parts[0].1, keys), (attention.values, values)] {
                stager.stage(
                    &Source { cache, positions: PAGE_POSITIONS, pages, first: int(0), last: None },
                    to,
                );
                gpu::signal(GpuOp::CopyCommit);
            }
            gpu::signal(GpuOp::CopyWait(0));
            gpu::signal(GpuOp::ProxyFence);
            gpu::barrier();

            let zeros = vec![float(0.0); PAGE_POSITIONS as usize / 2];
            let dots = multiply(&operands, |step| keys.skip_columns(16 * step).start, false, zeros);
            let weights = softmax.weigh(&dots, position.get());
            softmax.rescale(&weights);
            let sixteen_values = |step| values.start.plus(step * 16 * 2 * value_size);
            softmax.set_sums(&multiply(&weights.operands(), sixteen_values, true, softmax.sums()));
            gpu::barrier();
            position.update(|position| position + split.count * PAGE_POSITIONS);
        },
    );
    softmax.store_rows(int(0), int(0), &|row| row.lt(most_rows));
    gpu::barrier();
}

/// Adds a wgmma for every 16 terms.
fn multiply(left: &[[Val; 4]], right: impl Fn(u32) -> Ptr, transposed: bool, sums: Vec<Val>) -> Vec<Val> {
    let factors = (0..).zip(left).map(|(step, &left)| (Left::Registers(left), right(step)));
    gpu::wgmma_wait(0, &gpu::wgmma_group(factors, transposed, sums))
}
