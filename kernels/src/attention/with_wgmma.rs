//! Flash attention for prefill, with wgmmas.
//!
//! A block has two *warpgroups* of four subgroups, each with 64 rows of queries. Keys and values
//! pass through rings of *stages* in local memory. In its turn `n`, a warpgroup starts the scores
//! of stage `n` and then the weighted sums of stage `n - 1`, so that the latter run during the
//! softmax. The second warpgroup lags half a turn, and the tensor cores are always busy for one:
//!
//! ```text
//! first    | scores n   softmax n   | scores n+1  softmax n+1 |
//! second   | softmax n-1   scores n | softmax n    scores n+1 |
//!          ^ both refill the rings here
//! ```

use sinter_ir::ValueId;
use sinter_plan::PAGE_POSITIONS;

use super::results::{Results, Split};
use super::schedule::{Bound, Schedule};
use super::softmax::Softmax;
use super::staging::{Layout, Source, Staged, Stager};
use super::{Attention, Queries, SPARE_LOCAL_BYTES};
use crate::frame::Frame;
use crate::lang::gpu::Left;
use crate::lang::ir::GpuOp;
use crate::lang::*;
use crate::{Generated, Gpu};

const THREADS: u32 = 256;
const ROWS: u32 = 128;
const WARPGROUP_ROWS: u32 = 64;
/// The widest heads that leave registers and local memory for stages of two pages.
const NARROW_HEAD: u32 = 128;
const KEY_BUFFERS: u32 = 2;
/// A warpgroup that lags is still reading one more.
const VALUE_BUFFERS: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    key_size: u32,
    value_size: u32,
    positions: u32,
    /// Whether the second warpgroup lags. Dequantizing in the middle of a turn would take too many registers.
    staggers: bool,
}

impl Shape {
    /// Nothing if this kernel does not suit.
    pub fn choose(attention: &Attention, gpu: Gpu) -> Option<Self> {
        let (key_size, value_size) = (attention.key_size(), attention.value_size());
        let has_whole_panels = [key_size, value_size].iter().all(|size| [64, 128, 256].contains(size));
        let suits = gpu.wgmma
            && attention.context.mostly_prefills(attention.task.rows())
            && has_whole_panels
            && attention.parts.len() == 1;
        let pages = if key_size.max(value_size) <= NARROW_HEAD { 2 } else { 1 };
        let staggers = !attention.dequantizes();
        let shape = Self { key_size, value_size, positions: pages * PAGE_POSITIONS, staggers };
        (suits && shape.local_bytes(attention) + SPARE_LOCAL_BYTES <= gpu.local_bytes).then_some(shape)
    }

    fn values_offset(&self) -> u32 {
        KEY_BUFFERS * self.positions * 2 * self.key_size
    }

    fn queries_offset(&self) -> u32 {
        self.values_offset() + VALUE_BUFFERS * self.positions * 2 * self.value_size
    }

    /// The rings and the queries, and afterwards the results.
    fn local_bytes(&self, attention: &Attention) -> u32 {
        (self.queries_offset() + ROWS * 2 * self.key_size).max(ROWS * Results::stride(attention))
    }
}

pub(super) fn generate(attention: &Attention, gpu: Gpu, shape: Shape) -> Generated {
    let heads = attention.heads_per_block(ROWS);
    let schedule = Schedule {
        attention,
        heads,
        tile_tokens: ROWS / heads,
        stage_positions: shape.positions,
        processors: gpu.processors,
        bound: Bound::Arithmetic,
    };
    Frame::trace("attention", (attention.task, attention.context), THREADS, schedule.grid(), |frame| {
        let memory = local(shape.local_bytes(attention));
        schedule.with_share(frame, |queries, split| {
            let results = Results {
                attention,
                frame,
                queries,
                memory,
                most_rows: ROWS,
                most_parts: schedule.most_parts(),
            };
            let stages = queries.positions().div_ceil(shape.positions);
            let turns = (stages - split.index + split.count - 1) / split.count;
            let stager = Stager { attention, frame, queries };
            Block { attention, frame, shape, queries, memory, stager, split, turns }.attend(results);
            results.finish(split);
        });
    })
}

struct Block<'a> {
    attention: &'a Attention<'a>,
    frame: &'a Frame<'a>,
    shape: Shape,
    queries: &'a Queries,
    memory: Ptr,
    stager: Stager<'a>,
    split: Split,
    /// One for each stage of this split.
    turns: Val,
}

/// The next refill brings the keys of a turn, and the values of the turn before.
struct Refill {
    turn: Var,
    key_pages: Vec<Var>,
    value_pages: Vec<Var>,
}

