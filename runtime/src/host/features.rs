//! Whether this processor can run a plan's host code.

use std::env::consts::ARCH;

use sinter_plan::HostCode;

use crate::{Error, Result};

/// Refuses code that would stop this processor with an illegal instruction, and asks the system for
/// any state that the code needs. `target` is for the message.
pub fn check_host_code(code: &HostCode, target: &str) -> Result<()> {
    let refuse = |reason: String| {
        Err(Error::Unsupported(format!(
            "this plan is for {target}, {reason}; compile it again for this machine"
        )))
    };
    if code.architecture != ARCH {
        return refuse(format!("which is {}, and this processor is {ARCH}", code.architecture));
    }
    let with_answer = |answer| -> Vec<&str> {
        code.features.iter().map(String::as_str).filter(|feature| detect(feature) == answer).collect()
    };
    match (with_answer(Some(false)).join(", "), with_answer(None).join(", ")) {
        (missing, _) if !missing.is_empty() => refuse(format!("and this processor lacks {missing}")),
        (_, unknown) if !unknown.is_empty() => refuse(format!("and this release cannot check for {unknown}")),
        _ => Ok(()),
    }
}

/// The detection macros take only literals.
#[allow(unused_macros)]
macro_rules! detect_among {
    ($feature:expr, $detected:ident: $($name:tt)*) => {
        match $feature {
            $($name => Some(std::arch::$detected!($name)),)*
            _ => None,
        }
    };
}

#[cfg(target_arch = "x86_64")]
fn detect(feature: &str) -> Option<bool> {
    match feature {
        "amx-tile" => Some(has_tiles(24)),
        "amx-int8" => Some(has_tiles(25)),
        "amx-bf16" => Some(has_tiles(22)),
        _ => detect_among!(feature, is_x86_feature_detected:
            "adx" "aes" "avx" "avx2" "avx512bf16" "avx512bitalg" "avx512bw" "avx512cd" "avx512dq" "avx512f"
            "avx512fp16" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vl" "avx512vnni" "avx512vp2intersect"
            "avx512vpopcntdq" "avxifma" "avxneconvert" "avxvnni" "avxvnniint16" "avxvnniint8" "bmi1" "bmi2"
            "cmpxchg16b" "f16c" "fma" "fxsr" "gfni" "lzcnt" "movbe" "pclmulqdq" "popcnt" "sha" "sse" "sse2" "sse3"
            "sse4.1" "sse4.2" "sse4a" "ssse3" "vaes" "vpclmulqdq" "xsave"),
    }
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

#[cfg(target_arch = "aarch64")]
fn detect(feature: &str) -> Option<bool> {
    detect_among!(feature, is_aarch64_feature_detected:
        "aes" "bf16" "crc" "dotprod" "fhm" "fp" "fp16" "i8mm" "lse" "neon" "rcpc" "rdm" "sha2" "sha3" "sve" "sve2")
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn detect(_feature: &str) -> Option<bool> {
    None
}
