//! The loop that byte-level BPE and SentencePiece share: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// Longer runs must be cut before they are merged, since positions are 32 bits.
pub const LONGEST_RUN: usize = 1 << 30;

/// What two neighbours become. The lowest rank goes first, and the leftmost among equals.
#[derive(Clone, Copy)]
pub struct Merge {
    pub rank: u32,
    pub token: u32,
}

/// Buffers that one run after another reuses.
#[derive(Default)]
pub struct Merger {
    /// A linked list, indexed by the byte at which each symbol starts.
    symbols: Vec<Symbol>,
    /// Rank above position, so that one comparison orders both.
    queue: BinaryHeap<Reverse<u64>>,
}

impl Merger {
    /// Merges a run of `length` bytes, and yields the bytes and token of each symbol that remains.
    ///
    /// `first_symbol` gives the length and token of the unit at a byte. `find_merge` gets the tokens of two
    /// neighbours and the bytes that they cover together.
    pub fn run(
        &mut self,
        length: usize,
        first_symbol: impl Fn(usize) -> (usize, Option<u32>),
        find_merge: impl Fn(Option<u32>, Option<u32>, Range<usize>) -> Option<Merge>,
    ) -> impl Iterator<Item = (Range<usize>, Option<u32>)> {
        self.symbols.clear();
        self.symbols.resize(length, Symbol { token: NONE, previous: NONE, end: 0, merge: NO_MERGE });
        let (mut previous, mut at) = (NONE, 0);
        while at < length {
            let (unit_length, token) = first_symbol(at);
            let end = at + unit_length;
            self.symbols[at] =
                Symbol { token: token.unwrap_or(NONE), previous, end: end as u32, merge: NO_MERGE };
            self.offer(previous, &find_merge);
            (previous, at) = (at as u32, end);
        }

        while let Some(Reverse(key)) = self.queue.pop() {
            let (rank, at) = ((key >> 32) as u32, key as u32);
            let left = self.symbols[at as usize];
            if left.merge.token == NONE || left.merge.rank != rank {
                continue; // One of the two has joined another since this was queued.
            }
            let right = &mut self.symbols[left.end as usize];
            right.merge = NO_MERGE;
            let end = right.end;
            self.symbols[at as usize] = Symbol { token: left.merge.token, end, merge: NO_MERGE, ..left };
            if let Some(next) = self.symbols.get_mut(end as usize) {
                next.previous = at;
                self.offer(at, &find_merge);
            }
            self.offer(left.previous, &find_merge);
        }

        let mut at = 0;
        std::iter::from_fn(move || {
            let symbol = self.symbols.get(at)?;
            let start = std::mem::replace(&mut at, symbol.end as usize);
            Some((start..at, symbol.token()))
        })
    }

    /// Looks up the symbol at `at` with its right neighbour, and queues their merge.
    #[inline]
    fn offer(
        &mut self,
        at: u32,
        find_merge: impl Fn(Option<u32>, Option<u32>, Range<usize>) -> Option<Merge>,
    ) {
        let Some(&left) = self.symbols.get(at as usize) else { return };
        let right = self.symbols[left.end as usize];
        let merge = find_merge(left.token(), right.token(), at as usize..right.end as usize);
        self.symbols[at as usize].merge = merge.unwrap_or(NO_MERGE);
        if let Some(merge) = merge {
            self.queue.push(Reverse(u64::from(merge.rank) << 32 | u64::from(at)));
        }
    }
}

const NONE: u32 = u32::MAX;
const NO_MERGE: Merge = Merge { rank: 0, token: NONE };

#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: u32,
    end: u32,
    /// With the symbol to its right.
    merge: Merge,
}

impl Symbol {
    fn token(self) -> Option<u32> {
        (self.token != NONE).then_some(self.token)
    }
}
