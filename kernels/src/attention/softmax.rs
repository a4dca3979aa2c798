//! The online softmax and the weighted sums of 16 rows, in the registers of a subgroup.
//!
//! Scores and sums lie as an MMA leaves them. For every eight columns, thread `4g + t` has four:
//!
//! ```text
//!              column 2t   2t + 1
//! row g               0        1
//! row g + 8           2        3
//! ```

use super::NO_SCORE;
use super::results::Results;
use crate::lang::*;

pub(super) struct Softmax<'a> {
    results: Results<'a>,
    /// This thread's upper row, and its lower one unless the block never has that many.
    rows: Vec<Row>,
    mixed: Vec<Var>,
}

struct Row {
    index: Val,
    maximum: Var,
    /// Over this thread's positions only.
    total: Var,
}

/// The weights of some positions.
pub(super) struct Weights {
    values: Vec<Val>,
    /// For each row, what scales the earlier sums to the new maximum.
    decays: Vec<Val>,
}

impl<'a> Softmax<'a> {
    /// For `columns` columns of the value head.
    pub fn new(results: Results<'a>, first_row: Val, columns: u32) -> Self {
        let upper = first_row + gpu::thread() % 32 / 4;
        let offsets = [0, 8].into_iter().filter(|&offset| offset < results.most_rows);
        let row = |offset| Row { index: upper + offset, maximum: Var::new(NO_SCORE), total: Var::new(0.0) };
        Self {
            results,
            rows: offsets.map(row).collect(),
            mixed: (0..columns / 2).map(|_| Var::new(0.0)).collect(),
        }
    }

    /// The weighted sums, as the accumulators of an MMA.
    pub fn sums(&self) -> Vec<Val> {
        let read = |(index, sum): (usize, &Var)| self.row_of(index).map_or(float(0.0), |_| sum.get());
        self.mixed.iter().enumerate().map(read).collect()
    }

    pub fn set_sums(&self, sums: &[Val]) {
        Var::set_all(&self.mixed, sums.iter().copied());
    }

    /// Takes in the dot products of the queries with the keys from `first_position` on.
    pub fn weigh(&self, dots: &[Val], first_position: Val) -> Weights {
        let scores: Vec<Var> = self.scores(dots).into_iter().map(Var::new).collect();
        when(self.is_edge(dots, first_position), || {
            Var::set_all(&scores, self.masked(&Var::get_all(&scores), first_position))
        });
        self.exponentiate(&Var::get_all(&scores))
    }

    /// As [`Self::weigh`], with all the work inside a branch. ptxas moves a wait for wgmmas to the
    /// top of its basic block, and so cannot move one that follows this ahead of it.
    pub fn weigh_before_wait(&self, dots: &[Val], first_position: Val) -> Weights {
        let scores = self.scores(dots);
        let [values, decays] = [scores.len(), self.rows.len()]
            .map(|count| (0..count).map(|_| Var::new(0.0)).collect::<Vec<_>>());
        let finish = |scores: &[Val]| {
            let weights = self.exponentiate(scores);
            Var::set_all(&values, weights.values);
            Var::set_all(&decays, weights.decays);
        };
        branch(
            self.is_edge(dots, first_position),
            || finish(&self.masked(&scores, first_position)),
            || finish(&scores),
        );
        Weights { values: Var::get_all(&values), decays: Var::get_all(&decays) }
    }

    /// A positive scale changes no maximum, so it can wait for the subtraction of that.
    fn late_scale(&self) -> Option<f32> {
        let attention = self.results.attention;
        Some(attention.scale).filter(|&scale| attention.cap.is_none() && scale > 0.0)
    }

    fn scores(&self, dots: &[Val]) -> Vec<Val> {
        let Results { attention, frame, .. } = self.results;
        match self.late_scale() {
            Some(_) => dots.to_vec(),
            None => dots.iter().map(|&dot| attention.capped(frame, dot * attention.scale)).collect(),
        }
    }

    fn is_edge(&self, dots: &[Val], first_position: Val) -> Val {
        self.results.queries.hides_any(first_position, 2 * dots.len() as u32)
    }

