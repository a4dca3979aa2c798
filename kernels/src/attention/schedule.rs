//! Divides a step's attention among the blocks of a GPU, by the spans that the step really has.
//!
//! A span is cut into *tiles* of tokens, and a tile's positions into *stages*. Where the tiles alone
//! would leave processors idle, or some are far deeper than the rest, several blocks take turns at
//! a tile's stages (split-K). Each span gets splits in proportion to its share of the step's stages.
//!
//! Across the grid are the heads. Down it come the first split of every tile, and then the *extra
//! rows*, which hold the further splits. Rows that a step does not need end at once.
//!
//! With a span `a` of two tiles and three splits, and a span `b` of one tile and one split:
//!
//! ```text
//! tile    b0  a1  a0 | a0  a1  a0  a1  -   -
//! split   0   0   0  | 1   1   2   2
//! ```
//!
//! Every block works this out from the step's inputs, so the same step gives the same bits.

use sinter_ir::Rows;
use sinter_plan::{Grid, PAGE_POSITIONS, StepLayout};

use super::results::Split;
use super::{Attention, Queries, Tile};
use crate::frame::Frame;
use crate::lang::*;

/// Merging costs more than it could save a tile of this many stages.
const UNSPLIT_STAGES: u32 = 4;
/// A split has at least this many stages, whose rows are all requested at once.
const LEAST_STAGES: u32 = 2;
const MOST_SPLITS: u32 = 64;
/// Deeper tiles count as this deep, which keeps the arithmetic within 32 bits.
const MOST_STAGES: u32 = 1 << 14;
/// For each position of a stage, the results that a block can merge in the time of that stage.
const MERGED_PER_POSITION: u32 = 256;
/// In the time of stages, what a block takes to start and end, and what it takes if it is a split.
const BLOCK_COST: u32 = 4;
const SPLIT_COST: u32 = 8;
const MOST_WAVES: u32 = 4;

/// What limits a kernel, and so how many blocks it wants. A *wave* is one on each processor.
#[derive(Clone, Copy)]
pub(super) enum Bound {
    /// One wave keeps the memory nearly busy. Up to `resident` run together, and hide each other's
    /// waits, where that leaves each block `least_stages`.
    Memory { resident: u32, least_stages: u32 },
    /// Waves run one after another, and one that is half empty takes as long as a full one.
    Arithmetic,
}

#[derive(Clone, Copy)]
pub(super) struct Schedule<'a> {
    pub attention: &'a Attention<'a>,
    /// The heads and the most tokens of a block.
    pub heads: u32,
    pub tile_tokens: u32,
    pub stage_positions: u32,
    pub processors: u32,
    pub bound: Bound,
}

/// Consecutive tokens that share their splits: a span, or the token of one output.
#[derive(Clone, Copy)]
struct Run {
    tile: Tile,
    tiles: Val,
    /// Of its deepest tile.
    stages: Val,
}

/// The grid rows that some runs take. Both counts are below 65,536, and one word holds them.
#[derive(Clone, Copy)]
struct Demand(Val);

/// What a row of the grid does.
struct Assignment {
    /// Negative for nothing.
    run: Var,
    tile: Var,
    split: Var,
    splits: Var,
    /// The parts of all earlier runs.
    earlier_parts: Var,
}

