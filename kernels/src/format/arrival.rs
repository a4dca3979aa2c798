//! The kernel with which a GPU turns weights from the host's layout into its own, as they arrive.

use std::collections::{BTreeMap, HashMap};

use sinter_ir::{Weight, WeightShape};
use sinter_plan::offload::TABLE_UNIT_BYTES;

use super::file_row::shifted;
use super::{Format, GROUP, Layout, PANEL_ROWS};
use crate::lang::ir::Kernel;
use crate::lang::*;
use crate::{Target, Unsupported};

const THREADS: u32 = 128;

/// The shape of a [`WeightGroup`](sinter_plan::offload::WeightGroup). Equal values generate equal kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Arrival {
    pub matrices: Vec<ArrivingMatrix>,
    /// Of one member after repacking.
    pub member_bytes: u64,
}

/// One member's part of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArrivingMatrix {
    pub host_bytes: u64,
    /// Its place in a repacked member.
    pub offset: u64,
    format: &'static str,
    panels: u32,
    columns: u32,
}

impl Arrival {
    /// Each weight's matrices are dealt evenly to the members.
    pub fn new(weights: &[Weight], members: u32, gpu: &Target) -> Result<Self, Unsupported> {
        let mut arrival = Self { matrices: Vec::new(), member_bytes: 0 };
        for weight in weights {
            let WeightShape::Matrices { count, rows, columns } = weight.shape else {
                unreachable!("only matrices are offloaded");
            };
            let (layout, panels) =
                (Layout::of_weight(weight, gpu)?, count / members * rows.div_ceil(PANEL_ROWS));
            let bytes = |layout: Layout| layout.matrix_bytes(panels * PANEL_ROWS, columns);
            arrival.matrices.push(ArrivingMatrix {
                host_bytes: bytes(Layout::of(layout.format, false)),
                offset: arrival.member_bytes,
                format: layout.format.name,
                panels,
                columns,
            });
            arrival.member_bytes += bytes(layout).next_multiple_of(TABLE_UNIT_BYTES);
        }
        Ok(arrival)
    }

    /// The blocks for one member.
    pub fn blocks(&self) -> u32 {
        self.matrices.iter().map(ArrivingMatrix::blocks).sum()
    }

    /// Its first argument has room for `wave` members of each matrix in turn. It writes whole members at its second.
    pub fn generate(&self, wave: u32) -> Kernel {
        trace(&format!("arrive_{}", self.matrices[0].format.to_lowercase()), THREADS, || {
            let (mut source, mut first_block) = (argument(0), 0);
            for matrix in &self.matrices {
                let item = (block_x() - first_block) * THREADS + gpu::thread();
                when(item.ge(0) & item.lt(matrix.items()), || {
                    let destination =
                        argument(1).at_far(block_y(), self.member_bytes).at_far(1, matrix.offset);
                    matrix.repack(source.at_far(block_y(), matrix.host_bytes), destination, item);
                });
                source = source.at_far(wave, matrix.host_bytes);
                first_block += matrix.blocks();
            }
        })
    }
}

impl ArrivingMatrix {
    /// On the host, and on the GPU.
    fn layouts(&self) -> [Layout; 2] {
        let format = Format::named(self.format).expect("`Arrival::new` found the format");
        [false, true].map(|tiled| Layout::of(format, tiled))
    }

    /// A thread writes the words of all lanes of one row of a unit.
    fn items(&self) -> u32 {
        let [_, layout] = self.layouts();
        self.panels * layout.units(self.columns) * layout.lane_rows()
    }

    fn blocks(&self) -> u32 {
        self.items().div_ceil(THREADS)
    }

    fn repack(&self, source: Ptr, destination: Ptr, item: Val) {
        let [from, to] = self.layouts();
        assert!(to.groups.is_multiple_of(from.groups), "a GPU's unit is whole units of a CPU");
        let (lane_row, index) = (item % to.lane_rows(), item / to.lane_rows());
        let (panel, unit) = (index / to.units(self.columns), index % to.units(self.columns));
        let (host_units, ratio) = (from.units(self.columns), to.groups / from.groups);
        let first_row = source.at(panel, from.panel_bytes(self.columns)).at(lane_row, 4);
        let mut loads = HashMap::new();
        // Units past the end of a row give zeros.
        let mut load = |word: HostWord| {
            *loads.entry(word).or_insert_with(|| {
                let own = unit * ratio + word.unit;
                let present = if host_units.is_multiple_of(ratio) { true.val() } else { own.lt(host_units) };
                let start = first_row.at(present.select(own, 0), from.unit_bytes());
                present.select(
                    start.plus(4 * (word.index * PANEL_ROWS + word.row * to.lane_rows())).load_int(),
                    0,
                )
            })
        };
        for lane in 0..to.lanes_per_row {
            let mut words = vec![int(0); to.lane_words() as usize];
            for ((word, host_word, distance), mask) in moves(&from, &to, lane) {
                let bits = load(host_word);
                words[word as usize] = words[word as usize] | (shifted(bits, distance) & mask);
            }
            for run in to.runs().iter().filter(|run| lane == 0 || run.lane_stride > 0) {
                let place = destination.at(index, to.unit_bytes()).at(lane_row, run.row_stride);
                let words = &words[run.first_word as usize..][..run.words as usize];
                let value = if let [only] = words { *only } else { vector(words) };
                place.plus(run.offset + lane * run.lane_stride).store(I32, value);
            }
        }
    }
}

/// A word of the host's layout, among those that one thread reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct HostWord {
    unit: u32,
    row: u32,
    index: u32,
}

/// The bits of each of a lane's words that come from one word of the host, and move the same distance.
fn moves(from: &Layout, to: &Layout, lane: u32) -> BTreeMap<(u32, HostWord, i32), u32> {
    let mut masks = BTreeMap::new();
    for (row, own_group) in
        (0..to.rows_per_lane).flat_map(|row| (0..to.groups_per_lane()).map(move |own| (row, own)))
    {
        let group = own_group * to.lanes_per_row + lane;
        for field in to.format.fields {
            for entry in 0..GROUP.div_ceil(field.per) {
                let source = from.place(field.name, 0, group % from.groups, entry);
                let target = to.place(field.name, row, own_group, entry);
                for (source, target) in (0..field.bits).map(|bit| (source + bit, target + bit)) {
                    let word = HostWord { unit: group / from.groups, row, index: source / 32 };
                    let distance = (target % 32) as i32 - (source % 32) as i32;
                    *masks.entry((target / 32, word, distance)).or_default() |= 1 << (target % 32);
                }
            }
        }
    }
    masks
}