impl Block<'_> {
    /// Leaves the unnormalized results of this split's stages in local memory.
    fn attend(&self, results: Results) {
        let Self { frame, shape, .. } = *self;
        let pages = || self.pages(int(0)).into_iter().map(Var::new).collect();
        let refill = Refill { turn: Var::new(0), key_pages: pages(), value_pages: pages() };
        frame.await_inputs();
        self.refill(&refill);
        let first_row = gpu::thread() / 32 * 16;
        let warpgroup = gpu::uniform(gpu::thread() / (THREADS / 2));
        let queries = self.stage_queries(warpgroup);
        let softmax = Softmax::new(results, first_row, shape.value_size);

        // Both warpgroups meet once a turn: the first at its start, the second halfway through the one before.
        let meet = || {
            gpu::signal(GpuOp::CopyWait(0));
            gpu::signal(GpuOp::ProxyFence);
            gpu::rendezvous();
            self.refill(&refill);
        };
        let lags = if shape.staggers { warpgroup.equals(1) } else { false.val() };
        let (meet_at_start, meet_halfway) = (|| branch(lags, || {}, meet), || when(lags, meet));

        meet();
        let dots = gpu::wgmma_wait(0, &self.start_dots(&queries, int(0)));
        meet_halfway();
        let first = softmax.weigh(&dots, self.first_position(int(0)));
        let pending: Vec<[Var; 4]> = first.operands().into_iter().map(|words| words.map(Var::new)).collect();
        repeat_range(1, self.turns, 1, |turn| {
            meet_at_start();
            let sums = softmax.sums();
            let dots = self.start_dots(&queries, turn);
            let sums = self.start_mix(&pending, turn - 1, sums);
            let dots = gpu::wgmma_wait(1, &dots);
            meet_halfway();
            let weights = softmax.weigh_before_wait(&dots, self.first_position(turn));
            softmax.set_sums(&gpu::wgmma_wait(0, &sums));
            softmax.rescale(&weights);
            Var::set_all(pending.as_flattened(), weights.operands().into_flattened());
        });
        meet_at_start();
        softmax.set_sums(&gpu::wgmma_wait(0, &self.start_mix(&pending, self.turns - 1, softmax.sums())));

        gpu::barrier();
        softmax.store(int(0), int(0));
        gpu::barrier();
    }

    fn first_position(&self, turn: Val) -> Val {
        (self.split.index + turn * self.split.count) * self.shape.positions
    }

    /// The pages of a turn's stage. The last page stands in for those past it, which no row sees.
    fn pages(&self, turn: Val) -> Vec<Val> {
        let (first, last) = (self.first_position(turn), self.queries.positions() - 1);
        let offsets = (0..self.shape.positions).step_by(PAGE_POSITIONS as usize);
        offsets.map(|offset| self.queries.page(self.frame, (first + offset).min(last))).collect()
    }

    fn refill(&self, refill: &Refill) {
        let turn = refill.turn.get();
        let stage = |cache: ValueId, pages: &[Var], turn: Val, to: Staged| {
            when(turn.ge(0) & turn.lt(self.turns), || {
                let pages = Var::get_all(pages);
                let positions = self.shape.positions;
                self.stager.stage(&Source { cache, positions, pages: &pages, first: int(0), last: None }, to);
            });
        };
        stage(self.attention.parts[0].1, &refill.key_pages, turn, self.keys(turn));
        stage(self.attention.values, &refill.value_pages, turn - 1, self.values(turn - 1));
        gpu::signal(GpuOp::CopyCommit);
        for ((keys, values), next) in
            refill.key_pages.iter().zip(&refill.value_pages).zip(self.pages(turn + 1))
        {
            values.set(keys.get());
            keys.set(next);
        }
        refill.turn.set(turn + 1);
    }

    fn keys(&self, turn: Val) -> Staged {
        let Shape { positions, key_size, .. } = self.shape;
        let start = self.memory.at(turn % KEY_BUFFERS, positions * 2 * key_size);
        Staged { start, layout: Layout::Swizzled { group: positions, columns: key_size } }
    }

    fn values(&self, turn: Val) -> Staged {
        let Shape { positions, value_size, .. } = self.shape;
        let ring = self.memory.plus(self.shape.values_offset());
        let start = ring.at(turn % VALUE_BUFFERS, positions * 2 * value_size);
        Staged { start, layout: Layout::Swizzled { group: 16, columns: value_size } }
    }

    /// Gives this warpgroup's operand for every 16 columns.
    fn stage_queries(&self, warpgroup: Val) -> Vec<Left> {
        let key_size = self.shape.key_size;
        let start = self.memory.plus(self.shape.queries_offset());
        let all = Staged { start, layout: Layout::Swizzled { group: WARPGROUP_ROWS, columns: key_size } };
        self.stager.stage_queries(ROWS, all);
        let own = Staged { start: start.at(warpgroup, WARPGROUP_ROWS * 2 * key_size), ..all };
        (0..key_size).step_by(16).map(|column| Left::Local(own.skip_columns(column).start)).collect()
    }

    fn start_dots(&self, queries: &[Left], turn: Val) -> Vec<Val> {
        let keys = self.keys(turn);
        let factors =
            (0..).zip(queries).map(|(step, &queries)| (queries, keys.skip_columns(16 * step).start));
        gpu::wgmma_group(factors, false, vec![float(0.0); self.shape.positions as usize / 2])
    }

    fn start_mix(&self, weights: &[[Var; 4]], turn: Val, sums: Vec<Val>) -> Vec<Val> {
        let values = self.values(turn).start;
        let factors = (0..).zip(weights).map(|(step, weights)| {
            (Left::Registers(weights.map(Var::get)), values.plus(step * 16 * 2 * self.shape.value_size))
        });
        gpu::wgmma_group(factors, true, sums)
    }
}