impl Schedule<'_> {
    pub fn grid(&self) -> Grid {
        let further_splits = self.most_tiles() * (self.most_splits() - 1);
        let extra = further_splits.min(self.most_split_rows().saturating_sub(1));
        Grid { extra, ..self.attention.grid(self.heads, 1, self.tile_tokens) }
    }

    /// The most blocks that publish partial results.
    pub fn most_parts(&self) -> u32 {
        self.most_split_rows().min(self.most_tiles() * self.most_splits()) * self.head_blocks()
    }

    /// Runs `body` on this block's queries and its split of their stages, unless it has none.
    pub fn with_share(&self, frame: &Frame, body: impl FnOnce(&Queries, Split)) {
        let assignment = self.assign(frame);
        when(assignment.run.get().ge(0), || {
            let (run, index) = (self.run(frame, assignment.run.get()), assignment.tile.get());
            let tile = run.tile.part(index * self.tile_tokens, self.tile_tokens);
            let queries = self.attention.queries(frame, tile, block_x(), self.heads);
            if self.most_splits() == 1 {
                return body(&queries, Split::whole());
            }
            let splits = assignment.splits.get();
            let tile_parts = assignment.earlier_parts.get() + index * splits;
            let split = Split {
                index: assignment.split.get(),
                count: splits.min(queries.positions().div_ceil(self.stage_positions)),
                first_part: tile_parts * self.head_blocks() + block_x() * splits,
            };
            when(split.index.lt(split.count), || body(&queries, split));
        });
    }

    fn assign(&self, frame: &Frame) -> Assignment {
        let [run, tile, split, splits, earlier_parts] = [u32::MAX, 0, 0, 1, 0].map(Var::new);
        let first_rows = self.first_rows(frame);
        let extra_row = block_y() - first_rows;
        let is_extra = extra_row.ge(0);
        let may_split = Var::new(is_extra.select(1, 0));
        when(extra_row.lt(0), || {
            // The last tokens have the most work, so they start first.
            self.attention.with_tile(frame, first_rows - 1 - block_y(), self.tile_tokens, |own| {
                run.set(if self.on_outputs() { own.first_row } else { own.span });
                let whole = self.run(frame, run.get());
                tile.set((own.first_row - whole.tile.first_row) / self.tile_tokens);
                may_split.set(whole.stages.gt(UNSPLIT_STAGES).select(1, 0));
            });
        });
        when((self.most_splits() > 1).val() & may_split.get().equals(1), || {
            let splits_of = self.divide(frame);
            let is_own = |index: Val, earlier: Demand, demand: Demand| {
                let row = extra_row - earlier.extra_rows();
                (row.ge(0) & row.lt(demand.extra_rows())) | index.equals(run.get())
            };
            let (found, earlier) = self.find(frame, &splits_of, &is_own);
            when(found.ge(0), || {
                let own = self.run(frame, found);
                run.set(found);
                splits.set(splits_of(own));
                earlier_parts.set(earlier.parts());
                when(is_extra, || {
                    // Blocks that run together then read the same positions.
                    let row = extra_row - earlier.extra_rows();
                    tile.set(row % own.tiles);
                    split.set(row / own.tiles + 1);
                });
            });
        });
        Assignment { run, tile, split, splits, earlier_parts }
    }

    /// Gives the function from a run to the splits of each of its tiles.
    fn divide(&self, frame: &Frame) -> impl Fn(Run) -> Val {
        let [tiles, total] = [0, 0].map(Var::new);
        self.each_run(frame, |_, run| {
            tiles.update(|tiles| tiles + run.tiles);
            total.update(|total| total + run.tiles * run.stages);
        });
        let [tiles, total] = [tiles, total].map(|sum| self.gather(sum, |a, b| a + b));
        let rows = self.wanted_rows(tiles, total);
        let schedule = *self;
        move |run| {
            let fair = run.stages * rows / total;
            let splits = fair.min(schedule.useful_splits(run)).min(schedule.most_splits()).max(1);
            run.stages.gt(UNSPLIT_STAGES).select(splits, 1)
        }
    }

    /// The rows of the grid among which to divide this many tiles, with `stages` in all.
    fn wanted_rows(&self, tiles: Val, stages: Val) -> Val {
        let rows_of = |waves: u32| waves * self.processors / self.head_blocks();
        if let Bound::Memory { resident, least_stages } = self.bound {
            return stages.ge(least_stages * rows_of(resident)).select(rows_of(resident), rows_of(1));
        }
        // Each choice is timed as if the tiles were alike.
        let mean_stages = stages / tiles;
        let choice = |most_waves: u32| {
            let splits = (int(rows_of(most_waves)) / tiles).max(1);
            let waves = (tiles * splits * self.head_blocks()).div_ceil(self.processors);
            let time = waves * (mean_stages / splits + splits.gt(1).select(SPLIT_COST, BLOCK_COST));
            (time, int(rows_of(most_waves)))
        };
        let better = |best: (Val, Val), next: (Val, Val)| {
            (best.0.min(next.0), next.0.lt(best.0).select(next.1, best.1))
        };
        (2..=MOST_WAVES).map(choice).fold(choice(1), better).1
    }

    /// One block merges all the parts, so `n` splits take `stages / n + n * merge` in all.
    fn useful_splits(&self, run: Run) -> Val {
        let results = run.tile.tokens.min(self.tile_tokens) * (self.heads * self.attention.value_size());
        let merged_per_stage = (MERGED_PER_POSITION * self.stage_positions) as f32;
        let best = (run.stages.to_float() * merged_per_stage * gpu::reciprocal(results.to_float())).sqrt();
        best.round().min(run.stages.div_ceil(LEAST_STAGES))
    }

    /// The run that passes a test, or -1, and what the runs before it take.
    fn find(
        &self,
        frame: &Frame,
        splits_of: &dyn Fn(Run) -> Val,
        is_wanted: &dyn Fn(Val, Demand, Demand) -> Val,
    ) -> (Val, Demand) {
        let [found, found_earlier, earlier_rounds] = [u32::MAX, 0, 0].map(Var::new);
        self.each_run(frame, |index, run| {
            let demand = Demand::new(run.tiles, splits_of(run));
            let sums = gpu::prefix_sum(demand.0, self.searchers(), 1);
            let earlier = Demand(earlier_rounds.get() + sums.before);
            let wanted = is_wanted(index, earlier, demand);
            found.update(|found| wanted.select(index, found));
            found_earlier.update(|found| wanted.select(earlier.0, found));
            earlier_rounds.update(|rounds| rounds + sums.all);
        });
        (self.gather(found, Val::max), Demand(self.gather(found_earlier, |a, b| a | b)))
    }

    /// Combines what the searchers have found.
    fn gather(&self, found: Var, combine: fn(Val, Val) -> Val) -> Val {
        match self.searchers() {
            1 => found.get(),
            threads => gpu::uniform(gpu::reduce(found.get(), threads, combine)),
        }
    }

    /// Deals the runs to the threads of each subgroup. Those past the last have no tiles.
    fn each_run(&self, frame: &Frame, body: impl FnOnce(Val, Run)) {
        if self.searchers() == 1 {
            return body(int(0), self.run(frame, int(0)));
        }
        let count = match self.on_outputs() {
            true => frame.row_count(Rows::Outputs),
            false => frame.step_word(StepLayout::SPAN_COUNT, 0),
        };
        repeat_range(0, count, self.searchers(), |first| {
            let index = first + gpu::thread() % self.searchers();
            let run = self.run(frame, index.min(count - 1));
            body(index, Run { tiles: index.lt(count).select(run.tiles, 0), ..run });
        });
    }

    fn run(&self, frame: &Frame, index: Val) -> Run {
        let tile =
            if self.on_outputs() { Tile::of_output(frame, index) } else { Tile::of_span(frame, index) };
        let end = frame.step_word(frame.step.positions, tile.first_token) + tile.tokens;
        let end = self.attention.gather.map_or(end, |gather| gather.rows(end - 1));
        let stages = end.min(self.most_positions()).div_ceil(self.stage_positions).min(MOST_STAGES);
        Run { tile, tiles: tile.tokens.div_ceil(self.tile_tokens), stages }
    }

    /// The rows of the grid before the extra ones.
    fn first_rows(&self, frame: &Frame) -> Val {
        let tiles = frame.row_count(self.attention.task.rows()).div_ceil(self.tile_tokens);
        if self.tile_tokens == 1 || self.most_runs() == 1 {
            return tiles;
        }
        tiles + frame.step_word(StepLayout::SPAN_COUNT, 0) - 1
    }

    fn on_outputs(&self) -> bool {
        self.attention.task.rows() == Rows::Outputs
    }

    fn head_blocks(&self) -> u32 {
        self.attention.head_blocks(self.heads)
    }

    fn most_runs(&self) -> u32 {
        let rows = self.attention.max_tokens();
        if self.on_outputs() { rows } else { rows.min(self.attention.context.limits.sequences) }
    }

    /// The threads that go through the runs together.
    fn searchers(&self) -> u32 {
        self.most_runs().next_power_of_two().min(32)
    }

    fn most_tiles(&self) -> u32 {
        self.attention.max_tokens().div_ceil(self.tile_tokens) + self.most_runs() - 1
    }

    /// The most positions that a tile sees.
    fn most_positions(&self) -> u32 {
        self.attention.most_positions(PAGE_POSITIONS + self.tile_tokens)
    }

    /// The most rows of the grid that belong to tiles with several splits.
    fn most_split_rows(&self) -> u32 {
        let waves = match self.bound {
            Bound::Memory { resident, .. } => resident,
            Bound::Arithmetic => MOST_WAVES,
        };
        waves * self.processors / self.head_blocks()
    }

    fn most_splits(&self) -> u32 {
        match self.most_positions().div_ceil(self.stage_positions) {
            stages if stages <= UNSPLIT_STAGES => 1,
            stages => stages.div_ceil(LEAST_STAGES).min(self.most_split_rows()).clamp(1, MOST_SPLITS),
        }
    }
}

impl Demand {
    fn new(tiles: Val, splits: Val) -> Self {
        let parts = splits.gt(1).select(tiles * splits, 0);
        Self((parts << 16) + tiles * (splits - 1))
    }

    fn extra_rows(self) -> Val {
        self.0 & 0xffff
    }

    /// For each block across, the partial results that are published.
    fn parts(self) -> Val {
        self.0 >> 16
    }
}
