//! The dot products of a chunk in which each number of a key has its own decay.
//!
//! An MMA needs `d(i, j)` as a factor of row `i` times one of row `j`. `d(i, start) / d(j, start)` would
//! overflow, so the chunk is halved four times over. At the *level* that parts `i` from `j`, with the
//! cut between them, `d(i, j) = d(i, cut) d(cut, j)`, and neither factor is above one:
//!
//! ```text
//!        j →
//!   i    .                 Each level multiplies all rows by their decays to or from its cuts,
//!   ↓    0 .               and yields the entries that have its number.
//!        1 1 .
//!        1 1 0 .
//!        2 2 2 2 .
//! ```

use std::array::from_fn;
use std::f32::consts::LOG2_E;

use super::inputs::{is_in_span, load_rows};
use super::prepared::Prepared;
use super::square::{Square, own_columns, own_rows};
use crate::lang::*;
use crate::recurrent::delta_rule::Block;

/// The levels that cut within the eight rows of a tile.
const INNER_LEVELS: usize = 3;

/// A thread's two entries in a tile of `K K'`, and then in that of `Q K'`.
type Dots = [Val; 4];

/// A thread's four half floats in one token's key and query.
#[derive(Clone, Copy)]
struct Token {
    key: [Val; 2],
    query: [Val; 2],
}

/// Four numbers' decays within a run of tokens: to after a thread's token, from there on, and in all.
#[derive(Clone, Copy)]
struct Run {
    so_far: Val,
    to_end: Val,
    whole: Val,
}

/// `K K'` and `Q K'` with their decays. It also decays the staged rows, and stores the whole decay.
pub fn decayed_dots(block: &Block, chunk: Val, to: Prepared) -> [Square; 2] {
    let (rows, steps) = (own_rows(), block.key_size / 16);
    let log_decays = load_rows(block, chunk, |inputs| inputs.log_decay);
    let factors = rows.map(|row| is_in_span(block, chunk, row).select(LOG2_E, 0.0));
    let none: Dots = [float(0.0); 4];
    // The first two are for the upper and for the lower tile on the diagonal.
    let (mut own_dots, mut inner_dots, mut corner) = ([none; 2], [[none; INNER_LEVELS]; 2], none);
    for step in 0..steps {
        let places = [to.keys, to.queries, to.lasting_keys].map(|start| to.own_words(start, step));
        let [keys, queries, lasting_keys] = places;
        let tokens =
            [0, 1].map(|half| Token { key: load_words(keys[half]), query: load_words(queries[half]) });
        let [upper, lower] = [0, 1].map(|half| {
            let decay = block.frame.exp2(log_decays[half * steps as usize + step as usize] * factors[half]);
            let mut run = Run { so_far: decay, to_end: float(1.0).splat(4), whole: decay };
            own_dots[half] = tokens[half].dots(tokens[half], own_dots[half]);
            for (level, dots) in (0..).zip(&mut inner_dots[half]) {
                let is_later = (rows[0] & (1 << level)).differs(0);
                let decayed = tokens[half].times(is_later.select(run.so_far, run.to_end));
                *dots = decayed.dots(decayed, *dots);
                run = run.joined(is_later, 4 << level);
            }
            run
        });
        corner = tokens[1].times(lower.so_far).dots(tokens[0].times(upper.to_end), corner);

        let so_far = [upper.so_far, lower.so_far * upper.whole];
        let to_end = [upper.to_end * lower.whole, lower.to_end];
        for half in 0..2 {
            let Token { key, query } = tokens[half].times(so_far[half]);
            keys[half].store(I32, vector(&key));
            queries[half].store(I32, vector(&query));
            lasting_keys[half].store(I32, vector(&tokens[half].times(to_end[half]).key));
        }
        let whole_decay = to.gated(int(0)).whole_decay.at(gpu::thread() % 4, 16).plus(64 * step);
        when(rows[0].equals(0), || whole_decay.store(F32, upper.whole * lower.whole));
    }

    let on_diagonal = |half: usize, entry: usize| {
        let (row, column) = (rows[0], own_columns()[entry % 2]);
        let dot = (0..).zip(inner_dots[half]).fold(own_dots[half][entry], |dot, (level, dots)| {
            ((row ^ column) >> level).equals(1).select(dots[entry], dot)
        });
        column.le(row).select(dot, 0.0)
    };
    [0, 2].map(|first| {
        let [upper, lower] = [0, 1].map(|half| [first, first + 1].map(|entry| on_diagonal(half, entry)));
        let tiles = [upper, [corner[first], corner[first + 1]], [float(0.0); 2], lower];
        from_fn(|entry| tiles[entry / 2][entry % 2])
    })
}

fn load_words(place: Ptr) -> [Val; 2] {
    let words = place.load(I32, 2);
    [words.lane(0), words.lane(1)]
}

impl Token {
    fn times(self, factors: Val) -> Self {
        let factors = [0, 2].map(|lane| gpu::pack_lanes(factors, lane));
        let scale = |words: [Val; 2]| [0, 1].map(|i| gpu::halves_mul_add(words[i], factors[i], int(0)));
        Self { key: scale(self.key), query: scale(self.query) }
    }

    /// Adds the dot products of eight tokens' keys and queries with eight tokens' keys, in one MMA.
    fn dots(self, other: Self, sums: Dots) -> Dots {
        gpu::mma([self.key[0], self.query[0], self.key[1], self.query[1]], other.key, sums)
    }
}

impl Run {
    /// This run and its neighbour, which a thread so far `apart` has.
    fn joined(self, is_later: Val, apart: u32) -> Self {
        let other = vector(&[0, 1, 2, 3].map(|lane| gpu::shuffle_xor(self.whole.lane(lane), apart)));
        let longer = is_later.select(self.so_far, self.to_end) * other;
        Self {
            so_far: is_later.select(longer, self.so_far),
            to_end: is_later.select(self.to_end, longer),
            whole: self.whole * other,
        }
    }
}
