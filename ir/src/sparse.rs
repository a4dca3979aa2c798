//! The settings of sparse attention, of several residual streams, and of hashed embeddings.

use serde::{Deserialize, Serialize};

/// What a token chooses among the rows that it sees of a cache with this `stride`: the `count` most relevant,
/// or all if there are no more. Among equals, the earlier row wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selection {
    pub count: u32,
    pub stride: u32,
    /// A row brings all the positions that it stands for, and those after the last row come too. Otherwise
    /// it brings only its last position.
    pub whole_blocks: bool,
}

/// A row is `inputs` equal slices, and the result `outputs` such. Result `o` is the sum of each slice `i` times
/// factor number `first + i * outputs + o`, or times one if there are no factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blend {
    pub inputs: u32,
    pub outputs: u32,
    pub first: u32,
}

/// The factors of manifold-constrained hyper-connections (mHC). A row of logits has up to three parts, each of
/// which is multiplied by its one scale and then gets the biases.
///
/// | Part | Columns | Becomes |
/// |---|---|---|
/// | What a block reads | `streams` | `sigmoid + epsilon` |
/// | What it writes | `streams` | `2 * sigmoid` |
/// | From each stream to each | `streams²` | Each source's softmax plus `epsilon`, then balanced |
///
/// To balance is Sinkhorn's method: divide by each target's sum, and `iterations - 1` more times by each source's
/// and each target's. Every such sum has `epsilon` added.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamFactors {
    pub streams: u32,
    pub iterations: u32,
    pub epsilon: f32,
}

/// For each `n` from 2, the latest `n` tokens hash to the exclusive or of `id * multiplier` in 64 bits, with the
/// first multiplier on the token's own. An earlier token counts as `end_token` if it lies before the sequence,
/// or before an earlier one that is that token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NgramHash {
    pub multipliers: Vec<u64>,
    /// Each `n` has an equal run of heads. A head's row is `first + hash % count`.
    pub firsts: Vec<u32>,
    pub counts: Vec<u32>,
    pub end_token: u32,
}

/// An integer passes between operations as two digits of this base, the lower first. Half floats hold those of
/// any token exactly, and floats those of any row.
pub const DIGIT_BASE: u32 = 2048;

impl Selection {
    /// The most positions that a token chooses.
    pub fn most(self) -> u32 {
        if self.whole_blocks { (self.count + 1) * self.stride - 1 } else { self.count }
    }
}

impl NgramHash {
    /// How many tokens a head hashes.
    pub fn length_of(&self, head: usize) -> usize {
        2 + head / (self.counts.len() / (self.multipliers.len() - 1))
    }
}
