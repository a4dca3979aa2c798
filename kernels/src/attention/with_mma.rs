//! Flash attention with MMAs, which every GPU with tensor cores has.
//!
//! Keys and values pass through local memory in *stages* of up to a page. A subgroup takes a *row
//! tile* of 16 rows of queries, and a *slice* of the value head; subgroups with the same rows work
//! out the same scores, which costs less than exchanging them. A block whose span has few rows
//! gives its spare subgroups *bands* of a stage's positions instead. With four subgroups:
//!
//! ```text
//!                 64 rows            16 rows or fewer
//! positions       0 .. 63            0  16  32  48
//! row tile 0      subgroup 0         0   1   2   3
//!          1      subgroup 1
//!          ...
//! ```

use sinter_ir::ValueId;
use sinter_plan::PAGE_POSITIONS;

use super::results::{Parts, Results, Split};
use super::schedule::{Bound, Schedule};
use super::softmax::Softmax;
use super::staging::{Fetched, Layout, Source, Staged, Stager};
use super::{Attention, Queries, SPARE_LOCAL_BYTES};
use crate::frame::Frame;
use crate::lang::ir::{Access, GpuOp};
use crate::lang::*;
use crate::{Generated, Gpu, Unsupported};

const MOST_SUBGROUPS: u32 = 8;
const TILE_ROWS: u32 = 16;
/// Added to each row in local memory, so that the rows of a tile lie in different banks.
const ROW_PADDING: u32 = 16;
/// The widest queries that stay in registers.
const MOST_KEPT_COLUMNS: u32 = 128;
/// The threads that a processor can hold, if each takes all the registers that it may.
const RESIDENT_THREADS: u32 = 256;
/// With an f16 cache, a second block on a processor pays only if each has this many stages.
const SHARING_STAGES: u32 = 8;

#[derive(Clone, Copy)]
struct Shape {
    prefills: bool,
    heads: u32,
    tokens: u32,
    row_tiles: u32,
    slices: u32,
    /// The subgroups that have the same slice.
    teams: u32,
    positions: u32,
    /// The stages in local memory. Quantized rows wait in registers, and need only one.
    buffers: u32,
    /// The bytes of a row of queries or keys, and of a row of values unless those are the keys.
    key_stride: u32,
    value_stride: Option<u32>,
    keeps_queries: bool,
    result_stride: u32,
}

impl Shape {
    fn choose(attention: &Attention, gpu: Gpu) -> Result<Self, Unsupported> {
        let value_size = attention.value_size();
        let wanted_slices = value_size.div_ceil(128);
        let slices = (1..=wanted_slices).rfind(|slices| value_size.is_multiple_of(16 * slices)).unwrap_or(1);
        let prefills = attention.context.mostly_prefills(attention.task.rows());
        // Small blocks hide each other's waits for memory, and large ones read the KV cache less often.
        let is_crowded = !prefills && attention.is_crowded(gpu);
        let most_teams = if prefills {
            8
        } else if is_crowded {
            2
        } else {
            4
        };
        let teams = (MOST_SUBGROUPS / slices).clamp(1, most_teams);
        let most_tokens = if attention.decodes(1) { 1 } else { attention.max_tokens() };
        // With many tokens that have rows of their own, more heads share a read of those.
        let gathers_many = attention.gather.is_some() && attention.max_tokens() > 8;
        let useful_tiles = if most_tokens == 1 && !gathers_many {
            1
        } else {
            (most_tokens * attention.group).div_ceil(TILE_ROWS)
        };
        let shape = |(row_tiles, positions)| {
            let heads = attention.heads_per_block(TILE_ROWS * row_tiles);
            // A thread of a small block holds many fetched rows, and without bands many scores too.
            let lacks_registers = attention.dequantizes() && !prefills && row_tiles == teams;
            Self {
                prefills,
                heads,
                tokens: most_tokens.min(TILE_ROWS * row_tiles / heads),
                row_tiles,
                slices,
                teams,
                positions,
                buffers: if attention.caches().all(|cache| attention.is_quantized(cache)) { 1 } else { 2 },
                key_stride: 2 * attention.key_size() + ROW_PADDING,
                value_stride: (attention.parts[0].1 != attention.values)
                    .then_some(2 * value_size + ROW_PADDING),
                keeps_queries: attention.key_size() <= MOST_KEPT_COLUMNS && !lacks_registers,
                result_stride: Results::stride(attention),
            }
        };
        let row_tiles =
            [8, 4, 2, 1].into_iter().filter(|&tiles| tiles <= teams.min(useful_tiles.next_power_of_two()));
        let stages = [64, 32, 16].into_iter().filter(|&positions| !is_crowded || positions <= 16 * teams);
        let mut shapes =
            row_tiles.flat_map(|tiles| stages.clone().map(move |positions| (tiles, positions))).map(shape);
        shapes.find(|shape| shape.local_bytes() + SPARE_LOCAL_BYTES <= gpu.local_bytes).ok_or_else(|| {
            Unsupported(format!("heads of {} do not fit the GPU's shared memory", attention.key_size()))
        })
    }

