//! Sinter's kernel language, weight formats and kernel generators.

pub mod lang;
mod target;
mod task;

pub use target::{Cpu, Dot, Gpu, Target};
pub use task::{Argument, Context, Generated, Task, Unsupported};

use sinter_ir::{Activation, Cache, Encoding, Rows, Type, Weight};
use sinter_plan::Limits;

/// The kernel for one node. Its name says what kind it is, such as `matvec_q4_k`.
pub fn generate(_task: &Task, _context: &Context) -> Result<Generated, Unsupported> {
    todo!()
}

/// Whether [`generate`] would succeed, at a small part of its cost.
pub fn check(_task: &Task, _context: &Context) -> Result<(), Unsupported> {
    todo!()
}

/// The `max_tokens` of each program that suits a target, in rising order.
pub fn step_classes(_target: &Target, _limits: Limits) -> Vec<u32> {
    todo!()
}

/// The encoding in which a product with this weight reads its activations.
pub fn input_encoding(_weight: &Weight, _rows: Rows, _context: &Context) -> Result<Encoding, Unsupported> {
    todo!()
}

/// The tile of the `TileByExpert` that a routed product reads, if it does not read the routing itself.
pub fn expert_tile(_rows: Rows, _experts: u32, _used: u32, _context: &Context) -> Option<u32> {
    todo!()
}

/// The scratch memory of an activation, a routing or expert tiles.
pub fn value_bytes(_ty: &Type, _context: &Context) -> u64 {
    todo!()
}

/// From one row of an activation to the next.
pub fn row_bytes(_activation: Activation) -> u32 {
    todo!()
}

pub fn page_bytes(_cache: Cache) -> u64 {
    todo!()
}

/// The names of the weight formats, as GGUF spells them.
pub fn format_names() -> Vec<&'static str> {
    todo!()
}

/// The size of a weight in the layout that a target's kernels read.
pub fn weight_bytes(_weight: &Weight, _target: &Target) -> Result<u64, Unsupported> {
    todo!()
}

/// The work that turns a weight's source tensors into that layout. The pieces are in order, fill
/// the weight exactly, and are small enough to stream.
pub fn repack(_weight: &Weight, _target: &Target) -> Result<Vec<RepackPiece>, Unsupported> {
    todo!()
}

/// A launch of `blocks` by 1 blocks, whose arguments are the source range and the destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepackPiece {
    pub kernel: RepackKernel,
    pub blocks: u32,
    /// An index into the weight's source tensors, and a range of that tensor's bytes.
    pub tensor: usize,
    pub source_offset: u64,
    pub source_bytes: u64,
    /// A range of the repacked weight.
    pub offset: u64,
    pub bytes: u64,
}

/// Equal values generate equal kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepackKernel;

impl RepackKernel {
    /// Any target can run it: the host when compiling, or the weight's own device when loading.
    pub fn generate(&self, _runner: &Target) -> lang::ir::Kernel {
        todo!()
    }
}
