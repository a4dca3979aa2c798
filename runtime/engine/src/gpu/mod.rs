//! GPUs as devices, whatever their vendor.

mod choice;
mod cuda;
mod driver;
mod hip_musa;
mod link;
mod local;
mod segment;
mod self_test;
mod simulated;
mod weights;

use sinter_plan::{Address, DeviceKind, Launch, Manifest, PlanFile, Region};

pub use cuda::cuda_bandwidth;
pub use hip_musa::finish_musa_code;
pub(crate) use link::Link;
pub use local::{Bandwidths, GpuVendor, LocalGpu};
pub(crate) use segment::{Length, Operation, Segment};

use self::cuda::Cuda;
pub(crate) use self::driver::Event;
use self::driver::{Driver, DriverResult, Graphs};
use self::hip_musa::{Hip, HipMusa, Musa};
use self::simulated::Simulated;
use crate::loading::{Loading, SLACK_BYTES, total_bytes};
use crate::{Error, Options, Result};

const BOUNCE_BYTES: usize = 1 << 20;

pub(crate) struct Gpu {
    driver: Box<dyn Driver>,
    /// Its place in the plan's devices.
    index: usize,
    name: String,
    kernels: Vec<sinter_plan::Kernel>,
    /// The address of each region, at [`Region::index`].
    regions: Vec<u64>,
    /// Pinned memory through which [`read`](Self::read) and [`write`](Self::write) pass.
    bounce: *mut u8,
    /// Marks the end of the latest work that uses host memory which other devices use too.
    fence: Event,
    fence_is_set: bool,
    /// Events for profiles, made when first needed.
    stamps: Vec<Event>,
}

impl Gpu {
    /// Checks the driver and the GPU, and takes no memory.
    pub fn open(manifest: &Manifest, index: usize, options: &Options) -> Result<Self> {
        let device = &manifest.devices[index];
        let unsupported = |reason| {
            Error::Unsupported(format!("this plan needs {} as {}, but {reason}", device.target, device.name))
        };
        let kind = options.device_kind(&manifest.devices, index)?;
        let mut driver = open_driver(&kind, options.strict_simulation).map_err(unsupported)?;
        Ok(Self {
            fence: driver.create_event(false).map_err(unsupported)?,
            driver,
            index,
            name: device.name.clone(),
            kernels: device.kernels.clone(),
            regions: Vec::new(),
            bounce: std::ptr::null_mut(),
            fence_is_set: false,
            stamps: Vec::new(),
        })
    }

    /// Takes every region, after checking that they fit beside the staging for weights.
    /// The host will take `host_bytes`.
    pub fn allocate(&mut self, loading: &Loading, host_bytes: u64) -> Result<()> {
        let manifest = loading.plan.manifest();
        let device = &manifest.devices[self.index];
        let mut sizes = vec![0; Region::Cache(0).index()];
        sizes[Region::Weights.index()] = device.weights_bytes;
        sizes[Region::Scratch.index()] = device.scratch_bytes;
        sizes[Region::Step.index()] = 4 * u64::from(manifest.step_words());
        sizes[Region::Counters.index()] = device.counters_bytes;
        sizes.extend(loading.cache_bytes(device));
        sizes.iter_mut().for_each(|size| *size = size.saturating_add(SLACK_BYTES));

        let staging = weights::device_staging_bytes(&loading.steps(self.index));
        let shared = if self.driver.shares_host_memory() { host_bytes } else { 0 };
        let needed = total_bytes(sizes.iter().copied().chain([staging, shared]));
        let free = self.call(|driver| driver.free_bytes())?.unwrap_or(1 << 56);
        if needed > free {
            let cache = total_bytes(loading.cache_bytes(device));
            return Err(Error::Memory { device: self.name.clone(), needed, free, cache });
        }
        self.bounce = self.allocate_pinned(BOUNCE_BYTES as u64)?;
        self.check_copies()?;
        self.regions = self.call(|driver| driver.allocate(&sizes))?;
        for (index, &bytes) in sizes.iter().enumerate().filter(|&(index, _)| index != Region::Scratch.index())
        {
            let address = self.regions[index];
            self.call(|driver| driver.zero(address, bytes))?;
        }
        Ok(())
    }

    pub fn allocate_pinned(&mut self, bytes: u64) -> Result<*mut u8> {
        self.call(|driver| driver.allocate_pinned(bytes))
    }

    pub fn load_code(&mut self, plan: &PlanFile) -> Result<()> {
        let device = &plan.manifest().devices[self.index];
        match &device.code {
            Some(code) if !device.kernels.is_empty() => {
                self.call(|driver| driver.load(plan.bytes(code), &device.kernels))
            }
            _ => Ok(()),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self, address: Address) -> u64 {
        self.regions[address.region.index()] + address.offset
    }

    /// Returns when the bytes have arrived.
    pub fn read(&mut self, from: Address, to: &mut [u8]) -> Result<()> {
        let (start, bounce) = (self.address(from), self.bounce);
        for (from, to) in (start..).step_by(BOUNCE_BYTES).zip(to.chunks_mut(BOUNCE_BYTES)) {
            // SAFETY: the buffer holds a chunk, and is read once the queue is idle.
            unsafe {
                self.call(|driver| driver.download(bounce, from, to.len() as u64))?;
                self.synchronize()?;
                bounce.copy_to_nonoverlapping(to.as_mut_ptr(), to.len());
            }
        }
        Ok(())
    }

    /// Returns when the bytes have arrived.
    pub fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        let (start, bounce) = (self.address(to), self.bounce);
        for (to, from) in (start..).step_by(BOUNCE_BYTES).zip(from.chunks(BOUNCE_BYTES)) {
            // SAFETY: the buffer holds a chunk, and is not touched again before the queue is idle.
            unsafe {
                bounce.copy_from_nonoverlapping(from.as_ptr(), from.len());
                self.call(|driver| driver.upload(to, bounce, from.len() as u64))?;
            }
            self.synchronize()?;
        }
        Ok(())
    }

