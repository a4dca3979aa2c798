//! One kernel's code as text.

use sinter_kernels::lang::ir::Kernel;
use sinter_kernels::lang::verify;

use crate::machine::Backend;
use crate::{Error, Form, Machine, Result, cranelift};

/// Lowers a kernel as [`compile`](crate::compile) does, and gives one stage of that.
pub fn listing(machine: &Machine, kernel: &Kernel, form: Form) -> Result<String> {
    verify(kernel, &machine.target())?;
    let refuse =
        |reason: &str| Err(Error::Target { target: machine.name().to_owned(), reason: reason.into() });
    match (&machine.backend, form) {
        (Backend::Cranelift(_) | Backend::Simulated { .. }, Form::LlvmIr) => {
            refuse("Cranelift lowers its kernels, so they have CLIF and no LLVM IR")
        }
        (Backend::Cranelift(host), _) => cranelift::listing(host, kernel, form, false),
        (Backend::Simulated { host, .. }, _) => cranelift::listing(host, kernel, form, true),
        #[cfg(feature = "llvm")]
        (_, Form::Clif) => refuse("LLVM lowers its kernels, so they have LLVM IR and no CLIF"),
        #[cfg(feature = "llvm")]
        (Backend::Musa(_), Form::Assembly) => refuse("the MUSA SDK finishes its kernels from their LLVM IR"),
        #[cfg(feature = "llvm")]
        (backend, _) => crate::llvm::listing(backend, kernel, form),
    }
}
