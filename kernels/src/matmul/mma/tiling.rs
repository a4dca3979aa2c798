//! The shape of a matmul's blocks, from the target, the weights and the most rows of the program.

use std::ops::RangeInclusive;

use sinter_ir::Rows;

use super::ring::{BAND_COLUMNS, LINE_BYTES, RingShape};
use crate::Gpu;
use crate::format::{GROUP, Layout, PANEL_ROWS};
use crate::matmul::results::Results;
use crate::matmul::{Matmul, Segment, batch_sizes};

/// The rows of activations in one MMA.
pub(super) const MMA_ROWS: u32 = 8;
/// Up to this many rows, blocks are as narrow as it takes to fill the GPU. With more, the
/// activations that each block reads would outweigh its weights.
pub(in crate::matmul) const NARROW_ROWS: u32 = MMA_ROWS;
/// Programs for more rows than this share their kernels, which keeps a plan's code small.
const SHARED_ROWS: u32 = 128;
/// The most subgroups of a block, and the panels of one that is not narrow.
const SUBGROUPS: u32 = 8;
/// The registers of a thread where two blocks share a processor.
const SHARING_REGISTERS: u32 = 128;
/// Up to this many rows, the parts of a split tile cost little to merge.
const SHORT_PARTS: u32 = 32;
/// A processor's rings, for short tiles. More would take the room of the first cache level, where loads land.
const RING_BYTES: u32 = 64 << 10;
const WANTED_STAGES: u32 = 4;
const MOST_STAGES: u32 = 6;
/// The weights that a processor asks for in the shared cache, ahead of those in its registers.
const LEAD_BYTES: u32 = 40 << 10;

pub(super) struct Tiling {
    pub gpu: Gpu,
    /// The rows that the kernel is tuned for. It can run fewer.
    pub rows: RangeInclusive<u32>,
    /// The panels of a block, over all matrices of a segment.
    pub panels: u32,
    /// The subgroups that take turns at each panel's units.
    pub teams: u32,
    /// The most rows in a tile.
    pub longest: u32,
    /// Blocks that share a processor.
    pub resident: u32,
    pub wgmma: bool,
    layouts: Vec<Layout>,
}

/// The most columns of one matrix that an epilogue may need at once.
pub(in crate::matmul) fn widest_epilogue(matmul: &Matmul, segment: &Segment) -> u32 {
    if is_narrow(matmul) { GROUP } else { segment.block_columns(SUBGROUPS) }
}

/// The longest tile of one expert's rows, given how many it usually has.
pub(in crate::matmul) fn expert_tile(usual_rows: u32, gpu: Gpu) -> u32 {
    (usual_rows * 3 / 2).next_power_of_two().clamp(16, longest_tile(gpu).min(128))
}

fn is_narrow(matmul: &Matmul) -> bool {
    matmul.max_rows() <= NARROW_ROWS && matmul.context.target.has_mma()
}

/// Smaller steps usually run another program, but any number of a step's rows may be outputs.
fn tuned_rows(matmul: &Matmul) -> RangeInclusive<u32> {
    let context = matmul.context;
    if matmul.rows == Rows::Outputs {
        return 1..=matmul.max_rows();
    }
    if context.max_tokens > SHARED_ROWS {
        return SHARED_ROWS + 1..=context.limits.step_tokens;
    }
    let sizes = batch_sizes(&context.target, context.capacity());
    let previous = sizes.into_iter().rev().find(|&size| size < context.max_tokens);
    previous.unwrap_or(0) + 1..=context.max_tokens
}

fn longest_tile(gpu: Gpu) -> u32 {
    match gpu {
        Gpu { wgmma: true, wmma: None, .. } => 256,
        _ if gpu.local_bytes >= 96 << 10 => 128,
        _ => 64,
    }
}

impl Tiling {
    pub fn choose(matmul: &Matmul, gpu: Gpu) -> Self {
        let rows = tuned_rows(matmul);
        let longest = match matmul.expert_tiles() {
            Some((tile, _)) => tile,
            None => rows.end().next_multiple_of(MMA_ROWS).min(longest_tile(gpu)),
        };
        let layouts = matmul.segments.iter().map(|segment| segment.matrices[0].layout).collect();
        let wgmma = gpu.wgmma && !is_narrow(matmul);
        let mut tiling =
            Self { gpu, rows, panels: SUBGROUPS, teams: 1, longest, resident: 2, wgmma, layouts };

        // Blocks too few for the GPU must split, and a second on each processor would double the parts.
        let splits = matmul.choice.is_none() && Self::blocks(matmul, SUBGROUPS) <= gpu.processors;
        // Without wgmma, the activations pass through registers too.
        let spills =
            tiling.registers(longest) > SHARING_REGISTERS || (!wgmma && longest > longest_tile(gpu) / 4);
        if spills || (splits && longest > SHORT_PARTS) || !tiling.fits() {
            tiling.resident = 1;
        }
        if is_narrow(matmul) {
            tiling.narrow(matmul);
        }
        tiling
    }

