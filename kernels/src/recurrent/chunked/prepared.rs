//! What the consumers need of a chunk, in local memory.

use super::square::{CHUNK, own_rows};
use crate::lang::*;
use crate::recurrent::delta_rule::Block;
use crate::recurrent::form::{Decay, Form};

/// Added to each row, so that the rows of a tile lie in different banks.
const ROW_PADDING: u32 = 16;
const SQUARE_BYTES: u32 = 2 * CHUNK * CHUNK;
const TOKENS_BYTES: u32 = 4 * CHUNK;

#[derive(Clone, Copy)]
pub struct Prepared {
    /// Rows of half floats, of length one. Where the numbers of a key decay apart, both are times
    /// `d(i, start)`.
    pub queries: Ptr,
    pub keys: Ptr,
    /// The keys that the state gains: the same, or a copy that is times `d(end, j)` instead.
    pub lasting_keys: Ptr,
    pub row_stride: u32,
    /// The lengths that the rows had, which only a state space keeps.
    pub query_lengths: ForTokens,
    pub key_lengths: ForTokens,
    gates: Ptr,
    form: Form,
}

/// The part of a chunk that depends on the gates of a head.
#[derive(Clone, Copy)]
pub struct Gated {
    /// This thread's words of `M`, and in a delta rule of `(1 + A)⁻¹ b`.
    pub mixture: Ptr,
    pub solution: Ptr,
    /// `d(j, start)`, `d(end, j)`, and in a state space `b`.
    pub decays_so_far: ForTokens,
    pub decays_to_end: ForTokens,
    pub steps: ForTokens,
    /// One float, or one for each number of a key.
    pub whole_decay: Ptr,
}

/// A float for each token, in such an order that those of a thread's four columns are one vector.
#[derive(Clone, Copy)]
pub struct ForTokens(Ptr);

impl Prepared {
    pub fn bytes(form: Form, columns: u32) -> u32 {
        rows_bytes(form) + 2 * TOKENS_BYTES + gate_sets(form, columns) * gated_bytes(form)
    }

    pub fn new(start: Ptr, block: &Block) -> Self {
        let (form, row_stride) = (block.form, row_stride(block.form));
        let lengths = start.plus(rows_bytes(form));
        Self {
            queries: start,
            keys: start.plus(CHUNK * row_stride),
            lasting_keys: start.plus(rows_bytes(form) - CHUNK * row_stride),
            row_stride,
            query_lengths: ForTokens(lengths),
            key_lengths: ForTokens(lengths.plus(TOKENS_BYTES)),
            gates: lengths.plus(2 * TOKENS_BYTES),
            form,
        }
    }

    /// See [`gate_sets`].
    pub fn gated(self, set: Val) -> Gated {
        let start = self.gates.at(set, gated_bytes(self.form));
        let words = start.at(gpu::thread() % 32, 16);
        let floats = |index: u32| start.plus(squares(self.form) * SQUARE_BYTES + index * TOKENS_BYTES);
        Gated {
            mixture: words,
            solution: words.plus(SQUARE_BYTES),
            decays_so_far: ForTokens(floats(0)),
            decays_to_end: ForTokens(floats(1)),
            steps: ForTokens(floats(2)),
            whole_decay: floats(3),
        }
    }

    /// A producer thread's four half floats in each of its rows, among some 16 columns of queries or keys.
    pub fn own_words(self, start: Ptr, step: u32) -> [Ptr; 2] {
        own_rows().map(|row| start.at(row, self.row_stride).at(gpu::thread() % 4, 8).plus(32 * step))
    }
}

impl ForTokens {
    pub fn of_columns(self) -> Ptr {
        self.0.at(gpu::thread() % 4, 16)
    }

    pub fn of_rows(self) -> [Ptr; 2] {
        let row = own_rows()[0];
        [0, 8].map(|offset| self.0.at(row / 2, 16).at(row % 2, 4).plus(offset))
    }

    pub fn if_else(self, condition: Val, other: Self) -> Self {
        Self(self.0.if_else(condition, other.0))
    }
}

/// A block has the gates of one head. If its columns may lie in several, it has a set for each consumer.
pub fn gate_sets(form: Form, columns: u32) -> u32 {
    if form.head_size().is_multiple_of(columns) { 1 } else { columns / 16 }
}

fn row_stride(form: Form) -> u32 {
    2 * form.key_size + ROW_PADDING
}

fn rows_bytes(form: Form) -> u32 {
    (2 + u32::from(form.decay() == Decay::Rows)) * CHUNK * row_stride(form)
}

fn squares(form: Form) -> u32 {
    1 + u32::from(form.recalls())
}

fn gated_bytes(form: Form) -> u32 {
    let whole_decay = if form.decay() == Decay::Rows { 4 * form.key_size } else { 64 };
    squares(form) * SQUARE_BYTES + 3 * TOKENS_BYTES + whole_decay
}
