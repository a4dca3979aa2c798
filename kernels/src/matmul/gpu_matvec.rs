//! The matvec on a GPU: one row at the speed of memory, or a few where there are no tensor cores.
//!
//! A block takes a few consecutive panels, which are one range of memory, and deals their units to
//! its subgroups in turn. Each keeps several units in flight, and asks for the first of them before
//! the previous launch has ended. A subgroup adds its results up in local memory, where the
//! epilogue sums over the subgroups.

use sinter_ir::Encoding;

use super::integer::{Activations, Decoded, Unscaled};
use super::{Batch, Matmul, Segment};
use crate::format::{Decoder, GROUP, Layout, PANEL_ROWS, Words};
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{Int8Block, column_bytes};
use crate::{Generated, Gpu};

/// The most rows that share a read of the weights.
pub(super) const MOST_ROWS: u32 = 4;
/// One large block for each processor spreads the work more evenly than several small ones.
const SUBGROUPS: u32 = 16;
/// What a subgroup has on its way into registers.
const BYTES_IN_FLIGHT: u32 = 5000;
/// What a block fetches into the shared cache besides, which keeps memory busy during the prologue.
const PREFETCH_BYTES: u32 = 80 << 10;
/// Without MMAs, the blocks are small and as many as this many processors would have. More than a GPU
/// holds at once cost little, so one plan suits every size of GPU, up to [`MOST_WAVES`] of them.
const LEAST_PROCESSORS: u32 = 128;
const MOST_WAVES: u32 = 8;
/// The pieces of the input that a thread loads before it stores any, where copies are not asynchronous.
const COPIED_TOGETHER: u32 = 8;

pub(super) fn generate(matmul: &Matmul, gpu: Gpu) -> Generated {
    let all_panels: u32 =
        matmul.segments.iter().map(|segment| segment.panels() * segment.matrices.len() as u32).sum();
    let rows = if matmul.choice.is_none() && matmul.slices == 1 { matmul.max_rows() } else { 1 };
    let panel_sum_bytes = rows * subgroups(matmul, gpu) * parts(gpu) * 4 * PANEL_ROWS;
    // Two rows are enough to fill the GPU.
    let row_subgroups = if gpu.has_mma() && matmul.max_rows() > 1 { SUBGROUPS / 2 } else { SUBGROUPS };
    let processors = match gpu.has_mma() {
        true => gpu.processors,
        false => LEAST_PROCESSORS.clamp(gpu.processors, MOST_WAVES * gpu.processors),
    };
    let wave = processors * row_subgroups / subgroups(matmul, gpu);
    let place_panels = (all_panels * matmul.slices).div_ceil(wave);
    let waves = place_panels.div_ceil((gpu.local_bytes / 3 / panel_sum_bytes).min(64));
    let fair_share = place_panels.div_ceil(waves);
    let block_panels = |segment: &Segment| {
        let least = fair_share.div_ceil(segment.matrices.len() as u32).min(segment.panels());
        let step = segment.epilogue.granule / PANEL_ROWS;
        // A slice's last block must not run into the next slice's columns.
        let fits = |panels: &u32| {
            panels.is_multiple_of(step) && (matmul.slices == 1 || segment.panels().is_multiple_of(*panels))
        };
        (least..).find(fits).expect("all of a slice's panels fit")
    };
    let blocks = |segment: &Segment| segment.panels().div_ceil(block_panels(segment));
    let all_blocks = matmul.segments.iter().map(blocks).sum();

    let grid = matmul.grid(all_blocks, rows);
    Frame::trace(
        &matmul.name("matvec"),
        (matmul.task, matmul.context),
        32 * subgroups(matmul, gpu),
        grid,
        |frame| {
            let input = match matmul.prologue {
                Some(_) => {
                    frame.keep_local(matmul.input);
                    None
                }
                // Several rows would take the room of other blocks.
                None if rows > 1 => None,
                None => Some(column_bytes(matmul.encoding, matmul.columns))
                    .filter(|&bytes| bytes <= gpu.local_bytes / 2)
                    .map(local),
            };
            let most_panels = matmul.segments.iter().map(block_panels).max().unwrap_or(0);
            let sums = local(most_panels * panel_sum_bytes);
            frame.share(most_panels * panel_sum_bytes / 16, |index| {
                sums.at(index, 16).store(F32, float(0.0).splat(4))
            });
            if matmul.awaits_routing() {
                frame.await_inputs();
            }
            let slice = if matmul.slices == 1 { int(0) } else { block_x() / all_blocks };
            matmul.with_batch(frame, (slice, block_y()), rows, |batch| {
                matmul.each_segment(block_x() % all_blocks, blocks, |segment, index| {
                    let panels = block_panels(segment);
                    Block {
                        matmul,
                        frame,
                        gpu,
                        segment,
                        batch,
                        first_panel: index * panels,
                        panels,
                        rows,
                        sums,
                    }
                    .run(input);
                });
            });
        },
    )
}

