//! Reads the fields of blocks as a GGUF stores them.

use std::collections::{BTreeMap, HashMap};

use super::{Format, GROUP, Layout, Source};
use crate::Unsupported;
use crate::lang::ir::Kernel;
use crate::lang::*;

/// A CPU kernel that turns one block of a file, at its first argument, into floats at its second.
pub fn block_decoder(format: &str) -> Result<Kernel, Unsupported> {
    let format = Format::named(format)?;
    Ok(trace(&format!("decode_{}", format.name.to_lowercase()), 1, || {
        let source = FileRow { format, start: argument(0), blocks: 1, aligned_loads: false };
        (0..).zip(source.decode(int(0))).for_each(|(i, weight)| argument(1).plus(4 * i).store(F32, weight));
    }))
}

/// A row of a tensor as the file stores it.
pub(super) struct FileRow {
    pub format: &'static Format,
    pub start: Ptr,
    pub blocks: u32,
    pub aligned_loads: bool,
}

impl FileRow {
    pub fn decode(&self, block: Val) -> Vec<Val> {
        let layout = Layout::of(self.format, false);
        let gathered = gather_lane(&layout, std::slice::from_ref(self), block, 0);
        let words = layout.words(|word| gathered[&word]);
        (0..self.format.block / GROUP).flat_map(|group| self.format.floats(&words.group(0, group))).collect()
    }

    /// The widest load that is safe anywhere in a block.
    fn load_bytes(&self) -> u32 {
        if self.aligned_loads { 1 << self.format.bytes.trailing_zeros().min(2) } else { 4 }
    }

    /// The first byte of the load that brings a byte of a block.
    fn load_start(&self, byte: u32) -> u32 {
        let bytes = self.load_bytes();
        // Fields tend to be aligned to the end of a block, when its size is odd.
        let skew = self.format.bytes % bytes;
        ((byte + bytes - skew) / bytes * bytes + skew).saturating_sub(bytes)
    }
}

/// One lane's words of the unit that starts at a block. Blocks past the row's end give zeros.
///
/// Bits that come from one load and move the same distance share a shift and a mask.
pub(super) fn gather_lane(
    layout: &Layout,
    sources: &[FileRow],
    first_block: Val,
    lane: u32,
) -> BTreeMap<u32, Val> {
    let format = layout.format;
    let mut words: BTreeMap<u32, Val> = BTreeMap::new();
    let mut merge = |word: u32, bits: Val| {
        words.entry(word).and_modify(|merged| *merged = *merged | bits).or_insert(bits);
    };
    for (row, source) in (0..).zip(sources) {
        let element = [U8, U16, I32][source.load_bytes().ilog2() as usize];
        for own_group in 0..layout.groups_per_lane() {
            let column = (own_group * layout.lanes_per_row + lane) * GROUP;
            let block_index = first_block + column / format.block;
            let padded = !(source.blocks * format.block).is_multiple_of(layout.columns());
            let present = if padded { block_index.lt(source.blocks) } else { true.val() };
            let block = source.start.at(present.select(block_index, 0), format.bytes);

            let mut masks: BTreeMap<(u32, u32, i32), u32> = BTreeMap::new();
            for field in format.fields.iter().filter(|field| own_group == 0 || !field.is_shared()) {
                for entry in 0..GROUP.div_ceil(field.per) {
                    let to = layout.place(field.name, row, own_group, entry);
                    let entry = column % format.block / field.per + entry;
                    let from: &dyn Fn(u32) -> u32 = match field.source {
                        Source::Packed(byte) => &move |bit| 8 * byte + entry * field.bits + bit,
                        Source::Placed(byte, place) => &move |bit| 8 * byte + place(entry, bit),
                        Source::Computed(compute) => {
                            merge(to / 32, present.select(compute(block, entry), 0) << (to % 32));
                            continue;
                        }
                    };
                    for (from, to) in (0..field.bits).map(|bit| (from(bit), to + bit)) {
                        let start = source.load_start(from / 8);
                        let distance = (to % 32) as i32 - (from - 8 * start) as i32;
                        *masks.entry((to / 32, start, distance)).or_default() |= 1 << (to % 32);
                    }
                }
            }
            let mut loads = HashMap::new();
            for ((word, start, distance), mask) in masks {
                let bits = *loads
                    .entry(start)
                    .or_insert_with(|| present.select(block.plus(start).load(element, 1), 0));
                merge(word, shifted(bits, distance) & mask);
            }
        }
    }
    words
}

/// Shifts left, or right by a negative distance.
pub(super) fn shifted(bits: Val, distance: i32) -> Val {
    if distance >= 0 { bits << distance as u32 } else { bits >> distance.unsigned_abs() }
}
