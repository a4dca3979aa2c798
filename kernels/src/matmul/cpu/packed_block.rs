//! A packed K block: some columns of a strip, decoded to bytes and scales that fit a core's caches.

use super::stepped::{Stepped, SteppedWeights};
use super::{Strip, octets};
use crate::Cpu;
use crate::format::{Decoder, GROUP, Integers, Layout, PANEL_ROWS};
use crate::lang::*;
use crate::matmul::integer::{Decoded, Weights, goes_by_signs, less_bias};
use crate::storage::column_bytes;

pub(super) struct PackedBlock<'a> {
    pub strip: &'a Strip<'a>,
    pub staging: Ptr,
    pub first: Val,
    pub columns: u32,
    /// The packed weights that the thread will likely need next.
    pub following: Ptr,
}

/// The decoded weights of one vector in one group. Each of the group's *entries* has a vector for
/// each of the strip's: eight quads, then scales, then offsets; or 32 floats.
/// [`Stepped`] weights have counts for scales, and their unit last.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    start: Ptr,
    lanes: u32,
    vectors: u32,
    spans: u32,
    /// The entry of stepped weights' unit.
    unit: u32,
}

/// The size of one group of `rows` rows, once decoded.
pub(super) fn group_bytes(layout: Layout, cpu: Cpu, rows: u32) -> u32 {
    4 * rows * entries(layout, cpu)
}

fn entries(layout: Layout, cpu: Cpu) -> u32 {
    let entries = |integers: &Integers| {
        let stepped = Stepped::of(integers, cpu.dot);
        let has_offsets = stepped.map_or(integers.offset.is_some(), Stepped::has_offsets);
        8 + GROUP / integers.span * (1 + u32::from(has_offsets)) + u32::from(stepped.is_some())
    };
    layout.format.integers().map_or(GROUP, entries)
}

impl PackedBlock<'_> {
    pub fn staged(&self, group: Val, vector: Val) -> Staged {
        let Strip { cpu, layout, .. } = *self.strip;
        let vectors = self.strip.vectors();
        Staged {
            start: self
                .staging
                .at(vector, 4 * cpu.lanes)
                .at(group, group_bytes(layout, cpu, vectors * cpu.lanes)),
            lanes: cpu.lanes,
            vectors,
            spans: layout.format.integers().map_or(0, |integers| GROUP / integers.span),
            unit: entries(layout, cpu) - 1,
        }
    }

    /// Where the packed K block starts in a row of activations.
    pub fn in_row(&self, row: Ptr) -> Ptr {
        let block = self.strip.layout.format.activation_block();
        row.at(self.first / block, column_bytes(self.strip.matmul.encoding, block))
    }

    pub fn decode(&self, for_matrix_unit: bool) {
        let Self { strip, .. } = *self;
        let (layout, lanes) = (strip.layout, strip.cpu.lanes);
        repeat(strip.vectors(), |vector| {
            let packed = (1..).zip(&strip.weights[1..]);
            let packed = packed
                .fold(strip.weights[0], |chosen, (index, other)| other.if_else(vector.equals(index), chosen));
            let packed = packed.at(self.first / layout.columns(), layout.unit_bytes());
            strip.each_unit(self.columns, |unit, groups| {
                let start = packed.at(unit, layout.unit_bytes());
                let words = layout.words(|word| start.plus(LINE_BYTES * word).load(I32, lanes));
                let first = self.staged(unit * layout.groups, vector);
                for index in 0..groups {
                    let (staged, group) = (self.later(first, int(index), 0), words.group(0, index));
                    match &layout.format.decoder {
                        Decoder::Integers(integers) => {
                            let weights = Decoded::new(integers, group);
                            match Stepped::of(integers, strip.cpu.dot) {
                                Some(stepped) => staged.store_stepped(stepped, &weights, index == 0),
                                None => staged.store(&weights, strip.cpu, for_matrix_unit),
                            }
                        }
                        Decoder::Floats(weight) => {
                            (0..GROUP).for_each(|i| staged.entry(i).store(F32, weight(&group, i)))
                        }
                    }
                }
            });
        });
    }

    /// The weights that lie some groups and vectors after others.
    pub fn later(&self, staged: Staged, groups: Val, vectors: u32) -> Staged {
        let group_bytes = group_bytes(self.strip.layout, self.strip.cpu, staged.vectors * staged.lanes);
        Staged { start: staged.start.at(groups, group_bytes).plus(4 * staged.lanes * vectors), ..staged }
    }

    /// Gives a function that prefetches the following weights, a piece at each of `calls` calls.
    pub fn prefetcher(&self, calls: Val) -> impl Fn() {
        let Self { strip, following, .. } = *self;
        let [bytes, panel_bytes] =
            [self.columns, strip.matmul.columns].map(|columns| strip.layout.panel_bytes(columns));
        let stride = (int(bytes - 1) / calls + 1).min(LINE_BYTES);
        let (panels, fetched) = ((strip.vectors() * strip.cpu.lanes).div_ceil(PANEL_ROWS), Var::new(0));
        move || {
            let place = following.at(fetched.get(), 1);
            (0..panels).for_each(|panel| place.plus(panel * panel_bytes).prefetch_far());
            fetched.update(|fetched| fetched + stride);
        }
    }
}

impl Staged {
    pub fn entry(&self, index: u32) -> Ptr {
        self.start.plus(index * self.entry_bytes())
    }

    pub fn entry_bytes(&self) -> u32 {
        self.vectors * 4 * self.lanes
    }

    /// Only a block's first group needs the unit.
    fn store_stepped(&self, stepped: Stepped, weights: &Decoded, is_first: bool) {
        (0..8).for_each(|quad| self.entry(quad).store(I32, weights.quad(quad)));
        for span in 0..self.spans {
            self.entry(8 + span).store(I32, weights.counts(span));
            if stepped.has_offsets() {
                self.entry(8 + self.spans + span).store(F32, weights.whole_offset(span));
            }
        }
        if is_first {
            self.entry(self.unit).store(F32, weights.unit());
        }
    }

    /// Where the multiplier takes signed bytes, they are stored less their bias.
    fn store(&self, weights: &Decoded, cpu: Cpu, for_matrix_unit: bool) {
        let integers = weights.integers;
        let signed = for_matrix_unit || cpu.octets || goes_by_signs(integers, cpu.dot);
        let quads = std::array::from_fn(|quad| weights.quad(quad as u32));
        for (entry, bytes) in (0..).zip(if cpu.octets { octets::from_quads(quads) } else { quads }) {
            self.entry(entry).store(I32, if signed { less_bias(integers, bytes) } else { bytes });
        }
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

    /// [`Staged::store`] has taken off the bias.
    fn signed_quad(&self, _: &Integers, index: u32) -> Val {
        self.quad(index)
    }

    fn scale(&self, span: u32) -> Val {
        self.entry(8 + span).load(F32, self.lanes)
    }

    fn offset(&self, span: u32) -> Val {
        self.entry(8 + self.spans + span).load(F32, self.lanes)
    }
}

impl SteppedWeights for Staged {
    fn unit(&self) -> Val {
        self.entry(self.unit).load(F32, self.lanes)
    }

    fn counts(&self, span: u32) -> Val {
        self.entry(8 + span).load(I32, self.lanes)
    }

    fn whole_offset(&self, span: u32) -> Val {
        self.offset(span)
    }
}
