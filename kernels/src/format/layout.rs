//! Where a format's fields lie after repacking.
//!
//! A matrix is a list of *panels* of 16 rows, and a panel a list of *units* of a few groups. The
//! words of a unit are dealt to *lanes*, so that every lane runs the same decoder on its own words
//! and neighbouring lanes' words are neighbours in memory.
//!
//! On a CPU a lane is a row, and a vector load brings the same word of 4, 8 or 16 rows:
//!
//! ```text
//! | word 0: row 0, 1, .. 15 | word 1: row 0, 1, .. 15 | ..
//! ```
//!
//! On a GPU lane `4g + t` is a thread. It has rows `g` and `g + 8`, as in an MMA tile, and of
//! those every fourth group from `t`. Its words come up to four at a time. Fields that span groups
//! are stored once for the four threads of a row.
//!
//! ```text
//! | words 0-3: lane 0, 1, .. 31 | words 4-7: lane 0, 1, .. 31 | .. | shared words: g = 0, 1, .. 7 |
//! ```

use std::cell::RefCell;
use std::collections::HashMap;

use sinter_ir::{Weight, WeightShape};

use super::{Field, Format, GROUP};
use crate::lang::ir::Access;
use crate::lang::{I32, Ptr, Val, gpu};
use crate::{Target, Unsupported};

pub const PANEL_ROWS: u32 = 16;

#[derive(Clone, Copy)]
pub struct Layout {
    pub format: &'static Format,
    /// Groups of one row in a unit.
    pub groups: u32,
    pub rows_per_lane: u32,
    pub lanes_per_row: u32,
    byte_tables: bool,
    picks_bytes: bool,
}

/// Consecutive words of a lane that are also consecutive in memory.
#[derive(Clone, Copy)]
pub struct Run {
    pub first_word: u32,
    pub words: u32,
    /// The bytes from the start of the unit to lane 0's words.
    pub offset: u32,
    /// The bytes from one row's words to the next row's, and from one lane of a row to the next.
    pub row_stride: u32,
    pub lane_stride: u32,
}

/// One lane's words of one unit, each fetched when first read.
pub struct Words<'a> {
    layout: Layout,
    fetch: Box<dyn Fn(u32) -> Val + 'a>,
    fetched: RefCell<HashMap<u32, Val>>,
    /// By their place. Groups share them, and without a half-float instruction each takes ten others.
    halves: RefCell<HashMap<u32, Val>>,
}

/// The fields of 32 weights, as a decoder sees them.
pub struct Group<'a> {
    words: &'a Words<'a>,
    row: u32,
    index: u32,
}

impl Layout {
    /// The layout of a weight's matrices, if their shape allows one.
    pub fn of_weight(weight: &Weight, target: &Target) -> Result<Self, Unsupported> {
        let WeightShape::Matrices { count, rows, columns } = weight.shape else {
            unreachable!("only matrices have a layout");
        };
        let (source, transposed) = (Format::named(&weight.format)?, weight.source.transposed);
        let layout = Self::new(if transposed { Format::named("F16")? } else { source }, target);
        let (row_multiple, column_multiple) = match (transposed, count) {
            (true, _) => (source.block, layout.columns()),
            (false, 1) => (1, source.block),
            (false, _) => (GROUP, source.block),
        };
        if !rows.is_multiple_of(row_multiple) || !columns.is_multiple_of(column_multiple) {
            return Err(Unsupported(format!(
                "a matrix of {rows} by {columns} is not supported: \
                 it must be a multiple of {row_multiple} by {column_multiple}"
            )));
        }
        Ok(layout)
    }

    fn new(format: &'static Format, target: &Target) -> Self {
        let byte_tables = matches!(target, Target::Cpu(cpu) if cpu.byte_tables);
        let picks_bytes = target.has_mma();
        Self { byte_tables, picks_bytes, ..Self::of(format, target.is_gpu()) }
    }

    pub(super) fn of(format: &'static Format, tiled: bool) -> Self {
        let block_groups = format.block / GROUP;
        if tiled {
            return Self {
                format,
                groups: block_groups.max(4),
                rows_per_lane: 2,
                lanes_per_row: 4,
                byte_tables: false,
                picks_bytes: false,
            };
        }
        // The fewest whole blocks whose small fields fill whole words.
        let bits = small_bits(format.fields);
        let groups = if block_groups > 1 { block_groups } else { 32 >> bits.trailing_zeros().min(5) };
        Self { format, groups, rows_per_lane: 1, lanes_per_row: 1, byte_tables: false, picks_bytes: false }
    }