    fn threads(&self) -> u32 {
        32 * self.teams * self.slices
    }

    /// The bands of a block that has this many row tiles.
    fn bands(&self, row_tiles: u32) -> u32 {
        (self.teams / row_tiles).min(self.positions / 16)
    }

    fn stage_bytes(&self) -> u32 {
        self.positions * (self.key_stride + self.value_stride.unwrap_or(0))
    }

    /// The stages and the queries, and afterwards the results. Those of bands lie after their total.
    fn local_bytes(&self) -> u32 {
        let query_bytes = if self.keeps_queries { 0 } else { TILE_ROWS * self.row_tiles * self.key_stride };
        let result_tiles =
            |row_tiles| row_tiles * (self.bands(row_tiles) + u32::from(self.bands(row_tiles) > 1));
        let result_bytes = result_tiles(1).max(result_tiles(self.row_tiles)) * TILE_ROWS * self.result_stride;
        (self.buffers * self.stage_bytes() + query_bytes).max(result_bytes)
    }

    fn bound(&self, attention: &Attention, gpu: Gpu) -> Bound {
        if self.prefills {
            return Bound::Arithmetic;
        }
        let by_memory = gpu.local_bytes / (self.local_bytes() + SPARE_LOCAL_BYTES);
        // A block that dequantizes has fewer bytes on their way, and more to do.
        let least_stages = if attention.dequantizes() { 0 } else { SHARING_STAGES };
        Bound::Memory { resident: (RESIDENT_THREADS / self.threads()).min(by_memory).max(1), least_stages }
    }
}

impl Attention<'_> {
    /// Whether decode may have a block for more sequences and KV heads than run at once. Short sequences then
    /// take as long as the waves' waits for memory, and smaller blocks make fewer waves.
    fn is_crowded(&self, gpu: Gpu) -> bool {
        let sequences = self.max_tokens().min(self.context.limits.sequences);
        self.group <= TILE_ROWS && sequences * self.kv_heads > 2 * gpu.processors
    }
}

pub(super) fn generate(attention: &Attention, gpu: Gpu) -> Result<Generated, Unsupported> {
    let shape = Shape::choose(attention, gpu)?;
    let schedule = Schedule {
        attention,
        heads: shape.heads,
        tile_tokens: shape.tokens,
        stage_positions: shape.positions,
        processors: gpu.processors,
        bound: shape.bound(attention, gpu),
    };
    Ok(Frame::trace(
        "attention",
        (attention.task, attention.context),
        shape.threads(),
        schedule.grid(),
        |frame| {
            let memory = local(shape.local_bytes());
            schedule.with_share(frame, |queries, split| {
                let (most_rows, most_parts) = (shape.heads * shape.tokens, schedule.most_parts());
                let results = Results { attention, frame, queries, memory, most_rows, most_parts };
                let stager = Stager { attention, frame, queries };
                let role = Role::new(shape, queries);
                Block { attention, frame, shape, queries, memory, stager, role }.attend(results, split);
                results.finish(split);
            });
        },
    ))
}

/// What a subgroup does in its block.
#[derive(Clone, Copy)]
struct Role {
    /// Whether the block has one row tile, and not the most that its shape allows.
    has_one_tile: Val,
    block_rows: Val,
    bands: Val,
    first_row: Val,
    band: Val,
    slice: Val,
    has_work: Val,
}

impl Role {
    fn new(shape: Shape, queries: &Queries) -> Self {
        let has_one_tile = if shape.row_tiles == 1 { true.val() } else { queries.rows().le(TILE_ROWS) };
        let subgroup = gpu::uniform(gpu::thread() / 32);
        let (team, slice) = (subgroup / shape.slices, subgroup % shape.slices);
        let first_row = has_one_tile.select(0, team % shape.row_tiles * TILE_ROWS);
        let band = has_one_tile.select(team, team / shape.row_tiles);
        let bands = has_one_tile.select(shape.bands(1), shape.bands(shape.row_tiles));
        let block_rows = has_one_tile.select(TILE_ROWS, TILE_ROWS * shape.row_tiles);
        let is_always_busy = shape.row_tiles == 1 && shape.bands(1) == shape.teams;
        let has_work =
            if is_always_busy { true.val() } else { band.lt(bands) & first_row.lt(queries.rows()) };
        Self { has_one_tile, block_rows, bands, first_row, band, slice, has_work }
    }
}

