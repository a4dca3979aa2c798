//! What placement and the predicted speed assume of each kind of device.

use sinter_codegen::Machine;
use sinter_kernels::Target;

/// A single-token launch takes `launch_seconds` plus its bytes, and at least `shortest_seconds`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    /// Bytes a second that kernels read from its memory.
    pub bandwidth: f64,
    /// Multiplications and additions a second in large matmuls.
    pub operations: f64,
    /// Bytes a second from the host to a GPU.
    pub link: f64,
    pub launch_seconds: f64,
    pub shortest_seconds: f64,
}

/// GB/s of a typical GPU of each architecture. Only sm_90's is measured, on an H100; the others
/// are round estimates somewhat below the GPU's peak.
const BANDWIDTHS: [(&str, f64); 14] = [
    ("sm_61", 290.0),
    ("sm_70", 780.0),
    ("sm_75", 270.0),
    ("sm_80", 1700.0),
    ("sm_86", 800.0),
    ("sm_89", 850.0),
    ("sm_90", 3100.0),
    ("sm_100", 6500.0),
    ("sm_120", 1500.0),
    ("sm_121", 230.0),
    ("gfx906", 750.0),
    ("gfx1030", 400.0),
    ("mp_21", 350.0),
    ("mp_22", 600.0),
];

const OTHER_GPU_BANDWIDTH: f64 = 500.0;

/// GB/s of PCIe 5 as measured on an H100, and of PCIe 4, which the others are taken to have.
const LINK_BANDWIDTHS: [f64; 2] = [40.0, 22.0];

/// GB/s that kernels read on a typical host of each kind. Sixteen Emerald Rapids cores read from 105
/// to 170, and the other figures scale the middle of that by their memory's peak.
const SERVER_BANDWIDTHS: [(&str, f64); 4] = [
    ("skylake-avx512 skx cascadelake cooperlake", 50.0),
    ("icelake-server", 75.0),
    ("sapphirerapids emeraldrapids sierraforest", 130.0),
    ("graniterapids diamondrapids clearwaterforest", 220.0),
];

impl Speed {
    pub fn of(machine: &Machine) -> Self {
        let (gigabytes, launch, shortest) = match machine.target() {
            Target::Cpu(cpu) => {
                let name = machine.name().trim_start_matches("cpu:");
                let known =
                    SERVER_BANDWIDTHS.iter().find(|(names, _)| names.split(' ').any(|known| known == name));
                // Without a name, wide vectors are the best sign of a server's many memory channels.
                let guess = if cpu.lanes >= 16 { 100.0 } else { 50.0 };
                (known.map_or(guess, |&(_, gigabytes)| gigabytes), 2.0, 0.0)
            }
            Target::Gpu(gpu) => {
                let name = machine.name().split('@').next().unwrap_or_default().trim_end_matches('a');
                let known = BANDWIDTHS.iter().find(|(architecture, _)| name.ends_with(architecture));
                let gigabytes = known.map_or(OTHER_GPU_BANDWIDTH, |&(_, gigabytes)| gigabytes);
                if gpu.early_launch { (gigabytes, 1.5, 3.5) } else { (gigabytes, 3.0, 5.0) }
            }
        };
        // Operations in the time of one byte. The first two are measured, on 16 Xeon cores and an H100.
        let intensity = match machine.target() {
            Target::Cpu(cpu) if cpu.lanes >= 16 => 30.0,
            Target::Gpu(gpu) if gpu.wgmma => 160.0,
            Target::Cpu(_) => 20.0,
            Target::Gpu(gpu) => {
                if gpu.tensor_cores {
                    80.0
                } else {
                    25.0
                }
            }
        };
        let is_recent = matches!(machine.target(), Target::Gpu(gpu) if gpu.early_launch);
        Self {
            bandwidth: gigabytes * 1e9,
            operations: gigabytes * 1e9 * intensity,
            link: LINK_BANDWIDTHS[usize::from(!is_recent)] * 1e9,
            launch_seconds: launch * 1e-6,
            shortest_seconds: shortest * 1e-6,
        }
    }

    pub fn seconds_to_launch(&self, bytes_read: u64) -> f64 {
        (self.launch_seconds + bytes_read as f64 / self.bandwidth).max(self.shortest_seconds)
    }
}
