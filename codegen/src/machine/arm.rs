//! AArch64 processors: their features, and the immediates that a linker fills in.

use sinter_kernels::{Cpu, Dot};
use sinter_plan::HostCode;

pub(crate) const ARCHITECTURE: &str = "aarch64";

/// Only LLVM lowers `smmla`.
pub(super) fn cpu(host: &HostCode, through_llvm: bool) -> Cpu {
    let dot = if host.has("i8mm") { Dot::Quads } else { Dot::SignedQuads };
    let octets = through_llvm && host.has("i8mm");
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

/// The immediate of an `adrp` at `place`: the distance to the target's page.
pub(crate) fn page_immediate(place: i64, target: i64) -> u32 {
    let pages = ((target >> 12) - (place >> 12)) as u32;
    (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5
}

/// The immediate of the instruction after it: the target's offset in its page, in units of so many bytes.
pub(crate) fn offset_immediate(target: i64, unit: u32) -> u32 {
    ((target as u32 & 0xfff) / unit) << 10
}
