//! Packs buffers by their lifetimes.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use super::{ALIGNMENT, Arena, Trace};

/// Rounds of first fit from each starting order.
const MOST_ROUNDS: usize = 16;

/// The best arena of several rounds of first fit, or the first within 1% of the live peak.
///
/// The rounds start with the largest buffers, then over again with the longest-lived and with the
/// earliest. A buffer that ends above the live peak came too late for a gap that would have held
/// it, so it goes first in the next round.
pub fn plan(trace: &Trace) -> Arena {
    let packing = Packing::new(trace);
    let (sizes, lifetimes) = (&packing.sizes, &packing.lifetimes);
    let earliest: Vec<usize> = (0..sizes.len()).collect();
    let (mut largest, mut longest) = (earliest.clone(), earliest.clone());
    largest.sort_by_key(|&buffer| Reverse(sizes[buffer]));
    longest.sort_by_key(|&buffer| Reverse(lifetimes[buffer].end() - lifetimes[buffer].start()));

    let mut best = Arena { offsets: Vec::new(), bytes: u64::MAX, live_peak: packing.live_peak };
    for mut order in [largest, longest, earliest] {
        for _ in 0..MOST_ROUNDS {
            let arena = packing.first_fit(&order);
            if arena.bytes <= arena.live_peak + arena.live_peak / 100 {
                return arena;
            }
            order.sort_by_key(|&buffer| arena.offsets[buffer] + sizes[buffer] <= arena.live_peak);
            if arena.bytes < best.bytes {
                best = arena;
            }
        }
    }
    best
}

/// Time counts launches through the body and one run of the head, and one more for the results.
struct Packing {
    sizes: Vec<u64>,
    lifetimes: Vec<RangeInclusive<usize>>,
    end: usize,
    live_peak: u64,
}

impl Packing {
    fn new(trace: &Trace) -> Self {
        let sizes: Vec<u64> = trace.sizes.iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT)).collect();
        let (head_start, end) = (trace.body.len(), trace.body.len() + trace.head.len());
        let mut lifetimes = vec![0..=0; sizes.len()];
        for (time, access) in trace.body.iter().chain(&trace.head).enumerate() {
            for &buffer in &access.writes {
                lifetimes[buffer] = time..=time;
            }
            for &buffer in &access.reads {
                let start = *lifetimes[buffer].start();
                let is_read_by_every_head = start < head_start && time >= head_start;
                lifetimes[buffer] = start..=if is_read_by_every_head { end } else { time };
            }
        }
        for &buffer in &trace.results {
            lifetimes[buffer] = *lifetimes[buffer].start()..=end;
        }

        let mut live = vec![0; end + 1];
        for (lifetime, size) in lifetimes.iter().zip(&sizes) {
            live[lifetime.clone()].iter_mut().for_each(|bytes| *bytes += size);
        }
        Self { sizes, lifetimes, end, live_peak: live.into_iter().max().unwrap_or(0) }
    }

    /// Puts each buffer in turn at the lowest offset that is free throughout its lifetime.
    fn first_fit(&self, order: &[usize]) -> Arena {
        let mut arena = Arena { offsets: vec![0; order.len()], bytes: 0, live_peak: self.live_peak };
        let mut taken_at: Vec<Vec<(u64, u64)>> = vec![Vec::new(); self.end + 1];
        for &buffer in order {
            let (size, lifetime) = (self.sizes[buffer], &self.lifetimes[buffer]);
            let mut taken = taken_at[lifetime.clone()].concat();
            taken.sort_unstable();
            let mut offset = 0;
            for (start, end) in taken {
                if offset + size <= start {
                    break;
                }
                offset = offset.max(end);
            }
            taken_at[lifetime.clone()].iter_mut().for_each(|taken| taken.push((offset, offset + size)));
            arena.offsets[buffer] = offset;
            arena.bytes = arena.bytes.max(offset + size);
        }
        arena
    }
}
