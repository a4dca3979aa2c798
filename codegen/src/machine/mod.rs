//! The machines that code can be compiled for, and what `--target` calls them.

pub(crate) mod amd;
pub(crate) mod arm;
pub(crate) mod moore_threads;
pub(crate) mod nvidia;
pub(crate) mod x86;

use std::fmt;

use sinter_kernels::{Gpu, Memory, Target};
use sinter_plan::{DeviceKind, HostCode};

use crate::{Error, Result};
use nvidia::Architecture;

const USUAL_MEMORY: Memory = Memory { streams: 1, spare_units: 0, staging_bytes: 160 << 10 };
const MOST_PROCESSORS: u32 = 1024;

/// One device's processor, and the code generator that serves it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    name: String,
    pub(crate) backend: Backend,
    /// A GPU's multiprocessors, in place of the typical count for its architecture.
    processors: Option<u32>,
}

/// Who lowers CPU kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuCodegen {
    /// LLVM where this build has it for the processor, and otherwise Cranelift.
    #[default]
    Auto,
    Cranelift,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Cranelift(HostCode),
    Simulated {
        host: HostCode,
        gpu: Gpu,
    },
    #[cfg(feature = "llvm")]
    Llvm(HostCode),
    #[cfg(feature = "llvm")]
    Cuda(Architecture),
    #[cfg(feature = "llvm")]
    Rocm(amd::Chip),
    #[cfg(feature = "llvm")]
    Musa(moore_threads::Chip),
    /// A Moore Threads GPU's kernels as PTX, to test them on an NVIDIA GPU.
    #[cfg(feature = "llvm")]
    MusaAsPtx(moore_threads::Chip),
}

impl Machine {
    /// Reads `cpu`, `cpu:NAME`, `cuda:sm_NN`, `rocm:gfxNNN`, `musa:mp_NN`, or `sim:` and any of those
    /// GPUs. `cuda:mp_NN` is a MUSA target's kernels as PTX. A GPU's name may end in `@` and its count of
    /// multiprocessors. A plain vendor such as `cuda` takes a driver to resolve, and is the caller's job.
    pub fn parse(spec: &str, codegen: CpuCodegen) -> Result<Self> {
        let refuse = |reason: String| Error::Target { target: spec.to_owned(), reason };
        let (name, processors) = split_processors(spec).map_err(refuse)?;
        let backend = match name.split_once(':').unwrap_or((name, "")) {
            ("cpu", "" | "native") => return Self::host(codegen),
            ("cpu", name) => Backend::for_cpu(named_cpu(name).map_err(refuse)?, codegen),
            #[cfg(feature = "llvm")]
            ("cuda", name) if name.starts_with("mp_") => {
                Backend::MusaAsPtx(moore_threads::Chip::parse(name).map_err(refuse)?)
            }
            #[cfg(feature = "llvm")]
            ("cuda", name) => Backend::Cuda(Architecture::parse(name).map_err(refuse)?),
            #[cfg(feature = "llvm")]
            ("rocm", name) => Backend::Rocm(amd::Chip::parse(name).map_err(refuse)?),
            #[cfg(feature = "llvm")]
            ("musa", name) => Backend::Musa(moore_threads::Chip::parse(name).map_err(refuse)?),
            #[cfg(not(feature = "llvm"))]
            ("cuda" | "rocm" | "musa", _) => {
                return Err(refuse("GPU code needs LLVM, and this build has none".into()));
            }
            ("sim", name) => {
                Backend::Simulated { gpu: simulated(name).map_err(refuse)?, host: simulation_host()? }
            }
            _ => {
                return Err(refuse(
                    "expected cpu, cpu:NAME, cuda:sm_NN, rocm:gfxNNN, musa:mp_NN or sim:GPU".into(),
                ));
            }
        };
        let typical = Self { name: name.to_owned(), backend, processors: None };
        let counted = Self { name: spec.to_owned(), processors, ..typical.clone() };
        Ok(if counted.target() == typical.target() { typical } else { counted })
    }

    /// This machine's processor, with every feature that kernels can use.
    pub fn host(codegen: CpuCodegen) -> Result<Self> {
        Ok(Self::with_features(detect()?, codegen))
    }

    /// The processor that a plan's host code was compiled for.
    pub fn with_features(host: HostCode, codegen: CpuCodegen) -> Self {
        Self { name: "cpu".to_owned(), backend: Backend::for_cpu(host, codegen), processors: None }
    }

    /// The oldest supported processor of this machine's architecture, for a host that runs no
    /// kernels worth tuning.
    pub fn portable_host(codegen: CpuCodegen) -> Result<Self> {
        Self::parse(if cfg!(target_arch = "aarch64") { "cpu:armv8-a" } else { "cpu:x86-64-v2" }, codegen)
    }

    /// Has a simulated GPU run on this processor. Other machines stay as they are.
    pub fn simulate_on(&mut self, processor: &HostCode) {
        if let Backend::Simulated { host, .. } = &mut self.backend {
            host.clone_from(processor);
        }
    }

