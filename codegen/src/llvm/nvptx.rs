//! The primitives of NVIDIA GPUs.
//!
//! Most are one line of PTX. The driver's assembler optimizes through inline assembly, and PTX is
//! stable where LLVM's intrinsics change between releases.

use std::ops::Range;

use inkwell::targets::FileType;
use inkwell::types::BasicTypeEnum;
use inkwell::values::BasicValue;
use inkwell::values::InstructionOpcode::{
    Add, And, GetElementPtr, LShr, Or, PtrToInt, Shl, Trunc, Xor, ZExt,
};
use sinter_kernels::lang::ir::{Access, GpuOp, Kernel, Op, Space};

use super::builder::{Builder, Effect, Lane, Value};
use super::gpu::{self, GLOBAL_SPACE, SHARED_SPACE};
use super::portable;
use super::primitives::{Frame, Load, Output, Primitives, Refusal, Setup};
use crate::machine::nvidia::Architecture;

/// PTX 8.1 is the first with saturating conversions to half floats, and needs driver 530.
const PTX_VERSION: (u32, u32) = (8, 1);
/// Earlier GPUs have only fences, and no hints on eviction either.
const FIRST_WITH_MEMORY_ORDERS: u32 = 70;
const PTX_KERNEL_CONVENTION: u32 = 71;
/// The last line of a module's header.
const HEADER_END: &str = ".address_size 64\n";

pub struct Nvptx {
    architecture: Architecture,
}

impl Nvptx {
    pub fn new(architecture: Architecture) -> Self {
        Self { architecture }
    }

    /// Makes one module of several, whose symbols all start with their kernel's name.
    pub fn join(&self, modules: &[Vec<u8>]) -> String {
        let (major, minor) = PTX_VERSION;
        let mut text = format!(".version {major}.{minor}\n.target {}\n{HEADER_END}", self.ptx_target());
        // Generators do their own unrolling.
        text += ".pragma \"nounroll\";\n";
        for module in modules {
            let module = String::from_utf8_lossy(module);
            let body = module.split_once(HEADER_END).map_or(&*module, |(_, body)| body);
            let lines = body.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
            let lines =
                lines.map(|line| line.trim_end_matches([' ', '\t', '\0'])).filter(|line| !line.is_empty());
            text.extend(lines.flat_map(|line| [line, "\n"]));
        }
        text
    }

    /// Later GPUs run the portable code of sm_90.
    fn ptx_target(&self) -> String {
        if self.architecture.has_wgmma() {
            "sm_90a".to_owned()
        } else {
            format!("sm_{}", self.architecture.capability.min(90))
        }
    }
}

impl Primitives for Nvptx {
    fn setup(&self) -> Setup {
        Setup {
            triple: "nvptx64-nvidia-cuda",
            processor: self.ptx_target(),
            features: format!("+ptx{}{}", PTX_VERSION.0, PTX_VERSION.1),
            // Knowing the ranges of thread and block indices shortens address arithmetic.
            peephole_passes: "nvvm-intr-range,instcombine<no-verify-fixpoint>",
            output: Output::File(FileType::Assembly),
            global_space: GLOBAL_SPACE.into(),
            local_space: SHARED_SPACE.into(),
            aligned_accesses: true,
        }
    }

