//! Prefetches that a CPU kernel spreads over its work. In a burst they would stall the core for as
//! long as the loads that they replace.

use std::ops::Range;

use crate::lang::*;

/// Ranges of memory that are fetched side by side, each with its size.
pub(crate) struct Lookahead(Vec<(Ptr, u32)>);

impl Lookahead {
    pub fn new(ranges: impl Iterator<Item = (Ptr, u32)>) -> Self {
        Self(ranges.collect())
    }

    /// The same share of each range.
    pub fn part(&self, share: Range<f32>) -> Self {
        Self::new(self.0.iter().map(|&(start, bytes)| {
            let [first, end] = [share.start, share.end].map(|share| (share * bytes as f32) as u32);
            (start.plus(first), end - first)
        }))
    }

    /// Fetches one of `steps` equal pieces.
    pub fn step(&self, index: Val, steps: u32) {
        for &(start, bytes) in self.0.iter().filter(|&&(_, bytes)| bytes > 0) {
            let piece = bytes.div_ceil(steps);
            let start = start.at(index, piece);
            (0..piece).step_by(LINE_BYTES as usize).for_each(|line| start.plus(line).prefetch());
        }
    }
}
