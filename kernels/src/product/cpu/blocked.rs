//! The product with many rows, whose speed is that of the multipliers.
//!
//! A stretch of the strip's columns is decoded to bytes and float scales that fit the core's own
//! caches. Register tiles of activations then sweep over it.

use super::tile::Tile;
use super::{Strip, Strips};
use crate::Cpu;
use crate::format::{Decoder, GROUP, Integers, PANEL_ROWS};
use crate::lang::*;
use crate::lookahead::Lookahead;
use crate::product::integer::{Decoded, Weights};
use crate::storage::column_bytes;

/// An expert has few rows to repay a trip through the second cache level, so its stretch fits the first.
const EXPERT_STAGING_BYTES: u32 = 24 << 10;

const SHORT_STRETCH_BYTES: u32 = 512;

/// The vectors and the rows of a register tile. A wide one reads the activations less often.
pub(super) fn tile_shape(cpu: Cpu) -> (u32, u32) {
    if cpu.registers >= 32 { (4, 3) } else { (2, 4) }
}

/// The decoded weights of one group. Each of its *entries* has a vector for each of the strip's:
/// eight quads, then scales, then offsets; or 32 floats.
#[derive(Clone, Copy)]
struct Staged {
    start: Ptr,
    lanes: u32,
    vectors: u32,
    spans: u32,
}

pub(super) fn multiply(strips: &Strips, staging: Ptr) {
    repeat_range(0, strips.all_columns(), strips.width(), |column| {
        multiply_strip(&strips.at(column), staging, strips.weights_ahead(column + strips.width()));
    });
}

/// `following` is the first of the panels that the thread will likely need next.
fn multiply_strip(strip: &Strip, staging: Ptr, following: Ptr) {
    let (layout, columns) = (strip.layout, strip.product.columns);
    let entries = layout
        .format
        .integers()
        .map_or(GROUP, |integers| 8 + GROUP / integers.span * (1 + u32::from(integers.offset.is_some())));
    let group_bytes = entries * strip.vectors() * 4 * strip.cpu.lanes;
    let budget =
        if strip.product.choice.is_some() { EXPERT_STAGING_BYTES } else { strip.cpu.memory.staging_bytes };
    assert!(
        group_bytes * layout.groups <= budget,
        "a unit of {} does not fit its staging",
        layout.format.name
    );
    let stretch = budget / group_bytes / layout.groups * layout.columns();
    let stretch = columns.div_ceil(columns.div_ceil(stretch)).next_multiple_of(layout.columns());
    let run = |index: Val, columns: u32| {
        let stretch = Stretch { strip, staging, group_bytes, first: index * stretch, columns, following };
        stretch.decode();
        stretch.sweep();
    };
    repeat(columns / stretch, |index| run(index, stretch));
    if !columns.is_multiple_of(stretch) {
        run(int(columns / stretch), columns % stretch);
    }
}

struct Stretch<'a> {
    strip: &'a Strip<'a>,
    staging: Ptr,
    group_bytes: u32,
    first: Val,
    columns: u32,
    following: Ptr,
}

