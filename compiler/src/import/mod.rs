//! Turns a GGUF model into a graph of primitive operations.
//!
//! This is the only place that knows an architecture by name. Each one is a short function in
//! `architectures` that composes the shared `blocks`. Only headers are read, never weights.

mod architectures;
mod blocks;
mod drafters;
mod error;
mod hyperparameters;
mod importer;
pub(crate) mod lora;
mod parameter;
#[cfg(test)]
mod tests;
mod text;
mod unread;
pub(crate) mod vision;

pub use drafters::{Attached, Part, attach, check_vocabulary, spec_type_of};
pub use error::ImportError;
pub use text::text;

use sinter_gguf::Model;
use sinter_ir::{CacheFormat, Graph};
use sinter_plan::{Embedding, Pooling};

use drafters::Taps;
use importer::Importer;

/// The most tokens in a sequence, unless the user asks for more.
pub(crate) const DEFAULT_CONTEXT: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImportOptions {
    pub cache_k: CacheFormat,
    pub cache_v: CacheFormat,
    /// The most tokens in a sequence, by which LongRoPE chooses its factors. Zero is the trained context.
    pub context: u32,
    /// The place of the model among those of its plan, which each weight carries.
    pub model_index: u32,
    /// In place of the file's. With one, a decoder embeds texts too.
    pub pooling: Option<Pooling>,
    /// What an image encoder gives the model.
    pub images: Option<ImageInput>,
}

/// The rows that stand in for the embeddings of an image's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageInput {
    pub rows: u32,
    /// An embedding, and then what is added after each of the first layers.
    pub width: u32,
    /// The layers in which an image's tokens see each other: those with a window, and the others.
    pub sees_ahead: [bool; 2],
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub graph: Graph,
    /// The model's own name for itself, or else its architecture. A file's name must not change a plan.
    pub name: String,
    pub architecture: String,
    /// The number of tokens, and so of logits in a row.
    pub vocabulary: u32,
    pub trained_context: u32,
    /// The file also has a head for multi-token prediction, which is not in the graph.
    pub has_mtp_head: bool,
    /// Present if the graph yields a pooled row for each text, and no logits.
    pub embedding: Option<Embedding>,
    pub warning: Option<String>,
    taps: Taps,
}

pub fn import(model: &Model, options: &ImportOptions) -> Result<Imported> {
    let architecture: &str = model.metadata().require("general.architecture")?;
    let build = architectures::find(architecture)?;
    let read = Default::default();
    let mut importer = Importer::new(model, architecture, *options, &read)?;
    let logits = build(&mut importer)?;
    importer.finish(logits)
}

/// Whether the file itself asks for pooled rows.
pub fn embeds(model: &Model) -> bool {
    import(model, &ImportOptions::default()).is_ok_and(|imported| imported.embedding.is_some())
}

impl Default for ImportOptions {
    fn default() -> Self {
        Self {
            cache_k: CacheFormat::F16,
            cache_v: CacheFormat::F16,
            context: DEFAULT_CONTEXT,
            model_index: 0,
            pooling: None,
            images: None,
        }
    }
}

type Result<T> = std::result::Result<T, ImportError>;
