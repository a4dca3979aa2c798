//! NVIDIA GPUs, by compute capability.

use sinter_kernels::{Dot, Gpu};

/// `capability` is 90 for sm_90.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Architecture {
    pub capability: u32,
}

/// Capability, processors on a typical GPU, and KiB of shared memory that a block can have.
const ARCHITECTURES: [(u32, u32, u32); 13] = [
    (61, 30, 48),
    (70, 80, 96),
    (75, 40, 64),
    (80, 108, 163),
    (86, 82, 99),
    (87, 16, 163),
    (89, 128, 99),
    (90, 132, 227),
    (100, 148, 227),
    (103, 148, 227),
    (110, 20, 227),
    (120, 170, 99),
    (121, 48, 99),
];

impl Architecture {
    /// The oldest that has as much shared memory as any Moore Threads GPU.
    #[cfg(feature = "llvm")]
    pub const FOR_MUSA_KERNELS: Self = Self { capability: 61 };

    pub fn parse(name: &str) -> Result<Self, String> {
        let name = if name == "sm_90a" { "sm_90" } else { name };
        let digits =
            name.strip_prefix("sm_").filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
        match digits.and_then(|digits| digits.parse().ok()) {
            Some(..61) => Err("the oldest supported architecture is sm_61".to_owned()),
            Some(capability @ 100..1000) => Ok(Self { capability }),
            Some(capability) if ARCHITECTURES.iter().any(|architecture| architecture.0 == capability) => {
                Ok(Self { capability })
            }
            _ => Err("expected sm_61, sm_70, sm_75, sm_80, sm_86, sm_87, sm_89, sm_90, or sm_100 and later"
                .to_owned()),
        }
    }

    /// Wgmma belongs to sm_90a, whose code runs on no later GPU.
    pub fn has_wgmma(self) -> bool {
        self.capability == 90
    }

    pub fn gpu(self) -> Gpu {
        // An unknown GPU gets the least shared memory that any has had since sm_80.
        let known = ARCHITECTURES.into_iter().find(|architecture| architecture.0 == self.capability);
        let (_, processors, local_kib) = known.unwrap_or((self.capability, 128, 99));
        Gpu {
            subgroup: 32,
            local_bytes: local_kib * 1024,
            processors,
            dot: Dot::Quads,
            shuffles: true,
            atomics: true,
            exponentials: true,
            // Volta's multiply another shape, and it has no load of tiles.
            tensor_cores: self.capability >= 75,
            wgmma: self.has_wgmma(),
            wmma: None,
            early_launch: self.capability >= 90,
        }
    }
}
