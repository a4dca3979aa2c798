//! The gated delta rule and its relatives in their chunked form, on tensor cores.
//!
//! Take a *chunk* of 16 tokens, with rows of queries `Q`, keys `K` and values `V`, strengths `b`,
//! and the state `S` before it. Let `d(i, j)` be the decay from after token `j` to after token `i`,
//! where `j` may be the start. The corrections `U` of all its tokens then follow at once:
//!
//! ```text
//! A = b(i) d(i, j) K K'   below the diagonal      U = (1 + A)⁻¹ b (V - d(i, start) K S)
//! M =      d(i, j) Q K'   on and below it         results = d(i, start) Q S + M U
//!                                                 new S = d(end, start) S + K' d(end, j) U
//! ```
//!
//! In Kimi Delta Attention a decay belongs to one number of a key, and so goes [inside the sums](by_key).
//! Mamba-2 recalls nothing, so that `U = b V`. That is known as state space duality (SSD).
//!
//! The left column does not depend on the state. So in each *round*, four *producer* subgroups
//! prepare a chunk each in local memory, while the *consumers* take the state through the chunks
//! of the round before. A consumer keeps 16 columns of the state in its registers, as float32 and
//! transposed, so that every result above is the left operand of the next MMA. Operands are
//! rounded to half floats, and the state itself never is.

mod by_key;
mod consumer;
mod inputs;
mod prepared;
mod producer;
mod square;

use sinter_ir::Rows;

use super::delta_rule::Block;
use super::form::Form;
use crate::lang::*;
use crate::{Context, Gpu};
use consumer::Consumer;
use inputs::{Loaded, load_and_stage, prefetch};
use prepared::Prepared;

/// The block's subgroups are these, and as many producers.
const CONSUMERS: u32 = 4;

/// The columns of a matrix that one block takes.
pub(super) fn block_columns(form: Form) -> u32 {
    if form.columns.is_multiple_of(16 * CONSUMERS) { 16 * CONSUMERS } else { 8 * CONSUMERS }
}

#[derive(Clone, Copy)]
pub(super) struct Rounds {
    chunks: u32,
    chunk_bytes: u32,
    /// Many short spans need two blocks on a processor to keep its memory busy. One long span is
    /// better off with the registers to load a round ahead.
    shares_processor: bool,
}

impl Rounds {
    pub fn new(form: Form, context: &Context, gpu: Gpu) -> Self {
        let chunk_bytes = Prepared::bytes(form, block_columns(form));
        let fitting = |bytes: u32| (bytes / 2 / chunk_bytes).min(CONSUMERS);
        let beside_another = fitting(gpu.local_bytes / 2);
        let shares_processor = beside_another >= CONSUMERS - 1
            && context.limits.sequences > 1
            && !context.mostly_prefills(Rows::Tokens);
        let chunks = if shares_processor { beside_another } else { fitting(gpu.local_bytes) };
        Self { chunks, chunk_bytes, shares_processor }
    }

    /// Two rounds of prepared chunks.
    pub fn local_bytes(self) -> u32 {
        2 * self.chunks * self.chunk_bytes
    }

    pub fn run(self, block: &Block) {
        let chunks = block.span.tokens.div_ceil(square::CHUNK);
        let prepared =
            |chunk: Val| Prepared::new(block.memory.at(chunk % (2 * self.chunks), self.chunk_bytes), block);
        if self.shares_processor {
            gpu::keep_resident(2);
        }
        // Producers meet the consumers after each round, and consumers meet them before it.
        let produce = |own: Val| {
            block.frame.await_inputs();
            let ahead = (!self.shares_processor).then(|| Loaded::new(block, own));
            repeat_range(0, chunks, self.chunks, |first| {
                let (chunk, next) = (first + own, first + own + self.chunks);
                when(own.lt(self.chunks) & chunk.lt(chunks), || {
                    let to = prepared(chunk);
                    let gates = match &ahead {
                        Some(loaded) => loaded.stage(block, to),
                        None => load_and_stage(block, chunk, to),
                    };
                    prefetch(block, next, ahead.is_some().then_some(next + self.chunks));
                    let load_next = |load: fn(&Loaded, &Block, Val)| {
                        ahead.iter().for_each(|loaded| load(loaded, block, next));
                    };
                    load_next(Loaded::load_keys_and_gates);
                    producer::solve(block, chunk, &gates, to);
                    // There were no registers for these until now.
                    load_next(Loaded::load_queries);
                });
                gpu::rendezvous();
            });
        };
        let consume = |own: Val| {
            let consumer = Consumer::new(block, own);
            repeat_range(0, chunks, self.chunks, |first| {
                gpu::rendezvous();
                let end = chunks.min(first + self.chunks);
                repeat_range(first, end, 1, |chunk| consumer.advance(chunk, prepared(chunk)));
            });
            consumer.store_state();
        };
        let (subgroup, consumers) = (gpu::uniform(gpu::thread() / 32), block.columns / 16);
        branch(subgroup.lt(consumers), || consume(subgroup), || produce(subgroup - consumers));
    }
}
