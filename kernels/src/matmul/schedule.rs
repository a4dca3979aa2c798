//! Which kind of matmul kernel runs at which batch size, and what it needs from the graph.

use sinter_ir::{Encoding, Rows, Weight, WeightShape};
use sinter_plan::Capacity;

use super::{cpu, gpu_dots, gpu_matvec, mma};
use crate::format::{GROUP, Layout};
use crate::{Context, Gpu, Target, Unsupported};

/// The `max_tokens` of each program that suits a target, in rising order.
pub fn batch_sizes(target: &Target, capacity: Capacity) -> Vec<u32> {
    let limits = capacity.limits;
    let mut sizes = match target {
        Target::Cpu(_) if limits.sequences * (1 + capacity.drafts) <= 4 => vec![1, 4],
        Target::Cpu(_) => vec![1, 4, cpu::FEW_ROWS],
        Target::Gpu(gpu) if !gpu.tensor_cores => vec![1, gpu_matvec::MOST_ROWS, gpu_dots::ROWS],
        Target::Gpu(_) => vec![1, mma::NARROW_ROWS, 32, 64, 128, 512],
    };
    sizes.retain(|&tokens| tokens < limits.step_tokens);
    sizes.push(limits.step_tokens);
    sizes
}

/// The encoding in which a matmul with this weight reads its activations.
pub fn input_encoding(weight: &Weight, rows: Rows, context: &Context) -> Result<Encoding, Unsupported> {
    let format = Layout::of_weight(weight, &context.target)?.format;
    let WeightShape::Matrices { count, columns, .. } = weight.shape else {
        unreachable!("a vector has no layout");
    };
    let many_rows = |gpu: Gpu| context.max_rows(rows) > gpu_few_rows(gpu, count > 1);
    Ok(match (context.target, format.integers()) {
        (Target::Gpu(gpu), _) if gpu.tensor_cores && many_rows(gpu) => Encoding::F16 { span: columns },
        (_, None) => Encoding::F32,
        (Target::Gpu(_), Some(_)) => Encoding::Int8 { block: GROUP },
        (Target::Cpu(_), Some(_)) => Encoding::Int8 { block: format.activation_block() },
    })
}

/// The tile of the `TileByExpert` that a routed matmul reads, if it does not read the routing itself.
pub fn expert_tile(rows: Rows, experts: u32, used: u32, context: &Context) -> Option<u32> {
    let rows = context.max_rows(rows);
    match context.target {
        Target::Cpu(_) => (rows > cpu::FEW_ROWS).then_some(cpu::EXPERT_TILE),
        Target::Gpu(gpu) if rows <= gpu_few_rows(gpu, true) => None,
        Target::Gpu(gpu) if gpu.tensor_cores => Some(mma::expert_tile(rows * used / experts, gpu)),
        Target::Gpu(_) => Some(gpu_dots::ROWS),
    }
}

/// Up to this many rows on a GPU take a matvec. With experts, few rows would share a matrix.
pub(super) fn gpu_few_rows(gpu: Gpu, several_matrices: bool) -> u32 {
    match (several_matrices, gpu.tensor_cores) {
        (false, true) => 1,
        (false, false) => gpu_matvec::MOST_ROWS,
        (true, true) => mma::NARROW_ROWS,
        (true, false) => gpu_dots::ROWS,
    }
}