    pub fn columns(&self) -> u32 {
        self.groups * GROUP
    }

    pub fn units(&self, columns: u32) -> u32 {
        columns.div_ceil(self.columns())
    }

    pub fn groups_per_lane(&self) -> u32 {
        self.groups / self.lanes_per_row
    }

    /// The rows that have lanes of their own. Row `r + lane_rows()` shares the lanes of row `r`.
    pub fn lane_rows(&self) -> u32 {
        PANEL_ROWS / self.rows_per_lane
    }

    pub fn unit_bytes(&self) -> u32 {
        4 * self.lane_rows() * (self.own_words() * self.lanes_per_row + self.shared_words())
    }

    pub fn panel_bytes(&self, columns: u32) -> u32 {
        self.units(columns) * self.unit_bytes()
    }

    pub fn matrix_bytes(&self, rows: u32, columns: u32) -> u64 {
        u64::from(rows.div_ceil(PANEL_ROWS)) * u64::from(self.panel_bytes(columns))
    }

    /// The words of a unit that one lane reads.
    pub fn lane_words(&self) -> u32 {
        self.own_words() + self.shared_words()
    }

    /// All of a lane's words, in order.
    pub fn runs(&self) -> Vec<Run> {
        let longest = if self.lanes_per_row == 1 { 1 } else { 4 };
        let (mut runs, mut first_word, mut offset) = (Vec::new(), 0, 0);
        for (mut left, shared) in [(self.own_words(), false), (self.shared_words(), true)] {
            while left > 0 {
                let words = 1 << left.min(longest).ilog2();
                let lane_stride = if shared { 0 } else { 4 * words };
                let row_stride = (lane_stride * self.lanes_per_row).max(4 * words);
                runs.push(Run { first_word, words, offset, row_stride, lane_stride });
                (left, first_word) = (left - words, first_word + words);
                offset += row_stride * self.lane_rows();
            }
        }
        runs
    }

    /// Starts loading all of this GPU thread's words of a unit.
    pub fn load_unit(&self, unit: Ptr) -> Vec<Val> {
        let lane = gpu::thread() % 32;
        let load = |run: &Run| {
            let place = if run.lane_stride > 0 {
                unit.at(lane, run.lane_stride)
            } else {
                unit.at(lane / 4, run.row_stride)
            };
            let words = place.plus(run.offset).load_as(I32, run.words, Access::Streaming);
            (0..run.words).map(move |word| words.lane(word))
        };
        self.runs().iter().flat_map(load).collect()
    }

    pub fn words<'a>(&self, fetch: impl Fn(u32) -> Val + 'a) -> Words<'a> {
        Words {
            layout: *self,
            fetch: Box::new(fetch),
            fetched: RefCell::default(),
            halves: RefCell::default(),
        }
    }

    /// The first bit, among a lane's words, of an entry for one of the lane's rows and groups.
    ///
    /// A lane has its planes first, then the other fields of each group with no gaps, then the
    /// shared fields. A plane's word has one byte for each of four weights, and further quads of
    /// weights in the higher bits of those bytes.
    pub(super) fn place(&self, name: &str, row: u32, group: u32, entry: u32) -> u32 {
        let fields = self.format.fields;
        let (before, field) = self.field(name);
        let member = group * self.rows_per_lane + row;
        if field.is_shared() {
            32 * self.own_words() + row * shared_bits(fields) + shared_bits(before)
        } else if field.is_plane() {
            let (quad, quads_per_word) = (entry / 4, 8 / field.bits);
            let word = member * plane_words(fields) + plane_words(before) + quad / quads_per_word;
            32 * word + entry % 4 * 8 + quad % quads_per_word * field.bits
        } else {
            let start = 32 * self.members() * plane_words(fields) + member * small_bits(fields);
            start + small_bits(before) + entry * field.bits
        }
    }

    /// A field and those before it.
    fn field(&self, name: &str) -> (&'static [Field], Field) {
        let fields = self.format.fields;
        let index = fields.iter().position(|field| field.name == name).expect("the format lists the field");
        (&fields[..index], fields[index])
    }

    fn members(&self) -> u32 {
        self.groups_per_lane() * self.rows_per_lane
    }

    fn own_words(&self) -> u32 {
        let fields = self.format.fields;
        self.members() * plane_words(fields) + (self.members() * small_bits(fields)).div_ceil(32)
    }

    fn shared_words(&self) -> u32 {
        (self.rows_per_lane * shared_bits(self.format.fields)).div_ceil(32)
    }
}

