//! The matmul on a GPU that has no tensor cores.
//!
//! A block multiplies 128 rows of weights with a batch of [`ROWS`] rows of activations, a unit at a
//! time. The activations pass through local memory. A subgroup decodes its panels into registers,
//! and a thread then multiplies each of its groups with that group of every row that it serves.
//!
//! Integer weights go two panels to a subgroup, so that a word from local memory feeds four
//! dot products. The subgroups then make two *crews*, for the even and the odd rows of the batch.
//!
//! A single batch makes few blocks, so several split its units, and the last adds their results (split-K).

use std::ops::Range;

use sinter_ir::Encoding;
use sinter_plan::Grid;

use super::integer::{Activations, Prepared, Unscaled};
use super::results::Results;
use super::{Batch, Matmul, Segment};
use crate::format::{Decoder, GROUP, Group, Integers, Layout, PANEL_ROWS};
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{Int8Block, column_bytes};
use crate::{Argument, Generated, Gpu};

/// The rows of a batch.
pub(super) const ROWS: u32 = 32;
/// A short batch skips its missing rows, this many at a time.
const SKIPPED_TOGETHER: u32 = 8;
const THREADS: u32 = 256;
/// The panels of a block.
pub(super) const PANELS: u32 = 8;
/// With this many blocks for each processor, a last wave that is not full costs little.
const WANTED_WAVES: u32 = 4;
const MOST_SPLITS: u32 = 8;
const LEAST_SPLIT_UNITS: u32 = 2;

pub(super) fn generate(matmul: &Matmul, gpu: Gpu) -> Generated {
    let blocks = |segment: &Segment| segment.blocks(PANELS);
    let all_blocks: u32 = matmul.segments.iter().map(blocks).sum();
    let splits = splits(matmul, gpu, all_blocks);
    let grid = matmul.grid(all_blocks * splits, ROWS);
    let stage = |segment: &Segment| Stage::new(matmul.encoding, segment.matrices[0].layout);

    Frame::trace(&matmul.name("matmul"), (matmul.task, matmul.context), THREADS, grid, |frame| {
        let row_bytes = matmul.segments.iter().map(|segment| stage(segment).row_bytes());
        let memory = local(ROWS * row_bytes.fold(Results::row_bytes(PANELS), u32::max));
        frame.await_inputs();
        let (across, down) = block_order(frame, matmul, grid);
        let (across, split) = (across / splits, across % splits);
        let slice = if matmul.grid_slices() == 1 { int(0) } else { across / all_blocks };
        matmul.with_batch(frame, (slice, down), ROWS, |batch| {
            matmul.each_segment(across % all_blocks, blocks, |segment, index| {
                let columns = segment.block_columns(PANELS);
                let crews = if matmul.encoding == Encoding::F32 { 1 } else { 2 };
                let block =
                    Block { matmul, frame, gpu, segment, batch, memory, crews, stage: stage(segment) };
                let units = segment.matrices[0].layout.units(matmul.columns);
                let own_units = split * units / splits..(split + 1) * units / splits;
                block.add_up(&block.multiply(index * (columns / PANEL_ROWS), own_units));
                let results = Results { memory, panels: PANELS };
                if splits == 1 {
                    return results.finish(matmul, frame, batch, segment, index);
                }
                let part_bytes = ROWS * Results::published_row_bytes(PANELS);
                let parts = frame.argument(Argument::Temporary { bytes: u64::from(grid.x * part_bytes) });
                let first_part = parts.at(across * splits, part_bytes);
                results.publish(frame, batch, first_part.at(split, part_bytes));
                when(frame.arrives_last(all_blocks, across, int(splits)), || {
                    results.add_parts(frame, batch, first_part, part_bytes, splits);
                    gpu::barrier();
                    results.finish(matmul, frame, batch, segment, index);
                });
            });
        });
    })
}

fn splits(matmul: &Matmul, gpu: Gpu, blocks: u32) -> u32 {
    if !gpu.atomics || matmul.max_rows() > ROWS || matmul.choice.is_some() || matmul.slices > 1 {
        return 1;
    }
    let units = matmul.segments.iter().map(|segment| segment.matrices[0].layout.units(matmul.columns)).min();
    let most = (units.unwrap_or(0) / LEAST_SPLIT_UNITS).clamp(1, MOST_SPLITS);
    (WANTED_WAVES * gpu.processors).div_ceil(blocks).min(most)
}

/// A block's place across and down the grid. Blocks that start together take the same weights for
/// all of the rows, so that weights leave memory once.
fn block_order(frame: &Frame, matmul: &Matmul, grid: Grid) -> (Val, Val) {
    if matmul.choice.is_some() || matmul.max_rows() <= grid.tile {
        return (block_x(), block_y());
    }
    let index = block_y() * grid.x + block_x();
    let batches = frame.row_count(matmul.rows).div_ceil(grid.tile);
    (index / batches, index % batches)
}

