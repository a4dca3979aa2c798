//! Checks finished programs by their addresses alone. It shares no reasoning with the code that chose them.

mod replay;
mod sharing;
mod weights;

use sinter_plan::{Region, Retention};

pub use replay::audit;
pub use sharing::{audit_ownership, audit_sample};

use super::DeviceContents;

/// Each names a value, and a device by its index.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("{0} is read on device {1}, but was neither computed there nor transferred")]
    NotThere(String, u32),
    #[error("{0} is read on device {1}, but its bytes are overwritten or elsewhere")]
    Overwritten(String, u32),
    #[error("the rows of {0} on device {1} reach past their buffer")]
    PastBuffer(String, u32),
    #[error("{0} on device {1} is used by two graphs")]
    Shared(String, u32),
    #[error("a kernel of {0} on device {1} points at something other than its ports and its scratch")]
    Stray(String, u32),
}

/// Zero for a region that is no buffer.
fn buffer_bytes(contents: &DeviceContents, region: Region) -> u64 {
    let Region::Cache(index) = region else { return 0 };
    let cache = contents.caches.get(index as usize);
    cache.filter(|cache| cache.retention == Retention::Buffer).map_or(0, |buffer| buffer.page_bytes)
}
