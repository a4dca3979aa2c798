//! A simulated GPU that checks the kernels it runs.
