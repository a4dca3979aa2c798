//! Attention over a paged cache, tiled with an online softmax so that scores never reach memory.

mod on_cpu;
mod on_gpu;
mod results;
mod without_tiles;

use sinter_ir::{Cache, Op, Rows, ValueId};
use sinter_plan::{Grid, PAGE_POSITIONS, RowCount, StepLayout};

use crate::frame::Frame;
use crate::lang::*;
use crate::row::{Area, Chain};
use crate::storage::CacheRows;
use crate::{Context, Generated, Target, Task, Unsupported};

/// Stands for minus infinity in a running maximum, whose differences must stay numbers.
const NO_SCORE: f32 = -1e38;

pub(crate) struct Attention<'a> {
    task: &'a Task,
    context: &'a Context,
    /// Queries and keys. Their heads are treated as one, joined in this order.
    parts: Vec<(ValueId, ValueId)>,
    values: ValueId,
    /// Turns a product into an exponent of two.
    scale: f32,
    cache_heads: u32,
    /// Query heads for each head of the caches.
    group: u32,
    epilogue: Chain<'a>,
}

/// The queries of one block: some heads that share a cache head, for consecutive tokens of one
/// sequence. Its *rows* run over the heads first.
struct Queries {
    first_token: Val,
    tokens: Val,
    first_position: Val,
    span: Val,
    cache_head: Val,
    first_head: Val,
    heads: u32,
}

impl<'a> Attention<'a> {
    pub fn new(task: &'a Task, context: &'a Context) -> Result<Self, Unsupported> {
        let refuse = |reason: &str| Err(Unsupported(reason.to_owned()));
        let (rowwise, core): (Vec<_>, Vec<_>) =
            task.operations.iter().partition(|operation| operation.op.is_rowwise());
        let [scores, softmax, mix] = core[..] else {
            return refuse("attention is one each of scores, softmax and mix");
        };
        let (Op::Scores { scale }, Op::Softmax, Op::Mix) = (&scores.op, &softmax.op, &mix.op) else {
            return refuse("attention is one each of scores, softmax and mix");
        };
        if scores.inputs.iter().chain(&mix.inputs[1..]).any(|&input| task.producer(input).is_some()) {
            return refuse("attention has no prologue");
        }
        let parts: Vec<_> = scores.inputs.chunks(2).map(|pair| (pair[0], pair[1])).collect();
        let values = task.cache(mix.inputs[1]);
        for cache in parts.iter().map(|&(_, keys)| task.cache(keys)).chain([values]) {
            if cache.heads != values.heads || !cache.head_size.is_multiple_of(16) {
                return refuse(
                    "attention's caches must have the same number of heads, each a multiple of 16 wide",
                );
            }
        }
        let Ok([epilogue]) =
            <[Chain; 1]>::try_from(Chain::find(task, &rowwise, &[mix.result], &task.outputs)?)
        else {
            return refuse("an operation does not depend on the attention");
        };
        if !values.head_size.is_multiple_of(epilogue.granule) {
            return refuse("the epilogue needs more than one head at once");
        }
        let (cache_heads, group) = (values.heads, task.width(mix.result) / values.head_size / values.heads);
        let scale = scale * std::f32::consts::LOG2_E;
        Ok(Self { task, context, parts, values: mix.inputs[1], scale, cache_heads, group, epilogue })
    }

    pub fn generate(&self) -> Result<Generated, Unsupported> {
        match self.context.target {
            Target::Cpu(cpu) => Ok(on_cpu::generate(self, cpu)),
            Target::Gpu(gpu) if gpu.matrix_tiles => on_gpu::generate(self, gpu),
            Target::Gpu(gpu) => without_tiles::generate(self, gpu),
        }
    }

    fn key_size(&self) -> u32 {
        self.key_parts().map(|(_, _, cache, _)| cache.head_size).sum()
    }

    fn value_size(&self) -> u32 {
        self.task.cache(self.values).head_size
    }

