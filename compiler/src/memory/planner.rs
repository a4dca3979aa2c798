//! Packs buffers by their lifetimes.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use super::{ALIGNMENT, Arena, Trace};

/// The best arena of several rounds of first fit, starting with the largest buffers.
///
/// A buffer that ends above the live peak came too late for a gap that would have held it, so it
/// goes first in the next round.
pub fn plan(trace: &Trace) -> Arena {
    const MOST_ROUNDS: usize = 32;
    let packing = Packing::new(trace);
    let mut order: Vec<usize> = (0..trace.sizes.len()).collect();
    order.sort_by_key(|&buffer| Reverse(packing.sizes[buffer]));

    let mut best = packing.first_fit(&order);
    let mut offsets = best.offsets.clone();
    for _ in 1..MOST_ROUNDS {
        if best.bytes <= best.live_peak + best.live_peak / 100 {
            break;
        }
        order.sort_by_key(|&buffer| offsets[buffer] + packing.sizes[buffer] <= best.live_peak);
        let arena = packing.first_fit(&order);
        offsets.clone_from(&arena.offsets);
        if arena.bytes < best.bytes {
            best = arena;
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
