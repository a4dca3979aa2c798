//! The processors that `--target cpu:NAME` can name. One is known only by the features that Sinter's code
//! can use, so a plan asks for nothing more, and by whether Intel made it.

use crate::HostCode;

pub const INTEL: &str = "intel";

pub type FeatureSet = &'static [&'static str];

const V2: FeatureSet = &["sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"];
pub const V3: FeatureSet = &["avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt"];
pub const V4: FeatureSet = &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"];
pub const AVX_VNNI: FeatureSet = &["avxvnni"];
pub const AVX512_VNNI: FeatureSet = &["avx512vnni"];
pub const AVX512_VBMI: FeatureSet = &["avx512vbmi"];
pub const AMX: FeatureSet = &["amx-tile", "amx-int8"];

/// LLVM's processor names, by their features.
const X86: [(&[FeatureSet], &str); 8] = [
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

/// LLVM's names of architectures and processors, by their features.
const ARM: [(&[FeatureSet], &str); 3] = [
    (&[&["neon"]], "armv8-a cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 thunderx2t99 a64fx"),
    (
        &[&["neon", "lse", "dotprod"]],
        "armv8.2-a+dotprod armv8.4-a cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-x1 \
         neoverse-n1 tsv110 apple-m1",
    ),
    (
        &[&["neon", "lse", "dotprod", "i8mm"]],
        "armv8.6-a cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 cortex-x3 \
         cortex-x4 cortex-x925 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 grace ampere1 apple-m2 \
         apple-m3 apple-m4",
    ),
];

impl HostCode {
    pub fn named(name: &str) -> Option<Self> {
        rows()
            .find(|(_, names)| names.split(' ').any(|known| known == name))
            .map(|(code, _)| code.tuned(is_intel(name)))
    }

    /// The best supported set of features that this machine has.
    pub fn detect() -> Option<Self> {
        rows().rfind(|(code, _)| code.runs_here()).map(|(code, _)| code.tuned(runs_on_intel()))
    }

    /// The first name with these features, and if possible with this tuning.
    pub fn name(&self) -> Option<&'static str> {
        let (_, names) = rows().find(|(code, _)| code.features == self.features)?;
        names.split(' ').min_by_key(|name| Self::named(name).as_ref() != Some(self))
    }

    fn tuned(self, for_intel: bool) -> Self {
        let tuned_for = (for_intel && self.architecture == "x86_64").then(|| INTEL.to_owned());
        Self { tuned_for, ..self }
    }
}

/// Each architecture's rows, from the least capable.
fn rows() -> impl DoubleEndedIterator<Item = (HostCode, &'static str)> {
    let of = |architecture: &'static str, table: &'static [(&[FeatureSet], &str)]| {
        table.iter().map(move |&(sets, names)| {
            let features = sets.concat().into_iter().map(String::from).collect();
            (HostCode { architecture: architecture.to_owned(), features, tuned_for: None }, names)
        })
    };
    of("x86_64", &X86).chain(of("aarch64", &ARM))
}

fn is_intel(name: &str) -> bool {
    !["x86-64", "btver", "bdver", "znver"].iter().any(|family| name.starts_with(family))
}

#[cfg(target_arch = "x86_64")]
fn runs_on_intel() -> bool {
    let maker = std::arch::x86_64::__cpuid(0);
    [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).concat() == b"GenuineIntel"
}

#[cfg(not(target_arch = "x86_64"))]
fn runs_on_intel() -> bool {
    false
}

#[test]
fn the_name_of_every_processor_gives_its_code_back() {
    for name in rows().flat_map(|(_, names)| names.split(' ')) {
        let code = HostCode::named(name).unwrap();
        assert_eq!(HostCode::named(code.name().unwrap()), Some(code), "{name}");
    }
    assert_eq!(HostCode::named("znver3").unwrap().name(), Some("x86-64-v3"));
    assert_eq!(HostCode::named("skylake").unwrap().name(), Some("haswell"));
}
