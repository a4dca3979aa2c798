//! The primitives of AMD GPUs.
//!
//! A subgroup is a wave of 32 threads on RDNA, and half of a wave of 64 on GCN and CDNA. A shuffle
//! stays within such a half, so the two halves may take different branches. Only kernels with MFMAs
//! use the whole wave.

use inkwell::AtomicOrdering;
use inkwell::GlobalVisibility;
use inkwell::module::FlagBehavior;
use inkwell::targets::FileType;
use inkwell::values::InstructionOpcode::{And, FSub, LShr, Or, Shl, Xor};
use sinter_kernels::Fragments;
use sinter_kernels::lang::ir::{Access, GpuOp, Kernel, Op, Space};

use super::builder::{Builder, Effect, Lane, Value, lanes};
use super::gpu::{self, GLOBAL_SPACE, SHARED_SPACE};
use super::portable;
use super::primitives::{Frame, Load, Output, Primitives, Refusal, Setup};
use crate::machine::amd::{Chip, Family};

const KERNEL_CONVENTION: u32 = 91;

/// Inputs that no kernel reads. Saying so frees their registers, and leaves the kernel's own
/// arguments as the whole of its argument buffer.
const UNUSED_INPUTS: [&str; 14] = [
    "amdgpu-no-completion-action",
    "amdgpu-no-default-queue",
    "amdgpu-no-dispatch-id",
    "amdgpu-no-dispatch-ptr",
    "amdgpu-no-flat-scratch-init",
    "amdgpu-no-heap-ptr",
    "amdgpu-no-hostcall-ptr",
    "amdgpu-no-implicitarg-ptr",
    "amdgpu-no-lds-kernel-id",
    "amdgpu-no-multigrid-sync-arg",
    "amdgpu-no-queue-ptr",
    "amdgpu-no-workgroup-id-z",
    "amdgpu-no-workitem-id-y",
    "amdgpu-no-workitem-id-z",
];

pub struct Amdgcn<'a> {
    pub chip: &'a Chip,
}

impl Amdgcn<'_> {
    /// The oldest version that the first ROCm release for the chip reads.
    fn code_object_version(&self) -> u32 {
        if matches!(self.chip.family, Family::Cdna3 | Family::Rdna4) { 500 } else { 400 }
    }

    fn is_rdna(&self) -> bool {
        self.chip.family >= Family::Rdna2
    }

    fn shuffle_xor<'c>(&self, b: &Builder<'c>, word: Value<'c>, mask: u32) -> Value<'c> {
        let (no, yes, ty) = (bit(b, false), bit(b, true), word.get_type());
        // The two 15s enable every row and bank.
        let data_parallel = |control: u32| {
            let operands = [b.word(0), word, b.word(control), b.word(15), b.word(15), yes];
            b.intrinsic("llvm.amdgcn.update.dpp.i32", ty, &operands)
        };
        match mask {
            // `quad_perm` names the source of each of four lanes.
            ..4 => data_parallel((0..4).map(|lane| (lane ^ mask) << (2 * lane)).sum()),
            // `row_half_mirror` reverses every eight lanes, which is a mask of 7.
            4 => self.shuffle_xor(b, data_parallel(0x141), 3),
            // `row_ror` turns every 16 lanes.
            8 => data_parallel(0x128),
            16 if self.is_rdna() => {
                let operands = [word, word, b.word(0x7654_3210), b.word(0xfedc_ba98), no, no];
                b.intrinsic("llvm.amdgcn.permlanex16.i32", ty, &operands)
            }
            32.. => {
                let source = b.immediate(And, b.immediate(Xor, index(b, "workitem.id.x"), mask), 63);
                b.intrinsic("llvm.amdgcn.ds.bpermute", ty, &[b.immediate(Shl, source, 2), word])
            }
            // Three fields of five bits are applied to a lane's number: and, or, xor.
            _ => b.intrinsic("llvm.amdgcn.ds.swizzle", ty, &[word, b.word(mask << 10 | 31)]),
        }
    }
}