    fn begin<'c>(&self, b: &Builder<'c>, kernel: &Kernel) -> Result<Frame<'c>, Refusal> {
        let [threads, resident] = [kernel.threads, kernel.resident_blocks].map(|count| count.to_string());
        let attributes = [("nvvm.reqntid", threads.as_str()), ("nvvm.minctasm", resident.as_str())];
        let function = gpu::define(b, kernel, &attributes)?;
        function.set_call_conventions(PTX_KERNEL_CONVENTION);

        // An external array of no length is the shared memory that a launch asks for.
        let bytes = b.context.i8_type().array_type(0);
        let local = b.module.add_global(bytes, Some(SHARED_SPACE.into()), &format!("{}$local", kernel.name));
        local.set_alignment(1024);
        Ok(Frame {
            arguments: function.get_params(),
            block_x: special_register(b, "ctaid.x"),
            block_y: special_register(b, "ctaid.y"),
            local: local.as_pointer_value().into(),
        })
    }

    fn special<'c>(&self, b: &Builder<'c>, op: &Op, x: &[Value<'c>]) -> Result<Vec<Value<'c>>, Refusal> {
        let Op::Gpu(op) = *op else { return Err(format!("a GPU has no {op:?}")) };
        let (word, capability) = (b.ty(Lane::Word, 1), self.architecture.capability);
        let ordered = |text: &str, results: &[BasicTypeEnum<'c>]| ptx(b, text, Effect::Ordered, results, x);
        Ok(match op {
            GpuOp::Thread => vec![special_register(b, "tid.x")],
            GpuOp::Barrier => ordered("bar.sync 0;", &[]),
            // `bar` would promise that all threads are at the same instruction.
            GpuOp::Rendezvous { threads } => ordered(&format!("barrier.sync 1, {threads};"), &[]),
            GpuOp::ShuffleXor(mask) => vec![b.per_lane([x[0]], |[value]| shuffle_xor(b, value, mask))],
            // The assembler knows that a broadcast is uniform.
            GpuOp::Uniform => ptx(b, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", Effect::Collective, &[word], x),
            GpuOp::AtomicAdd if capability < FIRST_WITH_MEMORY_ORDERS => {
                ordered("membar.gl; atom.global.add.u32 $0, [$1], $2; membar.gl;", &[word])
            }
            GpuOp::AtomicAdd => ordered("atom.acq_rel.gpu.global.add.u32 $0, [$1], $2;", &[word]),
            GpuOp::Exp2 => vec![pure(b, "ex2.approx.ftz.f32", Lane::Float, [x[0]])],
            GpuOp::Reciprocal => vec![pure(b, "rcp.approx.f32", Lane::Float, [x[0]])],

            GpuOp::PermuteBytes(selector) => {
                vec![permute(b, x[0], x[1], b.word(u32::from(selector & 0x7777)))]
            }
            GpuOp::PickBytes => vec![permute(b, x[0], x[1], x[2])],
            GpuOp::PackHalves if capability < 80 => vec![gpu::clamp_and_pack(b, x[0], x[1])],
            GpuOp::PackHalves => vec![pure(b, "cvt.rn.satfinite.f16x2.f32", Lane::Word, [x[1], x[0]])],
            GpuOp::HalvesSub => vec![pure(b, "sub.rn.f16x2", Lane::Word, [x[0], x[1]])],
            GpuOp::HalvesMulAdd => vec![pure(b, "fma.rn.f16x2", Lane::Word, [x[0], x[1], x[2]])],

            GpuOp::CopyStart if capability < 80 => {
                gpu::copy_at_once(b, x[0], x[1]);
                Vec::new()
            }
            GpuOp::CopyCommit | GpuOp::CopyWait(_) if capability < 80 => Vec::new(),
            GpuOp::CopyStart => ordered("cp.async.cg.shared.global [$0], [$1], 16;", &[]),
            GpuOp::CopyCommit => ordered("cp.async.commit_group;", &[]),
            GpuOp::CopyWait(groups) => ordered(&format!("cp.async.wait_group {groups};"), &[]),

            // Earlier GPUs have no such hint, and start no launch early.
            GpuOp::PrefetchRange | GpuOp::LaunchDependents | GpuOp::AwaitPrevious if capability < 90 => {
                Vec::new()
            }
            GpuOp::PrefetchRange => ordered("cp.async.bulk.prefetch.L2.global [$0], $1;", &[]),
            GpuOp::LaunchDependents => ordered("griddepcontrol.launch_dependents;", &[]),
            GpuOp::AwaitPrevious => ordered("griddepcontrol.wait;", &[]),

            GpuOp::LoadTiles { transposed } => {
                let order = if transposed { ".trans" } else { "" };
                ordered(
                    &format!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {}, [$4];", list(0..4)),
                    &[word; 4],
                )
            }
            GpuOp::Mma if capability < 80 => {
                let left = mma(b, &x[0..2], &x[4..5], &x[6..]);
                mma(b, &x[2..4], &x[5..6], &left)
            }
            GpuOp::Mma => mma(b, &x[0..4], &x[4..6], &x[6..]),

            GpuOp::Wgmma { columns, transposed } => wgmma(b, columns, transposed, x),
            GpuOp::WgmmaFence => ordered("wgmma.fence.sync.aligned;", &[]),
            GpuOp::WgmmaCommit => ordered("wgmma.commit_group.sync.aligned;", &[]),
            GpuOp::WgmmaWait(groups) => {
                in_place(b, &format!("wgmma.wait_group.sync.aligned {groups};"), x, &[])
            }
            GpuOp::ProxyFence => ordered("fence.proxy.async.shared::cta;", &[]),
            GpuOp::Wmma(_) => return Err(format!("sm_{capability} has no {op:?}")),
        })
    }

    fn prefetch<'c>(&self, b: &Builder<'c>, address: Value<'c>, space: Space, near: bool) {
        if space == Space::Global {
            let level = if near { 1 } else { 2 };
            ptx(b, &format!("prefetch.global.L{level} [$0];"), Effect::Ordered, &[], &[address]);
        }
    }

    fn dot4<'c>(&self, b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
        pure(b, "dp4a.u32.s32", Lane::Word, [unsigned, signed, sum])
    }

    fn byte_lookup<'c>(&self, b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
        let constant = |bits| b.word_like(word, bits);
        let quarter = |index: usize| constant(table[index]);
        // The low three bits of each byte become the four nibbles of a selector.
        let low_bits = b.immediate(And, word, 0x0707_0707);
        let paired = b.binary(Add, low_bits, b.immediate(LShr, low_bits, 4));
        let selector = permute(b, paired, constant(0), constant(0x4420));
        let [low, high] = [0, 2].map(|first| permute(b, quarter(first), quarter(first + 1), selector));
        // The top bit of a selector's nibble spreads the sign of the chosen byte.
        let is_high = permute(b, b.immediate(Shl, word, 4), constant(0), constant(0xba98));
        b.binary(Xor, low, b.binary(And, b.binary(Xor, low, high), is_high))
    }

    fn load<'c>(&self, b: &Builder<'c>, load: Load<'c>) -> Value<'c> {
        let is_old = self.architecture.capability < FIRST_WITH_MEMORY_ORDERS;
        let kind = match (load.space, load.access) {
            (Space::Local, _) | (_, Access::Plain) => return portable::load(b, load),
            (_, Access::Streaming) if is_old => "global.cs",
            (_, Access::Coherent) if is_old => "volatile.global",
            // With `.nc`, the assembler would move it past barriers, to just before its use.
            (_, Access::Streaming) => "global.L1::no_allocate",
            (_, Access::Coherent) => "relaxed.gpu.global",
        };
        let bits = b.bits(load.ty);
        let count = bits.div_ceil(32) as usize;
        let destination =
            if count == 1 { format!("u{bits} $0") } else { format!("v{count}.u32 {}", list(0..count)) };
        let text = format!("ld.{kind}.{destination}, [${count}+{}];", load.offset);
        let words =
            b.vector(&ptx(b, &text, Effect::Ordered, &vec![b.ty(Lane::Word, 1); count], &[load.base]));
        let loaded = match bits {
            8 => b.cast(Trunc, words, Lane::Byte),
            16 => b.cast(Trunc, words, Lane::Short),
            _ => words,
        };
        b.bitcast(loaded, load.ty)
    }

    fn float_divide<'c>(&self, b: &Builder<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
        pure(b, "div.full.f32", Lane::Float, [x, y])
    }

    fn square_root<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        pure(b, "sqrt.approx.f32", Lane::Float, [x])
    }

    fn round<'c>(&self, b: &Builder<'c>, x: Value<'c>) -> Value<'c> {
        pure(b, "cvt.rni.s32.f32", Lane::Word, [x])
    }
}