    /// Each part's queries, keys and their type, and its first column in the joined head.
    fn key_parts(&self) -> impl Iterator<Item = (ValueId, ValueId, Cache, u32)> + '_ {
        self.parts.iter().scan(0, |column, &(queries, keys)| {
            let cache = self.task.cache(keys);
            *column += cache.head_size;
            Some((queries, keys, cache, *column - cache.head_size))
        })
    }

    /// The most heads of a group, up to a limit, that divide it evenly.
    fn heads_per_block(&self, limit: u32) -> u32 {
        (1..=limit.min(self.group)).rfind(|&heads| self.group.is_multiple_of(heads)).unwrap_or(1)
    }

    /// Across, a block for every `heads` heads, `copies` times; down, one for every `tokens` tokens
    /// of each span.
    fn grid(&self, heads: u32, copies: u32, tokens: u32) -> Grid {
        let grid = Grid::tiled(self.cache_heads * self.group / heads * copies, RowCount::Tokens, tokens);
        Grid { per_span: u32::from(tokens > 1), ..grid }
    }

    /// Runs `body` on the queries of a place in [`Self::grid`], unless it is past the last span.
    fn with_queries(
        &self,
        frame: &Frame,
        (across, down): (Val, Val),
        (heads, tile): (u32, u32),
        body: impl FnOnce(&Queries),
    ) {
        let step = frame.step;
        let run = |span: Val, first_token: Val, tokens: Val| {
            let (first_position, first_head) = (frame.step_word(step.positions, first_token), across * heads);
            body(&Queries {
                first_token,
                tokens,
                first_position,
                span,
                cache_head: first_head / self.group,
                first_head,
                heads,
            });
        };
        if self.context.limits.sequences == 1 || self.context.max_tokens == 1 {
            let tokens =
                if tile == 1 { int(1) } else { (frame.row_count(Rows::Tokens) - down * tile).min(tile) };
            return run(int(0), down * tile, tokens);
        }
        if tile == 1 {
            return run(frame.step_word(step.token_spans, down), down, int(1));
        }
        let (spans, span, skipped) =
            (frame.step_word(StepLayout::SPAN_COUNT, 0), Var::new(0), Var::new(down * tile));
        let length = || frame.step_word(step.spans + 1, span.get().min(spans - 1) * 2);
        repeat_while(
            || span.get().lt(spans) & skipped.get().ge(length()),
            || {
                skipped.set(skipped.get() - length().div_ceil(tile) * tile);
                span.set(span.get() + 1);
            },
        );
        when(span.get().lt(spans), || {
            let first = frame.step_word(step.spans, span.get() * 2) + skipped.get();
            run(span.get(), first, (length() - skipped.get()).min(tile));
        });
    }

    /// Runs the epilogue. `result` reads a vector, given the row and the column in its head.
    fn finish(&self, frame: &Frame, queries: &Queries, result: &dyn Fn(Val, Val) -> Val) {
        let columns = self.value_size();
        let place = |row: Val| (queries.token(row), queries.head(row) * columns);
        let anchor = |_, row, column| result(row, column);
        self.epilogue
            .run(frame, &Area { rows: Some(queries.rows()), columns, place: &place, anchor: Some(&anchor) });
    }
}

impl Queries {
    fn rows(&self) -> Val {
        self.tokens * self.heads
    }

    /// A row's token, counted from the first. Rows past the end belong to the last.
    fn offset(&self, row: Val) -> Val {
        if self.tokens.constant() == Some(1) { int(0) } else { (row / self.heads).min(self.tokens - 1) }
    }

    fn token(&self, row: Val) -> Val {
        self.first_token + self.offset(row)
    }

    fn position(&self, row: Val) -> Val {
        self.first_position + self.offset(row)
    }

    fn head(&self, row: Val) -> Val {
        self.first_head + row % self.heads
    }

    /// The positions that the last token sees.
    fn positions(&self) -> Val {
        self.first_position + self.tokens
    }

    /// The page that holds a position.
    fn page(&self, frame: &Frame, position: Val) -> Val {
        frame.step_word(
            frame.step.page_tables,
            self.span * frame.step.pages_per_sequence + position / PAGE_POSITIONS,
        )
    }

    fn cache_rows(&self, frame: &Frame, cache: ValueId, page: Val) -> CacheRows {
        CacheRows::new(frame.value(cache), frame.task.cache(cache), page, self.cache_head)
    }

    /// A row's head in one part's queries.
    fn head_of(&self, frame: &Frame, queries: ValueId, head_size: u32, row: Val) -> Ptr {
        frame.row(queries, self.token(row)).at(self.head(row), 4 * head_size)
    }
}
