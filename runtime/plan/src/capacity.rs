//! How much a plan holds at once.

use serde::{Deserialize, Serialize};

/// Positions in one page of a KV cache. Attention reduces a page at a time.
pub const PAGE_POSITIONS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Most tokens in one sequence.
    pub context: u32,
    /// Most sequences at once.
    pub sequences: u32,
    /// Most tokens in one step: the largest batch size.
    pub step_tokens: u32,
}

/// All that sizes a plan's memory. [`Limits`] is public and exhaustive, so later limits go here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capacity {
    pub limits: Limits,
    /// The KV pool, which all sequences share.
    pub kv_pages: u32,
    /// Most rows that one run of a program's head yields.
    pub outputs: u32,
    /// Most drafts at the end of a sequence. Recurrent state can be taken back by as many positions.
    pub drafts: u32,
    /// A step gives each token three positions for its rope, which differ within an image.
    pub has_axes: bool,
}

impl Capacity {
    /// A whole context and one output for each sequence.
    pub fn of(limits: Limits) -> Self {
        let kv_pages = limits.context.div_ceil(PAGE_POSITIONS).saturating_mul(limits.sequences);
        Self { limits, kv_pages, outputs: limits.sequences, drafts: 0, has_axes: false }
    }

    /// What a run needs of this capacity under lower limits.
    pub fn within(self, limits: Limits) -> Self {
        let outputs = u64::from(self.outputs) * u64::from(limits.sequences);
        let with_drafts = limits.sequences.saturating_mul(self.drafts.saturating_add(1)).min(self.outputs);
        Self {
            limits,
            kv_pages: self.kv_pages.min(Self::of(limits).kv_pages),
            outputs: with_drafts.max(outputs.div_ceil(self.limits.sequences.into()) as u32),
            ..self
        }
    }

    pub fn kv_tokens(self) -> u32 {
        self.kv_pages.saturating_mul(PAGE_POSITIONS)
    }
}
