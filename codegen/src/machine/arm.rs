//! AArch64 processors, by their features.

use sinter_kernels::{Cpu, Dot};
use sinter_plan::HostCode;

pub(crate) const ARCHITECTURE: &str = "aarch64";

pub(crate) fn has(host: &HostCode, feature: &str) -> bool {
    host.features.iter().any(|name| name == feature)
}

/// Only LLVM lowers `smmla`.
pub(super) fn cpu(host: &HostCode, through_llvm: bool) -> Cpu {
    let dot = if has(host, "i8mm") { Dot::Quads } else { Dot::SignedQuads };
    let octets = through_llvm && has(host, "i8mm");
    Cpu {
        lanes: 4,
        registers: 32,
        dot,
        byte_tables: false,
        matrix_unit: false,
        octets,
        memory: super::USUAL_MEMORY,
    }
}