/// Simpler GPUs take smaller blocks, which leave a thread more registers and need less local memory.
/// So do experts, whose blocks start by waiting for memory: several on a processor cover for each other.
fn subgroups(matmul: &Matmul, gpu: Gpu) -> u32 {
    match gpu.has_mma() {
        true if matmul.max_rows() > 1 && matmul.choice.is_some() => SUBGROUPS / 8,
        true if matmul.max_rows() > 1 => SUBGROUPS / 4,
        true if matmul.choice.is_none() => SUBGROUPS,
        _ if gpu.shuffles => SUBGROUPS / 2,
        _ => SUBGROUPS / 4,
    }
}

/// The sums that a subgroup keeps for each row: without shuffles, one for each of the row's threads.
fn parts(gpu: Gpu) -> u32 {
    if gpu.shuffles { 1 } else { 4 }
}

fn copy_through_registers(frame: &Frame, from: Ptr, to: Ptr, pieces: u32) {
    let together = pieces.div_ceil(frame.threads).min(COPIED_TOGETHER);
    repeat_range(0, pieces, together * frame.threads, |first| {
        let own: Vec<Val> = (0..together).map(|turn| first + turn * frame.threads + gpu::thread()).collect();
        let loaded: Vec<Val> =
            own.iter().map(|piece| from.at(piece.min(pieces - 1), 16).load(I32, 4)).collect();
        for (piece, words) in own.into_iter().zip(loaded) {
            when(piece.lt(pieces), || to.at(piece, 16).store(I32, words));
        }
    });
}

struct Block<'a> {
    matmul: &'a Matmul<'a>,
    frame: &'a Frame<'a>,
    gpu: Gpu,
    segment: &'a Segment<'a>,
    batch: &'a Batch,
    first_panel: Val,
    panels: u32,
    /// The most rows of a batch.
    rows: u32,
    /// For each panel, row, subgroup and part, 16 floats.
    sums: Ptr,
}

