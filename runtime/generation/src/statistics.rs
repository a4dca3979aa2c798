//! Counts of a scheduler's work, for other threads to read.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sinter_runtime::OffloadCounts;

#[derive(Clone, Default)]
pub struct Statistics(Arc<Mutex<Counts>>);

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub slots: u32,
    /// Sequences that have their pages, and those that wait for a slot or for pages.
    pub running: usize,
    pub waiting: usize,
    pub cancelled: u64,
    /// Times that a sequence gave up its pages.
    pub preemptions: u64,
    /// Tokens that were prefilled, again after a preemption included.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Images, or tiles of them, that went through the encoder.
    pub encoded_images: u64,
    pub generated_tokens: u64,
    /// Those of them whose logits never left the GPU.
    pub device_tokens: u64,
    /// Guesses that were verified, and those of them that became generated tokens.
    pub drafts: u64,
    pub accepted_drafts: u64,
    pub offload: OffloadCounts,
    pub steps: u64,
    pub step_time: Duration,
    pub pages: usize,
    pub held_pages: usize,
    pub idle_pages: usize,
    pub first_token: Histogram,
}

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// For each of [`BOUNDS`](Self::BOUNDS), the times up to it.
    pub at_most: [u64; Self::BOUNDS.len()],
    pub count: u64,
    pub seconds: f64,
}

impl Statistics {
    pub fn read(&self) -> Counts {
        self.lock().clone()
    }

    /// For a step that no scheduler ran, and that only prefills.
    pub fn count_step(&self, tokens: usize, time: Duration) {
        let mut counts = self.lock();
        counts.steps += 1;
        counts.prompt_tokens += tokens as u64;
        counts.step_time += time;
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Histogram {
    /// In seconds.
    pub const BOUNDS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

    pub(crate) fn record(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        for (count, bound) in self.at_most.iter_mut().zip(Self::BOUNDS) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.seconds += seconds;
    }
}
