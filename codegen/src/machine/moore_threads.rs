//! Moore Threads GPUs.
//!
//! Their compiler is closed and its intrinsics change between releases, so kernels ask these chips
//! for nothing beyond thread indices, barriers and plain arithmetic.

use sinter_kernels::{Dot, Gpu};

/// `capability` is 22 for mp_22.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chip {
    pub capability: u32,
    processors: u32,
    local_kib: u32,
}

/// An S4000 has been measured at 72 KiB. Until that and the S5000's are confirmed, both get less.
const CHIPS: [Chip; 3] = [
    Chip { capability: 21, processors: 32, local_kib: 28 },
    Chip { capability: 22, processors: 64, local_kib: 48 },
    Chip { capability: 31, processors: 64, local_kib: 48 },
];

impl Chip {
    pub fn parse(name: &str) -> Result<Self, String> {
        let found = CHIPS.into_iter().find(|chip| name == format!("mp_{}", chip.capability));
        found.ok_or_else(|| "expected mp_21, mp_22 or mp_31".to_owned())
    }

    pub fn gpu(self) -> Gpu {
        Gpu {
            subgroup: 32,
            local_bytes: self.local_kib << 10,
            processors: self.processors,
            dot: Dot::Quads,
            shuffles: false,
            atomics: false,
            exponentials: false,
            tensor_cores: false,
            wgmma: false,
            wmma: None,
            early_launch: false,
        }
    }
}
