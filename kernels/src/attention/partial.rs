//! What a CPU's attention has gathered from some of the positions.

use super::NO_SCORE;
use crate::lang::*;

const SOFTMAX_BYTES: u32 = 128;

/// For each row, the weighted sum of the values and the softmax that it belongs to.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    start: Ptr,
    shape: Shape,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The most rows.
    pub rows: u32,
    pub value_size: u32,
    pub lanes: u32,
}

/// A row's running softmax.
pub(super) struct Softmax {
    /// A vector of partial sums.
    pub sums: Ptr,
    pub maximum: Ptr,
    /// What the latest page's maximum did to the earlier pages' weights.
    pub decay: Ptr,
}

impl Shape {
    pub fn bytes(self) -> u32 {
        self.rows * (SOFTMAX_BYTES + 4 * self.value_size)
    }

    pub fn at(self, start: Ptr) -> Partial {
        Partial { start, shape: self }
    }
}

impl Partial {
    /// The rows' weighted sums, back to back.
    pub fn mixed(self) -> Ptr {
        self.start.plus(self.shape.rows * SOFTMAX_BYTES)
    }

    pub fn softmax(self, row: Val) -> Softmax {
        let sums = self.start.at(row, SOFTMAX_BYTES);
        Softmax { sums, maximum: sums.plus(64), decay: sums.plus(68) }
    }

    pub fn clear(self, rows: Val) {
        let Shape { value_size, lanes, .. } = self.shape;
        let zeros = float(0.0).splat(lanes);
        repeat_range(0, rows * value_size, lanes, |i| self.mixed().at(i, 4).store(F32, zeros));
        repeat(rows, |row| {
            self.softmax(row).sums.store(F32, zeros);
            self.softmax(row).maximum.store(F32, NO_SCORE);
        });
    }

    /// Takes in the results of later positions. A row that saw none of them stays as it is.
    pub fn merge(self, later: Self, rows: Val) {
        let Shape { value_size, lanes, .. } = self.shape;
        repeat(rows, |row| {
            let (own, other) = (self.softmax(row), later.softmax(row));
            let maxima = [own.maximum.load_float(), other.maximum.load_float()];
            let maximum = maxima[0].max(maxima[1]);
            let [keep, gain] = maxima.map(|part| math::exp2(part - maximum));
            let add = |to: Ptr, from: Ptr| {
                to.store(F32, from.load(F32, lanes).mul_add(gain, to.load(F32, lanes) * keep));
            };
            add(own.sums, other.sums);
            own.maximum.store(F32, maximum);
            let [to, from] = [self, later].map(|partial| partial.mixed().at(row, 4 * value_size));
            repeat_range(0, value_size, lanes, |i| add(to.at(i, 4), from.at(i, 4)));
        });
    }
}
