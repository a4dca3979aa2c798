//! Flash attention over a paged KV cache: an online softmax keeps the scores out of memory.

mod gather;
mod on_cpu;
mod partial;
mod results;
mod schedule;
mod softmax;
mod staging;
mod with_mma;
mod with_wgmma;
mod with_wmma;
mod without_mma;

use std::f32::consts::LOG2_E;

use sinter_ir::{Cache, CacheFormat, Op, Rows, Sight, ValueId, paired_operands};
use sinter_plan::{Grid, PAGE_POSITIONS};

use crate::frame::{Frame, span_grid};
use crate::lang::*;
use crate::row::{Area, Chain};
use crate::storage::CacheRows;
use crate::task::largest_divisor;
use crate::{Context, Generated, Target, Task, Unsupported};
use gather::{Gather, List};

/// Stands for minus infinity in a running maximum, whose differences must stay numbers.
const NO_SCORE: f32 = -1e38;
/// What the system and the epilogue take of a block's local memory, on tensor cores.
const SPARE_LOCAL_BYTES: u32 = 1024;

pub(crate) struct Attention<'a> {
    task: &'a Task,
    context: &'a Context,
    /// Queries and keys. Their heads are treated as one, joined in this order.
    parts: Vec<(ValueId, ValueId)>,
    values: ValueId,
    /// Turns a dot product into an exponent of two.
    scale: f32,
    /// The bound on those exponents.
    cap: Option<f32>,
    sinks: Option<ValueId>,
    sight: Sight,
    gather: Option<Gather>,
    kv_heads: u32,
    /// Query heads for each head of the KV caches.
    group: u32,
    epilogue: Chain<'a>,
}

/// The queries of one block: some heads that share a KV head, for consecutive tokens of one
/// sequence. Its *rows* run over the heads first. Its positions count from `start`, the first page
/// that it sees, so that a kernel's loop always begins at zero.
struct Queries {
    first_token: Val,
    tokens: Val,
    first_position: Val,
    start: Val,
    /// Where the positions that its tokens see end, unless each sees up to its own.
    end: Option<Val>,
    /// A token sees fewer than this many positions from its own on.
    ahead: Option<u32>,
    /// With [`Sight::Image`], whether its tokens are text. Each then sees up to its own, whatever the end.
    is_text: Option<Val>,
    span: Val,
    /// Any of the span's tokens.
    token: Val,
    /// In sparse attention, its positions are indexes in this.
    list: Option<List>,
    values: Cache,
    kv_head: Val,
    first_head: Val,
    heads: u32,
}

/// Consecutive tokens of one span.
#[derive(Clone, Copy)]
struct Tile {
    span: Val,
    /// The first token's row in the activations, and its place in the step.
    first_row: Val,
    first_token: Val,
    tokens: Val,
}

