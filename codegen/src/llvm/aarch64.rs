//! The primitives of AArch64, with NEON's vectors of 128 bits.

use inkwell::AddressSpace;
use inkwell::targets::FileType;
use inkwell::values::InstructionOpcode::{Add, Sub, Xor};
use sinter_kernels::lang::ir::{CpuOp, Kernel, Op, Space};
use sinter_plan::HostCode;

use super::builder::{Builder, Lane, Value, lanes, mangled};
use super::cpu::{self, in_registers};
use super::primitives::{Frame, Output, Primitives, Refusal, Setup};

pub struct Aarch64<'a> {
    pub host: &'a HostCode,
}

impl Primitives for Aarch64<'_> {
    fn setup(&self) -> Setup {
        let features: Vec<String> = self.host.features.iter().map(|name| format!("+{name}")).collect();
        Setup {
            triple: "aarch64-unknown-linux-gnu",
            processor: "generic".to_owned(),
            features: features.join(","),
            peephole_passes: "instsimplify",
            output: Output::File(FileType::Object),
            global_space: AddressSpace::default(),
            local_space: AddressSpace::default(),
            aligned_accesses: false,
        }
    }

    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal> {
        Ok(cpu::begin(b, kernel, &[]))
    }

    fn special<'c>(&self, b: &Builder<'c>, op: &Op, x: &[Value<'c>]) -> Result<Vec<Value<'c>>, Refusal> {
        match op {
            Op::Cpu(CpuOp::FirstBlock) => Ok(vec![cpu::first_block(b)]),
            Op::Cpu(CpuOp::AtomicAdd) => Ok(vec![cpu::atomic_add(b, x[0], x[1])]),
            Op::Cpu(CpuOp::DotOctets) => Ok(vec![byte_product(b, "smmla", [x[0], x[1], x[2]])]),
            _ => Err(format!("an Arm processor has no {op:?}")),
        }
    }

    fn prefetch<'c>(&self, b: &Builder<'c>, address: Value<'c>, _: Space, near: bool) {
        cpu::prefetch(b, address, near);
    }

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
        if self.host.has("i8mm") {
            return byte_product(b, "usdot", [sum, unsigned, signed]);
        }
        // With its top bit flipped, a byte counts 128 less. That bit alone counts -128.
        let top = b.word_like(sum, 0x8080_8080);
        let flipped = b.binary(Xor, unsigned, top);
        b.binary(
            Sub,
            self.signed_dot4(b, sum, flipped, signed),
            self.signed_dot4(b, b.word_like(sum, 0), top, signed),
        )
    }

    fn signed_dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        if self.host.has("dotprod") {
            return byte_product(b, "sdot", [sum, x, y]);
        }
        in_registers(b, [sum, x, y], |[sum, x, y]| {
            let pairs = [0, 8].map(|first| {
                let halves = [x, y]
                    .map(|word| b.view(word, Lane::Byte))
                    .map(|all| b.shuffle(all, all, first..first + 8));
                let products = neon(b, "smull.v8i16", (Lane::Short, 8), &halves);
                neon(b, "saddlp.v4i32.v8i16", (Lane::Word, 4), &[products])
            });
            b.binary(Add, sum, neon(b, "addp.v4i32", (Lane::Word, 4), &pairs))
        })
    }

    fn byte_lookup<'c>(&self, b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
        let table = b.words(table);
        in_registers(b, [word], |[words]| {
            neon(b, "tbl1.v16i8", (Lane::Byte, 16), &[table, words].map(|words| b.view(words, Lane::Byte)))
        })
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        let name = format!("fcvtns.{}.{}", mangled(b.ty(Lane::Word, lanes(x))), mangled(x.get_type()));
        neon(b, &name, (Lane::Word, lanes(x)), &[x])
    }
}

fn byte_product<'c>(b: &Builder<'c>, instruction: &str, operands: [Value<'c>; 3]) -> Value<'c> {
    in_registers(b, operands, |[sum, x, y]| {
        let operands = [sum, b.view(x, Lane::Byte), b.view(y, Lane::Byte)];
        neon(b, &format!("{instruction}.v4i32.v16i8"), (Lane::Word, 4), &operands)
    })
}

fn neon<'c>(b: &Builder<'c>, name: &str, (lane, lanes): (Lane, u32), operands: &[Value<'c>]) -> Value<'c> {
    b.intrinsic(&format!("llvm.aarch64.neon.{name}"), b.ty(lane, lanes), operands)
}