fn special_register<'c>(b: &Builder<'c>, name: &str) -> Value<'c> {
    b.intrinsic(&format!("llvm.nvvm.read.ptx.sreg.{name}"), b.ty(Lane::Word, 1), &[])
}

fn permute<'c>(b: &Builder<'c>, low: Value<'c>, high: Value<'c>, selector: Value<'c>) -> Value<'c> {
    pure(b, "prmt.b32", Lane::Word, [low, high, selector])
}

fn shuffle_xor<'c>(b: &Builder<'c>, value: Value<'c>, mask: u32) -> Value<'c> {
    if value.get_type() == b.ty(Lane::Bit, 1) {
        return b.cast(Trunc, shuffle_xor(b, b.cast(ZExt, value, Lane::Word), mask), Lane::Bit);
    }
    let text = format!("shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;");
    ptx(b, &text, Effect::Collective, &[value.get_type()], &[value])[0]
}

/// An MMA over 8 columns for each word of `right`.
fn mma<'c>(b: &Builder<'c>, left: &[Value<'c>], right: &[Value<'c>], sums: &[Value<'c>]) -> Vec<Value<'c>> {
    let (first_right, first_sum) = (4 + left.len(), 4 + left.len() + right.len());
    let operands =
        [0..4, 4..first_right, first_right..first_sum, first_sum..first_sum + 4].map(list).join(", ");
    let text = format!("mma.sync.aligned.m16n8k{}.row.col.f32.f16.f16.f32 {operands};", 8 * right.len());
    ptx(b, &text, Effect::Collective, &[b.ty(Lane::Float, 1); 4], &[left, right, sums].concat())
}

fn wgmma<'c>(b: &Builder<'c>, columns: u32, transposed: bool, operands: &[Value<'c>]) -> Vec<Value<'c>> {
    let count = columns as usize / 2;
    let (factors, sums) = operands.split_at(operands.len() - count);
    let (&right, left) = factors.split_last().expect("a verified wgmma has factors");
    let (right, right_offset) = descriptor(b, right, transposed);
    let mut setup = format!(".reg .b64 a, b; add.s64 b, ${}, {right_offset};", count + left.len());
    // The last constants say which operands in shared memory are transposed.
    let (factors, left, transposes) = match *left {
        [left] => {
            let (left, offset) = descriptor(b, left, false);
            setup += &format!(" add.s64 a, ${count}, {offset};");
            (vec![left, right], "a".to_owned(), format!("0, {}", u32::from(transposed)))
        }
        _ => ([left, &[right]].concat(), list(count..count + 4), u32::from(transposed).to_string()),
    };
    // Overwriting sums that start at zero saves clearing their registers.
    let is_zero = |sum: &Value| sum.into_float_value().get_constant().is_some_and(|(value, _)| value == 0.0);
    let adds = !sums.iter().all(is_zero);
    // The two ones say to negate neither operand.
    let text = format!(
        "{{ {setup} wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {}, {left}, b, {}, 1, 1, {transposes}; }}",
        list(0..count),
        u32::from(adds),
    );
    match adds {
        true => in_place(b, &text, sums, &factors),
        false => ptx(b, &text, Effect::Ordered, &vec![b.ty(Lane::Float, 1); count], &factors),
    }
}

/// A wgmma's matrix descriptor, which counts in units of 16 bytes, and a constant to add to it. The
/// wgmmas of one stage then share a descriptor, where each would otherwise keep its own in registers.
///
/// Bits 0 to 13 hold the address, bits 32 to 45 the distance between groups of eight rows, and the
/// top two the 128-byte swizzle. From bit 16 lies the distance between panels of 64 columns, which
/// only a transposed matrix uses, and which is otherwise 1 by convention.
fn descriptor<'c>(b: &Builder<'c>, rows: Value<'c>, transposed: bool) -> (Value<'c>, u64) {
    let (rows, offset) = split_offset(rows).unwrap_or((rows, 0));
    let panel_distance = if transposed { 2048 / 16 } else { 1 };
    let layout = 1 << 62 | (1024 / 16) << 32 | panel_distance << 16;
    let address = b.immediate(And, b.immediate(LShr, b.cast(PtrToInt, rows, Lane::Word), 4), 0x3fff);
    (b.binary(Or, b.cast(ZExt, address, Lane::Long), b.constant(Lane::Long, 1, layout)), offset / 16)
}

/// The base of a pointer that is a constant multiple of 16 bytes after it, and that constant.
fn split_offset(pointer: Value<'_>) -> Option<(Value<'_>, u64)> {
    let step = pointer.as_instruction_value().filter(|step| step.get_opcode() == GetElementPtr)?;
    let [base, bytes] = [0, 1].map(|index| step.get_operand(index).and_then(|operand| operand.value()));
    let bytes = u64::try_from(bytes?.into_int_value().get_sign_extended_constant()?).ok()?;
    bytes.is_multiple_of(16).then_some((base?, bytes))
}

/// An instruction with one result and no effects, on each lane.
fn pure<'c, const N: usize>(
    b: &Builder<'c>,
    name: &str,
    result: Lane,
    operands: [Value<'c>; N],
) -> Value<'c> {
    let text = format!("{name} {};", places(0..N + 1));
    b.per_lane(operands, |operands| ptx(b, &text, Effect::None, &[b.ty(result, 1)], &operands)[0])
}