impl<'a> Attention<'a> {
    pub fn new(task: &'a Task, context: &'a Context) -> Result<Self, Unsupported> {
        let refuse = |reason: &str| Err(Unsupported(reason.to_owned()));
        let (rowwise, core): (Vec<_>, Vec<_>) =
            task.operations.iter().partition(|operation| operation.op.is_rowwise());
        let [scores, softmax, mix] = core[..] else {
            return refuse("attention is one each of scores, softmax and mix");
        };
        let (&Op::Scores { scale, cap, sight }, Op::Softmax, Op::Mix) = (&scores.op, &softmax.op, &mix.op)
        else {
            return refuse("attention is one each of scores, softmax and mix");
        };
        if scores.inputs.iter().chain(&mix.inputs[1..]).any(|&input| task.producer(input).is_some()) {
            return refuse("attention has no prologue");
        }
        let (pairs, reach) =
            scores.inputs.split_at(paired_operands(scores.inputs.iter().map(|&input| task.ty(input))));
        if *reach != mix.inputs[2..] {
            return refuse("the scores and the mix see different rows");
        }
        let parts: Vec<_> = pairs.chunks(2).map(|pair| (pair[0], pair[1])).collect();
        let values = task.cache(mix.inputs[1]);
        for cache in parts.iter().map(|&(_, keys)| task.cache(keys)).chain([values]) {
            if cache.heads != values.heads || !cache.head_size.is_multiple_of(16) {
                return refuse(
                    "attention's KV caches must have the same number of heads, each a multiple of 16 wide",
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
        let (kv_heads, group) = (values.heads, task.width(mix.result) / values.head_size / values.heads);
        let (scale, cap, sinks) =
            (scale * LOG2_E, cap.map(|cap| cap * LOG2_E), softmax.inputs.get(1).copied());
        Ok(Self {
            task,
            context,
            parts,
            values: mix.inputs[1],
            scale,
            cap,
            sinks,
            sight,
            gather: Gather::new(task, reach, values),
            kv_heads,
            group,
            epilogue,
        })
    }

    pub fn generate(&self) -> Result<Generated, Unsupported> {
        match self.context.target {
            Target::Cpu(cpu) => Ok(on_cpu::generate(self, cpu)),
            Target::Gpu(gpu) if gpu.has_mma() => {
                match with_wgmma::Shape::choose(self, gpu).filter(|_| self.gather.is_none()) {
                    Some(shape) => Ok(with_wgmma::generate(self, gpu, shape)),
                    // The widest heads leave no room for a tile in a small shared memory.
                    None => with_mma::generate(self, gpu).or_else(|_| without_mma::generate(self, gpu)),
                }
            }
            Target::Gpu(gpu) if with_wmma::suits(self, gpu) => Ok(with_wmma::generate(self, gpu)),
            Target::Gpu(gpu) => without_mma::generate(self, gpu),
        }
    }

    fn max_tokens(&self) -> u32 {
        self.context.max_rows(self.task.rows())
    }

    /// The most positions that a block goes through, which in a window may take `slack` more than a token sees.
    fn most_positions(&self, slack: u32) -> u32 {
        let context = self.context.limits.context;
        if let Some(gather) = self.gather {
            return gather.most_rows(context);
        }
        let Some(window) = self.task.cache(self.values).window else { return context };
        let ahead = match self.sight {
            Sight::Span | Sight::Image => self.max_tokens(),
            Sight::Around => window,
            Sight::Causal | Sight::Settled => 0,
        };
        context.min(window.saturating_add(ahead).saturating_add(slack))
    }

    /// Whether each token gets blocks of its own: there are `few` at most, they are not consecutive, or
    /// each has rows of its own.
    fn decodes(&self, few: u32) -> bool {
        self.max_tokens() <= few || self.task.rows() == Rows::Outputs || self.gather.is_some()
    }

    fn is_quantized(&self, cache: ValueId) -> bool {
        self.task.cache(cache).format != CacheFormat::F16
    }

    fn dequantizes(&self) -> bool {
        self.caches().any(|cache| self.is_quantized(cache))
    }

    /// The KV caches that it reads, each once.
    fn caches(&self) -> impl Iterator<Item = ValueId> + '_ {
        let keys = self.parts.iter().map(|&(_, keys)| keys);
        keys.clone().chain(Some(self.values).filter(|values| !keys.clone().any(|keys| keys == *values)))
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
        largest_divisor(self.group, limit)
    }

    /// The blocks that cover a token, with so many heads each.
    fn head_blocks(&self, heads: u32) -> u32 {
        self.kv_heads * self.group / heads
    }

    /// Across, a block for every `heads` heads, `copies` times; down, one for every `tokens` tokens
    /// of each span.
    fn grid(&self, heads: u32, copies: u32, tokens: u32) -> Grid {
        span_grid(self.head_blocks(heads) * copies, self.task.rows(), tokens)
    }

    /// Runs `body` on the queries of a place in [`Self::grid`], unless it is past the last span.
    fn with_queries(
        &self,
        frame: &Frame,
        (across, down): (Val, Val),
        (heads, tile): (u32, u32),
        body: impl FnOnce(&Queries),
    ) {
        self.with_tile(frame, down, tile, |tile| body(&self.queries(frame, tile, across, heads)));
    }

    /// Runs `body` on the tokens of a row of [`Self::grid`], unless it has none.
    fn with_tile(&self, frame: &Frame, down: Val, most_tokens: u32, body: impl FnOnce(Tile)) {
        if self.task.rows() == Rows::Outputs {
            return body(Tile::of_output(frame, down));
        }
        frame.with_span_tile(down, most_tokens, |span, first_token, tokens| {
            body(Tile { span, first_row: first_token, first_token, tokens })
        });
    }

    fn queries(&self, frame: &Frame, tile: Tile, across: Val, heads: u32) -> Queries {
        let own = || frame.step_word(frame.step.positions, tile.first_token);
        let ahead = self.task.cache(self.values).window.filter(|_| self.sight == Sight::Around);
        let is_text = (self.sight == Sight::Image)
            .then(|| frame.step_word(frame.step.ids, frame.span(tile.span).0).ge(0));
        let (position, end) = match self.sight {
            Sight::Image => {
                let end = |is_text: Val| is_text.select(own() + tile.tokens, frame.span_end(tile.span));
                (own(), is_text.map(end))
            }
            Sight::Causal => (self.gather.map_or_else(own, |gather| gather.rows(own()) - 1), None),
            Sight::Span | Sight::Around => {
                let end = frame.span_end(tile.span);
                (own(), Some(ahead.map_or(end, |ahead| end.min(own() + tile.tokens + (ahead - 1)))))
            }
            Sight::Settled => (frame.settled(tile.span), Some(frame.settled(tile.span))),
        };
        let (first_head, values) = (across * heads, self.task.cache(self.values));
        let start = values
            .window
            .map_or(int(0), |window| (position - (window - 1)).max(0) / PAGE_POSITIONS * PAGE_POSITIONS);
        Queries {
            first_token: tile.first_row,
            tokens: tile.tokens,
            first_position: position - start,
            start,
            end: end.map(|end| end - start),
            is_text,
            ahead,
            span: tile.span,
            token: tile.first_token,
            list: self.gather.map(|gather| gather.list(tile.span, tile.first_token, own())),
            values,
            kv_head: first_head / self.group,
            first_head,
            heads,
        }
    }

    /// Applies the cap to a scaled dot product.
    fn capped(&self, frame: &Frame, exponent: Val) -> Val {
        self.cap.map_or(exponent, |cap| frame.tanh(exponent * cap.recip()) * cap)
    }

    /// What a row's weights are divided by, given their sum and the exponent that they are relative to.
    fn denominator(&self, frame: &Frame, queries: &Queries, row: Val, (total, maximum): (Val, Val)) -> Val {
        self.sinks.map_or(total, |sinks| {
            let sink = frame.value(sinks).at(queries.head(row), 4).load_float();
            total + frame.exp2((sink * LOG2_E - maximum).min(100.0))
        })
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

impl Tile {
    fn of_span(frame: &Frame, span: Val) -> Self {
        let (first_token, tokens) = frame.span(span);
        Self { span, first_row: first_token, first_token, tokens }
    }

    fn of_output(frame: &Frame, output: Val) -> Self {
        let first_token = frame.step_word(frame.step.outputs, output);
        let span = frame.step_word(frame.step.token_spans, first_token);
        Self { span, first_row: output, first_token, tokens: int(1) }
    }

    /// Up to `most` tokens, after the first `skipped`.
    fn part(self, skipped: Val, most: u32) -> Self {
        let tokens = if most == 1 { int(1) } else { (self.tokens - skipped).min(most) };
        Self { first_row: self.first_row + skipped, first_token: self.first_token + skipped, tokens, ..self }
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
        self.end.unwrap_or_else(|| self.first_position + self.tokens)
    }

    /// Whether a row sees the position that lies this far before its own.
    fn sees(&self, row: Val, distance: Val) -> Val {
        let is_reached = distance.ge(self.end.map_or(int(0), |end| self.position(row) + 1 - end));
        let is_reached = self.is_text.map_or(is_reached, |is_text| {
            distance.ge(is_text.select(0, self.position(row) + 1 - self.positions()))
        });
        let is_reached = self.ahead.map_or(is_reached, |ahead| is_reached & (distance + ahead).gt(0));
        self.values.window.map_or(is_reached, |window| is_reached & distance.lt(window))
    }

    /// Whether any of `count` positions from `first` is hidden from any row.
    fn hides_any(&self, first: Val, count: u32) -> Val {
        let last = first + (count - 1);
        let seen_by_all = self.end.map_or(self.first_position, |end| end - 1);
        let ahead = last
            .gt(self.is_text.map_or(seen_by_all, |is_text| is_text.select(self.first_position, seen_by_all)));
        let ahead = self.ahead.map_or(ahead, |reach| ahead | (last - self.first_position).ge(reach));
        self.values
            .window
            .map_or(ahead, |window| ahead | (self.first_position + self.tokens - first).gt(window))
    }

    /// The page that holds a position. A list has no pages.
    fn page(&self, frame: &Frame, position: Val) -> Val {
        if self.list.is_some() {
            return int(0);
        }
        frame.page(self.values, (self.span, self.token), self.start + position)
    }

    fn cache_rows(&self, frame: &Frame, cache: ValueId, page: Val) -> CacheRows {
        CacheRows::new(frame.value(cache), frame.task.cache(cache), page, self.kv_head)
    }

    /// Gives the function from an offset to the row of a cache that lies so far after position `first`, within
    /// its page. In a list, the last row stands in for those past it.
    fn rows_from<'a>(
        &'a self,
        frame: &'a Frame,
        cache: ValueId,
        first: Val,
    ) -> Box<dyn Fn(Val) -> CacheRows + 'a> {
        if let Some(list) = self.list {
            let last = self.positions() - 1;
            return Box::new(move |offset| list.row(frame, cache, self.kv_head, (first + offset).min(last)));
        }
        let rows = self.cache_rows(frame, cache, self.page(frame, first)).skip(first % PAGE_POSITIONS);
        Box::new(move |offset| rows.skip(offset))
    }

    /// A row's head in one part's queries.
    fn head_of(&self, frame: &Frame, queries: ValueId, head_size: u32, row: Val) -> Ptr {
        frame.row(queries, self.token(row)).at(self.head(row), 4 * head_size)
    }
}
