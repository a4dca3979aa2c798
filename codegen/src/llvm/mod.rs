//! Lowering through LLVM.
//!
//! [`walker`] translates what all targets share, and asks a [`Primitives`] for the rest. Each
//! kernel is a module of its own, so kernels compile in parallel and do not affect one another.

mod aarch64;
mod amdgcn;
mod amx;
mod builder;
mod cpu;
mod gpu;
mod link;
mod lld;
mod mtgpu;
mod mtgpu_as_ptx;
mod nvptx;
mod portable;
mod primitives;
mod walker;
mod x86;

use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::llvm_sys::support::LLVMParseCommandLineOptions;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetTriple};
use sinter_kernels::lang::ir::Kernel;
use sinter_plan::HostCode;

use crate::machine::nvidia::Architecture;
use crate::machine::{Backend, amd, arm, moore_threads};
use crate::{Error, Form, Result, parallel};
use builder::Builder;
use primitives::{Output, Primitives};

/// Position-independent code, and the offset of each kernel in it.
pub(crate) fn lower_for_cpu(host: &HostCode, kernels: &[Kernel]) -> Result<(Vec<u8>, Vec<u64>)> {
    let objects = match host.architecture.as_str() {
        arm::ARCHITECTURE => compile_all(&aarch64::Aarch64 { host }, kernels)?,
        _ => compile_all(&x86::X86::new(host), kernels)?,
    };
    let mut code = Vec::new();
    let entries = (kernels.iter().zip(&objects))
        .map(|(kernel, object)| link::append(&mut code, object).map_err(|error| internal(kernel, error)))
        .collect::<Result<_>>()?;
    Ok((code, entries))
}

pub(crate) fn lower_ptx(architecture: Architecture, kernels: &[Kernel]) -> Result<String> {
    let target = nvptx::Nvptx::new(architecture);
    Ok(target.join(&compile_all(&target, kernels)?))
}

/// A linked code object.
pub(crate) fn lower_amdgcn(chip: &amd::Chip, kernels: &[Kernel]) -> Result<Vec<u8>> {
    let objects = compile_all(&amdgcn::Amdgcn { chip }, kernels)?;
    lld::link_shared(&objects)
        .map_err(|reason| Error::Target { target: format!("rocm:{}", chip.id()), reason })
}

/// IR for the MUSA SDK to finish.
pub(crate) fn lower_musa(chip: moore_threads::Chip, kernels: &[Kernel]) -> Result<String> {
    Ok(mtgpu::join(kernels, &compile_all(&mtgpu::Mtgpu { chip }, kernels)?))
}

pub(crate) fn lower_musa_as_ptx(chip: moore_threads::Chip, kernels: &[Kernel]) -> Result<String> {
    let target = mtgpu_as_ptx::MtgpuAsPtx::new(chip);
    Ok(target.nvptx.join(&compile_all(&target, kernels)?))
}

/// One kernel's IR or assembly.
pub(crate) fn listing(backend: &Backend, kernel: &Kernel, form: Form) -> Result<String> {
    initialize();
    let lower = |kernel: &Kernel| {
        let output = Some(if form == Form::Assembly { Output::File(FileType::Assembly) } else { Output::Ir });
        match backend {
            Backend::Llvm(host) if host.architecture == arm::ARCHITECTURE => {
                compile_one(&aarch64::Aarch64 { host }, kernel, output)
            }
            Backend::Llvm(host) => compile_one(&x86::X86::new(host), kernel, output),
            Backend::Cuda(architecture) => compile_one(&nvptx::Nvptx::new(*architecture), kernel, output),
            Backend::Rocm(chip) => compile_one(&amdgcn::Amdgcn { chip }, kernel, output),
            Backend::Musa(chip) => compile_one(&mtgpu::Mtgpu { chip: *chip }, kernel, output),
            Backend::MusaAsPtx(chip) => compile_one(&mtgpu_as_ptx::MtgpuAsPtx::new(*chip), kernel, output),
            _ => Err(internal(kernel, "LLVM does not lower it")),
        }
    };
    // Even one kernel needs the stack of a worker.
    let text = parallel::map(std::slice::from_ref(kernel), |_| 0, lower).remove(0)?;
    Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned())
}

/// The output file of each kernel.
fn compile_all(target: &(impl Primitives + Sync), kernels: &[Kernel]) -> Result<Vec<Vec<u8>>> {
    initialize();
    let size = |kernel: &Kernel| kernel.values.len();
    parallel::map(kernels, size, |kernel| compile_one(target, kernel, None)).into_iter().collect()
}

/// `output` replaces the target's own.
fn compile_one(target: &impl Primitives, kernel: &Kernel, output: Option<Output>) -> Result<Vec<u8>> {
    let setup = target.setup();
    let triple = TargetTriple::create(setup.triple);
    let machine = Target::from_triple(&triple)
        .map_err(|error| internal(kernel, error))?
        .create_target_machine(
            &triple,
            &setup.processor,
            &setup.features,
            OptimizationLevel::Default,
            RelocMode::PIC,
            CodeModel::Small,
        )
        .ok_or_else(|| internal(kernel, format!("LLVM has no processor {}", setup.processor)))?;

    let context = Context::create();
    let builder = Builder::new(&context, &machine);
    walker::translate(&builder, target, kernel)
        .map_err(|reason| Error::Unsupported { kernel: kernel.name.clone(), reason })?;
    let module = &builder.module;
    module.verify().map_err(|error| internal(kernel, error))?;
    // Generators unroll, vectorize and order their own code. These passes only put variables in
    // registers and tidy the address arithmetic.
    let passes = format!(
        "function(mem2reg,early-cse,{},simplifycfg,loop-mssa(loop-rotate,licm),loop(indvars),\
         early-cse,simplifycfg,adce),globaldce",
        setup.peephole_passes
    );
    module
        .run_passes(&passes, &machine, PassBuilderOptions::create())
        .map_err(|error| internal(kernel, error))?;
    let Output::File(file_type) = output.unwrap_or(setup.output) else {
        return Ok(module.to_string().into_bytes());
    };
    let output =
        machine.write_to_memory_buffer(module, file_type).map_err(|error| internal(kernel, error))?;
    Ok(output.as_slice().to_vec())
}

fn initialize() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        Target::initialize_x86(&InitializationConfig::default());
        Target::initialize_aarch64(&InitializationConfig::default());
        Target::initialize_amd_gpu(&InitializationConfig::default());
        Target::initialize_nvptx(&InitializationConfig::default());
        // LLVM has these only as options of the whole process.
        let options = [
            c"sinter",
            // A generator's order of operations is its plan for the registers.
            c"-enable-misched=false",
            c"-enable-post-misched=false",
            c"-x86-machine-combiner=false",
            // Shared memory gets 32-bit pointers.
            c"-nvptx-short-ptr",
        ]
        .map(|option| option.as_ptr());
        // SAFETY: The strings are static and end in a zero. Nothing in this crate uses LLVM until
        // `ONCE` has completed.
        unsafe { LLVMParseCommandLineOptions(options.len() as i32, options.as_ptr(), c"".as_ptr()) };
    });
}

fn internal(kernel: &Kernel, error: impl ToString) -> Error {
    Error::Internal(format!("kernel `{}`: {}", kernel.name, error.to_string().trim_end()))
}
