//! Takes 16 columns of the state through prepared chunks.

use std::array::from_fn;

use super::inputs::{is_in_span, token};
use super::prepared::{ForTokens, Gated, Prepared, gate_sets};
use super::square::{Square, column_of, multiply, own_columns, own_rows, row_of, zeros};
use crate::lang::*;
use crate::recurrent::delta_rule::Block;
use crate::recurrent::form::Decay;

/// No number of a state space's matrix is above so many [units](Consumer::units).
const MOST_UNITS: f32 = 16384.0;
const LEAST_UNIT: f32 = 1e-30;

/// The rows of a consumer's [`Square`]s are columns of the head. A thread's two are neighbours there.
pub struct Consumer<'a> {
    block: &'a Block<'a>,
    gate_set: Val,
    /// The first of this thread's two, in the block.
    column: Val,
    state: Vec<[Var; 8]>,
    /// For each of this thread's four tokens of the next chunk, its two values.
    values: [Var; 4],
    /// Nothing keeps a state space within the range of half floats. So each column is held in a unit of its
    /// own, which follows a bound on its numbers.
    units: Option<[Var; 2]>,
    /// The factor on a value in a state space's result.
    skip: Option<Val>,
}

impl<'a> Consumer<'a> {
    pub fn new(block: &'a Block<'a>, index: Val) -> Self {
        let (form, column) = (block.form, index * 16 + own_rows()[0] * 2);
        // No other launch of the step touches the state, so it can arrive while the previous one runs.
        let load = |step: u32| {
            let pairs = Self::stored(block, column, step)
                .map(|place| block.continues().select(place.load(F32, 2), 0.0));
            from_fn(|entry| Var::new(pairs[entry / 2].lane(entry as u32 % 2)))
        };
        let state: Vec<[Var; 8]> = (0..block.key_size / 16).map(load).collect();
        let units = (!form.recalls()).then(|| [0, 1].map(|row| Var::new(convert_to_units(&state, row))));
        block.frame.await_inputs();
        let skip = (!form.recalls()).then(|| {
            let head = (block_x() * block.columns + column) / form.head_size();
            block.frame.value(block.recurrence.operation.inputs[3]).at(head, 4).load_float()
        });
        let values = Self::load_values(block, column, int(0)).map(Var::new);
        let gate_set = index % gate_sets(form, block.columns);
        Self { block, gate_set, column, state, values, units, skip }
    }

    /// The places of each two entries of one of the state's squares.
    fn stored(block: &Block, column: Val, step: u32) -> [Ptr; 4] {
        let first = block.state.at(column, 4 * block.key_size).at(own_columns()[0], 4).plus(64 * step);
        from_fn(|pair| first.plus(pair as u32 % 2 * 4 * block.key_size + pair as u32 / 2 * 32))
    }

    fn load_values(block: &Block, column: Val, chunk: Val) -> [Val; 4] {
        own_columns().map(|index| block.inputs(token(block, chunk, index)).values.at(column, 4).load(F32, 2))
    }

    /// This chunk's values. The next one's start to load.
    fn take_values(&self, chunk: Val) -> Square {
        let values = self.values.map(Var::get);
        Var::set_all(&self.values, Self::load_values(self.block, self.column, chunk + 1));
        from_fn(|entry| values[column_of(entry)].lane(row_of(entry) as u32))
    }

    pub fn advance(&self, chunk: Val, prepared: Prepared) {
        let gated = prepared.gated(self.gate_set);
        let results = match self.units.zip(self.skip) {
            Some((units, skip)) => self.scan(chunk, prepared, gated, units, skip),
            None => self.correct(chunk, prepared, gated),
        };
        for (index, upper) in own_columns().into_iter().zip([0, 1, 4, 5]) {
            let place = self.block.results(token(self.block, chunk, index)).at(self.column, 4);
            let pair = vector(&[results[upper], results[upper + 2]]);
            when(is_in_span(self.block, chunk, index), || place.store(F32, pair));
        }
    }

    /// A chunk of a delta rule.
    fn correct(&self, chunk: Val, prepared: Prepared, gated: Gated) -> Square {
        let by_key = self.block.form.decay() == Decay::Rows;
        // Decays by key are in the rows already.
        let decayed = |square: Square, decays: ForTokens| if by_key { square } else { times(square, decays) };
        let [recalled, results] = self
            .look_up([prepared.keys, prepared.queries], prepared.row_stride)
            .map(|square| decayed(square, gated.decays_so_far));
        let values = self.take_values(chunk);
        let errors = from_fn(|entry| values[entry] - recalled[entry]);
        let corrections = multiply(gpu::pack_sums(errors), words(gated.solution), zeros());

        let whole_decay = (!by_key).then(|| gated.whole_decay.load_float());
        self.update(prepared, decayed(corrections, gated.decays_to_end), |step| match whole_decay {
            Some(decay) => [decay; 8],
            None => {
                let first = gated.whole_decay.at(own_columns()[0], 4).plus(64 * step);
                let pairs = [first, first.plus(32)].map(|place| place.load(F32, 2));
                from_fn(|entry| pairs[entry / 4].lane(entry as u32 % 2))
            }
        });
        let results = multiply(gpu::pack_sums(corrections), words(gated.mixture), results);
        results.map(|result| result * self.block.result_scale())
    }

