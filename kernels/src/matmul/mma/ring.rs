//! The activations' way to the tensor cores: a ring of *stages* in local memory, which asynchronous
//! copies fill ahead of their use.
//!
//! A *band* is 64 columns, and a *line* one row's band: 128 bytes, whose 16-byte piece `p` lies in
//! place `p ^ (row % 8)`. A stage has some bands of every team's unit.
//!
//! ```text
//! | band 0: team 0: row 0, 1, .. | team 1: row 0, 1, .. | .. | band 1: team 0: .. |
//! ```

use super::sweep::Sweep;
use super::tiling::MMA_ROWS;
use crate::lang::ir::GpuOp;
use crate::lang::*;

pub(super) const BAND_COLUMNS: u32 = 64;
pub(super) const LINE_BYTES: u32 = 2 * BAND_COLUMNS;
const LINE_PIECES: u32 = LINE_BYTES / 16;

#[derive(Clone, Copy)]
pub(super) struct RingShape {
    /// The lines of one band: one for each row of each team.
    pub lines: u32,
    /// The bands of a stage.
    pub bands: u32,
    pub stages: u32,
    /// The stages that are on their way while one is in use.
    pub ahead: u32,
}

pub(super) struct Ring<'a> {
    sweep: &'a Sweep<'a>,
    pub shape: RingShape,
    rows: u32,
    copies: Vec<LineCopy>,
    /// The next stage to copy, counted along the row.
    next: Var,
    /// The place in the ring of the next stage to use.
    place: Var,
}

/// A line of each band, of which this thread copies one piece.
struct LineCopy {
    /// The piece in the row's first band.
    source: Ptr,
    team: Val,
    wanted: Val,
}

impl RingShape {
    pub fn bytes(self) -> u32 {
        self.stages * self.stage_bytes()
    }

    fn stage_bytes(self) -> u32 {
        self.bands * self.lines * LINE_BYTES
    }
}

impl<'a> Ring<'a> {
    /// Starts the first copies for a tile of `rows` rows.
    pub fn new(sweep: &'a Sweep<'a>, rows: u32) -> Self {
        let shape = sweep.block.tiling.ring(rows, &sweep.layout);
        let (next, place) = (Var::new(0), Var::new(0));
        let mut ring = Self { sweep, shape, rows, copies: Vec::new(), next, place };
        next.set(sweep.first_round * ring.stages_per_round());
        let lines_at_once = sweep.block.frame.threads / LINE_PIECES;
        let first_lines = (0..shape.lines).step_by(lines_at_once as usize);
        ring.copies = first_lines.map(|first| ring.line_copy(first, lines_at_once)).collect();
        (0..shape.ahead).for_each(|place| ring.copy(int(place)));
        ring
    }

    /// Waits for the next stage and gives its address.
    pub fn advance(&self) -> Ptr {
        let RingShape { stages, ahead, .. } = self.shape;
        let place = self.place.get();
        gpu::signal(GpuOp::CopyWait(ahead - 1));
        if self.sweep.block.tiling.wgmma {
            gpu::signal(GpuOp::ProxyFence);
        }
        gpu::barrier();
        self.copy(place.lt(stages - ahead).select(place + ahead, place - (stages - ahead)));
        self.place.set(place.equals(stages - 1).select(0, place + 1));
        self.stage(place)
    }

    /// This subgroup's lines in one of a stage's bands.
    pub fn band(&self, stage: Ptr, band: u32) -> Ptr {
        stage.at(self.sweep.block.team(), self.rows * LINE_BYTES).plus(band * self.shape.lines * LINE_BYTES)
    }

    /// The row, of every eight, whose line this thread reads.
    pub fn lane_row(&self) -> Val {
        let row = gpu::thread() % MMA_ROWS;
        if self.skips_missing_rows() { row.min(self.sweep.block.batch.count - 1) } else { row }
    }

    /// Rows past the end of the batch repeat the last one. In the shortest tile, the reader repeats
    /// it, so that two tokens do not cost the copies of eight.
    fn skips_missing_rows(&self) -> bool {
        self.rows == MMA_ROWS && !self.sweep.block.tiling.wgmma
    }

    fn line_copy(&self, first_line: u32, lines_at_once: u32) -> LineCopy {
        let block = self.sweep.block;
        let line = gpu::thread() / LINE_PIECES + first_line;
        let (team, row) = match block.tiling.teams {
            1 => (int(0), line),
            _ => (line / self.rows, line % self.rows),
        };
        let mut wanted = true.val();
        if first_line + lines_at_once > self.shape.lines {
            wanted = wanted & line.lt(self.shape.lines);
        }
        if self.skips_missing_rows() {
            wanted = wanted & row.lt(block.batch.count);
        }
        let start = block.matmul.input_row(block.frame, block.batch, row.min(block.batch.count - 1));
        LineCopy { source: start.at(gpu::thread() % LINE_PIECES, 16), team, wanted }
    }

    fn copy(&self, place: Val) {
        let (next, per_round) = (self.next.get(), self.stages_per_round());
        let threads = self.sweep.block.frame.threads;
        let line = gpu::thread() / LINE_PIECES;
        when(next.lt(self.sweep.end_round * per_round), || {
            let first = self.stage(place).at(line, LINE_BYTES);
            for (turn, copy) in (0..).zip(&self.copies) {
                let stage = match self.sweep.block.tiling.teams {
                    1 => next,
                    _ => self.sweep.unit(next / per_round, copy.team) * per_round + next % per_round,
                };
                let from = copy.source.at(stage, self.shape.bands * LINE_BYTES);
                let piece = (gpu::thread() ^ (line + turn * threads / LINE_PIECES % MMA_ROWS)) % LINE_PIECES;
                let to = first.at(piece, 16).plus(turn * threads * 16);
                when(copy.wanted, || {
                    for band in 0..self.shape.bands {
                        gpu::copy_start(
                            to.plus(band * self.shape.lines * LINE_BYTES),
                            from.plus(band * LINE_BYTES),
                        );
                    }
                });
            }
        });
        gpu::signal(GpuOp::CopyCommit);
        self.next.set(next + 1);
    }

    fn stages_per_round(&self) -> u32 {
        self.sweep.layout.columns() / BAND_COLUMNS / self.shape.bands
    }

    fn stage(&self, place: Val) -> Ptr {
        self.sweep.block.memory.at(place, self.shape.stage_bytes())
    }
}
