//! Checks compiled kernels: CPU code by running it, and PTX by reading it.

mod arithmetic;
mod harness;
mod machines;
#[cfg(feature = "llvm")]
mod ptx;
mod structure;
