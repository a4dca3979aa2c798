//! What the simulator reports.

use sinter_plan::simulated::{Access, Collective, MAX_ARGUMENTS, MAX_LOOP_TURNS};

use crate::{MAX_LOCAL_BYTES, MAX_THREADS};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error("a simulated GPU has subgroups of 32 or 64 threads, not {0}")]
    Subgroup(u32),
    #[error("cannot start the simulator's threads: {0}")]
    Threads(rayon::ThreadPoolBuildError),
    #[error("the simulated GPU cannot get {bytes} bytes of host memory: {cause}")]
    OutOfMemory { bytes: u64, cause: std::io::Error },
    #[error("the simulated GPU has too many allocations")]
    TooManyAllocations,
    #[error("{bytes} bytes at {address:#x} are not within an allocation of the simulated GPU")]
    Range { address: u64, bytes: u64 },
    #[error("the code is not for this version of the simulated GPU; compile the plan again")]
    ForeignCode,
    #[error(
        "a launch has {threads} threads in a block, {local_bytes} bytes of local memory and {arguments} \
         arguments; the simulated GPU allows 1 to {MAX_THREADS}, {MAX_LOCAL_BYTES} and {MAX_ARGUMENTS}"
    )]
    LaunchLimits { threads: u32, local_bytes: u32, arguments: usize },
}

/// A kernel did something that a real GPU would trap on, hang on, or get wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("thread {thread} of block ({}, {}) {problem}", block[0], block[1])]
pub struct Fault {
    pub block: [u32; 2],
    pub thread: u32,
    pub problem: Problem,
}

/// A local address is an offset in the block's local memory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// `size` is that of the nearest allocation, and `offset` counts from its start.
    #[error(
        "{} at {address:#x} ({bytes} bytes), which is offset {offset} in a range of {size} bytes",
        verb(*access)
    )]
    OutOfBounds { access: Access, address: u64, bytes: u32, offset: i64, size: u64 },
    #[error("{} at {address:#x} ({bytes} bytes), where the device has no such memory", verb(*access))]
    Unallocated { access: Access, address: u64, bytes: u32 },
    #[error("{} at {address:#x} ({bytes} bytes), which is misaligned", verb(*access))]
    Misaligned { access: Access, address: u64, bytes: u32 },

    #[error("waits at a barrier that thread {absent} does not reach")]
    BarrierNotReached { absent: u32 },
    #[error("deadlocks in a {collective:?} in which thread {absent} takes no part")]
    Deadlock { collective: Collective, absent: u32 },
    #[error("is still looping after {MAX_LOOP_TURNS} turns")]
    Stuck,

    #[error("names local address {address:#x} in a wgmma, and thread {other} names another")]
    WgmmaAddressDiffers { address: u64, other: u32 },
    #[error("starts a wgmma before any WgmmaFence")]
    WgmmaUnfenced,
    #[error("ends before it has waited for its wgmmas")]
    WgmmaUnfinished,

    #[error("reads local memory at {address:#x}, which nothing has written")]
    Uninitialized { address: u64 },
    #[error("{} at {address:#x} with no barrier since thread {other} used it", verb(*access))]
    Race { access: Access, address: u64, other: u32 },
    #[error("{} at {address:#x} before thread {other} has waited for its copy there", verb(*access))]
    CopyUnfinished { access: Access, address: u64, other: u32 },
    #[error("reads local memory at {address:#x} in a wgmma, with no ProxyFence by thread {other}")]
    Unpublished { address: u64, other: u32 },
}

/// A problem, and the thread that has it.
pub(crate) type Blame = (u32, Problem);

fn verb(access: Access) -> &'static str {
    match access {
        Access::GlobalRead => "reads global memory",
        Access::GlobalWrite => "writes global memory",
        Access::LocalRead => "reads local memory",
        Access::LocalWrite => "writes local memory",
    }
}