    /// Gives each block its fair share of the panels, and as many teams as then fit.
    fn narrow(&mut self, matmul: &Matmul) {
        // An epilogue's columns stay in one block, and each matrix of a segment has equally many.
        let step = |segment: &Segment| segment.epilogue.granule / PANEL_ROWS * segment.matrices.len() as u32;
        let step = matmul.segments.iter().map(step).max().unwrap_or(1);
        let choices = (step..=SUBGROUPS).step_by(step as usize);
        let waves = |panels: u32| Self::blocks(matmul, panels).div_ceil(self.gpu.processors * self.resident);
        // Each wave also pays for its start and its epilogue, about as much as for two panels.
        self.panels =
            choices.min_by_key(|&panels| waves(panels) * (panels + 2)).expect("a step fits a block");

        let units = self.layouts.iter().map(|layout| layout.units(matmul.columns)).min().unwrap_or(1);
        let rounds = units.div_ceil(SUBGROUPS / self.panels);
        self.teams = units.div_ceil(rounds);
    }

    /// The blocks that cover the weights once.
    pub fn blocks(matmul: &Matmul, panels: u32) -> u32 {
        matmul.segments.iter().map(|segment| segment.blocks(panels)).sum::<u32>() * matmul.grid_slices()
    }

    fn subgroups(&self) -> u32 {
        self.panels * self.teams
    }

    pub fn threads(&self) -> u32 {
        32 * self.subgroups()
    }

    /// The fewest rounds that any segment has.
    pub fn rounds(&self, columns: u32) -> u32 {
        self.layouts.iter().map(|layout| layout.units(columns).div_ceil(self.teams)).min().unwrap_or(1)
    }

    /// The rounds by which prefetches lead the loads.
    pub fn lead_rounds(&self, layout: &Layout) -> u32 {
        (LEAD_BYTES / (self.resident * self.subgroups() * layout.unit_bytes())).clamp(1, 32)
    }

    /// The ring for a tile of `rows` rows. Long stages need fewer barriers.
    pub fn ring(&self, rows: u32, layout: &Layout) -> RingShape {
        // A wgmma still reads its stage after the barrier of the next.
        let in_use = if self.wgmma { 2 } else { 1 };
        let lines = self.teams * rows;
        let band_bytes = lines * LINE_BYTES;
        let longest_ring = WANTED_STAGES * self.teams * self.longest * LINE_BYTES;
        let budget = (RING_BYTES / self.resident).max(longest_ring).min(self.room());
        let most_bands = (budget / (WANTED_STAGES * band_bytes)).clamp(1, layout.columns() / BAND_COLUMNS);
        let bands = 1 << most_bands.ilog2();
        let stages = (budget / (bands * band_bytes)).clamp(in_use + 1, MOST_STAGES);
        RingShape { lines, bands, stages, ahead: stages - in_use }
    }

    /// The memory of the ring, which afterwards holds each team's results.
    pub fn local_bytes(&self, lengths: &[u32]) -> u32 {
        let bytes = |&rows: &u32| {
            let rings = self.layouts.iter().map(|layout| self.ring(rows, layout).bytes());
            rings.fold(self.teams * rows * Results::row_bytes(self.panels), u32::max)
        };
        lengths.iter().map(bytes).max().unwrap_or(0)
    }

    /// Whether a tile leaves room for all of the next unit. If not, it is loaded when half of the
    /// current one is done.
    pub fn has_spare_registers(&self, rows: u32) -> bool {
        let spare = if self.resident == 1 { 80 } else { 12 };
        self.registers(rows) + spare <= 2 * SHARING_REGISTERS / self.resident
    }

    /// For a kernel's name, such as `p2t8` for two panels and eight teams.
    pub fn label(&self) -> String {
        format!("{}p{}t{}", if self.wgmma { "wgmma_" } else { "" }, self.panels, self.teams)
    }

    fn fits(&self) -> bool {
        self.local_bytes(&[self.longest]) <= self.room()
    }

    /// The local memory of a block, less a little for the hardware and the merging of splits.
    fn room(&self) -> u32 {
        self.gpu.local_bytes / self.resident - 1024
    }

    /// An estimate for one thread.
    fn registers(&self, rows: u32) -> u32 {
        let unit_words = self.layouts.iter().map(Layout::lane_words).max().unwrap_or(0);
        let sums = rows / 2;
        let operands = if self.wgmma { 24 } else { 16 };
        let addresses = 32;
        2 * unit_words + sums + operands + addresses
    }
}