/// A unit's columns of each row of the batch, in local memory.
#[derive(Clone, Copy)]
struct Stage {
    groups: u32,
    /// The pieces of 16 bytes in a group.
    pieces: u32,
}

impl Stage {
    fn new(encoding: Encoding, layout: Layout) -> Self {
        Self { groups: layout.groups, pieces: column_bytes(encoding, GROUP) / 16 }
    }

    /// An odd number of pieces puts the groups of neighbouring threads in different banks.
    fn group_bytes(self) -> u32 {
        16 * (self.pieces | 1)
    }

    fn row_bytes(self) -> u32 {
        self.groups * self.group_bytes()
    }
}

struct Block<'a> {
    matmul: &'a Matmul<'a>,
    frame: &'a Frame<'a>,
    gpu: Gpu,
    segment: &'a Segment<'a>,
    batch: &'a Batch,
    /// The stage, and afterwards the results.
    memory: Ptr,
    stage: Stage,
    /// Also the panels of a subgroup.
    crews: u32,
}

impl Block<'_> {
    /// Gives this thread's sums: for each of its rows of the batch, two for each of its panels.
    fn multiply(&self, first_panel: Val, units: Range<Val>) -> Vec<Vec<Var>> {
        let Self { matmul, frame, segment, stage, .. } = *self;
        let layout = segment.matrices[0].layout;
        let panels_each = segment.block_columns(PANELS) / PANEL_ROWS;
        let weights = segment.start_for(frame, self.batch, matmul.columns, self.panel() / panels_each);
        let panel = |own: u32| (first_panel + self.panel() % panels_each + own).min(segment.panels() - 1);
        let panels: Vec<Ptr> =
            (0..self.crews).map(|own| weights.at(panel(own), layout.panel_bytes(matmul.columns))).collect();
        let load = |unit: Val| -> Vec<Vec<Val>> {
            panels.iter().map(|panel| layout.load_unit(panel.at(unit, layout.unit_bytes()))).collect()
        };

        let copier = Copier::new(self);
        let variables = |values: Vec<Val>| values.into_iter().map(Var::new).collect::<Vec<_>>();
        let next_pieces = variables(copier.load(units.start));
        let next_words: Vec<Vec<Var>> = load(units.start).into_iter().map(variables).collect();
        let sums: Vec<Vec<Var>> =
            (0..ROWS / self.crews).map(|_| variables(vec![float(0.0); 2 * self.crews as usize])).collect();
        repeat_range(units.start, units.end, 1, |unit| {
            copier.store(&next_pieces);
            gpu::barrier();
            // Called as soon as the registers of this unit's words are free.
            let load_next = || {
                let next = (unit + 1).min(units.end - 1);
                let values = copier.load(next).into_iter().chain(load(next).into_iter().flatten());
                next_pieces
                    .iter()
                    .chain(next_words.iter().flatten())
                    .zip(values)
                    .for_each(|(to, value)| to.set(value));
            };
            let words = next_words.iter().map(|words| {
                let words = Var::get_all(words);
                layout.words(move |word| words[word as usize])
            });
            let words: Vec<_> = words.collect();
            for own in 0..layout.groups_per_lane() {
                let groups = words.iter().flat_map(|words| [0, 1].map(|row| words.group(row, own)));
                let input = self.memory.at(self.crew(), stage.row_bytes());
                let input = input.at(gpu::thread() % 4 + own * layout.lanes_per_row, stage.group_bytes());
                let is_last = own + 1 == layout.groups_per_lane();
                let decoded = || is_last.then(load_next).unwrap_or_default();
                match &layout.format.decoder {
                    Decoder::Integers(integers) => {
                        self.add_integers(integers, groups.collect(), input, &sums, decoded)
                    }
                    Decoder::Floats(weight) => {
                        self.add_floats(*weight, groups.collect(), input, &sums);
                        decoded();
                    }
                }
            }
            gpu::barrier();
        });
        sums
    }

    fn add_integers(
        &self,
        integers: &Integers,
        groups: Vec<Group>,
        input: Ptr,
        sums: &[Vec<Var>],
        decoded: impl Fn(),
    ) {
        let (weights, integers) = Prepared::new(integers, self.gpu.dot, &groups);
        decoded();
        self.each_row(|own, offset| {
            let pieces = [0, 16, 32].map(|piece| input.plus(offset + piece).load(I32, 4));
            let word = Box::new(|index: u32| pieces[index as usize / 4].lane(index % 4));
            let activations = [Activations { block: Int8Block(GROUP), group: 0, word }];
            let mut unscaled = Unscaled::new(&integers, self.gpu.dot, weights.len(), 1);
            unscaled.add(0, &weights, &activations);
            for (index, sum) in sums[own].iter().enumerate() {
                sum.update(|sum| unscaled.get(index, 0).mul_add(activations[0].scale(), sum));
            }
        });
    }

    fn add_floats(&self, weight: fn(&Group, u32) -> Val, groups: Vec<Group>, input: Ptr, sums: &[Vec<Var>]) {
        let weights: Vec<Vec<Val>> =
            groups.iter().map(|group| (0..GROUP).map(|column| weight(group, column)).collect()).collect();
        self.each_row(|own, offset| {
            for piece in 0..GROUP / 4 {
                let x = input.plus(offset + 16 * piece).load(F32, 4);
                for (sum, weights) in sums[own].iter().zip(&weights) {
                    let add = |sum, lane| weights[(4 * piece + lane) as usize].mul_add(x.lane(lane), sum);
                    sum.update(|sum| (0..4).fold(sum, add));
                }
            }
        });
    }

    /// Gives `body` each of this thread's rows of the batch, and its bytes from the first in a stage.
    ///
    /// Even the first rows have a branch. Without one, LLVM moves their arithmetic to the end of the
    /// loop, and runs out of registers for the operands.
    fn each_row(&self, body: impl Fn(usize, u32)) {
        for first in (0..ROWS).step_by(SKIPPED_TOGETHER as usize) {
            when(self.batch.count.gt(first), || {
                for row in (first..first + SKIPPED_TOGETHER).step_by(self.crews as usize) {
                    body((row / self.crews) as usize, row * self.stage.row_bytes());
                }
            });
        }
    }

    /// Leaves a row of results for each row of the batch. The four threads of a sum take turns.
    fn add_up(&self, sums: &[Vec<Var>]) {
        let thread = gpu::thread();
        let first = self
            .memory
            .at(self.crew(), Results::row_bytes(PANELS))
            .at(self.panel() * PANEL_ROWS + thread % 32 / 4, 4);
        let take_turn = |turn: Val, total: &dyn Fn(Ptr, Val) -> Val| {
            when((thread % 4).equals(turn), || {
                for (own, sums) in (0..).zip(sums) {
                    for (index, sum) in (0..).zip(sums) {
                        let place = first
                            .plus(own * self.crews * Results::row_bytes(PANELS) + index * 4 * PANEL_ROWS / 2);
                        place.store(F32, total(place, sum.get()));
                    }
                }
            });
            gpu::barrier();
        };
        take_turn(int(0), &|_, sum| sum);
        repeat_range(1, 4, 1, |turn| take_turn(turn, &|place, sum| place.load_float() + sum));
    }

    /// Neighbouring subgroups have the same weights, so a wave of 64 threads reads them once.
    fn crew(&self) -> Val {
        gpu::thread() / 32 % self.crews
    }

    /// The first of this subgroup's panels, among the block's.
    fn panel(&self) -> Val {
        gpu::thread() / 32 / self.crews * self.crews
    }
}

