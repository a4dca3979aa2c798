//! The matmul with many rows, whose speed is that of the multipliers.
//!
//! Each [`PackedBlock`] is decoded once, and tiles of activations then sweep over it. A block's strips
//! take turns at the same columns, so that it brings those of its activations into cache once.

use super::packed_block::{PackedBlock, Staged, group_bytes};
use super::stepped::Stepped;
use super::tile::Tile;
use super::{Strips, matrix_unit, octets};
use crate::Cpu;
use crate::format::{GROUP, Layout};
use crate::lang::*;
use crate::lookahead::Lookahead;
use crate::storage::column_bytes;

/// An expert has few rows to repay a trip through the second cache level, so its packed K block fits the first.
const EXPERT_STAGING_BYTES: u32 = 24 << 10;
/// So little of each row of activations escapes the hardware's prefetchers.
const SHORT_PACKED_BYTES: u32 = 512;

/// The vectors and the rows of a register tile. A wide one reads the activations less often.
pub(super) fn tile_shape(cpu: Cpu) -> (u32, u32) {
    if cpu.registers >= 32 && !cpu.octets { (4, 3) } else { (2, 4) }
}

/// That of one format. Floats need no registers for integer sums.
pub(super) fn tile_shape_of(layout: Layout, cpu: Cpu) -> (u32, u32) {
    match tile_shape(cpu) {
        (2, _) if layout.format.integers().is_none() => (2, 6),
        shape => shape,
    }
}

/// `dots` is the memory of a matrix unit, if that is to multiply.
pub(super) fn multiply(strips: &Strips, staging: Ptr, dots: Option<Ptr>) {
    let (layout, columns, width) = (strips.layout(), strips.matmul.columns, strips.width());
    let budget =
        if strips.matmul.choice.is_some() { EXPERT_STAGING_BYTES } else { strips.cpu.memory.staging_bytes };
    let longest = budget / group_bytes(layout, strips.cpu, width) / layout.groups * layout.columns();
    assert!(longest > 0, "a unit of {} does not fit its staging", layout.format.name);
    let longest = if dots.is_some() { longest.min(matrix_unit::COLUMNS) } else { longest };
    let length = columns.div_ceil(columns.div_ceil(longest)).next_multiple_of(layout.columns());

    let run = |first: Val, length: u32| {
        repeat_range(0, strips.all_columns(), width, |column| {
            // After the last strip comes the first, at the next packed K block or else in the next block.
            let (next, end) = (column + width, first + length);
            let returns = next.equals(strips.all_columns()) & end.lt(columns);
            let next_first = returns.select(end, next.lt(strips.all_columns()).select(first, 0));
            let following = strips.weights_ahead(returns.select(0, next));
            let following = following.at(next_first / layout.columns(), layout.unit_bytes());

            let packed =
                PackedBlock { strip: &strips.at(column), staging, first, columns: length, following };
            packed.decode(dots.is_some());
            match dots {
                Some(dots) => matrix_unit::sweep(&packed, dots),
                None => sweep(&packed),
            }
        });
    };
    if let (Some(_), Some(integers)) = (dots, layout.format.integers()) {
        matrix_unit::open(integers.span);
    }
    repeat(columns / length, |index| run(index * length, length));
    if !columns.is_multiple_of(length) {
        run(int(columns / length * length), columns % length);
    }
    if dots.is_some() {
        matrix_unit::close();
    }
}

fn sweep(packed: &PackedBlock) {
    let (rows, count) = (tile_shape_of(packed.strip.layout, packed.strip.cpu).1, packed.strip.batch.count);
    let (row, prefetch_weights) =
        (Var::new(0), packed.prefetcher(count.div_ceil(rows) * (packed.columns / GROUP)));
    // Full tiles, then single rows where a full one would be mostly waste.
    for (rows, least) in [(rows, rows - 1), (1, 1)] {
        repeat_while(
            || (row.get() + least).le(count),
            || {
                multiply_tile(packed, row.get(), rows, &prefetch_weights);
                row.update(|row| row + rows);
            },
        );
    }
}

fn multiply_tile(packed: &PackedBlock, row: Val, rows: u32, prefetch_weights: &impl Fn()) {
    let (strip, format) = (packed.strip, packed.strip.layout.format);
    let [block_bytes, packed_bytes] = [format.activation_block(), packed.columns]
        .map(|columns| column_bytes(strip.matmul.encoding, columns));
    let inputs = |row: Val| strip.inputs(row, rows).into_iter().map(|input| packed.in_row(input));
    let upcoming = (rows > 1 && packed_bytes <= SHORT_PACKED_BYTES).then(|| inputs(row + rows));
    // A packed K block starts at any word of a line.
    let upcoming =
        Lookahead::new(upcoming.into_iter().flatten().map(|input| (input, packed_bytes + LINE_BYTES - 4)));
    let inputs: Vec<Ptr> = inputs(row).collect();

    let tile = Tile::open(strip, row, rows, packed.first.equals(0));
    repeat(packed.columns / format.activation_block(), |block| {
        let blocks: Vec<Ptr> = inputs.iter().map(|input| input.at(block, block_bytes)).collect();
        let first_group = block * (format.activation_block() / GROUP);
        let first = packed.staged(first_group, int(0));
        let staged = |group: Val| -> Vec<Staged> {
            (0..strip.vectors()).map(|vector| packed.later(first, group, vector)).collect()
        };
        let Some(integers) = format.integers() else {
            prefetch_weights();
            return (0..GROUP).for_each(|column| {
                let load = |staged: &Staged| staged.entry(column).load(F32, strip.cpu.lanes);
                let weights: Vec<Val> = staged(int(0)).iter().map(load).collect();
                tile.add_column(&weights, blocks.iter().map(|block| block.plus(4 * column)));
            });
        };
        let prefetch = |group: Val| {
            prefetch_weights();
            upcoming.step(first_group + group, packed.columns / GROUP);
        };
        if let Some(stepped) = Stepped::of(integers, strip.cpu.dot) {
            return tile.add_stepped_block_in_loop(strip, stepped, &blocks, staged, prefetch);
        }
        tile.add_block_in_loop(strip, integers, &blocks, |sums, group, activations| {
            prefetch(group);
            if !strip.cpu.octets {
                return sums.add(0, &staged(group), activations);
            }
            let bytes: Vec<Ptr> = blocks.iter().map(|block| block.at(group, GROUP)).collect();
            octets::add_group(sums, integers.span, &staged(group), activations, &bytes);
        });
    });
    tile.close();
}
