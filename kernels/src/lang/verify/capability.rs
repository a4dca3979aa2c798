//! What a kernel may ask of its target.

use super::signature::Signature;
use super::{Verdict, require};
use crate::lang::ir::{Access, CpuOp, GpuOp, Kernel, Op};
use crate::{Cpu, Dot, Fragments, Gpu, Target};

const MOST_GPU_THREADS: u32 = 1024;
const GPU_LANES: u32 = 4;

pub(super) fn launch(kernel: &Kernel, target: &Target) -> Verdict {
    let Kernel { threads, local_bytes, .. } = *kernel;
    let (most_threads, most_bytes) = match target {
        Target::Cpu(_) => (1, u32::MAX),
        Target::Gpu(gpu) => (MOST_GPU_THREADS, gpu.local_bytes),
    };
    require((1..=most_threads).contains(&threads), || {
        format!("it has {threads} threads in a block, and the target allows {most_threads}")
    })?;
    require(local_bytes <= most_bytes, || {
        format!("it needs {local_bytes} bytes of shared memory, and the target has {most_bytes}")
    })
}

pub(super) fn operation(op: &Op, found: &Signature, target: &Target) -> Verdict {
    let most_lanes = match target {
        Target::Cpu(cpu) => cpu.lanes,
        Target::Gpu(_) => GPU_LANES,
    };
    for lanes in found.gives.iter().map(|ty| ty.lanes) {
        require(lanes.is_power_of_two() && lanes <= most_lanes, || {
            format!(
                "it has a vector of {lanes} lanes, and the target's have a power of two up to {most_lanes}"
            )
        })?;
    }
    let lacking = match target {
        Target::Cpu(cpu) => lacking_on_cpu(op, cpu),
        Target::Gpu(gpu) => lacking_on_gpu(op, gpu),
    };
    lacking.map_or(Ok(()), |what| Err(format!("the target has no {what}")))
}

fn unless(has: bool, what: &'static str) -> Option<&'static str> {
    (!has).then_some(what)
}

fn lacking_on_cpu(op: &Op, cpu: &Cpu) -> Option<&'static str> {
    match op {
        Op::Gpu(_) => Some("GPU operations"),
        Op::SignedDot4 => unless(cpu.dot == Dot::SignedQuads, "dot product of signed bytes"),
        Op::Cpu(CpuOp::DotPairs | CpuOp::ApplySigns) => unless(cpu.dot == Dot::Pairs, "dot product of pairs"),
        Op::Cpu(CpuOp::ByteTable | CpuOp::SelectBytes { .. } | CpuOp::SpreadBits { .. }) => {
            unless(cpu.byte_tables, "byte tables")
        }
        Op::Cpu(CpuOp::DotOctets) => unless(cpu.octets, "dot product of octets"),
        Op::Cpu(CpuOp::Matrix(_)) => unless(cpu.matrix_unit, "AMX"),
        _ => None,
    }
}

fn lacking_on_gpu(op: &Op, gpu: &Gpu) -> Option<&'static str> {
    use GpuOp::*;
    match op {
        Op::Cpu(_) => Some("CPU operations"),
        Op::SignedDot4 => unless(gpu.dot == Dot::SignedQuads, "dot product of signed bytes"),
        Op::Gpu(ShuffleXor(mask)) => {
            let lanes = gpu.wmma.map_or(gpu.subgroup, Fragments::lanes);
            unless(gpu.shuffles, "shuffles").or(unless(*mask < lanes, "shuffles between subgroups"))
        }
        Op::Gpu(AtomicAdd) | Op::Load { access: Access::Coherent, .. } => unless(gpu.atomics, "atomics"),
        Op::Gpu(Exp2) => unless(gpu.exponentials, "exponentials"),
        Op::Gpu(PackHalves | HalvesSub | HalvesMulAdd | Uniform) => unless(gpu.tensor_cores, "tensor cores"),
        Op::Gpu(LoadTiles { .. } | Mma | Rendezvous { .. }) => unless(gpu.has_mma(), "tensor cores with MMA"),
        Op::Gpu(Wmma(fragments)) => unless(gpu.wmma == Some(*fragments), "WMMA of this kind"),
        Op::Gpu(Wgmma { .. } | WgmmaFence | WgmmaCommit | WgmmaWait(_) | ProxyFence) => {
            unless(gpu.wgmma && gpu.wmma.is_none(), "wgmma")
        }
        // Where they can do nothing, the operations on copies, prefetches and launches are left out.
        _ => None,
    }
}
