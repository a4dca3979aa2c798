//! Products on a CPU, where each vector lane is a row of the matrix.
//!
//! A block computes a few dozen columns of a batch's results into local memory and runs the
//! epilogue on them. With few rows it decodes weights straight into its products ([`streaming`]).
//! With many it decodes a stretch once and sweeps all the rows over it ([`blocked`]).

mod blocked;
mod streaming;
mod tile;

use super::{Batch, Matrix, Product, Segment};
use crate::format::{Layout, PANEL_ROWS};
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::column_bytes;
use crate::{Cpu, Generated};

pub(super) const WIDEST_TILE: u32 = 128;
/// The most rows for which decoding weights once for each is the faster way.
pub(super) const FEW_ROWS: u32 = 8;
pub(super) const EXPERT_TILE: u32 = 192;
/// The activations that a block sweeps again and again, which should stay in the second cache level.
const SWEPT_BYTES: u32 = 768 << 10;

/// A few vectors' worth of one matrix's rows, times a batch.
struct Strip<'a> {
    product: &'a Product<'a>,
    frame: &'a Frame<'a>,
    cpu: Cpu,
    batch: &'a Batch,
    layout: Layout,
    /// For each vector, the first word of its first row.
    weights: Vec<Ptr>,
    /// The results for the batch's first row, and the bytes from there to the next row's.
    results: Ptr,
    result_stride: u32,
}

pub(super) fn generate(product: &Product, cpu: Cpu) -> Generated {
    let streams = product.max_rows() <= FEW_ROWS;
    let tile = match product.expert_tiles() {
        Some((tile, _)) => tile,
        None if product.choice.is_some() => 1,
        None => {
            let fitting = (SWEPT_BYTES / column_bytes(product.encoding, product.columns)).clamp(256, 512);
            product.max_rows().div_ceil(product.max_rows().div_ceil(fitting))
        }
    };
    let vectors = if streams { streaming::vectors(cpu, tile) } else { blocked::tile_shape(cpu).0 };
    let block_columns = |segment: &Segment| {
        let columns = (vectors * cpu.lanes).max(if streams { 64 } else { 32 }).max(segment.epilogue.granule);
        if product.slots > 1 { columns.min(1 << segment.width.trailing_zeros()) } else { columns }
    };
    let blocks = |segment: &Segment| segment.width.div_ceil(block_columns(segment));
    let all_blocks = product.segments.iter().map(blocks).sum();

    let name = product.name(if streams { "matvec" } else { "matmul" });
    Frame::trace(&name, (product.task, product.context), 1, product.grid(all_blocks, tile), |frame| {
        if product.prologue.is_some() {
            frame.keep_local(product.input);
            when(first_block(), || product.run_prologue(frame));
        }
        let stride = |segment: &Segment| 4 * block_columns(segment) * segment.matrices.len() as u32;
        // A register tile may pass the batch's last row.
        let results = local((tile + FEW_ROWS) * product.segments.iter().map(stride).max().unwrap_or(0));
        let staging = (!streams).then(|| local(blocked::STAGING_BYTES));
        let slot = if product.grid_slots() == 1 { int(0) } else { block_x() / all_blocks };
        product.with_batch(frame, (slot, block_y()), tile, |batch| {
            product.each_segment(block_x() % all_blocks, blocks, |segment, block| {
                let columns = block_columns(segment);
                let vectors = vectors.min(columns / cpu.lanes);
                each_matrix(frame, segment, batch, product.columns, |index, matrix, start| {
                    repeat_range(0, columns, vectors * cpu.lanes, |column| {
                        let weights = |vector: u32| {
                            let row = block * columns + column + vector * cpu.lanes;
                            let panel = (row / PANEL_ROWS).min(segment.panels() - 1);
                            start
                                .at(panel, matrix.layout.panel_bytes(product.columns))
                                .at(row % PANEL_ROWS, 4)
                        };
                        let strip = Strip {
                            product,
                            frame,
                            cpu,
                            batch,
                            layout: matrix.layout,
                            weights: (0..vectors).map(weights).collect(),
                            results: results.at(index * columns + column, 4),
                            result_stride: stride(segment),
                        };
                        match staging {
                            Some(staging) => blocked::multiply(&strip, staging),
                            None => streaming::multiply(&strip, tile),
                        }
                    });
                });
                segment.finish(frame, batch, (block * columns, columns), &|matrix, row, column| {
                    results.at(row, stride(segment)).at(column + matrix * columns, 4).load(F32, cpu.lanes)
                });
            });
        });
    })
}

/// Gives `body` each matrix with its index and start. Two of one format share their code.
fn each_matrix(
    frame: &Frame,
    segment: &Segment,
    batch: &Batch,
    columns: u32,
    body: impl Fn(Val, &Matrix, Ptr),
) {
    let start = |matrix: &Matrix| matrix.start(frame, batch, segment.width, columns);
    match &segment.matrices[..] {
        [first, second] if first.layout.format.name == second.layout.format.name => {
            repeat(2, |index| body(index, first, segment.start_for(frame, batch, columns, index)));
        }
        matrices => (0..).zip(matrices).for_each(|(index, matrix)| body(int(index), matrix, start(matrix))),
    }
}

impl Strip<'_> {
    fn vectors(&self) -> u32 {
        self.weights.len() as u32
    }

    /// The inputs of consecutive rows of the batch. Those past its end repeat the last.
    fn inputs(&self, first: Val, count: u32) -> Vec<Ptr> {
        let index = |row: u32| if count == 1 { first } else { (first + row).min(self.batch.count - 1) };
        (0..count).map(|row| self.product.input_row(self.frame, self.batch, index(row))).collect()
    }

    /// Runs `body` on the units of a range of columns, giving it the unit's first column from the
    /// start of the range and its number of groups.
    fn each_unit(&self, columns: u32, body: impl Fn(Val, u32)) {
        let (whole, rest) = (columns / self.layout.columns(), columns % self.layout.columns());
        repeat(whole, |unit| body(unit, self.layout.groups));
        if rest > 0 {
            body(int(whole), rest / crate::format::GROUP);
        }
    }
}
