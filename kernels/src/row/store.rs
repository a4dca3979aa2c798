//! Rounds a chain's results to their encodings and stores them.

use sinter_ir::{Cache, CacheFormat, Encoding, Rows, Type, ValueId};
use sinter_plan::PAGE_POSITIONS;

use crate::format::GROUP;
use crate::frame::Frame;
use crate::lang::*;
use crate::storage::{CENTRE, CHUNK, CacheRows, Int8Block, column_bytes};
use crate::{Dot, Target};

const LARGEST_HALF: f32 = 65504.0;

/// A thread's vectors from one column on. On a CPU they are consecutive and make whole blocks. On
/// a GPU they are 32 columns apart, and seven neighbouring threads have the columns between.
pub(super) struct Bundle<'a> {
    pub frame: &'a Frame<'a>,
    pub row: Val,
    pub column: Val,
    pub vectors: Vec<Val>,
    pub live: Val,
}

impl Bundle<'_> {
    pub fn store(&self, value: ValueId) {
        let frame = self.frame;
        match *frame.task.ty(value) {
            Type::Cache(cache) if cache.packed => self.store_packed(frame.value(value), cache),
            Type::Cache(cache) if cache.stride == 1 => self.store_cache(frame.value(value), cache),
            Type::Cache(cache) => {
                let ends_block =
                    ((frame.step_word(frame.step.positions, self.row) + 1) % cache.stride).equals(0);
                let store =
                    |live: Val| Self { live, ..self.map(|x| x) }.store_cache(frame.value(value), cache);
                // Every thread of a GPU takes part in the exchanges.
                if frame.is_gpu() {
                    store(self.live & ends_block)
                } else {
                    when(ends_block, || store(self.live))
                }
            }
            Type::Activation(activation) => {
                let row = frame.row(value, self.row);
                match activation.encoding {
                    Encoding::F32 => self.each(|column, vector| row.at(column, 4).store(F32, vector)),
                    Encoding::Int8 { block } => {
                        self.blocks(block).for_each(|part| part.store_int8(row, block))
                    }
                    Encoding::F16 { span } => self.store_halves(row, span),
                }
            }
            ref other => unreachable!("a chain cannot store {other:?}"),
        }
    }

    /// The columns from one vector to the next.
    pub fn apart(&self) -> u32 {
        if self.frame.is_gpu() { GROUP } else { self.frame.lanes() }
    }

    fn each(&self, store: impl Fn(Val, Val)) {
        when(self.live, || {
            (0..).zip(&self.vectors).for_each(|(i, &vector)| store(self.column + i * self.apart(), vector))
        });
    }

    /// This thread's part of each block.
    fn blocks(&self, block: u32) -> impl Iterator<Item = Self> {
        let parts = (0..).zip(self.vectors.chunks((block / self.apart()) as usize));
        parts.map(move |(i, vectors)| Self {
            column: self.column + i * block,
            vectors: vectors.to_vec(),
            ..*self
        })
    }

    fn map(&self, change: impl Fn(Val) -> Val) -> Self {
        Self { vectors: self.vectors.iter().map(|&vector| change(vector)).collect(), ..*self }
    }

    /// Combines all the columns of a block.
    fn reduce(&self, combine: fn(Val, Val) -> Val) -> Val {
        let own = self.vectors.iter().copied().reduce(combine).expect("a block has columns").reduce(combine);
        if self.frame.is_gpu() { gpu::reduce(own, 8, combine) } else { own }
    }

    /// On a CPU, the sums of the first two columns of every four, and of the other two.
    fn sums_of_pairs(&self) -> [Val; 2] {
        let own = self.vectors.iter().copied().reduce(|a, b| a + b).expect("a block has columns");
        let distances =
            (0..own.lanes().ilog2()).rev().map(|level| 1 << level).filter(|&distance| distance != 2);
        let sums = distances.fold(own, |sums, distance| sums + sums.shuffle(|lane| lane ^ distance));
        [sums.lane(0), sums.lane(2)]
    }

    /// Whether this thread stores what a block has once.
    fn leads(&self) -> Val {
        if self.frame.is_gpu() { self.live & (self.column % GROUP).equals(0) } else { self.live }
    }

    /// A block as integers, with `extreme` mapped to `limit`, and its scale.
    fn quantized(&self, extreme: Val, limit: f32) -> (Self, Val) {
        let inverse = extreme.abs().gt(1e-30).select(self.frame.reciprocal(extreme) * limit, 0.0);
        (self.map(|vector| (vector * inverse).round()), extreme * (1.0 / limit))
    }

    fn bytes(&self) -> (Self, Val) {
        self.quantized(self.map(Val::abs).reduce(Val::max), 127.0)
    }

    fn store_int8(&self, row: Ptr, block: u32) {
        let layout = Int8Block(block);
        let start = row.at(self.column / block, layout.bytes());
        let (integers, scale) = self.bytes();
        // A NaN must reach the logits, and a maximum may drop it.
        let scale = scale + self.map(|vector| vector * 0.0).reduce(|a, b| a + b);
        let add = |a: Val, b: Val| a + b;
        if self.frame.is_gpu() {
            integers.each(|column, vector| start.at(column % block, 1).store(I8, vector));
            let half = gpu::reduce(integers.vectors[0].reduce(add), 4, add);
            let sum = half + gpu::shuffle_xor(half, 4);
            let words = vector(&[scale.to_bits(), -sum, sum.to_float().to_bits(), -half]);
            return when(self.leads(), || start.plus(4 * layout.scale()).store(I32, words));
        }
        for (i, &vector) in (0..).zip(&integers.vectors) {
            start.plus(i * self.apart()).store(I8, vector);
        }
        start.plus(4 * layout.scale()).store(F32, scale);
        let centres =
            block > GROUP && matches!(self.frame.context.target, Target::Cpu(cpu) if cpu.dot == Dot::Pairs);
        let sum = |(index, span): (u32, Self)| {
            if !centres {
                return span.reduce(add);
            }
            let [first, second] = span.sums_of_pairs();
            let [low, high] = [first, second].map(|sum| -sum * CENTRE);
            start.plus(4 * (layout.centring() + index)).store(I32, (low & 0xffff) | (high << 16));
            first + second
        };
        let mut sums: Vec<Val> = (0..).zip(integers.blocks(16)).map(sum).collect();
        if block == GROUP {
            start.plus(4 * layout.negated_sums(16)).store(I32, -sums[0]);
        }
        for span in [16, GROUP] {
            for (i, &sum) in (0..).zip(&sums).filter(|_| span == GROUP || block > GROUP) {
                start.plus(4 * (layout.negated_sums(span) + i)).store(I32, -sum);
                start.plus(4 * (layout.float_sums(span) + i)).store(F32, sum.to_float());
            }
            sums = sums.chunks_exact(2).map(|pair| pair[0] + pair[1]).collect();
        }
    }

    /// An MMA tile gives thread `t` columns `2t`, `2t + 1`, `2t + 8` and `2t + 9` of 16, and the
    /// weight layout gives it group `t` of a chunk. So the `j`th four columns of group `t` go to
    /// those places in the chunk's `j`th 16. A span's last chunk is filled up with zeros.
    fn store_halves(&self, row: Ptr, span: u32) {
        let index = self.column % span;
        let chunk = row
            .at(self.column / span, column_bytes(Encoding::F16 { span }, span))
            .at(index / CHUNK, 2 * CHUNK);
        let first = chunk.at(index % GROUP / 4, 32).at(index % CHUNK / GROUP, 4);
        let groups = self.vectors.len() as u32;
        when(self.live, || {
            for pair in 0..2 {
                let place = first.plus(16 * pair);
                let pack = |&vector: &Val| gpu::pack_lanes(vector, 2 * pair);
                let words: Vec<Val> = self.vectors.iter().map(pack).collect();
                place.store(I32, if groups == 1 { words[0] } else { vector(&words) });
                let missing = (span.next_multiple_of(CHUNK) - span) / GROUP;
                if missing > 0 {
                    when(index.ge(span - groups * GROUP), || {
                        (groups..groups + missing).for_each(|group| place.plus(4 * group).store(I32, 0));
                    });
                }
            }
        });
    }

    /// Attention multiplies rows that it masks by zero, so they must stay finite.
    fn finite(&self) -> Self {
        self.map(|x| x.abs().le(LARGEST_HALF).select(x, x.lt(0.0).select(-LARGEST_HALF, LARGEST_HALF)))
    }

    /// A GPU mixes whole pages, so the step's last token also clears those rows after its own.
    fn store_packed(&self, start: Ptr, cache: Cache) {
        let (frame, stride) = (self.frame, 2 * cache.heads * cache.head_size);
        let own = start.at(self.row, stride);
        self.finite().each(|column, vector| own.at(column, 2).store(F16, vector));
        if frame.is_gpu() {
            when((self.row + 1).equals(frame.row_count(Rows::Tokens)), || {
                let zeros = float(0.0).splat(frame.lanes());
                repeat_range(1, PAGE_POSITIONS, 1, |later| {
                    self.each(|column, _| own.at(later, stride).at(column, 2).store(F16, zeros))
                });
            });
        }
    }

    fn store_cache(&self, start: Ptr, cache: Cache) {
        let frame = self.frame;
        let kv_index = frame.step_word(frame.step.slots, self.row);
        let ring_page = frame.ring_page(cache, self.row, || frame.step_word(frame.step.positions, self.row));
        let page = ring_page.unwrap_or_else(|| kv_index / PAGE_POSITIONS);
        let rows = |column: Val| {
            CacheRows::new(start, cache, page, column / cache.head_size)
                .skip(kv_index % PAGE_POSITIONS / cache.stride)
        };
        let number = |column: Val| rows(column).number(column % cache.head_size);
        let finite = self.finite();
        if cache.format == CacheFormat::F16 {
            return finite.each(|column, vector| number(column).store(F16, vector));
        }
        for block in finite.blocks(GROUP) {
            let (integers, scale) =
                if cache.format == CacheFormat::Q8_0 { block.bytes() } else { block.nibbles() };
            integers.each(|column, vector| number(column).store(U8, vector));
            when(block.leads(), || {
                rows(block.column).scale(block.column % cache.head_size).store(F16, scale)
            });
        }
    }

    /// A group as 16 bytes and a scale. The number farthest from zero becomes -8.
    fn nibbles(&self) -> (Self, Val) {
        let (highest, lowest) = (self.reduce(Val::max), self.reduce(Val::min));
        let (integers, scale) = self.quantized(highest.gt(-lowest).select(highest, lowest), -8.0);
        let codes = integers.map(|vector| vector.min(7) + 8).vectors;
        if self.frame.is_gpu() {
            let high: Vec<Val> = (0..4).map(|lane| gpu::shuffle_xor(codes[0].lane(lane), 4)).collect();
            let live = self.live & (self.column % GROUP).lt(16);
            return (Self { vectors: vec![codes[0] | (vector(&high) << 4)], live, ..*self }, scale);
        }
        let (low, high) = codes.split_at(codes.len() / 2);
        (
            Self { vectors: low.iter().zip(high).map(|(&low, &high)| low | (high << 4)).collect(), ..*self },
            scale,
        )
    }
}
