//! Finds the NVIDIA driver and its GPUs.

use std::ffi::{CStr, c_int};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::cuda;
use crate::gpu::LocalGpu;
use crate::gpu::driver::DriverResult;

/// The first that reads PTX 8.1.
const OLDEST_DRIVER: c_int = 12_010;

/// The local GPUs, at least one. It makes a context on none.
pub(in crate::gpu) fn list() -> DriverResult<Vec<LocalGpu>> {
    let system = initialize()?;
    let describe = |ordinal| {
        let gpu = Device::get(ordinal)?;
        Ok(LocalGpu {
            name: format!("CUDA{ordinal}"),
            ordinal,
            product: gpu.name()?,
            target: format!("cuda:sm_{}", gpu.capability()?),
            driver: Some(format!("CUDA {}", version_text(system.version))),
            processors: Some(gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?),
            // The clock that an integrated GPU reports is not that of its memory.
            peak_gbps: cuda_bandwidth(ordinal).filter(|_| !gpu.is_integrated()),
            is_integrated: gpu.is_integrated(),
        })
    };
    (0..system.gpus).map(describe).collect()
}

/// Whether a GPU is there, and runs code for a capability whose blocks have this much shared memory.
pub(in crate::gpu) fn runs(ordinal: u32, capability: u32, exact: bool, shared_bytes: u32) -> bool {
    initialize().and_then(|_| Device::get(ordinal)).is_ok_and(|gpu| {
        let most_bytes = gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
        gpu.capability().is_ok_and(|own| reads_code(own, capability, exact))
            && shared_bytes <= most_bytes.unwrap_or(u32::MAX)
    })
}

pub(super) fn reads_code(own: u32, capability: u32, exact: bool) -> bool {
    own == capability || own > capability && !exact
}

fn version_text(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The gigabytes a second that a GPU's memory clock and bus allow, if the driver gives them.
pub fn cuda_bandwidth(ordinal: u32) -> Option<f64> {
    let gpu = initialize().and_then(|_| Device::get(ordinal)).ok()?;
    let kilohertz = gpu.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).ok()?;
    let bits = gpu.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).ok()?;
    // Data moves on both edges of the clock.
    Some(2.0 * f64::from(kilohertz) * f64::from(bits) / 8e6).filter(|&rate| rate > 0.0)
}

pub(super) struct System {
    /// 12030 for CUDA 12.3.
    pub version: c_int,
    pub gpus: u32,
}

/// Comes before any other call of the driver: the bindings panic on a missing library or symbol.
pub(super) fn initialize() -> DriverResult<System> {
    // SAFETY: this loads the system's driver library, and runs its initializers.
    if !unsafe { sys::is_culib_present() } {
        return Err("the NVIDIA driver (libcuda.so.1) is not installed, or not on the library path".into());
    }
    let (mut version, mut gpus) = (0, 0);
    // SAFETY: each pointer is to a live integer, and the version may be read even if `cuInit` fails.
    unsafe {
        // The bindings try `libcuda.so` first, and the toolkit has a stub of that name for linking.
        let started = sys::cuInit(0);
        if started == sys::CUresult::CUDA_ERROR_STUB_LIBRARY {
            return Err("libcuda.so is the CUDA toolkit's stub; take `stubs` off the library path".into());
        }
        cuda!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            return Err(format!(
                "the NVIDIA driver is for CUDA {}, and {} (driver 530) or later is needed",
                version_text(version),
                version_text(OLDEST_DRIVER)
            ));
        }
        super::checked("cuInit", started)
            .map_err(|reason| format!("the NVIDIA driver does not start: {reason}"))?;
        cuda!(cuDeviceGetCount(&mut gpus))?;
    }
    if gpus == 0 {
        return Err("the NVIDIA driver finds no GPU".into());
    }
    Ok(System { version, gpus: gpus as u32 })
}

#[derive(Clone, Copy)]
pub(super) struct Device(sys::CUdevice);

impl Device {
    pub fn get(ordinal: u32) -> DriverResult<Self> {
        let mut device = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { cuda!(cuDeviceGet(&mut device, ordinal as c_int)) }?;
        Ok(Self(device))
    }

    pub fn name(self) -> DriverResult<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.0)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn capability(self) -> DriverResult<u32> {
        Ok(10 * self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1)
    }

    /// The most shared memory of a block that leaves half of a multiprocessor's to the cache.
    ///
    /// Launches overlap on a multiprocessor only if they divide its memory in the same way, so where that is
    /// ample all but the largest kernels ask for half. Elsewhere, half must still hold two blocks.
    pub fn most_bytes_in_half(self) -> u32 {
        const SYSTEM_BYTES: u32 = 1024;
        match self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR).unwrap_or(0) {
            bytes if bytes >= 200 << 10 => 80 << 10,
            bytes => (bytes / 4).saturating_sub(SYSTEM_BYTES),
        }
    }

    pub fn context(self) -> DriverResult<Context> {
        let mut handle = ptr::null_mut();
        // SAFETY: the device is the driver's, and the pointer is to a live handle.
        unsafe {
            // Spinning sees the end of a step soonest. Without it waits still work.
            sys::cuDevicePrimaryCtxSetFlags_v2(self.0, sys::CUctx_flags::CU_CTX_SCHED_SPIN as u32);
            cuda!(cuDevicePrimaryCtxRetain(&mut handle, self.0))?;
        }
        Ok(Context { gpu: self, handle })
    }

    fn attribute(self, attribute: sys::CUdevice_attribute) -> DriverResult<u32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }?;
        Ok(value as u32)
    }
}

/// A reference to a GPU's primary context, which logical devices on one GPU share.
pub(super) struct Context {
    pub gpu: Device,
    handle: sys::CUcontext,
}

impl Context {
    /// Makes it the calling thread's context. That costs nanoseconds, so every use starts with it.
    pub fn enter(&self) -> DriverResult {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxSetCurrent(self.handle)) }
    }

    /// For an integrated GPU, the driver counts the system's page cache as used, so the system is asked.
    pub fn free_bytes(&self) -> DriverResult<u64> {
        self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(self.gpu.is_integrated().then(crate::free_bytes).flatten().unwrap_or(free as u64))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this releases the one reference that `Device::context` took.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.gpu.0) };
    }
}
