//! The kernel language: ordinary Rust functions that record [`ir`] as they run.
//!
//! A Rust loop unrolls, and [`repeat`] makes a loop in the kernel. Arithmetic on a [`Val`] records
//! an operation; scalars and Rust numbers are broadcast to meet vectors.
//!
//! ```
//! use sinter_kernels::lang::*;
//!
//! let kernel = trace("double", 1, || {
//!     repeat(8, |i| {
//!         let place = argument(0).at(i, 16);
//!         place.store(F32, place.load(F32, 4) * 2.0);
//!     });
//! });
//! assert_eq!(kernel.arguments, 1);
//! ```

mod control;
pub(crate) mod exchange;
pub mod gpu;
pub mod ir;
pub mod math;
mod memory;
mod print;
mod rewrite;
pub(crate) mod tables;
mod trace;
mod value;
mod verify;
mod wmma;

pub use control::{Var, branch, repeat, repeat_range, repeat_while, when};
pub use ir::Element::{self, F16, F32, I8, I32, U8, U16};
pub use memory::{LINE_BYTES, Ptr, argument, local, matrix_operation, table};
pub(crate) use rewrite::legalize;
pub use trace::trace;
pub use value::{
    Operand, Val, block_x, block_y, first_block, float, int, transposed, vector, vector_from_fn,
};
pub use verify::{VerifyError, verify};
