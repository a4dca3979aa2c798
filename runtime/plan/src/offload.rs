//! Weights that lie on the host, and that a GPU multiplies by copies of.
//!
//! ```text
//! host weights --link--> staging --repack--> pool: | wave | wave | one layer's slots | the next's | ..
//!                                       '--> a buffer for one launch's dense matrices
//! ```

use serde::{Deserialize, Serialize};

/// An *expert table* has a word for each expert. On a GPU that is the place of its weights in the pool,
/// in these units, and on the host it is zero.
pub const TABLE_UNIT_BYTES: u64 = 256;
/// In an expert table: this device computes the expert in another wave.
pub const IN_OTHER_WAVE: i32 = -1;
/// In an expert table: this device does not compute the expert.
pub const ABSENT: i32 = -2;

/// The words of an expert table, with padding.
pub fn table_words(experts: u32) -> u32 {
    experts.next_multiple_of(16)
}

/// What one GPU may take from the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offload {
    /// The buffers, as indexes into [`Device::caches`](crate::Device::caches).
    pub staging: u32,
    pub pool: u32,
    /// The pool starts with two ranges of this size, which hold waves in turn.
    pub wave_bytes: u64,
    pub groups: Vec<WeightGroup>,
    /// The bytes and the operations a second to assume of the host, until the engine has timed it.
    pub host_bandwidth: u64,
    pub host_operations: u64,
}

/// The routed experts of a layer, or the dense matrices of one launch as a single *member*.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightGroup {
    pub members: u32,
    pub matrices: Vec<HostMatrix>,
    /// The most members in the staging, which has room for that many of each matrix in turn.
    pub wave: u32,
    /// It takes the staging and a destination, and has a row of `blocks` for each member.
    pub repack_kernel: u32,
    pub blocks: u32,
    /// Of a member after repacking. It is a multiple of [`TABLE_UNIT_BYTES`].
    pub member_bytes: u64,
    /// For each row that a member multiplies.
    pub operations: u64,
    /// The members that the cache holds, from an offset in the pool.
    pub slots: u32,
    pub slots_offset: u64,
}

/// Member `i` has `bytes` of the host's weights, from `offset + i * bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostMatrix {
    pub offset: u64,
    pub bytes: u64,
}

impl WeightGroup {
    /// Of a member on the host, and so on the link.
    pub fn host_bytes(&self) -> u64 {
        self.matrices.iter().fold(0, |sum, matrix| sum.saturating_add(matrix.bytes))
    }
}
