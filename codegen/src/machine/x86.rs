//! x86-64 processors, by their features.

use sinter_kernels::{Cpu, Dot, Memory};
use sinter_plan::HostCode;
use sinter_plan::processor_names::{AMX, AVX_VNNI, AVX512_VBMI, AVX512_VNNI, FeatureSet, INTEL, V3, V4};

/// The features that choose between lowerings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Features {
    /// All of x86-64-v3.
    pub avx2: bool,
    /// All of x86-64-v4.
    pub avx512: bool,
    pub avx_vnni: bool,
    pub avx512_vnni: bool,
    pub avx512_vbmi: bool,
    pub amx: bool,
}

impl Features {
    pub fn of(host: &HostCode) -> Self {
        let has = |set: FeatureSet| set.iter().all(|name| host.has(name));
        Self {
            avx2: has(V3),
            avx512: has(V4),
            avx_vnni: has(AVX_VNNI),
            avx512_vnni: has(AVX512_VNNI),
            avx512_vbmi: has(AVX512_VBMI),
            amx: has(AMX),
        }
    }
}

/// Only LLVM has vectors of more than 128 bits, and the instructions that need them.
pub(super) fn cpu(host: &HostCode, through_llvm: bool) -> Cpu {
    let features = Features::of(host);
    let (lanes, registers, has_vnni) = match features {
        _ if !through_llvm => (4, 16, features.avx_vnni || features.avx512_vnni),
        Features { avx512: true, .. } => (16, 32, features.avx512_vnni),
        Features { avx2: true, .. } => (8, 16, features.avx_vnni),
        _ => (4, 16, features.avx_vnni),
    };
    Cpu {
        lanes,
        registers,
        dot: if has_vnni { Dot::Quads } else { Dot::Pairs },
        byte_tables: through_llvm && features.avx512_vbmi,
        matrix_unit: through_llvm && features.amx,
        octets: false,
        memory: memory(host),
    }
}

/// An Intel core has few requests to memory in flight unless several of its stream prefetchers run,
/// and its second cache level is slower than its multipliers. Of AMD's, Zen 3 reads a tenth more through
/// four streams, if their prefetches stay within its first cache level, and Zen 4 needs only one.
fn memory(host: &HostCode) -> Memory {
    match host.tuned_for.as_deref() {
        Some(INTEL) => Memory { streams: 8, spare_units: 1, staging_bytes: 24 << 10 },
        _ if Features::of(host).avx2 && !Features::of(host).avx512 => {
            Memory { streams: 4, ..super::USUAL_MEMORY }
        }
        _ => super::USUAL_MEMORY,
    }
}
