//! Sampling on a GPU: two kernels that reduce each row of logits to a token.
//!
//! [`summarize`] spreads a row over the whole GPU. It applies the edits and the mask, and notes the best and
//! worst logit of each *group* of consecutive tokens. [`draw`] then gives the row one block, which reads
//! only the groups that can matter. Nothing is atomic and every sum has a fixed order, so the same inputs
//! give the same token. [`sinter_plan::sampling`] defines the inputs and the result.

mod draw;
mod row;
mod search;
mod shortlist;
mod summarize;
mod window;

use sinter_plan::{Grid, RowCount, sampling};

use crate::block::SUBGROUP;
use crate::lang::ir::{GpuOp, Kernel};
use crate::lang::*;
use crate::{Gpu, Target};

/// The tokens of one thread's load.
const QUAD: u32 = 4;
/// The tokens of one subgroup's load.
const TILE: u32 = SUBGROUP * QUAD;
/// The loads that a thread has in flight.
const UNROLL: u32 = 4;

/// The logits that the kernels read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogitsShape {
    pub vocabulary: u32,
    /// From one row to the next: a multiple of 16.
    pub row_bytes: u32,
    /// The most rows in a step.
    pub max_rows: u32,
}

/// The program of the `sample` entry point.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// In the order in which they run.
    pub launches: Vec<SamplingLaunch>,
    pub temporary_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SamplingLaunch {
    pub kernel: Kernel,
    pub grid: Grid,
    pub arguments: Vec<SamplingArgument>,
}

/// What a kernel's argument points at. The logits and the temporary are aligned to 16 bytes, and the other
/// ports to 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplingArgument {
    /// The port of [`sinter_plan::sampling`] with this name.
    Port(&'static str),
    /// [`Sampling::temporary_bytes`] of scratch, which all launches share. It may hold anything at first.
    Temporary,
}

pub fn sampling(gpu: Gpu, logits: LogitsShape) -> Sampling {
    assert!(logits.row_bytes.is_multiple_of(4 * QUAD) && logits.row_bytes >= 4 * logits.vocabulary);
    let layout = Layout::new(gpu, logits);
    let summarizing_blocks = layout.groups.div_ceil(summarize::GROUPS_PER_BLOCK);
    let launch = |name: &str, threads: u32, blocks: u32, ports: &[&'static str], body: &dyn Fn(&Ports)| {
        let ports = Ports(ports);
        let kernel = trace(name, threads, || {
            if gpu.early_launch {
                gpu::signal(GpuOp::AwaitPrevious);
                gpu::signal(GpuOp::LaunchDependents);
            }
            body(&ports);
        });
        SamplingLaunch {
            kernel: legalize(kernel, &Target::Gpu(gpu)),
            grid: Grid::tiled(blocks, RowCount::Outputs, 1),
            arguments: ports.arguments(),
        }
    };
    let summarize = |ports: &Ports| summarize::summarize(&layout, ports);
    let draw = |ports: &Ports| draw::draw(&layout, ports);
    Sampling {
        launches: vec![
            launch("sample_summarize", summarize::THREADS, summarizing_blocks, &summarize::PORTS, &summarize),
            launch("sample_draw", layout.threads, 1, &draw::PORTS, &draw),
        ],
        temporary_bytes: u64::from(logits.max_rows) * u64::from(layout.temporary_row_bytes()),
    }
}

/// The sizes that both kernels agree on.
struct Layout {
    gpu: Gpu,
    logits: LogitsShape,
    /// Of the block that draws. It has a thread for each group, and for each token of a shortlist.
    threads: u32,
    groups: u32,
    /// A power of two, and at least [`UNROLL`].
    tiles_per_group: u32,
}

impl Layout {
    fn new(gpu: Gpu, logits: LogitsShape) -> Self {
        /// The search's columns, a few words besides, and room for exchanges in place of shuffles.
        const LOCAL_BYTES_PER_THREAD: u32 = 4 * (search::BINS + 9);
        let tiles = logits.vocabulary.div_ceil(TILE);
        let most_threads = 1 << (gpu.local_bytes / LOCAL_BYTES_PER_THREAD).ilog2();
        let threads = tiles.next_power_of_two().clamp(64, 512).min(most_threads);
        let tiles_per_group = tiles.div_ceil(threads).next_power_of_two().max(UNROLL);
        Self { gpu, logits, threads, groups: tiles.div_ceil(tiles_per_group), tiles_per_group }
    }

    fn group_tokens(&self) -> u32 {
        self.tiles_per_group * TILE
    }

    /// A row of the temporary has the adjusted logits, and then a summary for each group.
    fn adjusted_bytes(&self) -> u32 {
        4 * self.logits.vocabulary.next_multiple_of(TILE)
    }

    fn temporary_row_bytes(&self) -> u32 {
        (self.adjusted_bytes() + row::SUMMARY_BYTES * self.groups).next_multiple_of(256)
    }
}

/// A kernel's arguments: the temporary, and then these ports.
struct Ports<'a>(&'a [&'static str]);

impl Ports<'_> {
    fn arguments(&self) -> Vec<SamplingArgument> {
        let ports = self.0.iter().map(|&name| SamplingArgument::Port(name));
        std::iter::once(SamplingArgument::Temporary).chain(ports).collect()
    }

    fn temporary(&self) -> Ptr {
        argument(0)
    }

    fn port(&self, name: &str) -> Ptr {
        let index = self.0.iter().position(|&port| port == name).expect("a kernel lists its ports");
        argument(1 + index as u32)
    }

    /// A word of the settings of the block's row.
    fn setting(&self, word: u32) -> Val {
        self.port(sampling::SETTINGS).at(block_y(), 4 * sampling::setting::WORDS).at(word, 4).load_int()
    }
}
