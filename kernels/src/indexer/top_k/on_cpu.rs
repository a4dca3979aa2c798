//! A radix select: each histogram gives some more bits of the least key that is chosen.

use super::{ABSENT, Choice};
use crate::lang::*;

/// The lowest bit and the width of each digit.
const DIGITS: [(u32, u32); 3] = [(21, 11), (10, 11), (0, 10)];

pub(super) fn choose(choice: Choice) {
    let histogram = local(4 << 11);
    let count_of = |digit: Val| histogram.at(digit, 4);
    // `wanted` is how many of the keys that start with `prefix` are chosen.
    let (prefix, wanted) = (Var::new(0), Var::new(choice.count));
    for (lowest, bits) in DIGITS {
        repeat(1u32 << bits, |digit| count_of(digit).store(I32, 0));
        repeat(choice.rows, |row| {
            let leading = (choice.key(row) ^ ABSENT) >> lowest;
            when((leading >> bits).equals(prefix.get()), || {
                let count = count_of(leading & ((1 << bits) - 1));
                count.store(I32, count.load_int() + 1);
            });
        });
        let digit = Var::new((1u32 << bits) - 1);
        repeat_while(
            || count_of(digit.get()).load_int().lt(wanted.get()),
            || {
                wanted.update(|wanted| wanted - count_of(digit.get()).load_int());
                digit.update(|digit| digit - 1);
            },
        );
        prefix.update(|prefix| (prefix << bits) | digit.get());
    }
    let (least, rank) = (prefix.get() ^ ABSENT, Var::new(0));
    repeat(choice.rows, |row| {
        let key = choice.key(row);
        let wins_tie = key.equals(least) & wanted.get().gt(0);
        wanted.update(|wanted| wanted - wins_tie.select(1, 0));
        when(key.gt(least) | wins_tie, || choice.take(rank, row));
    });
}
