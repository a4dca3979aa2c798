//! Products on a CPU, where each vector lane is a row of the matrix.
//!
//! A block computes a few dozen columns of a batch's results into local memory and runs the
//! epilogue on them. With few rows it decodes weights straight into its products ([`streaming`]).
//! With many it decodes a stretch once and sweeps all the rows over it ([`blocked`]).

mod blocked;
mod matrix_unit;
mod streaming;
mod stretch;
mod strip;
mod tile;

use self::strip::{Strip, Strips};
use super::{Product, Segment};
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

pub(super) fn generate(product: &Product, cpu: Cpu) -> Generated {
    let streams = product.max_rows() <= FEW_ROWS;
    let on_matrix_unit = matrix_unit::suits(product, cpu);
    let tile = match product.expert_tiles() {
        Some((tile, _)) => tile,
        None if product.choice.is_some() => 1,
        None => {
            let fitting = (SWEPT_BYTES / column_bytes(product.encoding, product.columns)).clamp(256, 512);
            let rows = product.max_rows().div_ceil(product.max_rows().div_ceil(fitting));
            if on_matrix_unit { rows.next_multiple_of(matrix_unit::ROWS) } else { rows }
        }
    };
    let vectors = if streams { streaming::vectors(cpu, tile) } else { blocked::tile_shape(cpu).0 };
    let block_columns = |segment: &Segment| {
        let columns = match streams {
            true => streaming::block_columns(cpu, segment.width * product.slots),
            false => (vectors * cpu.lanes).max(32),
        };
        let columns = columns.max(segment.epilogue.granule);
        if product.slots > 1 { columns.min(1 << segment.width.trailing_zeros()) } else { columns }
    };
    let blocks = |segment: &Segment| segment.width.div_ceil(block_columns(segment));
    let all_blocks = product.segments.iter().map(blocks).sum();

    let name = product.name(if streams { "matvec" } else { "matmul" });
    Frame::trace(&name, (product.task, product.context), 1, product.grid(all_blocks, tile), |frame| {
        // It comes first, so that its offsets are short ones.
        let staging = (!streams).then(|| local(cpu.memory.staging_bytes));
        let dots = on_matrix_unit.then(|| local(matrix_unit::LOCAL_BYTES));
        if product.prologue.is_some() {
            frame.keep_local(product.input);
            when(first_block(), || product.run_prologue(frame));
        }
        let stride = |segment: &Segment| 4 * block_columns(segment) * segment.matrices.len() as u32;
        // A register tile may pass the batch's last row.
        let results = local((tile + FEW_ROWS) * product.segments.iter().map(stride).max().unwrap_or(0));
        let slot = if product.grid_slots() == 1 { int(0) } else { block_x() / all_blocks };
        product.with_batch(frame, (slot, block_y()), tile, |batch| {
            product.each_segment(block_x() % all_blocks, blocks, |segment, block| {
                let columns = block_columns(segment);
                let mut first_matrix = 0;
                // Matrices of one format share their code.
                for matrices in segment.matrices.chunk_by(|a, b| a.layout.format.name == b.layout.format.name)
                {
                    let strips = Strips {
                        product,
                        frame,
                        cpu,
                        batch,
                        segment,
                        matrices: first_matrix..first_matrix + matrices.len() as u32,
                        block,
                        columns,
                        vectors: vectors.min(columns / cpu.lanes),
                        results: results.plus(4 * first_matrix * columns),
                        result_stride: stride(segment),
                    };
                    match staging {
                        Some(staging) => blocked::multiply(&strips, staging, dots),
                        None => streaming::multiply(&strips, tile),
                    }
                    first_matrix = strips.matrices.end;
                }
                segment.finish(frame, batch, (block * columns, columns), &|matrix, row, column| {
                    results.at(row, stride(segment)).at(column + matrix * columns, 4).load(F32, cpu.lanes)
                });
            });
        });
    })
}