/// In `text`, the results are `$0` and up, and the operands follow them.
fn ptx<'c>(
    b: &Builder<'c>,
    text: &str,
    effect: Effect,
    results: &[BasicTypeEnum<'c>],
    operands: &[Value<'c>],
) -> Vec<Value<'c>> {
    let outputs = results.iter().map(|&ty| format!("={}", register_class(b, ty)));
    let inputs = operands.iter().map(|operand| register_class(b, operand.get_type()).to_owned());
    let clobber = (effect == Effect::Ordered).then(|| "~{memory}".to_owned());
    let constraints: Vec<String> = outputs.chain(inputs).chain(clobber).collect();
    b.assembly(text, &constraints.join(","), effect, results, operands)
}

/// An ordered instruction whose results take the registers of `sums`.
fn in_place<'c>(b: &Builder<'c>, text: &str, sums: &[Value<'c>], operands: &[Value<'c>]) -> Vec<Value<'c>> {
    let results: Vec<_> = sums.iter().map(Value::get_type).collect();
    let outputs = results.iter().map(|&ty| format!("={}", register_class(b, ty)));
    let inputs = operands.iter().map(|operand| register_class(b, operand.get_type()).to_owned());
    let ties = (0..sums.len()).map(|result| result.to_string());
    let constraints: Vec<String> =
        outputs.chain(inputs).chain(ties).chain(["~{memory}".to_owned()]).collect();
    b.assembly(text, &constraints.join(","), Effect::Ordered, &results, &[operands, sums].concat())
}

fn register_class<'c>(b: &Builder<'c>, ty: BasicTypeEnum<'c>) -> &'static str {
    match ty {
        BasicTypeEnum::FloatType(_) => "f",
        _ if b.bits(ty) == 64 => "l",
        _ => "r",
    }
}

fn places(range: Range<usize>) -> String {
    range.map(|place| format!("${place}")).collect::<Vec<_>>().join(", ")
}

/// A vector of registers.
fn list(range: Range<usize>) -> String {
    format!("{{{}}}", places(range))
}
