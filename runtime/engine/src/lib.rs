//! Loads and executes Sinter plans.
//!
//! An [`Engine`] runs one step at a time over [`Span`]s of several sequences. It keeps no record of
//! sequences: each span brings its own position and KV cache pages. [`PageAllocator`] and [`Sequence`]
//! do that bookkeeping for the common case.
//!
//! Sliding windows and recurrent layers keep their state in a *state slot* for each sequence. It cannot be
//! shared or cut back as pages can, so a prefix is reused by way of a [`Checkpoint`].
//!
//! ```no_run
//! use sinter_runtime::{Engine, Options, PageAllocator, PlanFile, Sequence};
//!
//! let plan = PlanFile::open("model.plan")?;
//! let mut engine = Engine::load(&plan, &Options::default())?;
//! let mut pages = PageAllocator::for_engine(&engine);
//! let mut sequence = Sequence::new();
//! let logits = sequence.feed(&mut engine, &mut pages, &[1, 15043, 29892])?;
//! println!("{} logits for the next token", logits.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checkpoint;
mod engine;
mod entry_point;
mod error;
mod executable;
mod external;
mod gpu;
mod host;
mod image;
mod inputs;
mod loading;
mod logits;
mod machine;
mod offload;
mod options;
mod pinned;
mod pipeline;
mod port;
mod probe;
mod profile;
mod self_test;
mod sequence;
mod speculation;
mod state;
mod system;

pub use checkpoint::Checkpoint;
pub use engine::Engine;
pub use error::{Error, InputError, Result};
pub use inputs::{Span, check_tokens};
pub use logits::Logits;
pub use offload::OffloadCounts;
pub use options::Options;
pub use profile::KernelTime;
pub use sequence::{PageAllocator, Sequence};
pub use sinter_plan::{Limits, PAGE_POSITIONS, PlanError, PlanFile, Pooling, PublicKey, SpecType};
pub use speculation::SpecOptions;
pub use system::{MAX_THREADS, Numa, default_threads};
// For Sinter's compiler and commands. These may change in any release.
#[doc(hidden)]
pub use {
    executable::Executable,
    gpu::{Bandwidths, GpuVendor, LocalGpu, cuda_bandwidth, finish_musa_code},
    inputs::{Batch, Patches},
    machine::{TestedDevice, test_devices},
    port::Rows,
    probe::Probe,
    speculation::Drafting,
    system::{check_host_code, free_bytes, lower_thread_priority, set_niceness},
};
