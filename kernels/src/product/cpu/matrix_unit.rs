//! Sweeps a stretch with a CPU's matrix unit.
//!
//! The unit gives the exact integer products of a span, for 16 rows of activations by one vector of
//! weights. Vector code scales and adds them as every other kernel does, so results keep their bits.
//!
//! A *turn* takes such rows and such a vector through the stretch. Its products wait in local memory,
//! a *slot* for each span, and as it empties a slot the unit fills it for the next turn.

use super::stretch::Stretch;
use super::tile::Tile;
use crate::Cpu;
use crate::format::GROUP;
use crate::lang::ir::MatrixOp;
use crate::lang::*;
use crate::product::Product;
use crate::storage::{column_bytes, row_bytes};

pub(super) const ROWS: u32 = 16;
/// The longest stretch.
pub(super) const COLUMNS: u32 = 256;
const SLOT_BYTES: u32 = ROWS * LINE_BYTES;
pub(super) const LOCAL_BYTES: u32 = COLUMNS / 16 * SLOT_BYTES;
/// The products that start between one's own start and its store, which would otherwise wait for it.
const LAG: u32 = 2;

/// The unit reads whole tiles of evenly spaced rows, which an expert's are not.
pub(super) fn suits(product: &Product, cpu: Cpu) -> bool {
    let mut matrices = product.segments.iter().flat_map(|segment| &segment.matrices);
    cpu.matrix_unit
        && product.choice.is_none()
        && product.max_rows().is_multiple_of(ROWS)
        && matrices.all(|matrix| matrix.layout.format.integers().is_some())
}

pub(super) fn open(span: u32) {
    matrix_operation(MatrixOp::Open { depth: span }, &[]);
}

pub(super) fn close() {
    matrix_operation(MatrixOp::Close, &[]);
}

pub(super) fn sweep(stretch: &Stretch, dots: Ptr) {
    let (strip, format) = (stretch.strip, stretch.strip.layout.format);
    let integers = format.integers().expect("the unit suits the product");
    let (vectors, groups, spans) = (strip.vectors(), stretch.columns / GROUP, GROUP / integers.span);
    let row_bytes = row_bytes(strip.product.task.activation(strip.product.input));
    let block_bytes = column_bytes(strip.product.encoding, format.block);
    let first_input = stretch.in_row(strip.inputs(int(0), 1)[0]);
    let input = |turn: Val| first_input.at(turn / vectors, ROWS * row_bytes);
    let slot = |index: u32| dots.plus(index * SLOT_BYTES);

    // Gives a function that starts the products of one of a turn's groups.
    let filler = |turn: Val| {
        let (input, weights) = (input(turn), stretch.staged(int(0), turn % vectors));
        let store = move |index: u32| {
            matrix_operation(MatrixOp::Store { tile: index % MatrixOp::TILES }, &[slot(index)])
        };
        move |group: u32| {
            for index in group * spans..(group + 1) * spans {
                let column = index * integers.span;
                let bytes = input.plus(column / format.block * block_bytes + column % format.block);
                let quads = stretch.later(weights, int(group), 0).entry(column % GROUP / 4);
                let (tile, strides) = (index % MatrixOp::TILES, [row_bytes, weights.entry_bytes()]);
                matrix_operation(MatrixOp::Product { tile, strides }, &[bytes, quads]);
                index.checked_sub(LAG).map(store);
            }
            if group == groups - 1 {
                ((groups * spans).saturating_sub(LAG)..groups * spans).for_each(store);
            }
        }
    };

    let turns = strip.batch.count.div_ceil(ROWS) * vectors;
    let prefetch_weights = stretch.prefetcher(turns * groups.div_ceil(4));
    (0..groups).for_each(filler(int(0)));
    repeat(turns, |turn| {
        let (own, row, vector) = (input(turn), turn / vectors * ROWS, turn % vectors);
        let (strip, weights) = (strip.vector(vector), stretch.staged(int(0), vector));
        let fill = filler((turn + 1).min(turns - 1));
        // The turns of these rows share out the prefetches for the next, which the last turn needs.
        let upcoming = input(turn + 1 + vectors).at((turn + 1) % vectors, ROWS / vectors * row_bytes);
        let piece = column_bytes(strip.product.encoding, stretch.columns).div_ceil(groups).max(LINE_BYTES);
        // Sums that stay in registers leave too few for the products of all the rows at once.
        let rows = if format.block == GROUP { ROWS / 2 } else { ROWS };
        let open = |first: u32| (first, Tile::open(&strip, row + first, rows, stretch.first.equals(0)));
        let tiles: Vec<_> = (0..ROWS).step_by(rows as usize).map(open).collect();

        for block in 0..stretch.columns / format.block {
            for (first, tile) in &tiles {
                let blocks: Vec<Ptr> = (*first..first + rows)
                    .map(|row| own.plus(row * row_bytes + block * block_bytes))
                    .collect();
                tile.add_block(&strip, integers, &blocks, |sums, group, activations| {
                    let group = block * format.block / GROUP + group;
                    for span in 0..spans {
                        let dot = |_, row: usize| {
                            slot(group * spans + span).plus((first + row as u32) * LINE_BYTES).load(I32, 16)
                        };
                        sums.add_span(0, &[stretch.later(weights, int(group), 0)], activations, span, dot);
                    }
                    if first + rows == ROWS {
                        fill(group);
                        (0..ROWS / vectors)
                            .for_each(|row| upcoming.plus(row * row_bytes + group * piece).prefetch());
                        if group.is_multiple_of(4) {
                            prefetch_weights();
                        }
                    }
                });
            }
        }
        tiles.into_iter().for_each(|(_, tile)| tile.close());
    });
}
