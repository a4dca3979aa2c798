//! How activations, routings and KV caches lie in memory.

use sinter_ir::{Activation, Cache, CacheFormat, DIGIT_BASE, Encoding, Selection, Type};
use sinter_plan::{PAGE_POSITIONS, offload};

use crate::Context;
use crate::lang::*;

/// The weights that a decoder yields at once.
pub(crate) const GROUP: u32 = 32;

/// The bias of six-bit weights.
pub(crate) const CENTRE: u32 = 32;

/// The columns that [`Encoding::F16`] reorders among themselves.
pub(crate) const CHUNK: u32 = 128;

/// The scratch memory of a value that lives within a step.
pub fn value_bytes(ty: &Type, context: &Context) -> u64 {
    let rows = ty.rows().map_or(0, |rows| context.max_rows(rows));
    match *ty {
        Type::Activation(activation) => u64::from(rows) * u64::from(row_bytes(activation)),
        Type::Routing { used, .. } => u64::from(rows * routing_row_bytes(used)),
        Type::ExpertTiles { experts, used, tile, .. } => {
            u64::from(ExpertTiles::choices_offset(rows, experts, used, tile) + 4 * rows * used)
        }
        Type::Relevance { stride } => u64::from(rows) * relevance_row_bytes(stride, context),
        Type::Positions(selection) => u64::from(rows) * u64::from(positions_row_bytes(selection)),
        Type::ExpertTable { experts, .. } => 4 * u64::from(offload::table_words(experts)),
        // Attention reads whole pages, which may start at any token.
        Type::Cache(cache) if cache.packed => {
            page_bytes(cache) / u64::from(PAGE_POSITIONS) * u64::from(rows + PAGE_POSITIONS)
        }
        Type::Weight(_) | Type::Cache(_) | Type::Scores { .. } => 0,
    }
}

/// From one row of an activation to the next.
pub fn row_bytes(activation: Activation) -> u32 {
    match activation.encoding {
        Encoding::F32 => 4 * padded_width(activation.width),
        encoding => column_bytes(encoding, activation.width),
    }
}

pub fn routing_row_bytes(used: u32) -> u32 {
    8 * used
}

/// A float for each row of the context, with room for whole groups of 64.
pub(crate) fn relevance_row_bytes(stride: u32, context: &Context) -> u64 {
    4 * u64::from(context.limits.context.div_ceil(stride).next_multiple_of(64))
}

/// The KV index of each chosen position. How many there are follows from the token's own position.
pub fn positions_row_bytes(selection: Selection) -> u32 {
    4 * selection.most()
}

pub fn page_bytes(cache: Cache) -> u64 {
    u64::from(cache.heads) * u64::from(CacheRows::bytes(cache))
}

/// Rows of floats have room for whole vectors.
pub(crate) fn padded_width(width: u32) -> u32 {
    width.next_multiple_of(16)
}

/// The bytes of the first `columns` columns, which are whole blocks or spans.
pub(crate) fn column_bytes(encoding: Encoding, columns: u32) -> u32 {
    match encoding {
        Encoding::F32 => 4 * columns,
        Encoding::Int8 { block } => columns / block * Int8Block(block).bytes(),
        Encoding::F16 { span } => columns / span * 2 * span.next_multiple_of(CHUNK),
    }
}

/// The number that two [digits](DIGIT_BASE) stand for.
pub(crate) fn load_digits(place: Ptr) -> Val {
    place.load_float().round() + place.plus(4).load_float().round() * DIGIT_BASE
}

/// The words of an [`Encoding::Int8`] block of 32 or 256 columns. The sums of its bytes let a
/// matmul apply a weight's bias and offset once for a span.
///
/// ```text
///  32: bytes | scale | -sum of 32     | sum of 32 as float       | -sum of the first 16
/// 256: bytes | scale | -sums of 32 x8 | sums of 32 as floats x8  | -sums of 16 x16 | as floats x16 | centring x16
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Int8Block(pub u32);

impl Int8Block {
    pub fn bytes(self) -> u32 {
        if self.0 == GROUP { 48 } else { 4 * (self.centring() + self.0 / 16) }
    }

    pub fn scale(self) -> u32 {
        self.0 / 4
    }

    pub fn negated_sums(self, span: u32) -> u32 {
        self.scale() + 1 + if span == GROUP { 0 } else { 2 * self.0 / GROUP }
    }

    pub fn float_sums(self, span: u32) -> u32 {
        self.negated_sums(span) + self.0 / span
    }

    /// For each span of 16, its dot products of pairs with weights of minus [`CENTRE`]: the low half of the word
    /// has those of each quad's first two bytes. Only a processor with [`Dot::Pairs`](crate::Dot::Pairs) stores them.
    pub fn centring(self) -> u32 {
        self.float_sums(16) + self.0 / 16
    }
}

/// A row of a routing: the experts, then their factors.
#[derive(Clone, Copy)]
pub(crate) struct RoutingRow {
    start: Ptr,
    used: u32,
}

impl RoutingRow {
    pub fn new(routing: Ptr, used: u32, row: Val) -> Self {
        Self { start: routing.at(row, routing_row_bytes(used)), used }
    }

    pub fn expert(self, rank: impl Operand) -> Ptr {
        self.start.at(rank, 4)
    }

    pub fn factor(self, rank: impl Operand) -> Ptr {
        self.expert(rank).plus(4 * self.used)
    }
}

/// The number of tiles; for each, its expert, first choice and choice count; then the choices in
/// order of expert, each as `row * used + rank`. A tile may be empty.
#[derive(Clone, Copy)]
pub(crate) struct ExpertTiles {
    pub count: Ptr,
    pub choices: Ptr,
}

