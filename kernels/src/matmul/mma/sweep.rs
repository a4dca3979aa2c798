//! A block's main loop along its panels, with a version for each length of tile.

use super::dequantize::{band_operands, gain};
use super::ring::{BAND_COLUMNS, LINE_BYTES, Ring};
use super::tiling::MMA_ROWS;
use super::{Block, choose_among};
use crate::format::{Layout, PANEL_ROWS};
use crate::lang::gpu::Left;
use crate::lang::*;
use crate::matmul::results::Results;

pub(super) struct Sweep<'a> {
    pub block: &'a Block<'a>,
    pub layout: Layout,
    /// This block's rounds. In each, every team takes one unit.
    pub first_round: Val,
    pub end_round: Val,
    /// This subgroup's weights.
    panel: Ptr,
}

impl<'a> Sweep<'a> {
    pub fn new(block: &'a Block<'a>, layout: Layout, panel: Ptr) -> Self {
        let rounds = layout.units(block.matmul.columns).div_ceil(block.tiling.teams);
        let (split, splits) = (block.share.split, block.share.splits);
        let (first_round, end_round) = (split * rounds / splits, (split + 1) * rounds / splits);
        Self { block, layout, first_round, end_round, panel }
    }

    /// Leaves the block's results in local memory.
    pub fn run(&self) {
        let Block { matmul, frame, batch, partitions, tiling, .. } = *self.block;
        let next_words: Vec<Var> = self.load(self.first_round).into_iter().map(Var::new).collect();
        let lane = gpu::thread() % 32;
        let lead = tiling.lead_rounds(&self.layout);
        self.prefetch(self.first_round + 1 + lane, lane.lt(lead));
        choose_among(&partitions.lengths, batch.count, &|rows| {
            // The jumps to this loop's code then miss their cache while the previous launch still runs.
            if matmul.choice.is_none() {
                frame.await_inputs();
            }
            self.store_sums(&self.multiply(rows, &next_words), rows);
        });
    }

    /// A team's unit in a round. Past the end of the panel, that is the last one again.
    pub fn unit(&self, round: Val, team: Val) -> Val {
        let unit = round * self.block.tiling.teams + team;
        if self.is_ragged() { unit.min(self.units() - 1) } else { unit }
    }

    /// Whether some teams have no unit in the last round.
    pub fn is_ragged(&self) -> bool {
        !self.units().is_multiple_of(self.block.tiling.teams)
    }

    fn units(&self) -> u32 {
        self.layout.units(self.block.matmul.columns)
    }

    fn unit_start(&self, round: Val) -> Ptr {
        self.panel.at(self.unit(round, self.block.team()), self.layout.unit_bytes())
    }

    fn load(&self, round: Val) -> Vec<Val> {
        self.layout.load_unit(self.unit_start(round))
    }

    /// Asks for a later unit in the shared cache, which holds more than registers could. Blocks with
    /// later rows find their weights there already.
    fn prefetch(&self, round: Val, wanted: Val) {
        let is_first =
            if self.block.matmul.choice.is_some() { true.val() } else { self.block.batch.first.equals(0) };
        when(wanted & is_first & round.lt(self.end_round), || {
            gpu::prefetch_range(self.unit_start(round), int(self.layout.unit_bytes()));
        });
    }

    /// Gives this thread's sums: four for every eight rows of the tile.
    fn multiply(&self, rows: u32, next_words: &[Var]) -> Vec<Val> {
        let (layout, tiling) = (self.layout, self.block.tiling);
        let ring = Ring::new(self, rows);
        let sums: Vec<Var> = (0..rows / 2).map(|_| Var::new(0.0)).collect();
        repeat_range(self.first_round, self.end_round, 1, |round| {
            let current = self.take_unit(round, next_words);
            let words = layout.words(|word| current[word as usize]);
            let mut running = Var::get_all(&sums);
            let mut stage = None;
            let bands = layout.columns() / BAND_COLUMNS;
            let load_band = if tiling.has_spare_registers(rows) { 0 } else { bands / 2 };
            for band in 0..bands {
                let operands = band_operands(&layout, &words, band);
                if band.is_multiple_of(ring.shape.bands) {
                    stage = Some(ring.advance());
                }
                if band == load_band {
                    self.request_following(round, next_words);
                }
                let lines = ring.band(stage.expect("the first band starts a stage"), band % ring.shape.bands);
                running = match tiling.wgmma {
                    true => multiply_by_wgmma(operands, lines, running),
                    false => multiply_by_mma(operands, lines, ring.lane_row(), running),
                };
            }
            Var::set_all(&sums, running);
        });
        let sums = Var::get_all(&sums);
        let sums = if tiling.wgmma { gpu::wgmma_wait(0, &sums) } else { sums };
        sums.into_iter().map(|sum| sum * gain(&layout).recip()).collect()
    }

