//! Lowers Sinter's kernels to machine code.
//!
//! Cranelift emits every CPU program, the simulator's kernels and, on request, CPU kernels. LLVM,
//! behind the `llvm` feature, emits CPU kernels at full vector width and the code of GPUs.
//!
//! This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod cranelift;
mod error;
mod form;
mod listing;
#[cfg(feature = "llvm")]
mod llvm;
mod machine;
mod parallel;

pub use error::{Error, Result};
pub use form::Form;
pub use listing::listing;
pub use machine::{CpuCodegen, Machine};

use machine::Backend;
use sinter_kernels::lang::ir::Kernel;
use sinter_kernels::lang::verify;
use sinter_plan::Launch;

/// The code of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Code {
    /// Position-independent host code, to be mapped at a page boundary, or a driver's module.
    pub bytes: Vec<u8>,
    /// The offset of each kernel in host code. All are zero in a driver's module, where a kernel
    /// is found by its name.
    pub kernel_entries: Vec<u64>,
    /// The offset of each [`sinter_plan::abi::Program`].
    pub program_entries: Vec<u64>,
}

/// Verifies and compiles one device's kernels and, for a CPU, the programs that launch them.
///
/// The kernels were generated for [`Machine::target`], and have distinct names. The same input
/// gives the same bytes.
pub fn compile(machine: &Machine, kernels: &[Kernel], programs: &[Vec<Launch>]) -> Result<Code> {
    let target = machine.target();
    kernels.iter().try_for_each(|kernel| verify(kernel, &target))?;
    let (mut bytes, kernel_entries) = match &machine.backend {
        Backend::Cranelift(host) => cranelift::lower_kernels(host, kernels)?,
        Backend::Simulated { host, .. } => cranelift::lower_simulated(host, kernels)?,
        #[cfg(feature = "llvm")]
        Backend::Llvm(host) => llvm::lower_for_cpu(host, kernels)?,
        #[cfg(feature = "llvm")]
        Backend::Cuda(architecture) => {
            (llvm::lower_ptx(*architecture, kernels)?.into_bytes(), vec![0; kernels.len()])
        }
        #[cfg(feature = "llvm")]
        Backend::Rocm(chip) => (llvm::lower_amdgcn(chip, kernels)?, vec![0; kernels.len()]),
        #[cfg(feature = "llvm")]
        Backend::Musa(chip) => (llvm::lower_musa(*chip, kernels)?.into_bytes(), vec![0; kernels.len()]),
        #[cfg(feature = "llvm")]
        Backend::MusaAsPtx(chip) => {
            (llvm::lower_musa_as_ptx(*chip, kernels)?.into_bytes(), vec![0; kernels.len()])
        }
    };
    let program_entries = match machine.cpu() {
        _ if programs.is_empty() => Vec::new(),
        Some(host) => cranelift::append_programs(host, &mut bytes, &kernel_entries, programs)?,
        None => return Err(Error::Internal(format!("{machine} cannot run host programs"))),
    };
    Ok(Code { bytes, kernel_entries, program_entries })
}
