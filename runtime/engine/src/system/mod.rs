//! What the operating system offers: processors, their features, priorities, memory nodes and free memory.

mod features;
mod numa;
mod priority;
mod resources;

pub use features::check_host_code;
pub use numa::Numa;
pub(crate) use numa::{Arrangement, pin};
pub use priority::{lower_thread_priority, set_niceness};
pub use resources::{MAX_THREADS, default_threads, free_bytes};
