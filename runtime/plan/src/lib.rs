//! Opens, checks and signs Sinter plans.
//!
//! ```no_run
//! use sinter_plan::{PlanFile, PublicKey};
//!
//! let plan = PlanFile::open("model.plan")?;
//! plan.check_signature(&PublicKey::read("team.pub")?)?;
//! plan.check()?;
//! # Ok::<(), sinter_plan::PlanError>(())
//! ```
//!
//! The hidden items are the manifest, the writer and the interface to a plan's code, which Sinter's
//! own crates share. The file format that they describe is stable, but their Rust form is not.

#[doc(hidden)]
pub mod abi;
mod capacity;
mod check;
mod command;
mod embedding;
mod entry_point;
mod error;
mod file;
mod format_1;
mod header;
mod index;
mod keys;
mod manifest;
#[doc(hidden)]
pub mod offload;
mod processor;
mod regular;
#[doc(hidden)]
pub mod sampling;
#[doc(hidden)]
pub mod serving;
mod shared;
mod signature;
#[doc(hidden)]
pub mod simulated;
mod speculation;
mod step;
mod validate;
#[doc(hidden)]
pub mod vision;
mod watch;
mod work;
mod writer;

pub use capacity::{Limits, PAGE_POSITIONS};
pub use embedding::Pooling;
pub use error::PlanError;
pub use file::PlanFile;
pub use header::{FORMAT_VERSION, MAGIC};
pub use keys::{PrivateKey, PublicKey};
pub use signature::sign;
pub use speculation::SpecType;
#[doc(hidden)]
pub use {
    capacity::Capacity,
    check::BlobCheck,
    command::*,
    embedding::{EMBED, Embedding, POOLED, TOKEN_TYPES},
    entry_point::*,
    header::HUGE_PAGE_BYTES,
    manifest::*,
    processor::{has_feature, names as processor_names},
    speculation::{DRAFT_LOGITS, DRAFT_SELECTOR, Drafter, DrafterKind, MOST_DRAFTS, Speculation},
    step::{Grid, RowCount, StepCounts, StepLayout},
    vision::{IMAGE, IMAGE_ROWS, IMAGE_TOKEN, Vision},
    watch::Watch,
    work::{MeanStep, Work},
    writer::{BlobWriter, PlanWriter},
};

/// What a plan may hold. Plans of published models stay far below each of these.
mod limits {
    /// The index and all manifests.
    pub const JSON_BYTES: u64 = 256 << 20;
    /// The code and vocabulary of one manifest together, or the graphs.
    pub const READ_BYTES: u64 = 1 << 30;
    pub const BLOBS: usize = 1 << 16;
    pub const MANIFESTS: usize = 64;
    pub const DEVICES: usize = 256;
    pub const ENTRY_POINTS: usize = 64;
    pub const PORTS: usize = 64;
    /// The experts of a layer. A wave of them is a grid's rows.
    pub const MEMBERS: u32 = 65_535;
    pub const SHARDS: usize = 9999;
    pub const NAME_BYTES: usize = 4096;
    pub const STEP_TOKENS: u32 = 1 << 24;
}
