//! The product with a few rows, whose speed is that of memory.
//!
//! A thread's panels follow each other in memory, so it reads one long stream, prefetched well ahead.

use super::Strip;
use super::tile::Tile;
use crate::Cpu;
use crate::format::{Decoder, GROUP, PANEL_ROWS};
use crate::lang::*;
use crate::product::integer::Decoded;
use crate::storage::column_bytes;

const LINE_BYTES: u32 = 64;
const PREFETCH_BYTES: u32 = 4096;

/// The vectors of a strip: one panel, if that leaves two registers for each sum.
pub(super) fn vectors(cpu: Cpu, rows: u32) -> u32 {
    (cpu.registers / 4 / rows).clamp(1, PANEL_ROWS / cpu.lanes)
}

pub(super) fn multiply(strip: &Strip, rows: u32) {
    let (layout, product) = (strip.layout, strip.product);
    let inputs = strip.inputs(int(0), rows);
    let tile = Tile::open(strip, int(0), rows, true.val());
    strip.each_unit(product.columns, |unit, groups| {
        // Each vector's share of a unit's lines, spread over its `parts`.
        let prefetch = |vector: usize, part: u32, parts: u32| {
            let (lines, turns) = (layout.unit_bytes() / LINE_BYTES, parts * strip.vectors());
            let turn = part * strip.vectors() + vector as u32;
            let ahead = strip.weights[0].at(unit, layout.unit_bytes()).plus(PREFETCH_BYTES);
            (lines * turn / turns..lines * (turn + 1) / turns)
                .for_each(|line| ahead.plus(line * LINE_BYTES).prefetch());
        };
        let lane_words = |start: &Ptr| {
            let start = start.at(unit, layout.unit_bytes());
            layout.words(move |word| start.plus(word * LINE_BYTES).load(I32, strip.cpu.lanes))
        };
        let words: Vec<_> = strip.weights.iter().map(lane_words).collect();
        let inputs = |column: u32| {
            let unit_bytes = column_bytes(product.encoding, layout.columns());
            inputs
                .iter()
                .map(move |input| input.at(unit, unit_bytes).plus(column_bytes(product.encoding, column)))
        };
        match &layout.format.decoder {
            Decoder::Floats(weight) => {
                for column in 0..groups * GROUP {
                    (0..words.len()).for_each(|vector| prefetch(vector, column, layout.columns()));
                    let weights =
                        words.iter().map(|words| weight(&words.group(0, column / GROUP), column % GROUP));
                    tile.add_column(&weights.collect::<Vec<_>>(), inputs(column));
                }
            }
            Decoder::Integers(integers) => {
                for first in (0..groups).step_by((layout.format.block / GROUP) as usize) {
                    let blocks: Vec<Ptr> = inputs(first * GROUP).collect();
                    tile.add_block(strip, integers, &blocks, |sums, group, activations| {
                        for (vector, words) in words.iter().enumerate() {
                            prefetch(vector, first + group, layout.groups);
                            sums.add(
                                vector,
                                &[Decoded::new(integers, words.group(0, first + group))],
                                activations,
                            );
                        }
                    });
                }
            }
        }
    });
    tile.close();
}
