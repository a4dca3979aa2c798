//! The product with a few rows, whose speed is that of memory.
//!
//! Several panels are read side by side, since one core fetches more through several streams than
//! through one, and each is prefetched well ahead.

use super::Strip;
use super::tile::Tile;
use crate::Cpu;
use crate::format::{Decoder, GROUP, PANEL_ROWS};
use crate::lang::*;
use crate::product::integer::Decoded;
use crate::storage::column_bytes;

const LINE_BYTES: u32 = 64;
const PREFETCH_BYTES: u32 = 3072;

/// The vectors of a strip: as many as leave two registers for each sum.
pub(super) fn vectors(cpu: Cpu, rows: u32) -> u32 {
    (cpu.registers / 4 / rows).clamp(1, 4)
}

pub(super) fn multiply(strip: &Strip, rows: u32) {
    let (layout, product) = (strip.layout, strip.product);
    let inputs = strip.inputs(int(0), rows);
    let tile = Tile::open(strip, int(0), rows, true.val());
    strip.each_unit(product.columns, |unit, groups| {
        let prefetch = Prefetch::new(strip, unit);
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
                    (0..words.len()).for_each(|vector| prefetch.part(vector, column, layout.columns()));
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
                            prefetch.part(vector, first + group, layout.groups);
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

/// The lines that each stream will read a while after this unit's.
struct Prefetch {
    starts: Vec<Ptr>,
    lines: u32,
    /// The vectors that share a panel take turns.
    sharing: u32,
}

impl Prefetch {
    fn new(strip: &Strip, unit: Val) -> Self {
        let (unit_bytes, panel_bytes) =
            (strip.layout.unit_bytes(), strip.layout.panel_bytes(strip.product.columns));
        let vectors = strip.weights.len() as u32;
        let panels = (vectors * strip.cpu.lanes).div_ceil(PANEL_ROWS);
        let ahead = unit * unit_bytes + PREFETCH_BYTES.min(panel_bytes);
        // Past its panel's end, a stream goes on in the next block's.
        let ahead = ahead + (ahead + unit_bytes / 2).ge(panel_bytes).select((panels - 1) * panel_bytes, 0);
        let starts = strip.weights.iter().map(|start| start.at(ahead, 1)).collect();
        Self { starts, lines: unit_bytes / LINE_BYTES, sharing: vectors / panels }
    }

    /// Issues one of `parts` equal shares of a vector's lines.
    fn part(&self, vector: usize, part: u32, parts: u32) {
        for line in self.lines * part / parts..self.lines * (part + 1) / parts {
            if line % self.sharing == vector as u32 % self.sharing {
                self.starts[vector].plus(line * LINE_BYTES).prefetch();
            }
        }
    }
}
