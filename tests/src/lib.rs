//! Small seeded models for Sinter's end-to-end tests.
//!
//! llama.cpp's logits for these models are recorded in `recorded/`, so a model's bytes must be the
//! same on every machine. This crate knows nothing of the compiler that it tests.

pub mod cases;
pub mod drafting;
pub mod embedding;
mod file;
mod random;
mod shape;
mod talking;
pub mod vision;
mod weights;

pub use file::{File, Tensor, checksum};
pub use random::Random;
pub use shape::{Experts, Latent, Shape, Storage};
pub use talking::{VOCABULARY, talking, talking_model, with_tokenizer};
pub use weights::type_names;
