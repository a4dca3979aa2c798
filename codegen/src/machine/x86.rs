//! x86-64 processors. One is known only by the features that Sinter's code can use, so a plan asks
//! for nothing more, and by whether Intel made it.

use sinter_kernels::Memory;
use sinter_plan::HostCode;

const INTEL: &str = "intel";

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

type FeatureSet = &'static [&'static str];

const V2: FeatureSet = &["sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"];
const V3: FeatureSet = &["avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt"];
const V4: FeatureSet = &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"];
const AVX_VNNI: FeatureSet = &["avxvnni"];
const AVX512_VNNI: FeatureSet = &["avx512vnni"];
const AVX512_VBMI: FeatureSet = &["avx512vbmi"];
const AMX: FeatureSet = &["amx-tile", "amx-int8"];

/// LLVM's processor names, by their features.
const PROCESSORS: [(&[FeatureSet], &str); 8] = [
    (
        &[V2],
        "x86-64-v2 nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i silvermont slm goldmont \
         goldmont-plus tremont btver2 bdver1 bdver2 bdver3",
    ),
    (&[V2, V3], "x86-64-v3 haswell core-avx2 broadwell skylake knl knm bdver4 znver1 znver2 znver3"),
    (
        &[V2, V3, AVX_VNNI],
        "alderlake raptorlake meteorlake gracemont arrowlake arrowlake-s lunarlake pantherlake wildcatlake \
         sierraforest grandridge clearwaterforest",
    ),
    (&[V2, V3, V4], "x86-64-v4 skylake-avx512 skx cannonlake"),
    (&[V2, V3, V4, AVX512_VNNI], "cascadelake cooperlake"),
    (&[V2, V3, V4, AVX512_VNNI, AVX512_VBMI], "icelake-client icelake-server tigerlake rocketlake znver4"),
    (&[V2, V3, V4, AVX_VNNI, AVX512_VNNI, AVX512_VBMI], "novalake znver5"),
    (
        &[V2, V3, V4, AVX_VNNI, AVX512_VNNI, AVX512_VBMI, AMX],
        "sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids",
    ),
];

impl Features {
    pub fn of(host: &HostCode) -> Self {
        let has =
            |set: FeatureSet| set.iter().all(|name| host.features.iter().any(|feature| feature == name));
        Self {
            avx2: has(V3),
            avx512: has(V4),
            avx_vnni: has(AVX_VNNI),
            avx512_vnni: has(AVX512_VNNI),
            avx512_vbmi: has(AVX512_VBMI),
            amx: has(AMX),
        }
    }

    pub fn has_vnni(self) -> bool {
        self.avx_vnni || self.avx512_vnni
    }

    #[cfg(feature = "llvm")]
    pub fn lanes(self) -> u32 {
        match self {
            Self { avx512: true, .. } => 16,
            Self { avx2: true, .. } => 8,
            _ => 4,
        }
    }

    /// The processor at its full vector width.
    #[cfg(feature = "llvm")]
    pub fn cpu(self, memory: Memory) -> sinter_kernels::Cpu {
        use sinter_kernels::{Cpu, Dot};
        let (registers, quads) = if self.avx512 { (32, self.avx512_vnni) } else { (16, self.avx_vnni) };
        Cpu {
            lanes: self.lanes(),
            registers,
            dot: if quads { Dot::Quads } else { Dot::Pairs },
            byte_tables: self.avx512_vbmi,
            matrix_unit: self.amx,
            memory,
        }
    }
}

/// An Intel core has few requests to memory in flight unless several of its stream prefetchers run,
/// and its second cache level is slower than its multipliers. Neither holds for AMD's.
pub(super) fn memory(host: &HostCode) -> Memory {
    match host.tuned_for.as_deref() {
        Some(INTEL) => Memory { streams: 8, staging_bytes: 24 << 10 },
        _ => super::USUAL_MEMORY,
    }
}

pub(super) fn named(name: &str) -> Option<HostCode> {
    let found = PROCESSORS.iter().find(|(_, names)| names.split(' ').any(|known| known == name));
    let intel = !["x86-64", "btver", "bdver", "znver"].iter().any(|family| name.starts_with(family));
    found.map(|(sets, _)| host_code(sets, intel))
}

/// The best supported set of features that this machine has.
#[cfg(target_arch = "x86_64")]
pub(super) fn detect() -> Option<HostCode> {
    let present =
        |sets: &[FeatureSet]| sets.concat().iter().all(|name| sinter_plan::has_feature(name) == Some(true));
    let maker = std::arch::x86_64::__cpuid(0);
    let intel = [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).concat() == b"GenuineIntel";
    PROCESSORS.iter().rev().find(|(sets, _)| present(sets)).map(|(sets, _)| host_code(sets, intel))
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn detect() -> Option<HostCode> {
    None
}

fn host_code(sets: &[FeatureSet], intel: bool) -> HostCode {
    HostCode {
        architecture: "x86_64".to_owned(),
        features: sets.concat().into_iter().map(String::from).collect(),
        tuned_for: intel.then(|| INTEL.to_owned()),
    }
}
