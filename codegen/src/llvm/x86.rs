//! The primitives of x86-64, from SSE4.2 to AVX-512.

use inkwell::targets::FileType;
use inkwell::values::InstructionOpcode::{AShr, Add, And, LShr, Shl, Sub};
use inkwell::{AddressSpace, FloatPredicate, IntPredicate};
use sinter_kernels::lang::ir::{CpuOp, Kernel, Op, Space};
use sinter_plan::HostCode;

use super::builder::{Builder, Lane, Value, lanes, mangled};
use super::cpu::{self, in_registers};
use super::primitives::{Frame, Output, Primitives, Refusal, Setup, Table};
use super::{amx, portable};
use crate::machine::x86::Features;

/// The intrinsics of one instruction on 128, 256 and 512 bits.
type Widths = [&'static str; 3];

const PSHUFB: Widths = ["ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"];
const PMADDUBSW: Widths = ["ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"];
const PMADDWD: Widths = ["sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"];
const VPDPBUSD: Widths = ["avx512.vpdpbusd.128", "avx512.vpdpbusd.256", "avx512.vpdpbusd.512"];

/// The longest tables that are searched by permutes and blends rather than gathered from memory.
const PERMUTED_ENTRIES_AVX2: usize = 32;
const PERMUTED_ENTRIES_AVX512: usize = 512;

pub struct X86 {
    features: Features,
}

impl X86 {
    pub fn new(host: &HostCode) -> Self {
        Self { features: Features::of(host) }
    }
}

impl Primitives for X86 {
    fn setup(&self) -> Setup {
        let Features { avx2, avx512, avx_vnni, avx512_vnni, avx512_vbmi, amx } = self.features;
        let level = 2 + u32::from(avx2) + u32::from(avx512);
        // Each level implies a few instructions that plans do not ask the processor for.
        let mut features = String::from("-cx16,-sahf,-movbe");
        for (present, name) in [
            (avx_vnni, ",+avxvnni"),
            (avx512_vnni, ",+avx512vnni"),
            (avx512_vbmi, ",+avx512vbmi"),
            (amx, ",+amx-tile,+amx-int8"),
        ] {
            features.extend(present.then_some(name));
        }
        Setup {
            triple: "x86_64-unknown-linux-gnu",
            processor: format!("x86-64-v{level}"),
            features,
            // `instcombine` takes seconds on long chains of vector sums.
            peephole_passes: "instsimplify",
            output: Output::File(FileType::Object),
            global_space: AddressSpace::default(),
            local_space: AddressSpace::default(),
            aligned_accesses: false,
        }
    }

    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal> {
        // Without a frame pointer LLVM does not align the stack, and spilled vectors straddle cache lines.
        let attributes =
            [("prefer-vector-width", "512"), ("min-legal-vector-width", "512"), ("frame-pointer", "all")];
        Ok(cpu::begin(b, kernel, &attributes))
    }

    fn special<'c>(&self, b: &Builder<'c>, op: &Op, x: &[Value<'c>]) -> Result<Vec<Value<'c>>, Refusal> {
        let Op::Cpu(op) = op else { return Err(format!("a CPU has no {op:?}")) };
        Ok(vec![match op {
            CpuOp::DotOctets => return Err(format!("an x86 processor has no {op:?}")),
            CpuOp::FirstBlock => cpu::first_block(b),
            CpuOp::AtomicAdd => cpu::atomic_add(b, x[0], x[1]),
            &CpuOp::Matrix(op) => {
                amx::operation(b, op, x);
                return Ok(Vec::new());
            }
            CpuOp::DotPairs => in_registers(b, [x[0], x[1], x[2]], |[sums, unsigned, signed]| {
                let products = packed(
                    b,
                    PMADDUBSW,
                    Lane::Short,
                    &[b.view(unsigned, Lane::Byte), b.view(signed, Lane::Byte)],
                );
                b.binary(Add, b.view(sums, Lane::Short), products)
            }),
            &CpuOp::SelectBytes { bit } => {
                let [selector, set, clear] = [x[0], x[1], x[2]].map(|word| b.view(word, Lane::Byte));
                let [mask, zero] = [1 << bit, 0].map(|byte| b.constant(Lane::Byte, lanes(selector), byte));
                let chosen = b.compare_integers(IntPredicate::NE, b.binary(And, selector, mask), zero);
                b.view(b.select(chosen, set, clear), Lane::Word)
            }
            &CpuOp::SpreadBits { first, step } => {
                // `vpmultishiftqb` takes each byte's first bit within a pair of words.
                let starts = |word: u32| {
                    [0, 1, 2, 3].map(|i| (word % 2 * 32 + i * step).wrapping_add_signed(first) as u8)
                };
                let control = b.words((0..lanes(x[0])).map(|word| u32::from_le_bytes(starts(word))));
                byte_operation(b, "llvm.x86.avx512.pmultishift.qb.512", &[control, x[0]])
            }
            CpuOp::ByteTable => byte_operation(b, "llvm.x86.avx512.vpermi2var.qi.512", &[x[1], x[0], x[2]]),
            // AVX-512 has no such instruction.
            CpuOp::ApplySigns if lanes(x[0]) == 16 => {
                let ([bytes, signs], zero) =
                    ([x[0], x[1]].map(|word| b.view(word, Lane::Byte)), b.constant(Lane::Byte, 64, 0));
                let is_negative = b.compare_integers(IntPredicate::SLT, signs, zero);
                b.view(b.select(is_negative, b.binary(Sub, zero, bytes), bytes), Lane::Word)
            }
            CpuOp::ApplySigns => in_registers(b, [x[0], x[1]], |words| {
                let name =
                    if lanes(words[0]) == 4 { "llvm.x86.ssse3.psign.b.128" } else { "llvm.x86.avx2.psign.b" };
                byte_operation(b, name, &words)
            }),
            CpuOp::DotHalves => in_registers(b, [x[0], x[1]], |words| {
                packed(b, PMADDWD, Lane::Word, &words.map(|word| b.view(word, Lane::Short)))
            }),
        }])
    }

    fn prefetch<'c>(&self, b: &Builder<'c>, address: Value<'c>, _: Space, near: bool) {
        cpu::prefetch(b, address, near);
    }

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
        in_registers(b, [sum, unsigned, signed], |[sum, unsigned, signed]| {
            if self.features.avx512_vnni || self.features.avx_vnni && lanes(sum) <= 8 {
                return packed(
                    b,
                    VPDPBUSD,
                    Lane::Word,
                    &[sum, b.view(unsigned, Lane::Byte), b.view(signed, Lane::Byte)],
                );
            }
            // `pmaddubsw` saturates, so the even and the odd bytes are each widened to 16 bits.
            let eight = b.constant(Lane::Short, 2 * lanes(sum), 8);
            let odd = [b.view(unsigned, Lane::Short), b.view(signed, Lane::Short)];
            let even = odd.map(|pairs| b.binary(Shl, pairs, eight));
            [even, odd].into_iter().fold(sum, |sum, [unsigned, signed]| {
                let widened = [b.binary(LShr, unsigned, eight), b.binary(AShr, signed, eight)];
                b.binary(Add, sum, packed(b, PMADDWD, Lane::Word, &widened))
            })
        })
    }

    fn byte_lookup<'c>(&self, b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
        in_registers(b, [word], |[words]| {
            let table = b.words(table.into_iter().cycle().take(lanes(words) as usize));
            packed(b, PSHUFB, Lane::Byte, &[b.view(table, Lane::Byte), b.view(words, Lane::Byte)])
        })
    }

    fn lookup<'c>(&self, b: &Builder<'c>, table: Table<'_, 'c>, index: Value<'c>) -> Value<'c> {
        match (lanes(index), table.words.len()) {
            (16, ..=PERMUTED_ENTRIES_AVX512) | (8, ..=PERMUTED_ENTRIES_AVX2) => {
                permute(b, table.words, index)
            }
            (8 | 16, _) => gather(b, table, index),
            _ => portable::lookup(b, table, index),
        }
    }

    fn has_halves(&self) -> bool {
        self.features.avx2
    }

    fn has_fused_multiply_add(&self) -> bool {
        self.features.avx2
    }

    // These two are `minps` and `maxps` exactly.
    fn float_min<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.select(b.compare_floats(FloatPredicate::OLT, x, y), x, y)
    }

    fn float_max<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.select(b.compare_floats(FloatPredicate::OGT, x, y), x, y)
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        let words = b.ty(Lane::Word, lanes(x));
        b.intrinsic(&format!("llvm.lrint.{}.{}", mangled(words), mangled(x.get_type())), words, &[x])
    }
}

