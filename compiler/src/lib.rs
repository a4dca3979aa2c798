//! Compiles GGUF language models to Sinter plans.

pub mod import;