impl Stretch<'_> {
    fn staged(&self, group: Val, vector: u32) -> Staged {
        let (lanes, format) = (self.strip.cpu.lanes, self.strip.layout.format);
        let spans = format.integers().map_or(0, |integers| GROUP / integers.span);
        Staged {
            start: self.staging.at(group, self.group_bytes).plus(4 * lanes * vector),
            lanes,
            vectors: self.strip.vectors(),
            spans,
        }
    }

    fn packed(&self, vector: usize) -> Ptr {
        let layout = self.strip.layout;
        self.strip.weights[vector].at(self.first / layout.columns(), layout.unit_bytes())
    }

    fn decode(&self) {
        let (layout, lanes) = (self.strip.layout, self.strip.cpu.lanes);
        repeat(self.strip.vectors(), |vector| {
            let packed = (1..self.strip.vectors()).fold(self.packed(0), |chosen, other| {
                self.packed(other as usize).if_else(vector.equals(other), chosen)
            });
            self.strip.each_unit(self.columns, |unit, groups| {
                let start = packed.at(unit, layout.unit_bytes());
                let words = layout.words(|word| start.plus(64 * word).load(I32, lanes));
                let first = self.staged(unit * layout.groups, 0);
                let first = first.start.at(vector, 4 * lanes);
                for index in 0..groups {
                    let staged =
                        Staged { start: first.plus(index * self.group_bytes), ..self.staged(int(0), 0) };
                    let group = words.group(0, index);
                    match &layout.format.decoder {
                        Decoder::Integers(integers) => staged.store(integers, &Decoded::new(integers, group)),
                        Decoder::Floats(weight) => {
                            (0..GROUP).for_each(|i| staged.entry(i).store(F32, weight(&group, i)))
                        }
                    }
                }
            });
        });
    }

    fn sweep(&self) {
        let (cpu, count) = (self.strip.cpu, self.strip.batch.count);
        let rows = tile_shape(cpu).1;
        let (row, lookahead) = (Var::new(0), self.lookahead(count.div_ceil(rows)));
        // Full tiles, then single rows where a full one would be mostly waste.
        for (rows, least) in [(rows, rows - 1), (1, 1)] {
            repeat_while(
                || (row.get() + least).le(count),
                || {
                    self.multiply_tile(row.get(), rows, &lookahead);
                    row.update(|row| row + rows);
                },
            );
        }
    }

    /// Prefetches the next stretch's packed weights, a piece for each group of each of `tiles` tiles.
    fn lookahead(&self, tiles: Val) -> impl Fn() {
        let (strip, layout) = (self.strip, self.strip.layout);
        let (bytes, panel_bytes) =
            (layout.panel_bytes(self.columns), layout.panel_bytes(strip.product.columns));
        let is_last = (self.first + self.columns).ge(strip.product.columns);
        let start = self.following.if_else(is_last, self.packed(0).plus(bytes));
        let stride = (int(bytes - 1) / (tiles * (self.columns / GROUP)) + 1).min(LINE_BYTES);
        let (panels, fetched) = ((strip.vectors() * strip.cpu.lanes).div_ceil(PANEL_ROWS), Var::new(0));
        move || {
            let place = start.at(fetched.get(), 1);
            (0..panels).for_each(|panel| place.plus(panel * panel_bytes).prefetch_far());
            fetched.update(|fetched| fetched + stride);
        }
    }

    fn multiply_tile(&self, row: Val, rows: u32, lookahead: &impl Fn()) {
        let (strip, format) = (self.strip, self.strip.layout.format);
        let block_bytes = column_bytes(strip.product.encoding, format.block);
        let at_stretch = |input: Ptr| input.at(self.first / format.block, block_bytes);
        let inputs: Vec<Ptr> = strip.inputs(row, rows).into_iter().map(at_stretch).collect();
        // A short stretch of each row is too little for the hardware to prefetch.
        let stretch_bytes = column_bytes(strip.product.encoding, self.columns);
        let upcoming = if rows > 1 && stretch_bytes <= SHORT_STRETCH_BYTES {
            strip.inputs(row + rows, rows)
        } else {
            Vec::new()
        };
        let upcoming = Lookahead::new(
            upcoming.into_iter().map(|input| (at_stretch(input), stretch_bytes + LINE_BYTES - 4)),
        );
        let tile = Tile::open(strip, row, rows, self.first.equals(0));
        repeat(self.columns / format.block, |block| {
            let blocks: Vec<Ptr> = inputs.iter().map(|input| input.at(block, block_bytes)).collect();
            let first = self.staged(block * (format.block / GROUP), 0);
            let staged = |group: Val| -> Vec<Staged> {
                let start = |vector| first.start.at(group, self.group_bytes).plus(4 * first.lanes * vector);
                (0..first.vectors).map(|vector| Staged { start: start(vector), ..first }).collect()
            };
            let Some(integers) = format.integers() else {
                lookahead();
                return (0..GROUP).for_each(|column| {
                    let weights: Vec<Val> = staged(int(0))
                        .iter()
                        .map(|staged| staged.entry(column).load(F32, first.lanes))
                        .collect();
                    tile.add_column(&weights, blocks.iter().map(|block| block.plus(4 * column)));
                });
            };
            tile.add_block_in_loop(strip, integers, &blocks, |sums, group, activations| {
                lookahead();
                upcoming.step(block * (format.block / GROUP) + group, self.columns / GROUP);
                sums.add(0, &staged(group), activations);
            });
        });
        tile.close();
    }
}

impl Staged {
    fn entry(&self, index: u32) -> Ptr {
        self.start.plus(index * self.vectors * 4 * self.lanes)
    }

    fn store(&self, integers: &Integers, weights: &Decoded) {
        (0..8).for_each(|quad| self.entry(quad).store(I32, weights.quad(quad)));
        for span in 0..self.spans {
            self.entry(8 + span).store(F32, weights.scale(span));
            if integers.offset.is_some() {
                self.entry(8 + self.spans + span).store(F32, weights.offset(span));
            }
        }
    }
}

impl Weights for Staged {
    fn lanes(&self) -> u32 {
        self.lanes
    }

    fn quad(&self, index: u32) -> Val {
        self.entry(index).load(I32, self.lanes)
    }

    fn scale(&self, span: u32) -> Val {
        self.entry(8 + span).load(F32, self.lanes)
    }

    fn offset(&self, span: u32) -> Val {
        self.entry(8 + self.spans + span).load(F32, self.lanes)
    }
}