/// Calls an intrinsic on the bytes of vectors of words.
fn byte_operation<'c>(b: &Builder<'c>, name: &str, operands: &[Value<'c>]) -> Value<'c> {
    let bytes: Vec<_> = operands.iter().map(|&operand| b.view(operand, Lane::Byte)).collect();
    b.view(b.intrinsic(name, bytes[0].get_type(), &bytes), Lane::Word)
}

/// Calls the intrinsic of the operands' width.
fn packed<'c>(b: &Builder<'c>, names: Widths, result: Lane, operands: &[Value<'c>]) -> Value<'c> {
    let bits = b.bits(operands[0].get_type());
    let name = names[(bits / 128).ilog2() as usize];
    b.intrinsic(&format!("llvm.x86.{name}"), b.ty(result, bits / b.bits(b.ty(result, 1))), operands)
}

/// Looks up 8 or 16 lanes: the low bits of an index permute registers, and the others blend them.
fn permute<'c>(b: &Builder<'c>, words: &[u32], index: Value<'c>) -> Value<'c> {
    let register = |words: &[u32]| b.words(words.iter().copied().cycle().take(lanes(index) as usize));
    let call = |name, operands: &[Value<'c>]| b.intrinsic(name, index.get_type(), operands);
    let (low, high) = words.split_at(words.len() / 2);
    match (lanes(index), words.len()) {
        (8, ..=8) => call("llvm.x86.avx2.permd", &[register(words), index]),
        (16, ..=16) => call("llvm.x86.avx512.permvar.si.512", &[register(words), index]),
        (16, 32) => call("llvm.x86.avx512.vpermi2var.d.512", &[register(low), index, register(high)]),
        _ => {
            let (from_low, from_high) = (permute(b, low, index), permute(b, high, index));
            let bit = b.immediate(And, index, low.len() as u32);
            b.select(b.compare_integers(IntPredicate::NE, bit, b.word_like(index, 0)), from_high, from_low)
        }
    }
}

fn gather<'c>(b: &Builder<'c>, table: Table<'_, 'c>, index: Value<'c>) -> Value<'c> {
    let index = b.immediate(And, index, table.words.len() as u32 - 1);
    let (name, all, scale) = match lanes(index) {
        8 => ("llvm.x86.avx2.gather.d.d.256", b.word_like(index, !0), b.constant(Lane::Byte, 1, 4)),
        _ => ("llvm.x86.avx512.mask.gather.dpi.512", b.constant(Lane::Bit, 16, 1), b.word(4)),
    };
    b.intrinsic(name, index.get_type(), &[b.word_like(index, 0), table.address, index, all, scale])
}
