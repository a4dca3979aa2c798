//! The matvec with a few rows, whose speed is that of memory.
//!
//! Weights are decoded straight into dot products, a unit of one panel at a time. Where a core needs
//! several streams to fill its share of the bandwidth, that many panels take turns. Otherwise a
//! thread's panels follow each other in memory as one long stream.

use super::stepped::Stepped;
use super::tile::Tile;
use super::{Strip, Strips};
use crate::Cpu;
use crate::format::{Decoder, GROUP, PANEL_ROWS};
use crate::lang::*;
use crate::matmul::integer::Decoded;
use crate::storage::column_bytes;

/// How far a single stream is prefetched.
const LONE_LEAD_BYTES: u32 = 4096;
/// How far each of several streams is prefetched, besides the processor's spare units.
const SHARED_LEAD_BYTES: u32 = 2048;

const NARROW_BLOCK: u32 = 64;
const LEAST_WIDE_BLOCKS: u32 = 128;

/// The vectors of a strip: one panel, if that leaves two registers for each sum.
pub(super) fn vectors(cpu: Cpu, rows: u32) -> u32 {
    (cpu.registers / 4 / rows).clamp(1, PANEL_ROWS / cpu.lanes)
}

/// The columns of a block: a panel for each stream, where that leaves enough blocks to share out.
pub(super) fn block_columns(cpu: Cpu, all_columns: u32) -> u32 {
    let wide = (cpu.memory.streams * PANEL_ROWS).max(NARROW_BLOCK);
    if all_columns / wide >= LEAST_WIDE_BLOCKS { wide } else { NARROW_BLOCK }
}

pub(super) fn multiply(strips: &Strips, rows: u32) {
    let columns = strips.all_columns();
    match strips.cpu.memory.streams.min(columns / PANEL_ROWS) {
        // The strips of a panel take turns at each unit. One after the other, all but the first would leave memory idle.
        ..=1 if strips.width() >= PANEL_ROWS => {
            repeat_range(0, columns, strips.width(), |column| one_stream(&strips.at(column), rows))
        }
        streams => repeat_range(0, columns, streams * PANEL_ROWS, |first| {
            several_streams(strips, first, streams, rows)
        }),
    }
}

fn one_stream(strip: &Strip, rows: u32) {
    let (inputs, unit_bytes) = (strip.inputs(int(0), rows), strip.layout.unit_bytes());
    let tile = Tile::open(strip, int(0), rows, true.val());
    strip.each_unit(strip.matmul.columns, |unit, groups| {
        let ahead = strip.weights[0].at(unit, unit_bytes).plus(LONE_LEAD_BYTES);
        let lines: Vec<Ptr> =
            (0..unit_bytes).step_by(LINE_BYTES as usize).map(|line| ahead.plus(line)).collect();
        add_unit(strip, &tile, &inputs, (unit, groups), &lines);
    });
    tile.close();
}

/// Each turn prefetches a part of a later unit of every panel, so that all streams move all the time.
fn several_streams(strips: &Strips, first: Val, streams: u32, rows: u32) {
    let (leader, turns) = (strips.at(first), streams * PANEL_ROWS / strips.width());
    let (layout, inputs) = (leader.layout, leader.inputs(int(0), rows));
    let (units, unit_bytes) = (layout.units(leader.matmul.columns), layout.unit_bytes());
    let lead = (strips.cpu.memory.spare_units + SHARED_LEAD_BYTES.div_ceil(unit_bytes)).min(units);
    let strip = |turn: Val| strips.at(first + turn * strips.width());
    // Panels of one matrix lie back to back. Past its panel's end, a stream goes on in the next one's.
    let adjacent = streams.min(strips.columns / PANEL_ROWS);
    let panels = |stream: u32| {
        [stream, stream + streams].map(|panel| strips.weights_ahead(first + panel * PANEL_ROWS))
    };
    let starts: Vec<_> = (0..streams).step_by(adjacent as usize).map(panels).collect();

    repeat(turns, |turn| Tile::open(&strip(turn), int(0), rows, true.val()).close());
    leader.each_unit(leader.matmul.columns, |unit, groups| {
        let (later, in_own) = (unit + lead, (unit + lead).lt(units));
        let later = in_own.select(later, later - units);
        let ahead: Vec<Ptr> =
            starts.iter().map(|[own, next]| own.if_else(in_own, *next).at(later, unit_bytes)).collect();
        repeat(turns, |turn| {
            let strip = strip(turn);
            let ahead: Vec<Ptr> = ahead.iter().map(|start| start.at(turn, unit_bytes / turns)).collect();
            let lines = (0..unit_bytes / turns).step_by(LINE_BYTES as usize).flat_map(|line| {
                let place = move |start: Ptr| {
                    (0..adjacent).map(move |panel| start.plus(panel * units * unit_bytes + line))
                };
                ahead.iter().copied().flat_map(place)
            });
            let tile = Tile::open(&strip, int(0), rows, false.val());
            add_unit(&strip, &tile, &inputs, (unit, groups), &lines.collect::<Vec<_>>());
            tile.close();
        });
    });
}

/// Multiplies the first `groups` groups of a unit, and meanwhile prefetches `lines` at an even pace.
fn add_unit(strip: &Strip, tile: &Tile, inputs: &[Ptr], (unit, groups): (Val, u32), lines: &[Ptr]) {
    let (layout, encoding) = (strip.layout, strip.matmul.encoding);
    let prefetch = |vector: usize, part: u32, parts: u32| {
        let (turn, turns) = (part * strip.vectors() + vector as u32, parts * strip.vectors());
        let [start, end] = [turn, turn + 1].map(|turn| lines.len() * turn as usize / turns as usize);
        lines[start..end].iter().for_each(|line| line.prefetch());
    };
    let lane_words = |start: &Ptr| {
        let start = start.at(unit, layout.unit_bytes());
        layout.words(move |word| start.plus(word * LINE_BYTES).load(I32, strip.cpu.lanes))
    };
    let words: Vec<_> = strip.weights.iter().map(lane_words).collect();
    let inputs = |column: u32| {
        let unit_bytes = column_bytes(encoding, layout.columns());
        inputs.iter().map(move |input| input.at(unit, unit_bytes).plus(column_bytes(encoding, column)))
    };
    match &layout.format.decoder {
        Decoder::Floats(weight) => {
            for column in 0..groups * GROUP {
                (0..words.len()).for_each(|vector| prefetch(vector, column, groups * GROUP));
                let weights =
                    words.iter().map(|words| weight(&words.group(0, column / GROUP), column % GROUP));
                tile.add_column(&weights.collect::<Vec<_>>(), inputs(column));
            }
        }
        Decoder::Integers(integers) => {
            for first in (0..groups).step_by((layout.format.activation_block() / GROUP) as usize) {
                let blocks: Vec<Ptr> = inputs(first * GROUP).collect();
                if let Some(stepped) = Stepped::of(integers, strip.cpu.dot) {
                    let weights = |group: u32| {
                        words
                            .iter()
                            .map(|words| Decoded::new(integers, words.group(0, first + group)))
                            .collect()
                    };
                    tile.add_stepped_block(strip, stepped, &blocks, weights, |group| {
                        (0..words.len()).for_each(|vector| prefetch(vector, first + group, groups))
                    });
                    continue;
                }
                tile.add_block(strip, integers, &blocks, |sums, group, activations| {
                    for (vector, words) in words.iter().enumerate() {
                        prefetch(vector, first + group, groups);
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
}
