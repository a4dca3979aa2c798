//! What this machine's processor has.

pub mod names;

use crate::HostCode;

impl HostCode {
    /// Whether the code may use a feature.
    pub fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|own| own == feature)
    }

    /// Whether this processor is known to have every feature.
    pub fn runs_here(&self) -> bool {
        self.architecture == std::env::consts::ARCH
            && self.features.iter().all(|feature| has_feature(feature) == Some(true))
    }
}

/// `None` for a name that this release does not know. It also asks the system for any state that the
/// feature needs.
pub fn has_feature(feature: &str) -> Option<bool> {
    /// The detection macros take only literals.
    #[allow(unused_macros)]
    macro_rules! detect_among {
        ($detected:ident: $($name:tt)*) => {
            match feature {
                $($name => return Some(std::arch::$detected!($name)),)*
                _ => {}
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match feature {
        "amx-tile" => return Some(has_tiles(24)),
        "amx-int8" => return Some(has_tiles(25)),
        _ => {}
    }
    #[cfg(target_arch = "x86_64")]
    detect_among!(is_x86_feature_detected:
        "adx" "aes" "avx" "avx2" "avx512bf16" "avx512bitalg" "avx512bw" "avx512cd" "avx512dq" "avx512f"
        "avx512fp16" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vl" "avx512vnni" "avx512vp2intersect"
        "avx512vpopcntdq" "avxifma" "avxneconvert" "avxvnni" "avxvnniint16" "avxvnniint8" "bmi1" "bmi2"
        "cmpxchg16b" "f16c" "fma" "fxsr" "gfni" "lzcnt" "movbe" "pclmulqdq" "popcnt" "sha" "sse" "sse2" "sse3"
        "sse4.1" "sse4.2" "sse4a" "ssse3" "vaes" "vpclmulqdq" "xsave");
    #[cfg(target_arch = "aarch64")]
    detect_among!(is_aarch64_feature_detected:
        "aes" "bf16" "crc" "dotprod" "fhm" "fp" "fp16" "i8mm" "lse" "neon" "rcpc" "rdm" "sha2" "sha3" "sve" "sve2");
    None
}

/// Whether an AMX bit of CPUID leaf 7 is set, and Linux lets this process use the tile registers.
#[cfg(target_arch = "x86_64")]
fn has_tiles(bit: u32) -> bool {
    use std::arch::x86_64::__cpuid_count;
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    __cpuid_count(0, 0).eax >= 7
        && __cpuid_count(7, 0).edx >> bit & 1 == 1
        // SAFETY: the request takes no pointers.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
}
