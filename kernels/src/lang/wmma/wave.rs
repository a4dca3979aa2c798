//! One wgmma, in the lanes of a wave.
//!
//! In a wgmma, thread `4g + t` of subgroup `s` has rows `g` and `g + 8` of `a` and of the sums. Of each row it has
//! quarter `t` of the terms, and quarter `t` of the columns. A WMMA gives a lane one row, so the threads
//! are renumbered to put those of a row 16 lanes apart:
//!
//! ```text
//!  lane bit     5    4    3    2 1 0
//!  64 lanes     t1   t0   s    g        one MFMA for rows g of both subgroups, and one for rows g + 8
//!  32 lanes          t1   t0   g        lanes 8 apart trade, until one has row g and the other row g + 8
//! ```
//!
//! The WMMA takes `a` as its second factor, so that a lane's sums are of its own row. They are of whichever
//! columns the lanes have loaded as the first factor. A *tile* is the 16 columns of one WMMA, which are four
//! *slots* in each quarter.

use std::collections::HashMap;

use crate::Fragments;
use crate::lang::ir::{GpuOp, Op, Type, ValueId};
use crate::lang::trace::emit_many;
use crate::lang::*;

const ROW_BYTES: u32 = 128;
/// Lanes this far apart trade rows, in a wave of 32.
const TRADE_MASK: u32 = 8;

pub(super) struct Wave {
    fragments: Fragments,
    /// The index that the kernel knows this lane by.
    pub thread: Val,
    lane: Val,
    /// The quarter and the slot of the column that this lane loads.
    quarter: Val,
    slot: Val,
    /// What each pair of values was before its trade, which a second trade would give back.
    traded: HashMap<[ValueId; 2], [Val; 2]>,
}

/// A wgmma's `b`.
#[derive(Clone, Copy)]
pub(super) struct Right {
    pub start: Ptr,
    /// The first of its two pieces in each row, unless it is transposed.
    pub piece: u32,
    pub transposed: bool,
}

struct Tile {
    /// This lane's words of the first factor.
    words: Vec<Val>,
    /// For each slot, the index of its sum in row `g`. That in row `g + 8` is two further.
    slots: [usize; 4],
}

impl Wave {
    pub fn new(fragments: Fragments) -> Self {
        let index = gpu::thread();
        let lane = index % fragments.lanes();
        let in_wave = match fragments {
            Fragments::Quarters => lane / 8 % 2 * 32 + lane % 8 * 4 + lane / 16,
            _ => lane % 8 * 4 + lane / 8,
        };
        let row = lane % 16;
        let (quarter, slot) = match fragments {
            Fragments::Repeated => (row % 2 * 2 + row / 8, row / 2 % 4),
            _ => (row / 4, row % 4),
        };
        let thread = index / fragments.lanes() * fragments.lanes() + in_wave;
        Self { fragments, thread, lane, quarter, slot, traded: HashMap::new() }
    }

    /// The mask between the lanes of threads that differ by `mask`.
    pub fn lane_mask(&self, mask: u32) -> u32 {
        mask / 4 + mask % 4 * (self.fragments.lanes() / 4)
    }

    pub fn wgmma(&mut self, a: &[Val], b: Right, sums: &[Val]) -> Vec<Val> {
        // A wgmma's last tile may have only eight columns.
        let (count, mut sums) = (sums.len(), sums.to_vec());
        sums.resize(count.next_multiple_of(8), float(0.0));
        let factors = self.second_factors(a);
        // The loads of two tiles are on their way together.
        for first in (0..count as u32).step_by(16) {
            let tiles = match b.transposed {
                true => self.load_transposed(b, first),
                false => (first..(first + 16).min(count as u32))
                    .step_by(8)
                    .map(|first| self.load(b, first, count as u32 - first))
                    .collect(),
            };
            tiles.iter().for_each(|tile| self.multiply(tile, &factors, &mut sums));
        }
        sums.truncate(count);
        sums
    }

    /// The words of `a`, for each of a tile's WMMAs.
    fn second_factors(&mut self, a: &[Val]) -> Vec<Vec<Val>> {
        if self.fragments == Fragments::Quarters {
            return vec![vec![a[0], a[2]], vec![a[1], a[3]]];
        }
        let own = [self.trade([a[0], a[1]]), self.trade([a[2], a[3]])];
        if self.fragments == Fragments::Halves {
            return vec![own.concat()];
        }
        let is_first_part = self.lane.lt(16);
        let both_parts = |own: [Val; 2]| {
            let other = own.map(|word| gpu::shuffle_xor(word, 16));
            [(own, other), (other, own)]
                .map(|(a, b)| [0, 1].map(|i| is_first_part.select(a[i], b[i])))
                .concat()
        };
        vec![own.map(both_parts).concat()]
    }