struct Block<'a> {
    attention: &'a Attention<'a>,
    frame: &'a Frame<'a>,
    shape: Shape,
    queries: &'a Queries,
    memory: Ptr,
    stager: Stager<'a>,
    role: Role,
}

/// A KV cache's place in a stage.
struct StagedCache {
    cache: ValueId,
    offset: u32,
    stride: u32,
    /// The next stage's rows, if they are quantized.
    fetched: Option<Fetched>,
}

impl Block<'_> {
    /// Leaves the unnormalized results of a split's stages in local memory.
    fn attend(&self, results: Results, split: Split) {
        let Self { attention, frame, shape, queries, role, .. } = *self;
        let caches = self.staged_caches();
        let first_stages: Vec<Val> =
            (0..shape.buffers).map(|turn| split.index + split.count * turn).collect();
        let first_pages: Vec<Val> = first_stages.iter().map(|&stage| self.page(stage)).collect();
        if !shape.prefills && queries.list.is_none() {
            (0..2).for_each(|turn| self.prefetch(&caches, split.index + split.count * turn));
        }
        frame.await_inputs();
        self.fetch(&caches, first_stages[0], first_pages[0]);
        for (buffer, (&stage, &page)) in (0..).zip(first_stages.iter().zip(&first_pages)) {
            self.copy(&caches, stage, page, int(buffer));
        }
        let kept = self.load_queries(results.most_rows);
        let slice_columns = attention.value_size() / shape.slices;
        let softmax = Softmax::new(results, role.first_row, slice_columns);

        let (current, place) = (Var::new(split.index), Var::new(0));
        repeat_while(
            || (current.get() * shape.positions).lt(queries.positions()),
            || {
                let (stage, buffer) = (current.get(), if shape.buffers == 1 { int(0) } else { place.get() });
                let (next, later) = (stage + split.count, stage + split.count * shape.buffers);
                let (next_page, later_page) = (self.page(next), self.page(later));
                for cache in &caches {
                    cache.fetched.iter().for_each(|fetched| fetched.store(self.staged(cache, buffer)));
                }
                self.fetch(&caches, next, next_page);
                gpu::signal(GpuOp::CopyWait(shape.buffers - 1));
                gpu::barrier();
                when(role.has_work, || {
                    let advance = |row_tiles: u32| {
                        let positions = shape.positions / shape.bands(row_tiles);
                        let (keys, band_start) = (self.buffer(buffer), role.band * positions);
                        let dots =
                            self.dots(keys.at(band_start, shape.key_stride), positions, kept.as_deref());
                        let weights = softmax.weigh(&dots, stage * shape.positions + band_start);
                        softmax.rescale(&weights);
                        softmax.set_sums(&self.mix(keys, band_start, &weights.operands(), softmax.sums()));
                    };
                    branch(role.has_one_tile, || advance(1), || advance(shape.row_tiles));
                });
                gpu::barrier();
                self.copy(&caches, later, later_page, buffer);
                place.set(buffer.equals(shape.buffers - 1).select(0, buffer + 1));
                current.set(next);
            },
        );

        let has_bands = role.bands.gt(1);
        let band_rows = |band: Val| (band + 1) * role.block_rows;
        when(role.has_work, || {
            softmax.store(has_bands.select(band_rows(role.band), 0), role.slice * slice_columns)
        });
        gpu::barrier();
        when(has_bands, || {
            let start_of = |band: Val| results.row(band_rows(band));
            results.merge(
                &Parts { start_of: &start_of, count: role.bands, access: Access::Plain },
                1,
                shape.bands(1),
            );
        });
    }

    fn staged_caches(&self) -> Vec<StagedCache> {
        let Shape { key_stride, value_stride, positions, .. } = self.shape;
        let staged = |cache, offset, stride| {
            let fetched = self.attention.is_quantized(cache).then(|| self.stager.fetched(cache, positions));
            StagedCache { cache, offset, stride, fetched }
        };
        let keys =
            self.attention.key_parts().map(|(_, keys, _, column)| staged(keys, 2 * column, key_stride));
        let values = value_stride.map(|stride| staged(self.attention.values, positions * key_stride, stride));
        keys.chain(values).collect()
    }

    fn buffer(&self, index: Val) -> Ptr {
        self.memory.at(index, self.shape.stage_bytes())
    }

    fn staged(&self, cache: &StagedCache, buffer: Val) -> Staged {
        Staged {
            start: self.buffer(buffer).plus(cache.offset),
            layout: Layout::Padded { stride: cache.stride },
        }
    }

    /// The page of a stage, or the last one.
    fn page(&self, stage: Val) -> Val {
        self.queries.page(self.frame, (stage * self.shape.positions).min(self.queries.positions() - 1))
    }

    /// Brings a stage nearer while the previous launch is still running.
    fn prefetch(&self, caches: &[StagedCache], stage: Val) {
        let page = self.page(stage);
        when(gpu::thread().equals(0), || {
            self.each_source(caches, stage, page, |_, source| self.stager.prefetch(source))
        });
    }

    /// Runs `body` on a stage's rows of each KV cache, unless the stage is past the last.
    fn each_source(
        &self,
        caches: &[StagedCache],
        stage: Val,
        page: Val,
        body: impl Fn(&StagedCache, &Source),
    ) {
        let positions = self.shape.positions;
        let last = self.queries.positions() - 1 - stage * positions;
        let first = match self.queries.list {
            Some(_) => stage * positions,
            None if positions == PAGE_POSITIONS => int(0),
            None => stage * positions % PAGE_POSITIONS,
        };
        when(last.ge(0), || {
            for cache in caches {
                let last = (!self.shape.prefills).then_some(last);
                body(cache, &Source { cache: cache.cache, positions, pages: &[page], first, last });
            }
        });
    }

    fn fetch(&self, caches: &[StagedCache], stage: Val, page: Val) {
        self.each_source(caches, stage, page, |cache, source| {
            cache.fetched.iter().for_each(|fetched| self.stager.fetch(source, fetched))
        });
    }

    fn copy(&self, caches: &[StagedCache], stage: Val, page: Val, buffer: Val) {
        self.each_source(caches, stage, page, |cache, source| {
            if cache.fetched.is_none() {
                self.stager.copy(source, self.staged(cache, buffer));
            }
        });
        gpu::signal(GpuOp::CopyCommit);
    }

    fn staged_queries(&self) -> Ptr {
        self.buffer(int(self.shape.buffers))
    }

    /// Gives the queries if they stay in registers, and otherwise stages them.
    fn load_queries(&self, most_rows: u32) -> Option<Vec<[Val; 4]>> {
        if self.shape.keeps_queries {
            return Some(self.stager.query_operands(self.role.first_row, most_rows));
        }
        let to =
            Staged { start: self.staged_queries(), layout: Layout::Padded { stride: self.shape.key_stride } };
        let stage = |row_tiles: u32| self.stager.stage_queries(TILE_ROWS * row_tiles, to);
        branch(self.role.has_one_tile, || stage(1), || stage(self.shape.row_tiles));
        None
    }

    /// The dot products of this subgroup's queries with some staged keys.
    fn dots(&self, keys: Ptr, positions: u32, kept: Option<&[[Val; 4]]>) -> Vec<Val> {
        let stride = self.shape.key_stride;
        let staged_queries = self.staged_queries().at(self.role.first_row, stride);
        let mut dots = vec![[float(0.0); 8]; positions as usize / 16];
        for step in 0..self.attention.key_size() / 16 {
            let queries = match kept {
                Some(kept) => kept[step as usize],
                None => gpu::load_left(staged_queries.plus(32 * step), stride),
            };
            for (sixteen, dots) in (0..).zip(&mut dots) {
                let keys = gpu::load_right(keys.plus(sixteen * 16 * stride + 32 * step), stride);
                *dots = gpu::mma_square(queries, keys, *dots);
            }
        }
        dots.into_flattened()
    }

    /// Adds the weighted values of a band to this subgroup's sums.
    fn mix(&self, buffer: Ptr, band_start: Val, weights: &[[Val; 4]], mut sums: Vec<Val>) -> Vec<Val> {
        let shape = self.shape;
        let (values, stride) = match shape.value_stride {
            Some(stride) => (buffer.plus(shape.positions * shape.key_stride), stride),
            None => (buffer, shape.key_stride),
        };
        let values =
            values.at(band_start, stride).at(self.role.slice, 2 * self.attention.value_size() / shape.slices);
        for (sixteen, &weights) in (0..).zip(weights) {
            for (columns, sums) in (0..).zip(sums.as_chunks_mut().0) {
                let values =
                    gpu::load_right_transposed(values.plus(sixteen * 16 * stride + 32 * columns), stride);
                *sums = gpu::mma_square(weights, values, *sums);
            }
        }
        sums
    }
}