/// Brings a stage in through registers. Eight threads share a row: each takes a group, or
/// half of one where a unit has four.
struct Copier {
    source: Ptr,
    destination: Ptr,
    stage: Stage,
    /// This thread's group in a unit, and the last group of a row.
    group: Val,
    last_group: u32,
    pieces: Vec<Val>,
}

impl Copier {
    fn new(block: &Block) -> Self {
        let (stage, sharing) = (block.stage, THREADS / ROWS / block.stage.groups);
        let (row, member) = (gpu::thread() / (THREADS / ROWS), gpu::thread() % (THREADS / ROWS));
        let group = member / sharing;
        Self {
            source: block.matmul.input_row(block.frame, block.batch, row.min(block.batch.count - 1)),
            destination: block.memory.at(row, stage.row_bytes()).at(group, stage.group_bytes()),
            stage,
            group,
            last_group: block.matmul.columns / GROUP - 1,
            pieces: (0..stage.pieces)
                .step_by(sharing as usize)
                .map(|first| member % sharing + first)
                .collect(),
        }
    }

    fn load(&self, unit: Val) -> Vec<Val> {
        // Weights past the end of a row are zero.
        let group = (unit * self.stage.groups + self.group).min(self.last_group);
        let start = self.source.at(group, 16 * self.stage.pieces);
        self.pieces.iter().map(|piece| start.at(piece.min(self.stage.pieces - 1), 16).load(I32, 4)).collect()
    }

    fn store(&self, loaded: &[Var]) {
        for (&piece, value) in self.pieces.iter().zip(loaded) {
            when(piece.lt(self.stage.pieces), || self.destination.at(piece, 16).store(I32, value.get()));
        }
    }
}
