//! The file format of Sinter plans, and the interface between a plan's code and the runtime.

pub mod abi;
mod manifest;
mod step;

pub use manifest::*;
pub use step::{Grid, PAGE_POSITIONS, RowCount, StepCounts, StepLayout};
