//! The CPU as a device: its memory, code and threads.

mod backoff;
mod call;
mod mapping;
mod pool;
mod weights;

use std::time::Duration;

use sinter_plan::{Address, Command, Kernel, Region, abi};

use self::call::CallSizes;
use self::mapping::Mapping;
use self::pool::Pool;
use self::weights::Weights;
use crate::gpu::Gpu;
use crate::loading::{Loading, SLACK_BYTES, total_bytes};
use crate::self_test::test_host;
use crate::system::free_bytes;
use crate::{Error, Executable, Result};

pub(crate) struct Host {
    /// Dropped first: a late thread may still be in the code.
    pool: Pool,
    code: Executable,
    regions: Vec<*mut u8>,
    weights: Weights,
    _state: Mapping,
}

impl Host {
    /// Gives the bytes that it needs. Mapped weights are left out: the system can drop and reread them.
    pub fn check_memory(loading: &Loading) -> Result<u64> {
        let device = &loading.plan.manifest().devices[0];
        let cache = total_bytes(loading.cache_bytes(device));
        let needed = total_bytes([
            weights::private_bytes(loading),
            device.scratch_bytes,
            device.counters_bytes,
            cache,
        ]);
        let free = free_bytes().unwrap_or(1 << 56);
        if needed > free {
            return Err(Error::Memory { device: device.name.clone(), needed, free, cache });
        }
        Ok(needed)
    }

    /// The plan's host code, once it has passed its self-test.
    pub fn load_code(loading: &Loading) -> Result<Executable> {
        let device = &loading.plan.manifest().devices[0];
        let code = Executable::new(device.code.as_ref().map_or(&[], |code| loading.plan.bytes(code)))
            .map_err(Error::system("map the plan's code as executable"))?;
        test_host(device, &code).map(|()| code)
    }

    /// `pinned_scratch` stands in for the scratch region, and must outlive every call of `run`. The
    /// weights are pinned for `readers`, which must release them before the host is dropped.
    pub fn load(
        loading: &Loading,
        pinned_scratch: Option<*mut u8>,
        readers: &mut [&mut Gpu],
    ) -> Result<Self> {
        let manifest = loading.plan.manifest();
        let device = &manifest.devices[0];
        let code = Self::load_code(loading)?;

        // One mapping for all writable regions, so that they share huge pages.
        let scratch_bytes = if pinned_scratch.is_some() { 0 } else { device.scratch_bytes };
        let sizes = [(Region::Scratch, scratch_bytes), (Region::Counters, device.counters_bytes)];
        let mut offsets = Vec::new();
        let mut end = 0;
        for (region, bytes) in
            sizes.into_iter().chain((0..).map(Region::Cache).zip(loading.cache_bytes(device)))
        {
            offsets.push((region, end as usize));
            end += bytes.next_multiple_of(SLACK_BYTES) + SLACK_BYTES;
        }
        let state =
            Mapping::zeroed(end).map_err(Error::system("allocate the host's scratch and KV caches"))?;
        loading.in_parallel(state.parts(), |(), part| {
            state.populate(part).map_err(Error::system("fill host memory"))
        })?;
        let weights = weights::load(loading, &code, readers)?;

        let mut regions = vec![std::ptr::null_mut(); Region::Cache(device.caches.len() as u32).index()];
        regions[Region::Weights.index()] = weights.start();
        for (region, offset) in offsets {
            regions[region.index()] = state.start().wrapping_add(offset);
        }
        if let Some(scratch) = pinned_scratch {
            regions[Region::Scratch.index()] = scratch;
        }

        let launches = manifest.commands().filter_map(|command| match command {
            Command::Host { launches, .. } => Some(launches.len()),
            _ => None,
        });
        let launches = launches.max();
        let sizes = CallSizes {
            threads: if launches.is_some() { loading.threads } else { 1 },
            launches: launches.unwrap_or(0),
            step_words: manifest.step_words() as usize,
        };
        let local_bytes = device.kernels.iter().map(|kernel| kernel.local_bytes).max().unwrap_or(0);
        let pool = Pool::new(sizes, local_bytes, &regions, &loading.arrangement)
            .map_err(Error::system("start the worker threads"))?;
        Ok(Self { pool, code, regions, weights, _state: state })
    }

    /// Fails if mapped weights have changed with their file. No result may be used before this has passed.
    pub fn check_weights(&mut self) -> Result<()> {
        self.weights.check()
    }

    /// Why the weights are not pinned, though a GPU reads them.
    pub fn pin_refusal(&self) -> Option<&str> {
        self.weights.pin_refusal.as_deref()
    }

    pub fn threads(&self) -> u32 {
        self.pool.threads()
    }

    pub fn region(&self, region: Region) -> *mut u8 {
        self.regions[region.index()]
    }

    pub fn program(&self, entry: u64) -> abi::Program {
        self.code.program(entry)
    }

    /// Runs every block of one launch on the calling thread.
    ///
    /// # Safety
    /// The kernel must be one of the plan's, and sound to run with this grid, arguments and step.
    pub unsafe fn run_alone(
        &mut self,
        kernel: &Kernel,
        grid: [u32; 2],
        arguments: &[Address],
        step: &[u32],
    ) -> Result<()> {
        let allocate = |bytes| Mapping::zeroed(bytes).map_err(Error::system("allocate memory for a launch"));
        let (local, inputs) = (allocate(kernel.local_bytes.into())?, allocate(size_of_val(step) as u64)?);
        // SAFETY: the mapping is as long as the step.
        unsafe { inputs.start().cast::<u32>().copy_from(step.as_ptr(), step.len()) };
        let start = |region| if region == Region::Step { inputs.start() } else { self.region(region) };
        let arguments: Vec<_> = arguments
            .iter()
            .map(|address| start(address.region).wrapping_add(address.offset as usize))
            .collect();
        for block in 0..grid[0] * grid[1] {
            let (x, y) = (block % grid[0], block / grid[0]);
            // SAFETY: the caller's promise.
            unsafe {
                self.code.kernel(kernel.entry)(arguments.as_ptr(), local.start(), x, y, (block == 0).into())
            };
        }
        Ok(())
    }

    /// Runs one of this host's programs. With `timed`, returns the time of each launch.
    pub fn run(&mut self, program: abi::Program, launches: usize, step: &[u32], timed: bool) -> &[Duration] {
        // SAFETY: the pool was sized for this plan's programs, the step's inputs were checked, and
        // the code and the regions outlive the pool.
        unsafe { self.pool.run(program, launches, step, timed) }
    }
}
