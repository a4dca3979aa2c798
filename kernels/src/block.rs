//! What the threads of a block compute together. All of them must call each function, and each ends with a
//! barrier.

use crate::lang::gpu::PrefixSum;
use crate::lang::*;

pub(crate) const SUBGROUP: u32 = 32;

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub threads: u32,
    /// A word for each subgroup, and at least two.
    words: Ptr,
}

impl Block {
    pub fn new(threads: u32) -> Self {
        Self { threads, words: local(4 * (threads / SUBGROUP).max(2)) }
    }

    /// Gives every thread the combination of all threads' values.
    pub fn reduce(self, value: Val, combine: fn(Val, Val) -> Val) -> Val {
        let of_subgroup = gpu::reduce(value, SUBGROUP, combine);
        self.of_each_subgroup(of_subgroup).into_iter().reduce(combine).expect("a block has a subgroup")
    }

    pub fn prefix_sum(self, value: Val) -> PrefixSum {
        let zero = if value.element() == F32 { float(0.0) } else { int(0) };
        let mut within = PrefixSum { before: zero, all: value };
        for distance in (0..SUBGROUP.ilog2()).map(|level| 1 << level) {
            let other_half = gpu::shuffle_xor(within.all, distance);
            let is_upper_half = (gpu::thread() & distance).differs(0);
            within.before = within.before + is_upper_half.select(other_half, zero);
            within.all = within.all + other_half;
        }
        let own_subgroup = gpu::thread() / SUBGROUP;
        let mut across = PrefixSum { before: zero, all: zero };
        for (subgroup, total) in (0..).zip(self.of_each_subgroup(within.all)) {
            across.before = own_subgroup.equals(int(subgroup)).select(across.all, across.before);
            across.all = across.all + total;
        }
        PrefixSum { before: across.before + within.before, all: across.all }
    }

    /// Gives every thread the values that thread `source` has.
    pub fn broadcast(self, source: Val, values: [Val; 2]) -> [Val; 2] {
        let place = |index: usize| self.words.at(index as u32, 4);
        when(gpu::thread().equals(source), || {
            for (index, value) in values.into_iter().enumerate() {
                place(index).store(value.element(), value);
            }
        });
        gpu::barrier();
        let values = std::array::from_fn(|index| place(index).load(values[index].element(), 1));
        gpu::barrier();
        values
    }

    /// Takes a value on which the threads of each subgroup agree.
    fn of_each_subgroup(self, value: Val) -> Vec<Val> {
        let (subgroup, lane) = (gpu::thread() / SUBGROUP, gpu::thread() % SUBGROUP);
        when(lane.equals(0), || self.words.at(subgroup, 4).store(value.element(), value));
        gpu::barrier();
        let load = |subgroup: u32| self.words.at(subgroup, 4).load(value.element(), 1);
        let values = (0..self.threads / SUBGROUP).map(load).collect();
        gpu::barrier();
        values
    }
}
