//! What the primitives of all CPUs have in common.

use inkwell::{AddressSpace, IntPredicate};
use sinter_kernels::lang::ir::Kernel;

use super::builder::{Builder, Lane, Value, lanes};
use super::primitives::Frame;

/// The place of `first` among the parameters of [`sinter_plan::abi::Kernel`].
const FIRST_BLOCK_PARAMETER: u32 = 4;

/// Declares a [`sinter_plan::abi::Kernel`].
pub fn begin<'c>(b: &Builder<'c>, kernel: &Kernel, attributes: &[(&str, &str)]) -> Frame<'c> {
    let (pointer, word) = (b.context.ptr_type(AddressSpace::default()).into(), b.ty(Lane::Word, 1));
    let attributes = [attributes, &[("probe-stack", "inline-asm")]].concat();
    let parameters = b.define("kernel", &[pointer, pointer, word, word, word], &attributes).get_params();
    let argument = |index| b.load(pointer, b.plus(parameters[0], 8 * index as i32), 8);
    Frame {
        arguments: (0..kernel.arguments).map(argument).collect(),
        local: parameters[1],
        block_x: parameters[2],
        block_y: parameters[3],
    }
}

pub fn first_block<'c>(b: &Builder<'c>) -> Value<'c> {
    let first = b.function().get_nth_param(FIRST_BLOCK_PARAMETER).expect("`begin` declared it");
    b.compare_integers(IntPredicate::NE, first, b.word(0))
}

pub fn atomic_add<'c>(b: &Builder<'c>, address: Value<'c>, word: Value<'c>) -> Value<'c> {
    // The scope without a name is the whole system.
    b.atomic_add(address, word, "")
}

pub fn prefetch<'c>(b: &Builder<'c>, address: Value<'c>, near: bool) {
    let [read, locality, data] = [0, if near { 3 } else { 2 }, 1].map(|word| b.word(word));
    b.call("llvm.prefetch.p0", None, &[address, read, locality, data]);
}

/// Runs an operation on words that exists only for whole vector registers.
pub fn in_registers<'c, const N: usize>(
    b: &Builder<'c>,
    operands: [Value<'c>; N],
    operation: impl FnOnce([Value<'c>; N]) -> Value<'c>,
) -> Value<'c> {
    let lanes = lanes(operands[0]);
    let result = operation(operands.map(|operand| b.resize(operand, lanes.max(4))));
    b.resize(b.view(result, Lane::Word), lanes)
}
