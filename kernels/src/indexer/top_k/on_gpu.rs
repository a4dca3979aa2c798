//! Bisects for the least key that is chosen, with no atomics.
//!
//! Each step of a bisection counts keys, which is quick only for keys in registers. So two passes first narrow
//! the rows down. One leaves the best key of each of many interleaved sets, and if enough of those reach a bound,
//! so do enough rows. The other lists the few *candidates* that reach it. If a thread has more of them than it can
//! hold, as when most keys are equal, every step reads all the rows instead.

use super::{ABSENT, Choice};
use crate::Gpu;
use crate::block::Block;
use crate::lang::*;

/// The keys that a thread holds. It gets about four candidates.
const HELD: u32 = 16;

/// A key, or [`ABSENT`], and its row.
#[derive(Clone, Copy)]
struct Item {
    key: Val,
    row: Val,
}

/// Runs its argument on each of a thread's items, in batches.
type Items<'a> = &'a dyn Fn(&dyn Fn(&[Item]));

/// So many items reach a bound.
#[derive(Clone, Copy)]
struct Cut {
    bound: Val,
    count: Val,
}

pub(super) fn threads(count: u32, gpu: Gpu) -> u32 {
    let fitting = 1 << (gpu.local_bytes / 2 / (4 * HELD)).ilog2();
    (count / 4).next_power_of_two().clamp(64, 512).min(fitting)
}

pub(super) fn choose(choice: Choice, threads: u32) {
    let (block, held) = (Block::new(threads), threads * HELD);
    let stored = |body: &dyn Fn(&[Item])| {
        repeat_range(0, choice.rows, held, |first| {
            let item = |turn: u32| {
                let row = first + gpu::thread() + turn * threads;
                Item { key: row.lt(choice.rows).select(choice.key(row.min(choice.rows - 1)), ABSENT), row }
            };
            body(&(0..HELD).map(item).collect::<Vec<_>>());
        });
    };
    let best: Vec<Var> = (0..HELD).map(|_| Var::new(ABSENT)).collect();
    stored(&|items| best.iter().zip(items).for_each(|(best, item)| best.update(|best| best.max(item.key))));
    let best = Var::get_all(&best);
    let highest = block.reduce(best.iter().copied().reduce(Val::max).expect("it holds some"), Val::max);
    if held < choice.count {
        return take(choice, block, &stored, Cut { bound: int(ABSENT + 1), count: choice.rows }, highest);
    }

    let lowest = best.iter().fold(highest, |lowest, &key| key.equals(ABSENT).select(lowest, lowest.min(key)));
    let all = Cut { bound: block.reduce(lowest, Val::min), count: choice.rows.min(held) };
    let reaching = |bound: Val| best.iter().fold(int(0), |count, key| count + key.ge(bound).select(1, 0));
    let bound = bisect(block, &reaching, all, highest, [choice.count, choice.count + choice.count / 8]).bound;

    let (lists, listed) = (local(4 * held), Var::new(0));
    let entry = |index: Val| lists.at(gpu::thread(), 4).at(index, 4 * threads);
    entry(int(0)).store(I32, 0);
    stored(&|items| {
        for item in items {
            when(item.key.ge(bound), || {
                entry(listed.get().min(HELD - 1)).store(I32, item.row);
                listed.update(|listed| listed + 1);
            });
        }
    });
    let listed = listed.get();
    let cut = Cut { bound, count: block.reduce(listed, |a, b| a + b) };
    let among_candidates = || {
        let candidate = |index: u32| {
            let row = entry(listed.gt(index).select(index, 0)).load_int();
            Item { key: listed.gt(index).select(choice.key(row), ABSENT), row }
        };
        let candidates: Vec<Item> = (0..HELD).map(candidate).collect();
        take(choice, block, &|body| body(&candidates), cut, highest);
    };
    let overflows = block.reduce(listed, Val::max).gt(HELD);
    branch(overflows, || take(choice, block, &stored, cut, highest), among_candidates);
}

/// Lists the chosen rows, given a cut that leaves enough.
fn take(choice: Choice, block: Block, items: Items, cut: Cut, highest: Val) {
    let count = |passes: &dyn Fn(&Item) -> Val| {
        let count = Var::new(0);
        items(&|items| items.iter().for_each(|item| count.update(|count| count + passes(item).select(1, 0))));
        count.get()
    };
    let exactly = [choice.count; 2];
    let least = bisect(block, &|bound| count(&|item| item.key.ge(bound)), cut, highest, exactly);
    // Among the rows that have the least key, the earlier ones count as higher.
    let wins = |item: &Item, bound: Val| {
        item.key.gt(least.bound) | (item.key.equals(least.bound) & (-item.row).ge(bound))
    };
    let all_ties = Cut { bound: -choice.rows, ..least };
    let last = bisect(block, &|bound| count(&|item| wins(item, bound)), all_ties, int(0), exactly).bound;
    let rank = Var::new(block.prefix_sum(count(&|item| wins(item, last))).before);
    items(&|items| items.iter().for_each(|item| when(wins(item, last), || choice.take(rank, item.row))));
}

/// Raises a cut while it leaves more than `enough`, but never so far that it leaves fewer than `wanted`.
/// `reaching` counts a thread's own items.
fn bisect(
    block: Block,
    reaching: &dyn Fn(Val) -> Val,
    start: Cut,
    highest: Val,
    [wanted, enough]: [u32; 2],
) -> Cut {
    let [low, count, high] = [start.bound, start.count, highest].map(Var::new);
    repeat_while(
        || low.get().lt(high.get()) & count.get().gt(enough),
        || {
            let middle = high.get() - ((high.get() - low.get()) >> 1);
            let reached = block.reduce(reaching(middle), |a, b| a + b);
            let is_enough = reached.ge(wanted);
            low.update(|low| is_enough.select(middle, low));
            count.update(|count| is_enough.select(reached, count));
            high.update(|high| is_enough.select(high, middle - 1));
        },
    );
    Cut { bound: low.get(), count: count.get() }
}
