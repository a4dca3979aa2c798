//! The loop that byte-level BPE and SentencePiece share: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

/// Longer runs are cut before they are merged, since merging takes about 30 bytes for each byte.
pub const LONGEST_RUN: usize = 1 << 20;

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
    queue: Queue,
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
        self.queue.start(length);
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

        while let Some((rank, at)) = self.queue.pop() {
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
            self.queue.push(merge.rank, at);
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

/// Yields merges by rank, then by position.
///
/// A short run uses the heap alone. In a long one the heap would grow with the text, so merges wait in one list
/// for each rank, and the heap holds only those that arrive while their rank or a later one is being served.
#[derive(Default)]
struct Queue {
    waiting: BTreeMap<u32, Vec<u32>>,
    serving_rank: u32,
    /// Positions, descending.
    serving: Vec<u32>,
    heap: BinaryHeap<Reverse<(u32, u32)>>,
}

impl Queue {
    const LONG_RUN: usize = 1024;

    fn start(&mut self, run_length: usize) {
        self.serving_rank = if run_length < Self::LONG_RUN { u32::MAX } else { 0 };
    }

    #[inline]
    fn push(&mut self, rank: u32, at: u32) {
        if rank <= self.serving_rank {
            self.heap.push(Reverse((rank, at)));
        } else {
            self.waiting.entry(rank).or_default().push(at);
        }
    }

    #[inline]
    fn pop(&mut self) -> Option<(u32, u32)> {
        if self.heap.is_empty() && self.serving.is_empty() {
            (self.serving_rank, self.serving) = self.waiting.pop_first()?;
            // The list is a few ascending stretches, which this sort joins in linear time.
            self.serving.sort();
            self.serving.reverse();
        }
        let served = self.serving.last().map(|&at| (self.serving_rank, at));
        if served.is_some_and(|served| self.heap.peek().is_none_or(|&Reverse(urgent)| served < urgent)) {
            self.serving.pop();
            return served;
        }
        self.heap.pop().map(|Reverse(urgent)| urgent)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Ranks are arbitrary here, so ties occur, and a merge can make way for a better one.
    #[test]
    fn short_and_long_runs_merge_as_the_definition_says() {
        let mut random = StdRng::seed_from_u64(3);
        let mut merger = Merger::default();
        for length in [1, 2, 7, 100, Queue::LONG_RUN, 1500, 30].repeat(6) {
            let mut merge = |_| Merge { rank: random.random_range(0..12), token: random.random_range(0..6) };
            let table: Vec<Option<Merge>> =
                (0..36).map(|pair| Some(merge(pair)).filter(|it| it.rank < 6)).collect();
            let find = |left: u32, right: u32| table[(left * 6 + right) as usize];
            let units: Vec<u32> = (0..length).map(|_| random.random_range(0..6)).collect();

            let mut expected = units.clone();
            let best = |tokens: &[u32]| {
                let merges = tokens
                    .windows(2)
                    .enumerate()
                    .filter_map(|(at, pair)| Some((at, find(pair[0], pair[1])?)));
                merges.min_by_key(|(_, merge)| merge.rank)
            };
            while let Some((at, merge)) = best(&expected) {
                expected.splice(at..at + 2, [merge.token]);
            }

            let symbols = merger.run(length, |at| (1, Some(units[at])), |left, right, _| find(left?, right?));
            assert_eq!(symbols.map(|(_, token)| token.unwrap()).collect::<Vec<_>>(), expected);
        }
    }
}
