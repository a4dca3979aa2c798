//! Row-wise operations, as a kernel of their own or at either end of a larger one.

mod chain;
mod evaluate;
mod hadamard;
mod pool;
mod run;
mod store;

pub(crate) use chain::Chain;
pub(crate) use run::Area;
use sinter_ir::Op;
use sinter_plan::Grid;

use crate::frame::Frame;
use crate::lang::*;
use crate::task::row_count;
use crate::{Context, Generated, Task};

/// The columns of a GPU block, where a chain's rows can be cut.
const GPU_BLOCK_COLUMNS: u32 = 2048;

/// A kernel of chains alone. A block takes part of a row on a GPU, and a few rows on a CPU.
pub(crate) fn generate(task: &Task, context: &Context, chains: &[Chain]) -> Generated {
    let rows = task.rows();
    let on_gpu = context.target.is_gpu();
    let tile = if on_gpu { 1 } else { (context.max_rows(rows) / 64).clamp(1, 8) };
    let block_columns = |chain: &Chain| {
        let can_cut = on_gpu && GPU_BLOCK_COLUMNS.is_multiple_of(chain.granule);
        if can_cut { GPU_BLOCK_COLUMNS.min(chain.width) } else { chain.width }
    };
    let blocks = |chain: &Chain| chain.width.div_ceil(block_columns(chain));
    let grid = Grid::tiled(chains.iter().map(blocks).sum(), row_count(rows), tile);
    Frame::trace(&name(task), (task, context), context.target.block_threads(256), grid, |frame| {
        if on_gpu {
            when(block_y().equals(0), || chains.iter().for_each(|chain| chain.prefetch_weights(frame)));
        }
        frame.await_inputs_briefly();
        let first_row = block_y() * tile;
        let count = (tile > 1).then(|| (frame.row_count(rows) - first_row).min(tile));
        let mut first_block = 0;
        for chain in chains {
            let block = block_x() - first_block;
            first_block += blocks(chain);
            when(block.ge(0) & block.lt(blocks(chain)), || {
                let columns = block_columns(chain);
                let place = |index| (first_row + index, block * columns);
                chain.run(frame, &Area { rows: count, columns, place: &place, anchor: None });
            });
        }
    })
}

/// Names a kernel after the operations that set it apart.
fn name(task: &Task) -> String {
    let mut words: Vec<&str> = Vec::new();
    for operation in &task.operations {
        let word = match operation.op {
            Op::Norm { .. } => "norm",
            Op::Angles(_) => "angles",
            Op::Rope { .. } => "rope",
            Op::Hadamard { .. } => "hadamard",
            Op::SelectOutputs => "select",
            Op::Collect(_) | Op::Pool { .. } => "pool",
            Op::Quantize(_) => "quantize",
            Op::Combine => "combine",
            Op::CacheWrite { packed: true, .. } => "pack",
            Op::CacheWrite { .. } => "cache",
            Op::Blend(_) => "blend",
            Op::CacheRead { .. } => "recall",
            _ => continue,
        };
        if !words.contains(&word) {
            words.push(word);
        }
    }
    if words.is_empty() { "map".to_owned() } else { words.join("_") }
}