impl Block<'_> {
    fn run(&self, copy_to: Option<Ptr>) {
        let Self { matmul, frame, segment, .. } = *self;
        let layout = segment.matrices[0].layout;
        let (units, unit_bytes) = (layout.units(matmul.columns), layout.unit_bytes());
        // With two matrices, each has half of the subgroups.
        let team = subgroups(self.matmul, self.gpu) / segment.matrices.len() as u32;
        let subgroup = gpu::thread() / 32;
        let weights = segment.start_for(frame, self.batch, matmul.columns, subgroup / team);
        let weights = weights.at(self.first_panel, units * unit_bytes);
        let count = match segment.panels() % self.panels {
            0 => int(self.panels * units),
            _ => (int(segment.panels()) - self.first_panel).min(self.panels) * units,
        };

        let rounds = (self.panels * units).div_ceil(team);
        let depth = (BYTES_IN_FLIGHT / unit_bytes).clamp(1, rounds);
        let first = subgroup % team;
        let load = |index: Val| layout.load_unit(weights.at(index, unit_bytes));
        let start =
            |stage: u32| load((first + stage * team).min(count - 1)).into_iter().map(Var::new).collect();
        let buffers: Vec<Vec<Var>> = (0..depth).map(start).collect();
        matmul.prologue.iter().chain([&segment.epilogue]).for_each(|chain| chain.prefetch_weights(frame));
        if !matmul.awaits_routing() {
            frame.await_inputs();
        }
        if rounds > depth {
            let lane = gpu::thread() % 32;
            let index = first + (lane + depth) * team;
            when(index.lt(count) & lane.lt(PREFETCH_BYTES / SUBGROUPS / unit_bytes), || {
                gpu::prefetch_range(weights.at(index, unit_bytes), int(unit_bytes));
            });
        }
        let mut inputs = vec![self.fetch_input(copy_to)];
        // Rows past the end of the batch repeat the last.
        inputs.extend(
            (1..self.rows).map(|row| matmul.input_row(frame, self.batch, (self.batch.count - 1).min(row))),
        );

        repeat_range(0, rounds, depth, |round| {
            for (stage, buffer) in (0..).zip(&buffers) {
                let index = first + (round + stage) * team;
                when(index.lt(count), || {
                    let words = layout.words(|word| buffer[word as usize].get());
                    let sums = self.multiply(&layout, &words, &inputs, index % units);
                    if rounds > depth {
                        let next = index + depth * team;
                        when(next.lt(count), || Var::set_all(buffer, load(next)));
                    }
                    for (row, sums) in (0..).zip(sums) {
                        self.add_up(self.place(index / units, int(row), subgroup), sums);
                    }
                });
            }
        });
        gpu::barrier();
        let columns = (self.first_panel * PANEL_ROWS, self.panels * PANEL_ROWS);
        segment.finish(frame, self.batch, columns, &|matrix, row, column| {
            let first = self.place(column / PANEL_ROWS, row, int(matrix * team)).at(column % PANEL_ROWS, 4);
            let parts =
                (0..team * parts(self.gpu)).map(|member| first.plus(member * 4 * PANEL_ROWS).load(F32, 4));
            parts.reduce(|a, b| a + b).expect("a team has members")
        });
    }

    /// Brings the input to local memory.
    fn fetch_input(&self, copy_to: Option<Ptr>) -> Ptr {
        let Self { matmul, frame, .. } = *self;
        matmul.run_prologue(frame);
        let row = matmul.input_row(frame, self.batch, int(0));
        let pieces = column_bytes(matmul.encoding, matmul.columns) / 16;
        match copy_to {
            Some(copy) if self.gpu.has_mma() => {
                frame.share(pieces, |piece| gpu::copy_start(copy.at(piece, 16), row.at(piece, 16)));
                gpu::signal(ir::GpuOp::CopyCommit);
                gpu::signal(ir::GpuOp::CopyWait(0));
            }
            Some(copy) => copy_through_registers(frame, row, copy, pieces),
            None => {}
        }
        gpu::barrier();
        copy_to.unwrap_or(row)
    }

    /// For each input, this thread's share of a unit's dot products with its two rows of weights.
    fn multiply(&self, layout: &Layout, words: &Words, inputs: &[Ptr], unit: Val) -> Vec<[Val; 2]> {
        let (columns, encoding) = (self.matmul.columns, self.matmul.encoding);
        let mut sums = vec![[float(0.0); 2]; inputs.len()];
        for own in 0..layout.groups_per_lane() {
            let group = unit * layout.groups + own * layout.lanes_per_row + gpu::thread() % 4;
            // Weights past the end of a row are zero.
            let group =
                if columns.is_multiple_of(layout.columns()) { group } else { group.min(columns / GROUP - 1) };
            let group_bytes = column_bytes(encoding, GROUP);
            let element = if encoding == Encoding::F32 { F32 } else { I32 };
            let load = |input: &Ptr| {
                let start = input.at(group, group_bytes);
                let pieces: Vec<Val> =
                    (0..group_bytes / 16).map(|i| start.plus(16 * i).load(element, 4)).collect();
                move |index: u32| pieces[index as usize / 4].lane(index % 4)
            };
            match &layout.format.decoder {
                Decoder::Floats(weight) => {
                    for (x, sums) in inputs.iter().map(load).zip(&mut sums) {
                        for (row, sum) in (0..).zip(sums) {
                            *sum = (0..GROUP)
                                .fold(*sum, |sum, i| weight(&words.group(row, own), i).mul_add(x(i), sum));
                        }
                    }
                }
                Decoder::Integers(integers) => {
                    let read = |input| Activations {
                        block: Int8Block(GROUP),
                        group: 0,
                        word: Box::new(load(input)),
                    };
                    let activations: Vec<_> = inputs.iter().map(read).collect();
                    let mut unscaled = Unscaled::new(integers, self.gpu.dot, 2, inputs.len());
                    unscaled.add(
                        0,
                        &[0, 1].map(|row| Decoded::new(integers, words.group(row, own))),
                        &activations,
                    );
                    for (input, (sums, activations)) in sums.iter_mut().zip(&activations).enumerate() {
                        *sums = [0, 1]
                            .map(|row| unscaled.get(row, input).mul_add(activations.scale(), sums[row]));
                    }
                }
            }
        }
        sums
    }

    /// Sums over the four threads of a row. Even ones collect the upper row and odd ones the lower.
    fn add_up(&self, place: Ptr, [upper, lower]: [Val; 2]) {
        let lane = gpu::thread() % 32;
        if !self.gpu.shuffles {
            let first = place.at(lane % 4 * PANEL_ROWS + lane / 4, 4);
            for (place, sum) in [(first, upper), (first.plus(2 * PANEL_ROWS), lower)] {
                place.store(F32, place.load_float() + sum);
            }
            return;
        }
        let even = (lane % 2).equals(0);
        let pair = even.select(upper, lower) + gpu::shuffle_xor(even.select(lower, upper), 1);
        let sum = pair + gpu::shuffle_xor(pair, 2);
        let place = place.at(lane / 4 + lane % 2 * 8, 4);
        when((lane % 4).lt(2), || place.store(F32, place.load_float() + sum));
    }

    fn place(&self, panel: Val, row: Val, subgroup: Val) -> Ptr {
        let sums = if self.rows == 1 { panel } else { panel * self.rows + row };
        self.sums.at(sums * subgroups(self.matmul, self.gpu) + subgroup, parts(self.gpu) * 4 * PANEL_ROWS)
    }
}
