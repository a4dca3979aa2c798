//! What a target supplies to the walker.

use inkwell::AddressSpace;
use inkwell::targets::FileType;
use inkwell::types::BasicTypeEnum;
use sinter_kernels::lang::ir::{Access, Kernel, Op, Space};

use super::builder::{Builder, Value};
use super::portable;

/// Why a target cannot run a kernel.
pub type Refusal = String;

/// How to configure LLVM.
pub struct Setup {
    pub triple: &'static str,
    pub processor: String,
    pub features: String,
    /// The function passes that simplify instructions.
    pub peephole_passes: &'static str,
    pub output: Output,
    /// Where arguments and tables lie.
    pub global_space: AddressSpace,
    pub local_space: AddressSpace,
    /// Whether the address of an access is a multiple of its total size.
    pub aligned_accesses: bool,
}

pub enum Output {
    File(FileType),
    /// LLVM's own text form.
    Ir,
}

/// The inputs of a block.
pub struct Frame<'c> {
    pub arguments: Vec<Value<'c>>,
    pub block_x: Value<'c>,
    pub block_y: Value<'c>,
    pub local: Value<'c>,
}

/// One of [`Kernel::tables`].
#[derive(Clone, Copy)]
pub struct Table<'a, 'c> {
    pub words: &'a [u32],
    pub address: Value<'c>,
}

/// A load, before its elements widen.
#[derive(Clone, Copy)]
pub struct Load<'c> {
    pub base: Value<'c>,
    pub offset: i32,
    pub ty: BasicTypeEnum<'c>,
    pub alignment: u32,
    pub space: Space,
    pub access: Access,
}

/// The operations whose best form depends on the target. [`Op`] defines each, and each takes
/// scalars as well as vectors.
pub trait Primitives {
    fn setup(&self) -> Setup;

    /// Declares the function, and leaves the builder at the end of its entry block.
    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal>;

    /// An [`Op::Cpu`] or an [`Op::Gpu`].
    fn special<'c>(
        &self,
        b: &Builder<'c>,
        op: &Op,
        operands: &[Value<'c>],
    ) -> Result<Vec<Value<'c>>, Refusal>;

    fn prefetch<'c>(&self, _b: &Builder<'c>, _address: Value<'c>, _space: Space, _near: bool) {}

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c>;

    fn signed_dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        portable::signed_dot4(b, sum, x, y)
    }

    /// `table` has four entries to a word.
    fn byte_lookup<'c>(&self, b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
        portable::byte_lookup(b, table, word)
    }

    fn lookup<'c>(&self, b: &Builder<'c>, table: Table<'_, 'c>, index: Value<'c>) -> Value<'c> {
        portable::lookup(b, table, index)
    }

    fn load<'c>(&self, b: &Builder<'c>, load: Load<'c>) -> Value<'c> {
        portable::load(b, load)
    }

    /// Whether it converts half floats in hardware.
    fn has_halves(&self) -> bool {
        true
    }

    fn has_fused_multiply_add(&self) -> bool {
        true
    }

    fn float_min<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.lanewise_intrinsic("llvm.minnum", &[x, y])
    }

    fn float_max<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.lanewise_intrinsic("llvm.maxnum", &[x, y])
    }

    fn float_divide<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.binary(inkwell::values::InstructionOpcode::FDiv, x, y)
    }

    fn square_root<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        b.lanewise_intrinsic("llvm.sqrt", &[x])
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c>;
}

impl Setup {
    pub fn address_space(&self, space: Space) -> AddressSpace {
        match space {
            Space::Global => self.global_space,
            Space::Local => self.local_space,
        }
    }
}
