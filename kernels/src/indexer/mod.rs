//! The indexer of sparse attention (a *lightning indexer*), which rates every row that a token sees, and the
//! top-k that follows it.
//!
//! A block takes a tile of one span's tokens, which share one read of the keys, and a *split* of the rows.
//! No number depends on that division.

mod on_cpu;
mod top_k;
mod with_mma;
mod without_mma;

use sinter_ir::{Cache, CacheFormat, Operation, Rows};
pub(crate) use top_k::top_k;

use crate::frame::{Frame, span_grid};
use crate::lang::*;
use crate::storage::{CacheRows, relevance_row_bytes};
use crate::{Context, Generated, Target, Task, Unsupported};

#[derive(Clone, Copy)]
struct Indexer<'a> {
    task: &'a Task,
    context: &'a Context,
    operation: &'a Operation,
    keys: Cache,
    heads: u32,
}

/// A block's tokens.
#[derive(Clone, Copy)]
struct Tile<'a> {
    indexer: Indexer<'a>,
    frame: &'a Frame<'a>,
    span: Val,
    first_token: Val,
    tokens: Val,
    /// The rows that the last token sees. The others get as many numbers, of which the later ones mean nothing.
    rows: Val,
}

pub(crate) fn relevance(
    task: &Task,
    context: &Context,
    operation: &Operation,
) -> Result<Generated, Unsupported> {
    let keys = task.cache(operation.inputs[1]);
    if keys.format != CacheFormat::F16 || !keys.head_size.is_multiple_of(16) {
        return Err(Unsupported("an indexer's keys must be half floats, and a multiple of 16 wide".into()));
    }
    let indexer =
        Indexer { task, context, operation, keys, heads: task.width(operation.inputs[0]) / keys.head_size };
    Ok(match context.target {
        Target::Cpu(cpu) => on_cpu::generate(indexer, cpu),
        Target::Gpu(gpu) => {
            with_mma::generate(indexer, gpu).unwrap_or_else(|| without_mma::generate(indexer, gpu))
        }
    })
}

impl<'a> Indexer<'a> {
    /// The splits that give about `blocks` blocks in a full step. Each has at least `least_rows` rows.
    fn splits(self, tile_tokens: u32, blocks: u32, least_rows: u32) -> u32 {
        let tiles = self.context.max_rows(Rows::Tokens).div_ceil(tile_tokens);
        let most_rows = self.context.limits.context / self.keys.stride;
        (blocks / tiles).max(4).min(most_rows.div_ceil(least_rows)).max(1)
    }

    /// Across the grid are the splits.
    #[track_caller]
    fn trace(self, threads: u32, splits: u32, tile_tokens: u32, body: impl FnOnce(Tile)) -> Generated {
        let grid = span_grid(splits, Rows::Tokens, tile_tokens);
        Frame::trace("indexer", (self.task, self.context), threads, grid, |frame| {
            frame.await_inputs();
            frame.with_span_tile(block_y(), tile_tokens, |span, first_token, tokens| {
                let rows = (frame.step_word(frame.step.positions, first_token) + tokens) / self.keys.stride;
                body(Tile { indexer: self, frame, span, first_token, tokens, rows });
            });
        })
    }
}

/// Tokens count from the tile's first.
impl Tile<'_> {
    /// The last row stands in for those past it.
    fn key(&self, row: Val) -> CacheRows {
        let Indexer { keys, operation, .. } = self.indexer;
        let end = row.min(self.rows - 1) * keys.stride + (keys.stride - 1);
        let index = self.frame.kv_index(keys, (self.span, self.first_token), end);
        CacheRows::at_index(self.frame.value(operation.inputs[1]), keys, index, int(0))
    }

    fn query(&self, token: Val, head: Val) -> Ptr {
        let Indexer { keys, operation, .. } = self.indexer;
        self.frame.row(operation.inputs[0], self.first_token + token).at(head, 4 * keys.head_size)
    }

    fn weight(&self, token: Val, head: Val) -> Val {
        let weights = self.indexer.operation.inputs.get(2);
        weights
            .map_or(float(1.0), |&row| self.frame.row(row, self.first_token + token).at(head, 4).load_float())
    }

    /// Adds some heads' weighted parts to the relevances of some rows. `dots` has those rows for each head.
    fn add_heads(&self, token: Val, first_head: Val, dots: &[Vec<Var>], totals: &[Var]) {
        for (head, dots) in (0u32..).zip(dots) {
            let weight = self.weight(token, first_head + head);
            for (total, dot) in totals.iter().zip(dots) {
                total.update(|total| dot.get().max(0.0).mul_add(weight, total));
            }
        }
    }

    fn result(&self, token: Val, row: Val) -> Ptr {
        let Indexer { keys, operation, context, .. } = self.indexer;
        let stride = relevance_row_bytes(keys.stride, context);
        self.frame.value(operation.result).at_far(self.first_token + token, stride).at(row, 4)
    }
}
