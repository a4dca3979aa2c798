//! The GPUs of this machine, whatever their vendor.

use std::time::Instant;

use sinter_plan::DeviceKind;

use super::driver::{Driver, DriverResult};
use super::hip_musa::{Hip, HipMusa, Musa};
use super::{cuda, open_driver};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuVendor {
    Cuda,
    Rocm,
    Musa,
}

/// What a driver tells of a GPU without a context on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalGpu {
    /// Such as `CUDA0`.
    pub name: String,
    pub ordinal: u32,
    pub product: String,
    /// As `--target` spells it.
    pub target: String,
    /// The driver's version.
    pub driver: Option<String>,
    pub processors: Option<u32>,
    /// What its memory's clock and bus allow.
    pub peak_gbps: Option<f64>,
    /// Its memory is the host's.
    pub is_integrated: bool,
}

/// Gigabytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidths {
    /// Of filling the GPU's own memory.
    pub memory: f64,
    pub upload: f64,
    pub download: f64,
}

impl GpuVendor {
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Rocm, Self::Musa];

    /// As `--target` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Musa => "musa",
        }
    }

    pub fn is_installed(self) -> bool {
        match self {
            // SAFETY: this loads the system's driver library, and runs its initializers.
            Self::Cuda => unsafe { cudarc::driver::sys::is_culib_present() },
            Self::Rocm => Hip::new("").is_ok(),
            Self::Musa => Musa::new(0).is_ok(),
        }
    }

    /// Its GPUs in order, or why it has none. None of them gets a context.
    pub fn gpus(self) -> Result<Vec<LocalGpu>, String> {
        match self {
            Self::Cuda => cuda::list(),
            Self::Rocm => HipMusa::list(Hip::new("")?),
            Self::Musa => HipMusa::list(Musa::new(0)?),
        }
    }
}

impl LocalGpu {
    /// The target with the count of its multiprocessors, where that is known.
    pub fn exact_target(&self) -> String {
        self.processors.map_or_else(|| self.target.clone(), |count| format!("{}@{count}", self.target))
    }

    /// What is left once this process has a context on it, if the driver says. That takes some tenths of a second.
    pub fn free_bytes(&self) -> Result<Option<u64>, String> {
        self.open()?.free_bytes()
    }

    /// Takes 256 MiB of its memory for a moment.
    pub fn measure(&self) -> Result<Bandwidths, String> {
        const FILLED_BYTES: u64 = 256 << 20;
        const COPIED_BYTES: u64 = 32 << 20;
        let driver = &mut *self.open()?;
        let (device, host) = (driver.allocate(&[FILLED_BYTES])?[0], driver.allocate_pinned(COPIED_BYTES)?);
        Ok(Bandwidths {
            memory: gbps(driver, FILLED_BYTES, |driver| driver.zero(device, FILLED_BYTES))?,
            // SAFETY: the memory is pinned and long enough, and nothing else uses it until the driver frees it.
            upload: gbps(driver, COPIED_BYTES, |driver| unsafe {
                driver.upload(device, host, COPIED_BYTES)
            })?,
            // SAFETY: as above.
            download: gbps(driver, COPIED_BYTES, |driver| unsafe {
                driver.download(host, device, COPIED_BYTES)
            })?,
        })
    }

    fn open(&self) -> DriverResult<Box<dyn Driver>> {
        let ordinal = self.ordinal;
        let kind = match self.target.split_once(':') {
            Some(("rocm", id)) => DeviceKind::Rocm { ordinal, architecture: id.to_owned() },
            Some(("musa", chip)) => {
                DeviceKind::Musa { ordinal, capability: chip.trim_start_matches("mp_").parse().unwrap_or(0) }
            }
            _ => DeviceKind::Cuda { ordinal, capability: 0, exact: false },
        };
        open_driver(&kind, false)
    }
}

/// The best of a few trials.
fn gbps(
    driver: &mut dyn Driver,
    bytes: u64,
    queue: impl Fn(&mut dyn Driver) -> DriverResult,
) -> DriverResult<f64> {
    const TRIALS: u32 = 3;
    const REPEATS: u64 = 4;
    (0..TRIALS).try_fold(0.0, |best: f64, _| {
        driver.synchronize()?;
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| queue(driver))?;
        driver.synchronize()?;
        Ok(best.max((REPEATS * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9))
    })
}
