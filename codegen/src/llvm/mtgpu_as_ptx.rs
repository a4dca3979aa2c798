//! The IR of a Moore Threads GPU, finished by LLVM's NVPTX back end in place of the MUSA SDK.
//!
//! Only the function's signature, the indices and the barrier are NVIDIA's. All else is the plain
//! arithmetic that the SDK would get, so an NVIDIA GPU and its tools can test that.

use sinter_kernels::lang::ir::{GpuOp, Kernel, Op};

use super::builder::{Builder, Value};
use super::mtgpu::Mtgpu;
use super::nvptx::Nvptx;
use super::primitives::{Frame, Primitives, Refusal, Setup};
use crate::machine::moore_threads::Chip;
use crate::machine::nvidia::Architecture;

pub struct MtgpuAsPtx {
    mtgpu: Mtgpu,
    pub nvptx: Nvptx,
}

impl MtgpuAsPtx {
    pub fn new(chip: Chip) -> Self {
        Self { mtgpu: Mtgpu { chip }, nvptx: Nvptx::new(Architecture::FOR_MUSA_KERNELS) }
    }
}

impl Primitives for MtgpuAsPtx {
    fn setup(&self) -> Setup {
        Setup { peephole_passes: self.mtgpu.setup().peephole_passes, ..self.nvptx.setup() }
    }

    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal> {
        self.nvptx.begin(b, kernel)
    }

    fn special<'c>(&self, b: &Builder<'c>, op: &Op, x: &[Value<'c>]) -> Result<Vec<Value<'c>>, Refusal> {
        match op {
            Op::Gpu(GpuOp::Thread | GpuOp::Barrier) => self.nvptx.special(b, op, x),
            _ => self.mtgpu.special(b, op, x),
        }
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        self.mtgpu.round(b, x)
    }

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
        self.mtgpu.dot4(b, sum, unsigned, signed)
    }
}
