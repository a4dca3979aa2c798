//! What every generator needs while it traces a kernel: arguments, step inputs and threads.

use std::cell::RefCell;
use std::collections::HashMap;

use sinter_ir::{Cache, Rows, ValueId};
use sinter_plan::{Grid, PAGE_POSITIONS, Retention, StepLayout};

use crate::lang::ir::GpuOp;
use crate::lang::*;
use crate::storage::row_bytes;
use crate::task::row_count;
use crate::{Argument, Context, Generated, Target, Task};

/// With more rows than this, even row-wise kernels fill a GPU for a while.
const BRIEF_ROWS: u32 = 128;

pub(crate) struct Frame<'a> {
    pub task: &'a Task,
    pub context: &'a Context,
    pub step: StepLayout,
    /// Threads in a block.
    pub threads: u32,
    arguments: RefCell<Vec<Argument>>,
    locals: RefCell<HashMap<ValueId, Ptr>>,
}

impl<'a> Frame<'a> {
    #[track_caller]
    pub fn trace(
        name: &str,
        (task, context): (&'a Task, &'a Context),
        threads: u32,
        grid: Grid,
        body: impl FnOnce(&Frame<'a>),
    ) -> Generated {
        let step = context.step_layout();
        let frame =
            Self { task, context, step, threads, arguments: RefCell::default(), locals: RefCell::default() };
        let kernel = legalize(trace(name, threads, || body(&frame)), &context.target);
        Generated { kernel, grid, arguments: frame.arguments.into_inner() }
    }

    /// A block calls this before it touches anything but weights and the step's inputs.
    ///
    /// The next launch may start from then on. Any sooner, and launches further ahead would crowd
    /// the processors unevenly.
    pub fn await_inputs(&self) {
        if self.context.target.has_early_launch() {
            gpu::signal(GpuOp::AwaitPrevious);
            gpu::signal(GpuOp::LaunchDependents);
        }
    }

    /// As [`Self::await_inputs`], for a launch that is over sooner than the next one could start.
    /// That one starts before the wait, and asks for its weights meanwhile.
    pub fn await_inputs_briefly(&self) {
        if self.context.max_rows(self.task.rows()) > BRIEF_ROWS {
            return self.await_inputs();
        }
        if self.context.target.has_early_launch() {
            gpu::signal(GpuOp::LaunchDependents);
            gpu::signal(GpuOp::AwaitPrevious);
        }
    }

    pub fn is_gpu(&self) -> bool {
        self.context.target.is_gpu()
    }

    /// The columns that a thread handles at once.
    pub fn lanes(&self) -> u32 {
        match self.context.target {
            Target::Cpu(cpu) => cpu.lanes,
            Target::Gpu(_) => 4,
        }
    }

    pub fn thread(&self) -> Val {
        if self.is_gpu() { gpu::thread() } else { int(0) }
    }

    pub fn barrier(&self) {
        if self.is_gpu() {
            gpu::barrier();
        }
    }

    /// Deals `0..count` to the block's threads.
    pub fn share(&self, count: impl Operand, item: impl FnOnce(Val)) {
        repeat_range(self.thread(), count, self.threads, item);
    }

    pub fn exp2(&self, x: Val) -> Val {
        match self.context.target {
            Target::Gpu(gpu) if gpu.exponentials => each_lane(x, gpu::exp2),
            _ => math::exp2(x),
        }
    }

    pub fn reciprocal(&self, x: Val) -> Val {
        if self.is_gpu() { each_lane(x, gpu::reciprocal) } else { float(1.0) / x }
    }

    pub fn sigmoid(&self, x: Val) -> Val {
        self.reciprocal(self.exp2(x * -std::f32::consts::LOG2_E) + 1.0)
    }

    pub fn tanh(&self, x: Val) -> Val {
        self.sigmoid(x * 2.0).mul_add(2.0, -1.0)
    }

    /// ln(1 + t) is twice the inverse hyperbolic tangent of t / (2 + t).
    pub fn softplus(&self, x: Val) -> Val {
        let small = self.exp2(x.abs() * -std::f32::consts::LOG2_E);
        math::small_atanh(small * self.reciprocal(small + 2.0)).mul_add(2.0, x.max(0.0))
    }

    pub fn argument(&self, wanted: Argument) -> Ptr {
        let mut arguments = self.arguments.borrow_mut();
        let index = arguments.iter().position(|&known| known == wanted).unwrap_or_else(|| {
            arguments.push(wanted);
            arguments.len() - 1
        });
        argument(index as u32)
    }

    pub fn value(&self, value: ValueId) -> Ptr {
        self.argument(Argument::Value(value))
    }

    /// Gives an activation of one row a place in local memory.
    pub fn keep_local(&self, value: ValueId) {
        self.locals.borrow_mut().insert(value, local(row_bytes(self.task.activation(value))));
    }

    pub fn row(&self, activation: ValueId, row: Val) -> Ptr {
        let kept = self.locals.borrow().get(&activation).copied();
        kept.unwrap_or_else(|| self.value(activation).at(row, row_bytes(self.task.activation(activation))))
    }

    /// An entry of one of the [`StepLayout`]'s arrays.
    pub fn step_word(&self, array: u32, index: impl Operand) -> Val {
        self.argument(Argument::Step).plus(4 * array).at(index, 4).load_int()
    }

    pub fn row_count(&self, rows: Rows) -> Val {
        match rows {
            _ if self.context.max_rows(rows) == 1 => int(1),
            Rows::Tokens => self.step_word(StepLayout::TOKEN_COUNT, 0),
            Rows::Outputs => self.step_word(StepLayout::OUTPUT_COUNT, 0),
        }
    }

    /// The state slot of a token's sequence.
    pub fn state_slot(&self, token: Val) -> Val {
        if self.context.limits.sequences == 1 { int(0) } else { self.step_word(self.step.seats, token) }
    }

    /// The page that holds a position of a token's sequence, if the KV cache is a ring.
    pub fn ring_page(&self, cache: Cache, token: Val, position: impl FnOnce() -> Val) -> Option<Val> {
        let Retention::Ring { pages, .. } = Retention::of_rows(cache.window, self.context.limits) else {
            return None;
        };
        Some(self.state_slot(token) * pages + position() / PAGE_POSITIONS % pages)
    }

    /// The page that holds a position of a span's sequence, given any token of that span.
    pub fn page(&self, cache: Cache, (span, token): (Val, Val), position: Val) -> Val {
        if cache.packed {
            return self.span(span).0 + position / PAGE_POSITIONS * PAGE_POSITIONS;
        }
        self.ring_page(cache, token, || position).unwrap_or_else(|| self.pool_page(span, position))
    }

    fn pool_page(&self, span: Val, position: Val) -> Val {
        self.step_word(self.step.page_tables, span * self.step.pages_per_sequence + position / PAGE_POSITIONS)
    }

    /// A position's *KV index*: its page times [`PAGE_POSITIONS`], plus its place there.
    pub fn kv_index(&self, cache: Cache, span_and_token: (Val, Val), position: Val) -> Val {
        self.page(cache, span_and_token, position) * PAGE_POSITIONS + position % PAGE_POSITIONS
    }

    /// The same in every cache that is no ring.
    pub fn paged_index(&self, span: Val, position: Val) -> Val {
        self.pool_page(span, position) * PAGE_POSITIONS + position % PAGE_POSITIONS
    }

    fn has_one_span(&self) -> bool {
        self.context.limits.sequences == 1 || self.context.max_tokens == 1
    }

    /// The first token and the token count of a span.
    pub fn span(&self, index: Val) -> (Val, Val) {
        if self.has_one_span() {
            return (int(0), self.row_count(Rows::Tokens));
        }
        (self.step_word(self.step.spans, index * 2), self.step_word(self.step.spans + 1, index * 2))
    }

    /// The position after a span's last token.
    pub fn span_end(&self, index: Val) -> Val {
        let (first_token, tokens) = self.span(index);
        self.step_word(self.step.positions, first_token) + tokens
    }

    /// How many positions before the [end of a span](Self::span_end) are drafts.
    pub fn drafts(&self, span: Val) -> Val {
        self.step.drafts.map_or(int(0), |drafts| self.step_word(drafts, span))
    }

    /// The positions of a span's sequence that are no drafts.
    pub fn settled(&self, span: Val) -> Val {
        self.span_end(span) - self.drafts(span)
    }

    /// With each span cut into tiles of up to `tile` tokens, runs `body` on the span, the first
    /// token and the token count of tile `index`, if there is one. Indexes are the rows of a [`span_grid`].
    ///
    /// Finding a tile takes no search. The first indexes are the spans' first tiles. Each of the
    /// others stands for a token at a multiple of `tile`, and has the next tile that starts from there.
    pub fn with_span_tile(&self, index: Val, tile: u32, body: impl FnOnce(Val, Val, Val)) {
        if self.has_one_span() {
            let tokens =
                if tile == 1 { int(1) } else { (self.row_count(Rows::Tokens) - index * tile).min(tile) };
            return body(int(0), index * tile, tokens);
        }
        if tile == 1 {
            return body(self.step_word(self.step.token_spans, index), index, int(1));
        }
        let spans = self.step_word(StepLayout::SPAN_COUNT, 0);
        let (is_first, token) = (index.lt(spans), (index + 1 - spans).max(0) * tile);
        let span = is_first.select(index, self.step_word(self.step.token_spans, token));
        let (first, length) = self.span(span);
        let skipped = is_first.select(0, (token - first).div_ceil(tile) * tile);
        when((is_first | skipped.gt(0)) & skipped.lt(length), || {
            body(span, first + skipped, (length - skipped).min(tile))
        });
    }

    /// Counts this block among `expected` that share a counter, and tells its threads whether it is
    /// the last. That one sees the others' writes through coherent loads.
    pub fn arrives_last(&self, counters: u32, index: Val, expected: Val) -> Val {
        // A CPU's counters have a cache line each.
        let stride = if self.is_gpu() { 4 } else { 64 };
        let counters = self.argument(Argument::Counters { bytes: u64::from(stride * counters) });
        let (counter, arrived) = (counters.at(index, stride), local(4));
        self.barrier();
        when(self.thread().equals(0), || {
            let count =
                if self.is_gpu() { gpu::atomic_add(counter, int(1)) } else { counter.atomic_add(1) } + 1;
            arrived.store(I32, count);
            when(count.equals(expected), || counter.store(I32, 0));
        });
        self.barrier();
        arrived.load_int().equals(expected)
    }
}

/// A row of `across` blocks for every `tile` rows of each span.
pub(crate) fn span_grid(across: u32, rows: Rows, tile: u32) -> Grid {
    Grid { per_span: u32::from(tile > 1), ..Grid::tiled(across, row_count(rows), tile) }
}

fn each_lane(x: Val, function: fn(Val) -> Val) -> Val {
    if x.lanes() == 1 {
        return function(x);
    }
    vector_from_fn(x.lanes(), |lane| function(x.lane(lane)))
}
