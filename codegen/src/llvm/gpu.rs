//! What the primitives of all GPUs have in common.

use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::FunctionValue;
use inkwell::values::InstructionOpcode::{FPToSI, FPTrunc};
use sinter_kernels::lang::ir::Kernel;

use super::builder::{Builder, Lane, Value};
use super::primitives::Refusal;

pub const GLOBAL_SPACE: u16 = 1;
pub const SHARED_SPACE: u16 = 3;

/// Declares a kernel whose parameters are its arguments.
pub fn define<'c>(
    b: &Builder<'c>,
    kernel: &Kernel,
    attributes: &[(&str, &str)],
) -> Result<FunctionValue<'c>, Refusal> {
    let name = kernel.name.as_bytes();
    if !name.first().is_some_and(u8::is_ascii_alphabetic)
        || !name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Err("a GPU kernel's name is a letter followed by letters, digits and underscores".to_owned());
    }
    // With neither `noalias` nor `readonly` on these, LLVM never takes their memory for constant.
    let parameters = vec![b.context.ptr_type(GLOBAL_SPACE.into()).into(); kernel.arguments as usize];
    let function = b.define(&kernel.name, &parameters, attributes);
    function.add_attribute(AttributeLoc::Function, b.flag("convergent"));
    Ok(function)
}

/// Shared memory whose size is part of the code, so that a launch asks for none.
pub fn static_local<'c>(b: &Builder<'c>, kernel: &Kernel) -> Value<'c> {
    let bytes = b.context.i8_type().array_type(kernel.local_bytes);
    let local = b.module.add_global(bytes, Some(SHARED_SPACE.into()), &format!("{}$local", kernel.name));
    local.set_initializer(&bytes.get_undef());
    local.set_linkage(Linkage::Internal);
    local.set_alignment(1024);
    local.as_pointer_value().into()
}

/// A `CopyStart` that has ended when it returns.
pub fn copy_at_once<'c>(b: &Builder<'c>, to: Value<'c>, from: Value<'c>) {
    b.store(to, b.load(b.ty(Lane::Word, 4), from, 16), 16);
}

pub fn round<'c>(b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
    b.cast(FPToSI, b.lanewise_intrinsic("llvm.rint", &[x]), Lane::Word)
}

/// A `PackHalves` for GPUs whose conversions do not saturate.
pub fn clamp_and_pack<'c>(b: &Builder<'c>, low: Value<'c>, high: Value<'c>) -> Value<'c> {
    let floats = b.vector(&[low, high]);
    let [least, most] =
        [-65504f32, 65504.0].map(|limit| b.view(b.word_like(floats, limit.to_bits()), Lane::Float));
    let clamped =
        b.lanewise_intrinsic("llvm.minnum", &[b.lanewise_intrinsic("llvm.maxnum", &[floats, least]), most]);
    b.view(b.cast(FPTrunc, clamped, Lane::Half), Lane::Word)
}