impl ExpertTiles {
    pub fn new(start: Ptr, ty: &Type, context: &Context) -> Self {
        let Type::ExpertTiles { rows, experts, used, tile } = *ty else {
            unreachable!("not expert tiles: {ty:?}")
        };
        Self {
            count: start,
            choices: start.plus(Self::choices_offset(context.max_rows(rows), experts, used, tile)),
        }
    }

    /// The places of a tile's expert, first choice and choice count.
    pub fn tile(self, index: Val) -> [Ptr; 3] {
        [4, 8, 12].map(|offset| self.count.at(index, 12).plus(offset))
    }

    fn choices_offset(rows: u32, experts: u32, used: u32, tile: u32) -> u32 {
        4 + 12 * ((rows * used).div_ceil(tile) + experts)
    }
}

/// One head's rows in a page of a KV cache, from some position on. A page holds each head's
/// [`PAGE_POSITIONS`] rows together; in a quantized KV cache their scales follow, one half float for
/// every 32 numbers. A 4-bit group has its first 16 numbers in the low halves of its bytes.
///
/// A compressed cache has fewer rows in a page: those whose last position lies there.
///
/// A packed cache is a matrix with a row for each token of the step. There a *page* is named by the index of
/// its first token, which can be any.
#[derive(Clone, Copy)]
pub(crate) struct CacheRows {
    pub cache: Cache,
    numbers: Ptr,
    scales: Ptr,
}

impl CacheRows {
    pub fn new(start: Ptr, cache: Cache, page: Val, head: Val) -> Self {
        let numbers = match cache.packed {
            true => start.at(page, Self::stride(cache)).at(head, Self::row_bytes(cache)),
            false => start.at_far(page, page_bytes(cache)).at(head, Self::bytes(cache)),
        };
        Self { cache, numbers, scales: numbers.plus(Self::page_rows(cache) * Self::row_bytes(cache)) }
    }

    /// From the row of a KV index on.
    pub fn at_index(start: Ptr, cache: Cache, index: Val, head: Val) -> Self {
        Self::new(start, cache, index / PAGE_POSITIONS, head).skip(index % PAGE_POSITIONS / cache.stride)
    }

    /// These rows if the condition holds, and otherwise others of the same format.
    pub fn if_else(self, condition: Val, other: Self) -> Self {
        let numbers = self.numbers.if_else(condition, other.numbers);
        Self { numbers, scales: self.scales.if_else(condition, other.scales), ..self }
    }

    pub fn skip(self, positions: impl Operand) -> Self {
        let scales = self.scales.at(positions, 2 * self.cache.head_size / GROUP);
        Self { numbers: self.numbers.at(positions, Self::stride(self.cache)), scales, ..self }
    }

    /// The first row's number at a column.
    pub fn number(self, column: Val) -> Ptr {
        match self.cache.format {
            CacheFormat::F16 => self.numbers.at(column, 2),
            CacheFormat::Q8_0 => self.numbers.at(column, 1),
            CacheFormat::Q4_0 => self.numbers.at(column / GROUP * 16 + column % 16, 1),
        }
    }

    pub fn scale(self, column: Val) -> Ptr {
        self.scales.at(column / GROUP, 2)
    }

    pub fn load(self, column: Val, lanes: u32) -> Val {
        let integers = match self.cache.format {
            CacheFormat::F16 => return self.number(column).load(F16, lanes),
            CacheFormat::Q8_0 => self.number(column).load(I8, lanes),
            CacheFormat::Q4_0 => ((self.number(column).load(U8, lanes) >> ((column & 16) / 4)) & 15) - 8,
        };
        integers.to_float() * self.scale(column).load(F16, 1)
    }

    /// Starts a GPU thread's loads of 4 or 16 numbers. The function that it gives converts each four, and so waits.
    pub fn request(self, column: Val, numbers: u32) -> impl Fn(u32) -> Val {
        let format = self.cache.format;
        let words = if format == CacheFormat::F16 { numbers / 2 } else { numbers / 4 };
        let load = |first: u32| self.number(column).plus(4 * first).load(I32, words.min(4));
        let loaded: Vec<Val> = (0..words).step_by(4).map(load).collect();
        let scale = (format != CacheFormat::F16).then(|| self.scale(column).load(U16, 1));
        move |four| {
            let word = |index: u32| loaded[index as usize / 4].lane(index % 4);
            let number = |i: u32| match format {
                CacheFormat::F16 => (word(2 * four + i / 2) >> (i % 2 * 16)).half_to_float(),
                CacheFormat::Q8_0 => (word(four) >> (8 * i)).signed(8).to_float(),
                CacheFormat::Q4_0 => ((word(four) >> ((column & 16) / 4)).bits(8 * i, 4) - 8).to_float(),
            };
            let numbers = vector(&[0, 1, 2, 3].map(number));
            scale.map_or(numbers, |scale| numbers * scale.half_to_float())
        }
    }

    /// One head's share of a page.
    pub fn bytes(cache: Cache) -> u32 {
        let scales = if cache.format == CacheFormat::F16 { 0 } else { 2 * cache.head_size / GROUP };
        (Self::page_rows(cache) * (Self::row_bytes(cache) + scales)).next_multiple_of(16)
    }

    fn page_rows(cache: Cache) -> u32 {
        PAGE_POSITIONS.div_ceil(cache.stride)
    }

    /// From one position's row of a head to the next.
    fn stride(cache: Cache) -> u32 {
        Self::row_bytes(cache) * if cache.packed { cache.heads } else { 1 }
    }

    fn row_bytes(cache: Cache) -> u32 {
        match cache.format {
            CacheFormat::F16 => 2 * cache.head_size,
            CacheFormat::Q8_0 => cache.head_size,
            CacheFormat::Q4_0 => cache.head_size / 2,
        }
    }
}