    /// As `--target` spells it, with a count of multiprocessors only where that is not the typical one.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the code generator that lowers its kernels.
    pub fn generator(&self) -> &'static str {
        if matches!(self.backend, Backend::Cranelift(_) | Backend::Simulated { .. }) {
            "Cranelift"
        } else {
            "LLVM"
        }
    }

    /// What kernel generators may know about it.
    pub fn target(&self) -> Target {
        match (self.typical_target(), self.processors) {
            (Target::Gpu(gpu), Some(processors)) => Target::Gpu(Gpu { processors, ..gpu }),
            (target, _) => target,
        }
    }

    fn typical_target(&self) -> Target {
        let cpu = |host: &HostCode, through_llvm| match host.architecture.as_str() {
            arm::ARCHITECTURE => Target::Cpu(arm::cpu(host, through_llvm)),
            _ => Target::Cpu(x86::cpu(host, through_llvm)),
        };
        match &self.backend {
            Backend::Cranelift(host) => cpu(host, false),
            Backend::Simulated { gpu, .. } => Target::Gpu(*gpu),
            #[cfg(feature = "llvm")]
            Backend::Llvm(host) => cpu(host, true),
            #[cfg(feature = "llvm")]
            Backend::Cuda(architecture) => Target::Gpu(architecture.gpu()),
            #[cfg(feature = "llvm")]
            Backend::Rocm(chip) => Target::Gpu(chip.gpu()),
            #[cfg(feature = "llvm")]
            Backend::Musa(chip) | Backend::MusaAsPtx(chip) => Target::Gpu(chip.gpu()),
        }
    }

    /// What the runtime must find in order to run its code. A GPU's ordinal is zero.
    pub fn device_kind(&self) -> DeviceKind {
        match &self.backend {
            Backend::Cranelift(host) => DeviceKind::Cpu(host.clone()),
            Backend::Simulated { host, gpu } => {
                DeviceKind::Simulated { host: host.clone(), subgroup: gpu.subgroup }
            }
            #[cfg(feature = "llvm")]
            Backend::Llvm(host) => DeviceKind::Cpu(host.clone()),
            #[cfg(feature = "llvm")]
            Backend::Cuda(architecture) => DeviceKind::Cuda {
                ordinal: 0,
                capability: architecture.capability,
                exact: architecture.has_wgmma(),
            },
            #[cfg(feature = "llvm")]
            Backend::Rocm(chip) => DeviceKind::Rocm { ordinal: 0, architecture: chip.id() },
            #[cfg(feature = "llvm")]
            Backend::Musa(chip) => DeviceKind::Musa { ordinal: 0, capability: chip.capability },
            #[cfg(feature = "llvm")]
            Backend::MusaAsPtx(_) => DeviceKind::Cuda {
                ordinal: 0,
                capability: Architecture::FOR_MUSA_KERNELS.capability,
                exact: false,
            },
        }
    }

    /// Its processor, if it is a CPU.
    pub(crate) fn cpu(&self) -> Option<&HostCode> {
        match &self.backend {
            Backend::Cranelift(host) => Some(host),
            #[cfg(feature = "llvm")]
            Backend::Llvm(host) => Some(host),
            _ => None,
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

impl Backend {
    fn for_cpu(host: HostCode, codegen: CpuCodegen) -> Self {
        match codegen {
            #[cfg(feature = "llvm")]
            CpuCodegen::Auto => Self::Llvm(host),
            _ => Self::Cranelift(host),
        }
    }
}

fn split_processors(spec: &str) -> Result<(&str, Option<u32>), String> {
    match spec.split_once('@').map(|(name, count)| (name, count.parse())) {
        None => Ok((spec, None)),
        Some((name, Ok(count @ 1..=MOST_PROCESSORS))) if !name.starts_with("cpu") => Ok((name, Some(count))),
        Some(_) => Err(format!("`@` gives a GPU's count of multiprocessors, from 1 to {MOST_PROCESSORS}")),
    }
}

fn named_cpu(name: &str) -> Result<HostCode, String> {
    HostCode::named(name).ok_or_else(|| {
        "not a supported processor; name x86-64-v2, x86-64-v3, x86-64-v4, armv8-a, armv8.2-a+dotprod, armv8.6-a, \
         or a processor as LLVM does, such as haswell, emeraldrapids, znver5 or neoverse-n1"
            .to_owned()
    })
}

fn simulated(name: &str) -> Result<Gpu, String> {
    match name {
        _ if name.starts_with("sm_") => Architecture::parse(name).map(Architecture::gpu),
        _ if name.starts_with("gfx") => amd::Chip::parse(name).map(|chip| chip.gpu()),
        _ if name.starts_with("mp_") => moore_threads::Chip::parse(name).map(moore_threads::Chip::gpu),
        _ => Err("expected a GPU such as sm_90, gfx906 or mp_22".to_owned()),
    }
}

/// A level and not this very processor, so that all current machines compile the same plan.
fn simulation_host() -> Result<HostCode> {
    let mut levels =
        ["x86-64-v3", "x86-64-v2", "armv8-a"].into_iter().filter_map(|name| named_cpu(name).ok());
    levels.find(HostCode::runs_here).map_or_else(detect, Ok)
}

fn detect() -> Result<HostCode> {
    HostCode::detect().ok_or_else(|| Error::Target {
        target: "cpu".to_owned(),
        reason: "this machine's processor is neither AArch64 nor x86-64-v2 or later".to_owned(),
    })
}