    fn multiply(&mut self, tile: &Tile, factors: &[Vec<Val>], sums: &mut [Val]) {
        if self.fragments == Fragments::Quarters {
            for (lower, factor) in factors.iter().enumerate() {
                let places = tile.slots.map(|slot| slot + 2 * lower);
                let results = self.wmma(&tile.words, factor, &places.map(|place| sums[place]));
                places.into_iter().zip(results).for_each(|(place, sum)| sums[place] = sum);
            }
            return;
        }
        let pairs = tile.slots.map(|slot| self.trade([sums[slot], sums[slot + 2]]));
        let own_row = [0, 1].map(|quarter| pairs.map(|pair| pair[quarter])).concat();
        let results = self.wmma(&tile.words, &factors[0], &own_row);
        for (index, slot) in tile.slots.into_iter().enumerate() {
            [sums[slot], sums[slot + 2]] = self.trade([results[index], results[4 + index]]);
        }
    }

    fn wmma(&self, first: &[Val], second: &[Val], sums: &[Val]) -> Vec<Val> {
        emit_many(
            Op::Gpu(GpuOp::Wmma(self.fragments)),
            &[first, second, sums].concat(),
            &vec![Type::F32; sums.len()],
        )
    }

    /// Turns two rows' values of one quarter into one row's values of two quarters, and back.
    fn trade(&mut self, pair @ [upper, lower]: [Val; 2]) -> [Val; 2] {
        if let Some(&before) = self.traded.get(&pair.map(|value| value.id)) {
            return before;
        }
        if upper.known.is_some() && upper.known == lower.known {
            return pair;
        }
        let keeps_upper = (self.lane & TRADE_MASK).equals(0);
        let after = [
            keeps_upper.select(upper, gpu::shuffle_xor(lower, TRADE_MASK)),
            keeps_upper.select(gpu::shuffle_xor(upper, TRADE_MASK), lower),
        ];
        self.traded.insert(after.map(|value| value.id), pair);
        after
    }

    /// Of the four words in each eight terms, the first that this lane has, and how many.
    fn own_words(&self) -> (Val, u32) {
        let count = self.fragments.words() / 2;
        (if count == 4 { int(0) } else { self.lane / 16 * count }, count)
    }

    /// The tile of the sums from `first`, of which `left` remain. Its columns are consecutive rows of `b`.
    fn load(&self, b: Right, first: u32, left: u32) -> Tile {
        let row_of_eight = self.quarter * 2 + self.slot % 2;
        let row = if left < 8 { row_of_eight } else { self.slot / 2 * 8 + row_of_eight };
        let (first_word, count) = self.own_words();
        let load = |piece: u32| {
            let offset = row * ROW_BYTES + (row_of_eight ^ (b.piece + piece)) * 16 + first_word * 4;
            let words = b.start.at(offset, 1).plus(2 * first * ROW_BYTES).load(I32, count);
            (0..count).map(move |word| words.lane(word))
        };
        Tile { words: (0..2).flat_map(load).collect(), slots: [0, 1, 4, 5].map(|slot| first as usize + slot) }
    }

    /// The two tiles of the sums from `first`. A word of `b` has one term of two columns, so one tile takes
    /// the even of 32 columns, and the other the odd.
    fn load_transposed(&self, b: Right, first: u32) -> Vec<Tile> {
        let (first_word, count) = self.own_words();
        let (panel, piece) = (b.start.plus(first / 32 * 16 * ROW_BYTES), self.slot + first % 32 / 4);
        let load = |index: u32| {
            let term = first_word * 2 + index % (2 * count);
            let offset = term * ROW_BYTES + (piece ^ term) * 16 + self.quarter * 4;
            panel.at(offset, 1).plus(index / (2 * count) * 8 * ROW_BYTES).load_int()
        };
        let terms: Vec<Val> = (0..4 * count).map(load).collect();
        let tile = |(odd, selector): (usize, u16)| Tile {
            words: terms.chunks(2).map(|pair| gpu::permute_bytes(pair[0], pair[1], selector)).collect(),
            slots: [0, 4, 8, 12].map(|slot| first as usize + slot + odd),
        };
        [(0, 0x5410), (1, 0x7632)].into_iter().map(tile).collect()
    }
}
