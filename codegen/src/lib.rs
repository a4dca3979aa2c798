//! Lowers Sinter's kernels to machine code.
