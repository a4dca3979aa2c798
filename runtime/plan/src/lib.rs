//! The file format of Sinter plans, and the interface between a plan's code and the runtime.

pub mod abi;
mod error;
mod file;
mod header;
mod manifest;
mod processor;
pub mod simulated;
mod step;
mod validate;
mod work;
mod writer;

pub use error::PlanError;
pub use file::PlanFile;
pub use header::{FORMAT_VERSION, HUGE_PAGE_BYTES, MAGIC};
pub use manifest::*;
pub use processor::has_feature;
pub use step::{Grid, PAGE_POSITIONS, RowCount, StepCounts, StepLayout};
pub use work::{MeanStep, Work};
pub use writer::{BlobWriter, PlanWriter};
