//! Compiles GGUF language models to Sinter plans.
