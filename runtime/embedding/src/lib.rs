//! Embeds and reranks texts with a Sinter plan.
//!
//! ```no_run
//! use sinter_embedding::{Embedder, Options, Settings};
//!
//! let mut embedder = Embedder::open("minilm.plan", &Options::default())?;
//! let vectors = embedder.embed(&["a cat", "a kitten"], &Settings::default())?;
//! let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
//!
//! let mut reranker = Embedder::open("reranker.plan", &Options::default())?;
//! let scores = reranker.rerank("what purrs?", &["A cat purrs.", "Rain falls."], &Settings::default())?;
//! # Ok::<(), sinter_embedding::Error>(())
//! ```
//!
//! The hidden items are its parts, which the server and the commands share.

mod batch;
mod embedder;
mod error;
mod reader;
mod rows;

pub use embedder::{Embedder, Settings};
pub use error::Error;
pub use sinter_runtime::{Options, Pooling};
#[doc(hidden)]
pub use {
    batch::{Batch, run_all},
    reader::{Reader, Text},
    rows::Output,
};

type Result<T> = std::result::Result<T, Error>;