impl Primitives for Amdgcn<'_> {
    fn setup(&self) -> Setup {
        let wave = if self.is_rdna() { "+wavefrontsize32" } else { "+wavefrontsize64" };
        let settings =
            self.chip.settings.iter().map(|&(name, on)| format!(",{}{name}", if on { '+' } else { '-' }));
        Setup {
            triple: "amdgcn-amd-amdhsa",
            processor: self.chip.processor.to_owned(),
            features: wave.to_owned() + &settings.collect::<String>(),
            peephole_passes: "instcombine<no-verify-fixpoint>",
            output: Output::File(FileType::Object),
            global_space: GLOBAL_SPACE.into(),
            local_space: SHARED_SPACE.into(),
            aligned_accesses: true,
        }
    }

    /// `resident_blocks` is not passed on: a tighter bound on registers would spill them to memory.
    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal> {
        let threads = format!("{0},{0}", kernel.threads);
        let mut attributes =
            vec![("amdgpu-flat-work-group-size", threads.as_str()), ("uniform-work-group-size", "true")];
        attributes.extend(UNUSED_INPUTS.map(|name| (name, "")));
        let function = gpu::define(b, kernel, &attributes)?;
        function.set_call_conventions(KERNEL_CONVENTION);
        function.as_global_value().set_visibility(GlobalVisibility::Protected);
        // This bounds the thread's index, and lets a driver refuse any other size.
        let size = [kernel.threads, 1, 1].map(|extent| b.word(extent).into());
        let kind = b.context.get_kind_id("reqd_work_group_size");
        function.as_global_value().set_metadata(b.context.metadata_node(&size), kind);
        let version = b.word(self.code_object_version());
        b.module.add_basic_value_flag("amdhsa_code_object_version", FlagBehavior::Error, version);
        Ok(Frame {
            arguments: function.get_params(),
            block_x: index(b, "workgroup.id.x"),
            block_y: index(b, "workgroup.id.y"),
            local: gpu::static_local(b, kernel),
        })
    }

    fn special<'c>(&self, b: &Builder<'c>, op: &Op, x: &[Value<'c>]) -> Result<Vec<Value<'c>>, Refusal> {
        let refusal = || format!("{} has no {op:?}", self.chip.processor);
        let Op::Gpu(op) = *op else { return Err(refusal()) };
        Ok(match op {
            GpuOp::Thread => vec![index(b, "workitem.id.x")],
            GpuOp::Barrier => {
                b.fence(AtomicOrdering::Release, "workgroup");
                b.call("llvm.amdgcn.s.barrier", None, &[]);
                b.fence(AtomicOrdering::Acquire, "workgroup");
                Vec::new()
            }
            GpuOp::ShuffleXor(mask) if b.bits(x[0].get_type()) == 32 * lanes(x[0]) => {
                let words = b.per_lane([b.view(x[0], Lane::Word)], |[word]| self.shuffle_xor(b, word, mask));
                vec![b.bitcast(words, x[0].get_type())]
            }
            GpuOp::AtomicAdd => vec![b.atomic_add(x[0], x[1], "agent")],
            GpuOp::Exp2 => vec![b.lanewise_intrinsic("llvm.amdgcn.exp2", x)],
            GpuOp::Reciprocal => vec![b.lanewise_intrinsic("llvm.amdgcn.rcp", x)],
            GpuOp::PermuteBytes(selector) => {
                let places = [0, 4, 8, 12].map(|shift| (selector >> shift & 7) as u8);
                vec![permute(b, x[0], x[1], b.word(u32::from_le_bytes(places)))]
            }
            GpuOp::Uniform => vec![b.lanewise_intrinsic("llvm.amdgcn.readfirstlane", x)],
            GpuOp::PackHalves => vec![gpu::clamp_and_pack(b, x[0], x[1])],
            GpuOp::HalvesSub => {
                vec![b.view(b.binary(FSub, halves(b, &x[..1]), halves(b, &x[1..])), Lane::Word)]
            }
            GpuOp::HalvesMulAdd => {
                let operands: Vec<_> = x.chunks(1).map(|word| halves(b, word)).collect();
                vec![b.view(b.intrinsic("llvm.fma.v2f16", b.ty(Lane::Half, 2), &operands), Lane::Word)]
            }
            GpuOp::Wmma(fragments) => wmma(b, fragments, x),
            GpuOp::CopyStart => {
                gpu::copy_at_once(b, x[0], x[1]);
                Vec::new()
            }
            GpuOp::CopyCommit | GpuOp::CopyWait(_) | GpuOp::PrefetchRange => Vec::new(),
            _ => return Err(refusal()),
        })
    }

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
        if self.chip.family < Family::Rdna3 {
            return portable::dot4(b, sum, unsigned, signed);
        }
        let (no, yes) = (bit(b, false), bit(b, true));
        b.per_lane([sum, unsigned, signed], |[sum, unsigned, signed]| {
            b.intrinsic("llvm.amdgcn.sudot4", sum.get_type(), &[no, unsigned, yes, signed, sum, no])
        })
    }

    fn signed_dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        b.per_lane([sum, x, y], |[sum, x, y]| {
            b.intrinsic("llvm.amdgcn.sdot4", sum.get_type(), &[x, y, sum, bit(b, false)])
        })
    }

    fn byte_lookup<'c>(&self, b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
        let quarter = |index: usize| b.word_like(word, table[index]);
        let low_bits = b.immediate(And, word, 0x0707_0707);
        let [low, high] = [0, 2].map(|first| permute(b, quarter(first), quarter(first + 1), low_bits));
        let halves = b.immediate(And, b.immediate(LShr, word, 1), 0x0404_0404);
        permute(b, low, high, b.immediate(Or, halves, 0x0302_0100))
    }

    fn load<'c>(&self, b: &Builder<'c>, load: Load<'c>) -> Value<'c> {
        if (load.space, load.access) != (Space::Global, Access::Coherent) {
            return portable::load(b, load);
        }
        // Atomic loads are scalars.
        let lane = b.lane(load.ty.const_zero(), 0).get_type();
        let bytes = b.bits(lane) / 8;
        let offsets = (0..b.bits(load.ty) / 8).step_by(bytes as usize);
        let load = |offset| b.atomic_load(lane, b.plus(load.base, load.offset + offset as i32), "agent");
        b.vector(&offsets.map(load).collect::<Vec<_>>())
    }

    fn square_root<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        b.per_lane([x], |x| b.lanewise_intrinsic("llvm.amdgcn.sqrt", &x))
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        gpu::round(b, x)
    }
}