    fn exponentiate(&self, scores: &[Val]) -> Weights {
        let scale = self.late_scale().unwrap_or(1.0);
        let own = |half: usize| (0..scores.len()).filter(move |index| index % 4 / 2 == half);
        let mut weights = Weights { values: vec![float(0.0); scores.len()], decays: Vec::new() };
        for (half, row) in self.rows.iter().enumerate() {
            let highest = combine_in_two_chains(own(half).map(|index| scores[index]), Val::max);
            let before = row.maximum.get();
            let maximum = before.max(gpu::reduce(highest, 4, Val::max) * scale);
            let decay = gpu::exp2(before - maximum);
            for index in own(half) {
                weights.values[index] = gpu::exp2(scores[index].mul_add(scale, -maximum));
            }
            let sum = combine_in_two_chains(own(half).map(|index| weights.values[index]), |a, b| a + b);
            row.maximum.set(maximum);
            row.total.update(|total| total.mul_add(decay, sum));
            weights.decays.push(decay);
        }
        weights
    }

    /// Scales down the sums of earlier positions, before those of `weights` are added.
    pub fn rescale(&self, weights: &Weights) {
        for (index, sum) in self.mixed.iter().enumerate() {
            if let Some(half) = self.row_of(index) {
                sum.update(|sum| sum * weights.decays[half]);
            }
        }
    }

    /// Stores the sums from `first_column` on, `rows_later` rows after their own.
    pub fn store(&self, rows_later: Val, first_column: Val) {
        self.store_rows(rows_later, first_column, &|_| true.val());
    }

    /// Stores the rows that pass a test.
    pub fn store_rows(&self, rows_later: Val, first_column: Val, is_wanted: &dyn Fn(Val) -> Val) {
        let quarter = gpu::thread() % 4;
        for (half, row) in self.rows.iter().enumerate() {
            let (index, wanted) = (row.index + rows_later, is_wanted(row.index));
            let first = self.results.row(index).at(first_column + quarter * 2, 4);
            when(wanted, || {
                for (eight, four) in (0..).zip(self.mixed.chunks(4)) {
                    first
                        .plus(32 * eight)
                        .store(F32, vector(&[four[2 * half].get(), four[2 * half + 1].get()]));
                }
            });
            let total = gpu::reduce(row.total.get(), 4, |a, b| a + b);
            when(wanted & (first_column | quarter).equals(0), || {
                self.results.store_softmax(index, row.maximum.get(), total)
            });
        }
    }

    /// Which of this thread's rows a score or a sum belongs to.
    fn row_of(&self, index: usize) -> Option<usize> {
        Some(index % 4 / 2).filter(|&half| half < self.rows.len())
    }

    /// Makes the scores of positions that a row does not see minus infinity.
    fn masked(&self, scores: &[Val], first_position: Val) -> Vec<Val> {
        let (queries, own_first) = (self.results.queries, first_position + gpu::thread() % 4 * 2);
        let distances: Vec<Val> =
            self.rows.iter().map(|row| queries.position(row.index) - own_first).collect();
        let mask = |(index, &score): (usize, &Val)| {
            let column = (index / 4 * 8 + index % 2) as u32;
            let sees = |half: usize| queries.sees(self.rows[half].index, distances[half] - column);
            self.row_of(index).map_or(score, |half| sees(half).select(score, f32::NEG_INFINITY))
        };
        scores.iter().enumerate().map(mask).collect()
    }
}

impl Weights {
    /// For every 16 positions, the left operand of an MMA.
    pub fn operands(&self) -> Vec<[Val; 4]> {
        self.values.as_chunks().0.iter().map(|&sums| gpu::pack_sums(sums)).collect()
    }
}

/// A single chain would wait for each result in turn.
fn combine_in_two_chains(values: impl Iterator<Item = Val>, combine: fn(Val, Val) -> Val) -> Val {
    let values: Vec<Val> = values.collect();
    let pairs = values.as_chunks::<2>().0.iter().copied();
    let [even, odd] =
        pairs.reduce(|a, b| [combine(a[0], b[0]), combine(a[1], b[1])]).expect("a row has scores");
    combine(even, odd)
}