fn plane_words(fields: &[Field]) -> u32 {
    fields.iter().filter(|field| field.is_plane()).map(|field| field.bits).sum()
}

fn small_bits(fields: &[Field]) -> u32 {
    let small = fields.iter().filter(|field| !field.is_plane() && !field.is_shared());
    small.map(|field| field.bits * GROUP / field.per).sum()
}

fn shared_bits(fields: &[Field]) -> u32 {
    fields.iter().filter(|field| field.is_shared()).map(|field| field.bits).sum()
}

impl<'a> Words<'a> {
    /// One of the lane's groups in one of its rows.
    pub fn group(&'a self, row: u32, index: u32) -> Group<'a> {
        Group { words: self, row, index }
    }

    fn word(&self, index: u32) -> Val {
        *self.fetched.borrow_mut().entry(index).or_insert_with(|| (self.fetch)(index))
    }
}

impl Group<'_> {
    /// A plane's bits for each four weights, starting at bit `shift` of each byte.
    pub fn plane(&self, field: Field, shift: u32) -> [Val; 8] {
        std::array::from_fn(|quad| {
            let place = self.place(field, 4 * quad as u32);
            let (word, bit) = (self.words.word(place / 32), place % 32);
            let moved = if bit >= shift { word >> (bit - shift) } else { word << (shift - bit) };
            if field.bits == 8 { moved } else { moved & ((((1 << field.bits) - 1) << shift) * 0x0101_0101) }
        })
    }

    /// The integers whose low bits are in one plane and whose high bits are in another.
    pub fn planes(&self, low: Field, high: Field) -> [Val; 8] {
        let (high, low) = (self.plane(high, low.bits), self.plane(low, 0));
        std::array::from_fn(|quad| low[quad] | high[quad])
    }

    /// One of this group's entries, unsigned.
    pub fn get(&self, field: Field, entry: u32) -> Val {
        let place = self.place(field, entry);
        if place % 32 + field.bits <= 32 {
            return self.word(field, entry).bits(place % 32, field.bits);
        }
        self.bits_at(place, field.bits).bits(0, field.bits)
    }

    /// Whether the words are vectors of a CPU with byte tables.
    pub(super) fn has_byte_tables(&self, field: Field) -> bool {
        self.words.layout.byte_tables && self.word(field, 0).lanes() > 1
    }

    /// Whether the words belong to a GPU with [`gpu::pick_bytes`].
    pub(super) fn picks_bytes(&self) -> bool {
        self.words.layout.picks_bytes
    }

    /// Four entries, each in the low bits of a byte. Only with byte tables.
    pub(super) fn four(&self, field: Field, first: u32) -> Val {
        let place = self.place(field, first);
        match (place % 32 + 4 * field.bits <= 32, field.bits) {
            (_, 8) => self.bits_at(place, 32),
            (true, step) => self.word(field, first).spread_bits((place % 32) as i32, step),
            (false, step) => self.bits_at(place, 4 * step).spread_bits(0, step),
        }
    }

    /// A word that starts with `count` bits from a place.
    fn bits_at(&self, place: u32, count: u32) -> Val {
        let low = self.words.word(place / 32) >> (place % 32);
        if place % 32 + count <= 32 {
            low
        } else {
            low | (self.words.word(place / 32 + 1) << (32 - place % 32))
        }
    }

    pub fn float(&self, field: Field, entry: u32) -> Val {
        self.get(field, entry).to_float()
    }

    /// An entry that is a half float.
    pub fn half(&self, field: Field, entry: u32) -> Val {
        let convert = || self.get(field, entry).half_to_float();
        *self.words.halves.borrow_mut().entry(self.place(field, entry)).or_insert_with(convert)
    }

    /// The whole word that holds an entry.
    pub fn word(&self, field: Field, entry: u32) -> Val {
        self.words.word(self.place(field, entry) / 32)
    }

    fn place(&self, field: Field, entry: u32) -> u32 {
        self.words.layout.place(field.name, self.row, self.index, entry)
    }
}
