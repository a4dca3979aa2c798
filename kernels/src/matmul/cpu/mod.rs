//! Matmuls on a CPU, where each vector lane is a row of the matrix.
//!
//! A block computes a few dozen columns of a batch's results into local memory and runs the
//! epilogue on them. With few rows it decodes weights straight into its dot products ([`streaming`]).
//! With many it decodes a packed K block once and sweeps all the rows over it ([`blocked`]).

mod blocked;
mod matrix_unit;
mod octets;
mod packed_block;
mod stepped;
mod streaming;
mod strip;
mod tile;

use self::strip::{Strip, Strips};
use super::{Matmul, Segment};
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

pub(super) fn generate(matmul: &Matmul, cpu: Cpu) -> Generated {
    let streams = matmul.max_rows() <= FEW_ROWS;
    let on_matrix_unit = matrix_unit::suits(matmul, cpu);
    let tile = match matmul.expert_tiles() {
        Some((tile, _)) => tile,
        None if matmul.choice.is_some() => 1,
        None => {
            let fitting = (SWEPT_BYTES / column_bytes(matmul.encoding, matmul.columns)).clamp(256, 512);
            let rows = matmul.max_rows().div_ceil(matmul.max_rows().div_ceil(fitting));
            if on_matrix_unit { rows.next_multiple_of(matrix_unit::ROWS) } else { rows }
        }
    };
    let vectors = if streams { streaming::vectors(cpu, tile) } else { blocked::tile_shape(cpu).0 };
    let block_columns = |segment: &Segment| {
        let columns = match streams {
            true => streaming::block_columns(cpu, segment.width * matmul.slices),
            false => (vectors * cpu.lanes).max(32),
        };
        let columns = columns.max(segment.epilogue.granule);
        if matmul.slices > 1 { columns.min(1 << segment.width.trailing_zeros()) } else { columns }
    };
    let blocks = |segment: &Segment| segment.width.div_ceil(block_columns(segment));
    let all_blocks = matmul.segments.iter().map(blocks).sum();

    let name = matmul.name(if streams { "matvec" } else { "matmul" });
    Frame::trace(&name, (matmul.task, matmul.context), 1, matmul.grid(all_blocks, tile), |frame| {
        // It comes first, so that its offsets are short ones.
        let staging = (!streams).then(|| local(cpu.memory.staging_bytes));
        let dots = on_matrix_unit.then(|| local(matrix_unit::LOCAL_BYTES));
        if matmul.prologue.is_some() {
            frame.keep_local(matmul.input);
            when(first_block(), || matmul.run_prologue(frame));
        }
        let stride = |segment: &Segment| 4 * block_columns(segment) * segment.matrices.len() as u32;
        // A register tile may pass the batch's last row.
        let results = local((tile + FEW_ROWS) * matmul.segments.iter().map(stride).max().unwrap_or(0));
        // Where a table leaves out most slices, each thread's run of blocks should have a part of every one.
        let (slice, block) = match (matmul.grid_slices(), matmul.table) {
            (1, _) => (int(0), block_x()),
            (slices, Some(_)) => (block_x() % slices, block_x() / slices),
            (_, None) => (block_x() / all_blocks, block_x() % all_blocks),
        };
        matmul.with_batch(frame, (slice, block_y()), tile, |batch| {
            matmul.each_segment(block, blocks, |segment, block| {
                let columns = block_columns(segment);
                let mut first_matrix = 0;
                // Matrices of one format share their code.
                for matrices in segment.matrices.chunk_by(|a, b| a.layout.format.name == b.layout.format.name)
                {
                    let vectors =
                        if streams { vectors } else { blocked::tile_shape_of(matrices[0].layout, cpu).0 };
                    let strips = Strips {
                        matmul,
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
