//! Loads and executes Sinter plans.

mod executable;

pub use executable::Executable;