fn wmma<'c>(b: &Builder<'c>, fragments: Fragments, x: &[Value<'c>]) -> Vec<Value<'c>> {
    let (factors, sums) = x.split_at(2 * fragments.words() as usize);
    let mut operands: Vec<_> =
        factors.chunks(fragments.words() as usize).map(|words| halves(b, words)).collect();
    operands.push(b.vector(sums));
    let name = match fragments {
        Fragments::Repeated => "wmma.f32.16x16x16.f16.v8f32.v16f16",
        Fragments::Halves => "wmma.f32.16x16x16.f16.v8f32.v8f16",
        Fragments::Quarters => {
            // No lane takes another's factors.
            operands.extend([b.word(0); 3]);
            "mfma.f32.16x16x16f16"
        }
    };
    let results = b.intrinsic(&format!("llvm.amdgcn.{name}"), operands[2].get_type(), &operands);
    if fragments != Fragments::Quarters {
        // LLVM would sink a loop's WMMAs to its last block, and spill the factors that were loaded for them.
        b.assembly("", "v", Effect::Ordered, &[], &[results]);
    }
    (0..fragments.sums()).map(|sum| b.lane(results, sum)).collect()
}

fn halves<'c>(b: &Builder<'c>, words: &[Value<'c>]) -> Value<'c> {
    b.view(b.vector(words), Lane::Half)
}

fn index<'c>(b: &Builder<'c>, name: &str) -> Value<'c> {
    b.intrinsic(&format!("llvm.amdgcn.{name}"), b.ty(Lane::Word, 1), &[])
}

fn bit<'c>(b: &Builder<'c>, value: bool) -> Value<'c> {
    b.constant(Lane::Bit, 1, value.into())
}

/// Each byte of the selector numbers a byte of `low` followed by `high`.
fn permute<'c>(b: &Builder<'c>, low: Value<'c>, high: Value<'c>, selector: Value<'c>) -> Value<'c> {
    b.per_lane([high, low, selector], |operands| {
        b.intrinsic("llvm.amdgcn.perm", b.ty(Lane::Word, 1), &operands)
    })
}
