//! Sinter's kernel language, weight formats and kernel generators.
//!
//! [`generate`] turns one node of a graph into a kernel for a [`Target`]. The other functions tell
//! the compiler what those kernels expect of the graph and of memory.
//!
//! This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod attention;
mod block;
mod embed;
mod experts;
mod format;
mod frame;
mod indexer;
pub mod lang;
mod lookahead;
mod matmul;
mod ngrams;
mod readback;
mod recurrent;
mod row;
mod sample;
mod self_test;
mod storage;
mod streams;
mod target;
mod task;

pub use format::{
    Arrival, ArrivingMatrix, RepackKernel, RepackPiece, block_decoder, format_names, repack, weight_bytes,
};
pub use matmul::{batch_sizes, expert_tile, input_encoding};
pub use readback::{decode_routing, decode_row};
pub use recurrent::state_bytes;
pub use sample::{LogitsShape, Sampling, SamplingArgument, SamplingLaunch, sampling};
pub use self_test::{SelfTest, self_test};
pub use storage::{page_bytes, positions_row_bytes, routing_row_bytes, row_bytes, value_bytes};
pub use target::{Cpu, Dot, Fragments, Gpu, Memory, Target};
pub use task::{Argument, Context, Generated, Task, Unsupported};

use sinter_ir::{Op, Operation};

use crate::attention::Attention;
use crate::matmul::Matmul;
use crate::recurrent::Recurrence;
use crate::row::Chain;

/// The kernel for one node. Its name says what kind it is, such as `matvec_q4_k_4096x4096`.
pub fn generate(task: &Task, context: &Context) -> Result<Generated, Unsupported> {
    let generated = match classify(task, context)? {
        Kind::Rows(chains) => row::generate(task, context, &chains),
        Kind::Matmul(matmul) => matmul.generate(),
        Kind::Attention(attention) => attention.generate()?,
        Kind::Recurrence(recurrence) => recurrence.generate(),
        Kind::Alone(operation) => match operation.op {
            Op::Embed(index) => embed::generate(task, context, operation, index)?,
            Op::Route(route) => experts::route(task, context, operation, route),
            Op::HashNgrams(ref hash) => ngrams::hash(task, context, operation, hash),
            Op::Relevance => indexer::relevance(task, context, operation)?,
            Op::TopK { .. } => indexer::top_k(task, context, operation),
            Op::StreamFactors(settings) => streams::factors(task, context, operation, settings)?,
            Op::Sum { group } => streams::sum(task, context, operation, group)?,
            Op::TileByExpert { .. } => experts::tile_by_expert(task, context, operation),
            ref other => return Err(Unsupported(format!("{other:?} has no kernel"))),
        },
    };
    match context.target {
        Target::Gpu(gpu) if generated.kernel.local_bytes > gpu.local_bytes => Err(Unsupported(format!(
            "{} needs {} bytes of shared memory, and the GPU has {}",
            generated.kernel.name, generated.kernel.local_bytes, gpu.local_bytes
        ))),
        _ => Ok(generated),
    }
}

/// Whether a node has a form that some generator takes, at a small part of the cost of [`generate`].
pub fn check(task: &Task, context: &Context) -> Result<(), Unsupported> {
    classify(task, context).map(drop)
}

enum Kind<'a> {
    Rows(Vec<Chain<'a>>),
    Matmul(Matmul<'a>),
    Attention(Attention<'a>),
    Recurrence(Recurrence<'a>),
    Alone(&'a Operation),
}

fn classify<'a>(task: &'a Task, context: &'a Context) -> Result<Kind<'a>, Unsupported> {
    let Some(main) = task.operations.iter().find(|operation| !operation.op.is_rowwise()) else {
        let operations: Vec<&Operation> = task.operations.iter().collect();
        return Chain::find(task, &operations, &[], &task.outputs).map(Kind::Rows);
    };
    match main.op {
        Op::Matmul => Matmul::new(task, context).map(Kind::Matmul),
        Op::Scores { .. } | Op::Softmax | Op::Mix => Attention::new(task, context).map(Kind::Attention),
        _ if main.op.is_recurrent() => Recurrence::new(task, context, main).map(Kind::Recurrence),
        _ if task.operations.len() == 1 => Ok(Kind::Alone(main)),
        _ => Err(Unsupported("lookups, routing and indexers have kernels of their own".into())),
    }
}
