//! Reads files that may change while in use, and writes files whole or not at all.
//!
//! This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod cache;
mod fault;
mod mapped;
mod output;
mod stamp;
mod temporary;

pub use cache::cache_folder;
pub use fault::FaultGuard;
pub use mapped::MappedFile;
pub use output::{Output, fail_writes_past_the_size_limit, write_whole};
pub use stamp::Stamp;
pub use temporary::Temporary;
