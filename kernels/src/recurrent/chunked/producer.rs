//! The part of a chunk's algebra that does not depend on the state.

use std::array::from_fn;
use std::f32::consts::LOG2_E;

use super::by_key;
use super::inputs::{is_in_span, own_tokens};
use super::prepared::{Gated, Prepared};
use super::square::{
    BOTTOM_LEFT, Square, TOP_RIGHT, column_of, invert, multiply, own_columns, own_rows, row_of, zeros,
};
use crate::lang::*;
use crate::recurrent::delta_rule::Block;
use crate::recurrent::form::Decay;

/// A token that decays the state by two to this power has erased it. The bound keeps sums of such
/// exponents small, and so their differences accurate.
const LEAST_EXPONENT: f32 = -40.0;

/// Stores the rest of a chunk, whose queries and keys this subgroup has staged.
pub fn solve(block: &Block, chunk: Val, loaded_gates: &[Val], to: Prepared) {
    let tokens = own_tokens();
    // A token past the span has no strength and no decay, and so leaves the state as it is.
    let of_tokens = |gates: &[Val], which: usize| -> [Val; 6] {
        from_fn(|own| is_in_span(block, chunk, tokens[own]).select(gates[gates.len() / 6 * own + which], 0.0))
    };
    if block.form.decay() == Decay::Rows {
        let [key_dots, query_dots] = by_key::decayed_dots(block, chunk, to);
        return store_squares(block, [key_dots, query_dots], of_tokens(loaded_gates, 0), to.gated(int(0)));
    }
    let dots = dots(block, to);
    for (set, gates) in (0..).zip(loaded_gates.chunks(2 * tokens.len())) {
        let (exponents, strengths) = (Exponents::new(of_tokens(gates, 1)), of_tokens(gates, 0));
        let (decays, to) = (exponents.between_tokens(), to.gated(int(set)));
        store_squares(block, dots.map(|dots| from_fn(|entry| dots[entry] * decays[entry])), strengths, to);
        when(own_rows()[0].equals(0), || {
            exponents.store(to);
            if !block.form.recalls() {
                to.steps.of_columns().store(F32, vector(&strengths[2..]));
            }
        });
    }
}

/// `K K'`, which stays zero in a state space, and `Q K'`.
fn dots(block: &Block, staged: Prepared) -> [Square; 2] {
    // A thread reads back its own words, which needs no barrier. A dot product does not mind their order.
    let operand = |start: Ptr, step: u32| {
        let [upper, lower] = staged.own_words(start, step).map(|place| place.load(I32, 2));
        [upper.lane(0), lower.lane(0), upper.lane(1), lower.lane(1)]
    };
    let (mut key_dots, mut query_dots) = (zeros(), zeros());
    for step in 0..block.key_size / 16 {
        let keys = operand(staged.keys, step);
        if block.form.recalls() {
            key_dots = multiply(keys, keys, key_dots);
        }
        query_dots = multiply(operand(staged.queries, step), keys, query_dots);
    }
    [key_dots, query_dots]
}

/// The dot products have their decays, and the strengths are those of [`own_tokens`].
fn store_squares(block: &Block, [key_dots, query_dots]: [Square; 2], strengths: [Val; 6], to: Gated) {
    to.mixture.store(I32, vector(&gpu::pack_sums(query_dots)));
    if block.form.recalls() {
        let inverse = invert(from_fn(|entry| key_dots[entry] * strengths[row_of(entry)]));
        let solution = from_fn(|entry| inverse[entry] * strengths[2 + column_of(entry)]);
        to.solution.store(I32, vector(&gpu::pack_sums(solution)));
    }
}

/// The decays from the start of the chunk to a thread's rows, to its columns and to the end, as exponents of two.
struct Exponents {
    rows: [Val; 2],
    columns: [Val; 4],
    whole: Val,
}

impl Exponents {
    fn new(log_decays: [Val; 6]) -> Self {
        let [upper, lower, own @ ..] = log_decays.map(|log_decay| {
            let exponent = log_decay * LOG2_E;
            exponent.lt(LEAST_EXPONENT).select(LEAST_EXPONENT, exponent)
        });
        let [down_upper, down_lower] = [upper, lower].map(|own| gpu::prefix_sum(own, 8, 4));
        let [left, right] = [own[0] + own[1], own[2] + own[3]].map(|pair| gpu::prefix_sum(pair, 4, 1));
        let (first, third) = (left.before + own[0], left.all + right.before + own[2]);
        Self {
            rows: [down_upper.before + upper, down_upper.all + down_lower.before + lower],
            columns: [first, first + own[1], third, third + own[3]],
            whole: left.all + right.all,
        }
    }

    /// `d(i, j)`, and zeros above the diagonal.
    fn between_tokens(&self) -> Square {
        let (rows, columns) = (own_rows(), own_columns());
        from_fn(|entry| {
            let exponent = self.rows[row_of(entry)] - self.columns[column_of(entry)];
            match entry / 2 {
                BOTTOM_LEFT => gpu::exp2(exponent),
                TOP_RIGHT => float(0.0),
                _ => columns[entry % 2].le(rows[0]).select(gpu::exp2(exponent), 0.0),
            }
        })
    }

    /// The threads of one row call this.
    fn store(&self, to: Gated) {
        let to_end = self.columns.map(|so_far| gpu::exp2(self.whole - so_far));
        to.decays_so_far.of_columns().store(F32, vector(&self.columns.map(gpu::exp2)));
        to.decays_to_end.of_columns().store(F32, vector(&to_end));
        when(own_columns()[0].equals(0), || to.whole_decay.store(F32, gpu::exp2(self.whole)));
    }
}
