//! The simulated GPU behind the driver interface.
//!
//! Work in the compute queue ends before each call returns. Work in the queue of weights runs as late as
//! it may, so that a missing wait gives wrong results.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use sinter_plan::Kernel;
use sinter_sim::{Device, Launch, Module, Options};

use super::driver::{Driver, DriverResult, Event, Queue};

pub(super) struct Simulated {
    device: Device,
    module: Option<Module>,
    kernels: Vec<Kernel>,
    pinned: Vec<MmapMut>,
    events: Vec<Instant>,
    queue: Queue,
    deferred: VecDeque<Deferred>,
}

enum Deferred {
    Upload { to: u64, from: *const u8, bytes: u64 },
    Launch { kernel: u32, grid: [u32; 2], arguments: Vec<u64> },
    Record(Event),
}

impl Simulated {
    pub fn open(subgroup: u32, strict: bool) -> DriverResult<Self> {
        let device = Device::new(Options { subgroup, strict }).map_err(text)?;
        let (kernels, pinned, events, queue, deferred) = Default::default();
        Ok(Self { device, module: None, kernels, pinned, events, queue, deferred })
    }

    /// Runs the first `count` entries of the queue of weights.
    fn catch_up(&mut self, count: usize) -> DriverResult {
        let queue = std::mem::take(&mut self.queue);
        let due: Vec<Deferred> = self.deferred.drain(..count).collect();
        let done = due.into_iter().try_for_each(|work| match work {
            // SAFETY: the promise of the call that queued it.
            Deferred::Upload { to, from, bytes } => unsafe { self.upload(to, from, bytes) },
            Deferred::Launch { kernel, grid, arguments } => self.launch(kernel, grid, &arguments, false),
            Deferred::Record(event) => self.record(event),
        });
        self.queue = queue;
        done
    }

    fn defer(&mut self, work: Deferred) -> DriverResult {
        self.deferred.push_back(work);
        Ok(())
    }
}

impl Driver for Simulated {
    fn free_bytes(&mut self) -> DriverResult<Option<u64>> {
        Ok(None)
    }

    /// Separate allocations let the simulator catch an access that leaves its region.
    fn allocate(&mut self, sizes: &[u64]) -> DriverResult<Vec<u64>> {
        sizes.iter().map(|&bytes| self.device.allocate(bytes).map_err(text)).collect()
    }

    fn free(&mut self, address: u64) -> DriverResult {
        self.device.free(address).map_err(text)
    }

    fn allocate_pinned(&mut self, bytes: u64) -> DriverResult<*mut u8> {
        let mut memory = MmapMut::map_anon(bytes as usize).map_err(text)?;
        let start = memory.as_mut_ptr();
        self.pinned.push(memory);
        Ok(start)
    }

    unsafe fn free_pinned(&mut self, memory: *mut u8) -> DriverResult {
        self.pinned.retain(|pinned| pinned.as_ptr() != memory);
        Ok(())
    }

    fn load(&mut self, code: &[u8], kernels: &[Kernel]) -> DriverResult {
        self.module = Some(self.device.load(code).map_err(text)?);
        self.kernels = kernels.to_vec();
        Ok(())
    }

    fn zero(&mut self, address: u64, bytes: u64) -> DriverResult {
        self.device.zero(address, bytes).map_err(text)
    }

    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult {
        if self.queue == Queue::Weights {
            return self.defer(Deferred::Upload { to, from, bytes });
        }
        // SAFETY: the caller's promise.
        self.device.upload(to, unsafe { std::slice::from_raw_parts(from, bytes as usize) }).map_err(text)
    }

    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        let to = unsafe { std::slice::from_raw_parts_mut(to, bytes as usize) };
        self.device.download(from, to).map_err(text)
    }

    fn launch(&mut self, kernel: u32, grid: [u32; 2], arguments: &[u64], _early: bool) -> DriverResult {
        if self.queue == Queue::Weights {
            return self.defer(Deferred::Launch { kernel, grid, arguments: arguments.to_vec() });
        }
        let module = self.module.ok_or("no code is loaded")?;
        let Kernel { entry, threads, local_bytes, .. } = self.kernels[kernel as usize];
        let launch = Launch { module, entry, grid, threads, local_bytes, arguments };
        // SAFETY: the code and the entry are the plan's, and its processor features were checked.
        unsafe { self.device.launch(&launch) }.map_err(text)
    }

    fn synchronize(&mut self) -> DriverResult {
        self.catch_up(if self.queue == Queue::Weights { self.deferred.len() } else { 0 })
    }

    fn create_event(&mut self, _timed: bool) -> DriverResult<Event> {
        self.events.push(Instant::now());
        Ok(Event(self.events.len() - 1))
    }

    fn record(&mut self, event: Event) -> DriverResult {
        if self.queue == Queue::Weights {
            return self.defer(Deferred::Record(event));
        }
        self.events[event.0] = Instant::now();
        Ok(())
    }

    fn await_event(&mut self, event: Event) -> DriverResult {
        let last =
            self.deferred.iter().rposition(|work| matches!(work, Deferred::Record(own) if *own == event));
        self.catch_up(last.map_or(0, |index| index + 1))
    }

    fn use_queue(&mut self, queue: Queue) -> DriverResult {
        self.queue = queue;
        Ok(())
    }

    fn follow(&mut self, event: Event) -> DriverResult {
        self.await_event(event)
    }

    fn elapsed(&mut self, start: Event, end: Event) -> DriverResult<Duration> {
        Ok(self.events[end.0] - self.events[start.0])
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
