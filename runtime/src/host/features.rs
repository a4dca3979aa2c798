//! Whether this processor can run a plan's host code.

use std::env::consts::ARCH;

use sinter_plan::{HostCode, has_feature};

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

#[cfg(target_arch = "x86_64")]
fn detect(feature: &str) -> Option<bool> {
    match feature {
        "amx-tile" => Some(has_tiles(24)),
        "amx-int8" => Some(has_tiles(25)),
        "amx-bf16" => Some(has_tiles(22)),
        _ => has_feature(feature),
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

#[cfg(not(target_arch = "x86_64"))]
fn detect(feature: &str) -> Option<bool> {
    has_feature(feature)
}
