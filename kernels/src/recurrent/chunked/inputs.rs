//! How a producer loads a chunk, and stages its queries and keys.

use super::prepared::{ForTokens, Prepared, gate_sets};
use super::square::{CHUNK, own_columns, own_rows};
use crate::lang::*;
use crate::recurrent::delta_rule::{Block, Inputs};
use crate::recurrent::form::Decay;

/// The step's token at an index in a chunk. The span's last token stands in for those past it.
pub fn token(block: &Block, chunk: Val, index: Val) -> Val {
    block.span.first_token + (chunk * CHUNK + index).min(block.span.tokens - 1)
}

pub fn is_in_span(block: &Block, chunk: Val, index: Val) -> Val {
    (chunk * CHUNK + index).lt(block.span.tokens)
}

/// The tokens of this thread's rows, and then those of its columns.
pub fn own_tokens() -> Vec<Val> {
    own_rows().into_iter().chain(own_columns()).collect()
}

/// Asks for a later chunk's values and decays, and for the queries and keys of one later still. Each thread
/// takes a line of 128 bytes.
pub fn prefetch(block: &Block, values_of: Val, rows_of: Option<Val>) {
    let line =
        |start: Ptr, floats: u32| start.at((gpu::thread() % 4).min(floats / 32 - 1), 128).prefetch_far();
    for row in own_rows() {
        let inputs = block.inputs(token(block, values_of, row));
        line(inputs.values, block.columns);
        if block.form.decay() == Decay::Rows {
            line(inputs.log_decay, block.key_size);
        }
        if let Some(chunk) = rows_of {
            let inputs = block.inputs(token(block, chunk, row));
            [inputs.query, inputs.key].into_iter().for_each(|start| line(start, block.key_size));
        }
    }
}

/// A producer's inputs for its next chunk.
pub struct Loaded {
    keys: Vec<Var>,
    queries: Vec<Var>,
    gates: Vec<Var>,
}

impl Loaded {
    pub fn new(block: &Block, chunk: Val) -> Self {
        let keep = |values: Vec<Val>| values.into_iter().map(Var::new).collect();
        Self {
            gates: keep(load_gates(block, chunk)),
            keys: keep(load_rows(block, chunk, |inputs| inputs.key)),
            queries: keep(load_rows(block, chunk, |inputs| inputs.query)),
        }
    }

    /// Stores the queries and keys, and returns what [`load_gates`] gave.
    pub fn stage(&self, block: &Block, to: Prepared) -> Vec<Val> {
        normalize(block, &Var::get_all(&self.keys), to, to.keys, to.key_lengths);
        normalize(block, &Var::get_all(&self.queries), to, to.queries, to.query_lengths);
        Var::get_all(&self.gates)
    }

    pub fn load_keys_and_gates(&self, block: &Block, chunk: Val) {
        Var::set_all(&self.gates, load_gates(block, chunk));
        Var::set_all(&self.keys, load_rows(block, chunk, |inputs| inputs.key));
    }

    pub fn load_queries(&self, block: &Block, chunk: Val) {
        Var::set_all(&self.queries, load_rows(block, chunk, |inputs| inputs.query));
    }
}

/// As [`Loaded::stage`], in half the registers.
pub fn load_and_stage(block: &Block, chunk: Val, to: Prepared) -> Vec<Val> {
    repeat(2, |turn| {
        let is_key = turn.equals(0);
        let rows = load_rows(block, chunk, |inputs| inputs.key.if_else(is_key, inputs.query));
        let lengths = to.key_lengths.if_else(is_key, to.query_lengths);
        normalize(block, &rows, to, to.keys.if_else(is_key, to.queries), lengths);
    });
    load_gates(block, chunk)
}

/// Four of every 16 columns of this thread's upper row, and then of its lower one.
pub fn load_rows(block: &Block, chunk: Val, part: impl Fn(Inputs) -> Ptr) -> Vec<Val> {
    let load = |row: Val| {
        let first = part(block.inputs(token(block, chunk, row))).at(gpu::thread() % 4, 16);
        (0..block.key_size / 16).map(move |step| first.plus(64 * step).load(F32, 4))
    };
    own_rows().into_iter().flat_map(load).collect()
}

/// For each set of gates and each of [`own_tokens`]: the strength, and the log of the decay if there is only one.
fn load_gates(block: &Block, chunk: Val) -> Vec<Val> {
    let mut gates = Vec::new();
    for set in 0..gate_sets(block.form, block.columns) {
        let head = match block.form.decay() {
            Decay::Columns => (block_x() * block.columns + 16 * set) / block.form.head_size(),
            _ => int(0),
        };
        for index in own_tokens() {
            let inputs = block.inputs(token(block, chunk, index));
            gates.push(inputs.strength.at(head, 4).load_float());
            if block.form.decay() != Decay::Rows {
                gates.push(inputs.log_decay.at(head, 4).load_float());
            }
        }
    }
    gates
}

/// Stores a chunk's queries or keys with a length of one, given what [`load_rows`] gave.
fn normalize(block: &Block, loaded: &[Val], to: Prepared, start: Ptr, lengths: ForTokens) {
    for (row, vectors) in loaded.chunks(loaded.len() / 2).enumerate() {
        let scale = block.inverse_length(vectors, 4);
        for (step, &floats) in (0..).zip(vectors) {
            let unit = floats * scale;
            let words = [0, 2].map(|lane| gpu::pack_lanes(unit, lane));
            to.own_words(start, step)[row].store(I32, vector(&words));
        }
        if !block.form.recalls() {
            let length = gpu::reciprocal(scale);
            when((gpu::thread() % 4).equals(0), || lengths.of_rows()[row].store(F32, length));
        }
    }
}