    /// A chunk of a state space.
    fn scan(&self, chunk: Val, prepared: Prepared, gated: Gated, units: [Var; 2], skip: Val) -> Square {
        let values = self.take_values(chunk);
        let gains = times(times(values, gated.steps), prepared.key_lengths);
        let (old_units, whole_decay) = (units.map(Var::get), gated.whole_decay.load_float());
        let new_units = [0, 1].map(|row| {
            let bound = across_row(&gains, row, |a, b| a + b);
            old_units[row].mul_add(whole_decay, bound.mul_add(MOST_UNITS.recip(), LEAST_UNIT))
        });
        Var::set_all(&units, new_units);
        let per_unit = new_units.map(gpu::reciprocal);
        let gains = from_fn(|entry| gains[entry] * per_unit[row_of(entry)]);

        let [earlier] = self.look_up([prepared.queries], prepared.row_stride);
        let kept = [0, 1].map(|row| old_units[row] * whole_decay * per_unit[row]);
        self.update(prepared, times(gains, gated.decays_to_end), |_| from_fn(|entry| kept[row_of(entry)]));

        let earlier = times(earlier, gated.decays_so_far);
        let within = multiply(gpu::pack_sums(gains), words(gated.mixture), zeros());
        let results = from_fn(|entry| {
            earlier[entry].mul_add(old_units[row_of(entry)], within[entry] * new_units[row_of(entry)])
        });
        let results = times(results, prepared.query_lengths);
        from_fn(|entry| values[entry].mul_add(skip, results[entry]))
    }

    /// The state times each of some staged matrices.
    fn look_up<const N: usize>(&self, rows: [Ptr; N], stride: u32) -> [Square; N] {
        let mut sums = [zeros(); N];
        for (step, state) in (0..).zip(&self.state) {
            let state = gpu::pack_sums(state.map(Var::get));
            for (sums, rows) in sums.iter_mut().zip(rows) {
                *sums = gpu::mma_square(state, gpu::load_right(rows.plus(32 * step), stride), *sums);
            }
        }
        sums
    }

    /// Decays each square of the state, and adds the keys times what lasts of their corrections.
    fn update(&self, prepared: Prepared, lasting: Square, decays: impl Fn(u32) -> Square) {
        let lasting = gpu::pack_sums(lasting);
        for (step, state) in (0..).zip(&self.state) {
            let keys = gpu::load_right_transposed(prepared.lasting_keys.plus(32 * step), prepared.row_stride);
            let decays = decays(step);
            let decayed = from_fn(|entry| state[entry].get() * decays[entry]);
            Var::set_all(state, gpu::mma_square(lasting, keys, decayed));
        }
    }

    pub fn store_state(&self) {
        for (step, state) in (0..).zip(&self.state) {
            for (pair, place) in Self::stored(self.block, self.column, step).into_iter().enumerate() {
                let floats = vector(&[state[2 * pair].get(), state[2 * pair + 1].get()]);
                place.store(F32, self.units.map_or(floats, |units| floats * units[pair % 2].get()));
            }
        }
    }
}

/// Divides one of a thread's rows of the state by a unit that suits it, and returns that.
fn convert_to_units(state: &[[Var; 8]], row: usize) -> Val {
    let entries = Var::get_all(state.as_flattened());
    let unit = across_row(&entries, row, Val::max).mul_add(MOST_UNITS.recip(), LEAST_UNIT);
    let per_unit = gpu::reciprocal(unit);
    let of_row = state.as_flattened().iter().enumerate().filter(|(entry, _)| row_of(*entry) == row);
    of_row.for_each(|(_, entry)| entry.update(|entry| entry * per_unit));
    unit
}

/// Combines the magnitudes in one of a thread's rows of some squares, over the four threads that have it.
fn across_row(entries: &[Val], row: usize, combine: fn(Val, Val) -> Val) -> Val {
    let own = entries.iter().enumerate().filter(|(entry, _)| row_of(*entry) == row).map(|(_, x)| x.abs());
    gpu::reduce(own.reduce(combine).expect("a row has entries"), 4, combine)
}

/// Multiplies each column by its token's factor.
fn times(square: Square, factors: ForTokens) -> Square {
    let factors = factors.of_columns().load(F32, 4);
    from_fn(|entry| square[entry] * factors.lane(column_of(entry) as u32))
}

fn words(place: Ptr) -> [Val; 4] {
    let words = place.load(I32, 4);
    from_fn(|index| words.lane(index as u32))
}
