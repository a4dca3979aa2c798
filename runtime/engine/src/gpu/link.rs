//! Brings the host's weights to a GPU during a step, on a queue of their own.

use std::time::{Duration, Instant};

use sinter_plan::offload::WeightGroup;

use super::Gpu;
use super::driver::{Event, Queue};
use crate::Result;

/// The pauses of the link around a repacking kernel.
const REPACK_SECONDS: f64 = 10e-6;

/// Enough to time the link.
const PROBE_BYTES: u64 = 32 << 20;

pub(crate) struct Link {
    /// The host's.
    weights: *const u8,
    staging: u64,
    /// Otherwise the driver stages each copy, on the calling thread.
    pub is_pinned: bool,
    /// In bytes a second, as measured at load.
    pub bandwidth: f64,
    /// When it should have sent all that is queued.
    busy_until: Instant,
    pub sent_bytes: u64,
}

impl Link {
    /// Times a copy from the weights to the staging, each given with its size.
    ///
    /// # Safety
    /// The weights must outlive the work of the GPU's queues, and hold every group that is sent.
    pub unsafe fn new(
        gpu: &mut Gpu,
        (weights, weights_bytes): (*const u8, u64),
        (staging, staging_bytes): (u64, u64),
        is_pinned: bool,
    ) -> Result<Self> {
        let (bytes, mut fastest) = (PROBE_BYTES.min(weights_bytes).min(staging_bytes).max(1), Duration::MAX);
        for _ in 0..3 {
            let start = Instant::now();
            gpu.on_weights_queue(|gpu| {
                gpu.call(|driver| {
                    // SAFETY: the caller's promise.
                    unsafe { driver.upload_weights(staging, weights, bytes) }.and(driver.synchronize())
                })
            })?;
            fastest = fastest.min(start.elapsed());
        }
        let bandwidth = bytes as f64 / fastest.as_secs_f64().max(1e-9);
        Ok(Self { weights, staging, is_pinned, bandwidth, busy_until: Instant::now(), sent_bytes: 0 })
    }

    /// For one member of a group.
    pub fn seconds(&self, group: &WeightGroup) -> f64 {
        group.host_bytes() as f64 / self.bandwidth
    }

    /// The seconds until it is free.
    pub fn backlog(&self) -> f64 {
        self.busy_until.saturating_duration_since(Instant::now()).as_secs_f64()
    }

    /// Counts it as busy for longer.
    pub fn occupy(&mut self, seconds: f64) {
        self.busy_until = self.busy_until.max(Instant::now()) + Duration::from_secs_f64(seconds);
    }

    /// Queues up to a wave of members, to lie back to back at `to`. That memory is written once the compute
    /// queue has reached `vacated`, and holds them when the queue of weights has reached `arrived`.
    pub fn send(
        &mut self,
        gpu: &mut Gpu,
        (group, members): (&WeightGroup, &[u32]),
        to: u64,
        (vacated, arrived): (Option<Event>, Option<Event>),
    ) -> Result<()> {
        assert!(members.len() <= group.wave as usize && members.iter().all(|&member| member < group.members));
        self.sent_bytes += members.len() as u64 * group.host_bytes();
        self.occupy(members.len() as f64 * self.seconds(group) + REPACK_SECONDS);
        gpu.on_weights_queue(|gpu| {
            let mut start = self.staging;
            for matrix in &group.matrices {
                let mut place = start;
                for run in members.chunk_by(|before, after| before + 1 == *after) {
                    let from = self
                        .weights
                        .wrapping_add((matrix.offset + u64::from(run[0]) * matrix.bytes) as usize);
                    let bytes = run.len() as u64 * matrix.bytes;
                    // SAFETY: the promise of `new`.
                    gpu.call(|driver| unsafe { driver.upload_weights(place, from, bytes) })?;
                    place += bytes;
                }
                start += u64::from(group.wave) * matrix.bytes;
            }
            vacated.into_iter().try_for_each(|event| gpu.follow(event))?;
            gpu.launch(
                group.repack_kernel,
                [group.blocks, members.len() as u32],
                &[self.staging, to],
                false,
            )?;
            arrived.into_iter().try_for_each(|event| gpu.record(event))
        })
    }
}

impl Gpu {
    /// The error is the driver's reason.
    ///
    /// # Safety
    /// The range must stay mapped until [`release_weights`](Self::release_weights).
    pub unsafe fn pin(&mut self, start: *mut u8, bytes: u64, is_writable: bool) -> Result<(), String> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.pin(start, bytes, is_writable) }
    }

    pub fn await_weights(&mut self) -> Result<()> {
        self.on_weights_queue(|gpu| gpu.call(|driver| driver.synchronize()))
    }

    /// No GPU may still be reading them.
    pub fn release_weights(&mut self) {
        self.driver.unpin();
    }

    pub fn create_event(&mut self) -> Result<Event> {
        self.call(|driver| driver.create_event(false))
    }

    pub fn record(&mut self, event: Event) -> Result<()> {
        self.call(|driver| driver.record(event))
    }

    pub fn follow(&mut self, event: Event) -> Result<()> {
        self.call(|driver| driver.follow(event))
    }

    pub fn on_weights_queue(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.call(|driver| driver.use_queue(Queue::Weights))?;
        let queued = work(self);
        queued.and(self.call(|driver| driver.use_queue(Queue::Compute)))
    }
}