    /// # Safety
    /// The host's range must be pinned, and stay valid and unchanged until the GPU is idle.
    pub unsafe fn queue_upload(&mut self, to: Address, from: *const u8, bytes: u64) -> Result<()> {
        let to = self.address(to);
        // SAFETY: the caller's promise.
        self.call(|driver| unsafe { driver.upload(to, from, bytes) })
    }

    /// # Safety
    /// The host's range must be pinned, and stay valid and unused until the GPU is idle.
    pub unsafe fn queue_download(&mut self, to: *mut u8, from: Address, bytes: u64) -> Result<()> {
        let from = self.address(from);
        // SAFETY: the caller's promise.
        self.call(|driver| unsafe { driver.download(to, from, bytes) })
    }

    pub fn queue_zeros(&mut self, to: u64, bytes: u64) -> Result<()> {
        self.call(|driver| driver.zero(to, bytes))
    }

    pub fn set_fence(&mut self) -> Result<()> {
        let fence = self.fence;
        self.fence_is_set = true;
        self.call(|driver| driver.record(fence))
    }

    pub fn await_fence(&mut self) -> Result<()> {
        let fence = self.fence;
        if std::mem::take(&mut self.fence_is_set) {
            self.call(|driver| driver.await_event(fence))
        } else {
            Ok(())
        }
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.fence_is_set = false;
        self.call(|driver| driver.synchronize())
    }

    /// Returns when the launch has ended. A fault in it is reported with the kernel's name.
    pub fn run_alone(&mut self, launch: &Launch, grid: [u32; 2]) -> Result<()> {
        let arguments: Vec<u64> = launch.arguments.iter().map(|&address| self.address(address)).collect();
        self.launch(launch.kernel, grid, &arguments, false)?;
        let ended = self.driver.synchronize();
        ended.map_err(|reason| {
            self.error(format!("kernel {}: {reason}", self.kernels[launch.kernel as usize].name))
        })
    }

    fn launch(&mut self, kernel: u32, grid: [u32; 2], arguments: &[u64], after_launch: bool) -> Result<()> {
        let described = &self.kernels[kernel as usize];
        let launched = self.driver.launch(kernel, grid, arguments, after_launch && described.starts_early);
        launched.map_err(|reason| {
            self.error(format!("kernel {}, {} by {} blocks: {reason}", described.name, grid[0], grid[1]))
        })
    }

    /// Sends a pattern to the device and back, since a faulty bus or IOMMU corrupts copies silently.
    fn check_copies(&mut self) -> Result<()> {
        const BYTES: usize = 64 << 10;
        let pattern = |index: usize| (index % 251) as u8 + 1;
        let host = self.bounce;
        let intact = self.call(|driver| {
            let device = driver.allocate(&[BYTES as u64])?[0];
            // SAFETY: each copy has its own range of the buffer, which is read once the queue is idle.
            unsafe {
                (0..BYTES).for_each(|index| host.add(index).write(pattern(index)));
                driver.upload(device, host, BYTES as u64)?;
                driver.download(host.add(BYTES), device, BYTES as u64)?;
                driver.synchronize()?;
                let intact = (0..BYTES).all(|index| host.add(BYTES + index).read() == pattern(index));
                driver.free(device).map(|()| intact)
            }
        })?;
        if intact {
            Ok(())
        } else {
            Err(self.error("a test pattern came back changed from the device's memory".into()))
        }
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Driver) -> DriverResult<T>) -> Result<T> {
        call(&mut *self.driver).map_err(|message| self.error(message))
    }

    fn call_graphs<T>(&mut self, call: impl FnOnce(&mut dyn Graphs) -> DriverResult<T>) -> Result<T> {
        self.call(|driver| call(driver.graphs().ok_or("the driver has no graphs")?))
    }

    fn error(&self, message: String) -> Error {
        Error::Driver { device: self.name.clone(), message }
    }
}

/// The error completes "this plan needs ..., but".
fn open_driver(kind: &DeviceKind, strict_simulation: bool) -> DriverResult<Box<dyn Driver>> {
    Ok(match *kind {
        DeviceKind::Cuda { ordinal, capability, exact } => Box::new(Cuda::open(ordinal, capability, exact)?),
        DeviceKind::Rocm { ordinal, ref architecture } => {
            Box::new(HipMusa::open(Hip::new(architecture)?, ordinal)?)
        }
        DeviceKind::Musa { ordinal, capability } => Box::new(HipMusa::open(Musa::new(capability)?, ordinal)?),
        DeviceKind::Simulated { subgroup, .. } => Box::new(Simulated::open(subgroup, strict_simulation)?),
        DeviceKind::Cpu(_) => unreachable!("a checked manifest has a CPU only as its first device"),
    })
}
