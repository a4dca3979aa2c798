//! What a program tells its devices to do, and the addresses that it gives them.

use serde::{Deserialize, Serialize};

use crate::{Grid, RowCount};

/// A range of one device's memory. Each starts at a multiple of 256 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    Weights,
    /// Activations. Nothing in it outlives the next call of an entry point.
    Scratch,
    /// The step's inputs; see [`StepLayout`](crate::StepLayout).
    Step,
    /// Zero at load, and left zero by each kernel that uses it.
    Counters,
    /// An entry of [`Device::caches`](crate::Device::caches). Zero at load.
    Cache(u32),
}

impl Region {
    /// Its place in [`Worker::regions`](crate::abi::Worker::regions).
    pub fn index(self) -> usize {
        match self {
            Self::Weights => 0,
            Self::Scratch => 1,
            Self::Step => 2,
            Self::Counters => 3,
            Self::Cache(cache) => 4 + cache as usize,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Address {
    pub region: Region,
    pub offset: u64,
}

/// Commands take effect in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    /// Calls the [`abi::Program`](crate::abi::Program) at `entry` in the host's code. `launches`
    /// names, by index in [`Device::kernels`](crate::Device::kernels), the kernel of each launch that it makes.
    Host {
        entry: u64,
        launches: Vec<u32>,
    },
    /// Launches a kernel on a GPU.
    Launch {
        device: u32,
        launch: Launch,
    },
    /// Copies rows between the scratch regions of two devices.
    Copy {
        from: u32,
        from_offset: u64,
        to: u32,
        to_offset: u64,
        rows: RowCount,
        row_bytes: u64,
    },
    Dispatch(Dispatch),
    /// Starts bringing a [group](crate::offload::WeightGroup) of dense matrices to a buffer of a GPU, once
    /// the earlier commands have ended there. Later commands do not wait for it.
    Prefetch {
        device: u32,
        group: u32,
        buffer: u32,
    },
    /// Waits for a GPU's latest `Prefetch`.
    AwaitPrefetch {
        device: u32,
    },
}

/// A kernel call. Every argument is a pointer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    pub kernel: u32,
    pub grid: Grid,
    pub arguments: Vec<Address>,
}

/// Divides the experts of a routing between a GPU and the host, and runs the GPU's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dispatch {
    pub device: u32,
    pub group: u32,
    /// In the host's scratch: for each row, `used` experts and then as many factors.
    pub routing: u64,
    pub rows: RowCount,
    pub used: u32,
    /// Where the expert tables go in each scratch. Without one on the host, the GPU takes every expert.
    pub host_table: Option<u64>,
    pub table: u64,
    /// These run once for each table that the GPU gets.
    pub wave: Vec<Launch>,
    /// Present if the host's next command does nothing but sum its experts.
    pub host_sum: Option<HostSum>,
    pub host_input: Option<HostInput>,
}

/// Rows that the host's experts read, in the GPU's scratch and in the host's. They stay intact on the GPU
/// through the waves, so they can travel while the first one's weights come the other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostInput {
    pub from_offset: u64,
    pub to_offset: u64,
    pub row_bytes: u64,
}

/// Rows in the host's scratch. When it has no experts, zeros there replace its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostSum {
    pub offset: u64,
    pub row_bytes: u64,
}