    /// Gives this round's words. A team without a unit gets zeros, which decode to zeros in every format.
    fn take_unit(&self, round: Val, next_words: &[Var]) -> Vec<Val> {
        let tiling = self.block.tiling;
        let has_unit = self.is_ragged().then(|| (round * tiling.teams + self.block.team()).lt(self.units()));
        let take = |word: &Var| has_unit.map_or(word.get(), |has_unit| has_unit.select(word.get(), 0));
        next_words.iter().map(take).collect()
    }

    /// Loads the next round's words, and prefetches those of a later one.
    fn request_following(&self, round: Val, next_words: &[Var]) {
        let tiling = self.block.tiling;
        Var::set_all(next_words, self.load((round + 1).min(self.end_round - 1)));
        let lead = tiling.lead_rounds(&self.layout);
        self.prefetch(round + (1 + lead), (gpu::thread() % 32).equals(0));
    }

    /// Turns the sums around, into a row of results for each row of the batch.
    ///
    /// ```text
    /// thread 4g + t:   sum 0: row 2t, column g       sum 1: row 2t + 1, column g
    ///                  sum 2: row 2t, column g + 8   sum 3: row 2t + 1, column g + 8
    /// ```
    fn store_sums(&self, sums: &[Val], rows: u32) {
        let Block { frame, batch, tiling, .. } = *self.block;
        let results = self.block.results();
        let lane = gpu::thread() % 32;
        let first_row = results.row(self.block.team() * rows + lane % 4 * 2);
        let first = first_row.at(self.block.member() * PANEL_ROWS + lane / 4, 4);
        gpu::barrier();
        for (index, &sum) in (0..).zip(sums) {
            let row = index / 4 * MMA_ROWS + index % 2;
            let column = index % 4 / 2 * 8;
            first.plus(row * Results::row_bytes(tiling.panels) + 4 * column).store(F32, sum);
        }
        gpu::barrier();
        results.add_teams(frame, batch, tiling.teams, rows);
    }
}

/// Leaves one group of wgmma operations running.
fn multiply_by_wgmma(operands: [[Val; 4]; 4], lines: Ptr, sums: Vec<Val>) -> Vec<Val> {
    let factors =
        (0..).zip(operands).map(|(step, weights)| (Left::Registers(weights), lines.plus(32 * step)));
    gpu::wgmma_wait(1, &gpu::wgmma_group(factors, false, sums))
}

/// `row` is the one of every eight that this thread points at. One load serves two MMAs.
fn multiply_by_mma(operands: [[Val; 4]; 4], lines: Ptr, row: Val, mut sums: Vec<Val>) -> Vec<Val> {
    let piece = gpu::thread() % 32 / 8;
    for (half, weights) in (0..).zip(operands.chunks(2)) {
        let first = lines.at(row, LINE_BYTES).at((piece + 4 * half) ^ row, 16);
        for (eight_rows, sums) in (0..).zip(sums.chunks_mut(4)) {
            let b = gpu::load_tiles(first.plus(eight_rows * MMA_ROWS * LINE_BYTES), false);
            let partial = gpu::mma(weights[0], [b[0], b[1]], [sums[0], sums[1], sums[2], sums[3]]);
            sums.copy_from_slice(&gpu::mma(weights[1], [b[2], b[3]], partial));
        }
    }
    sums
}
