//! Moves a GPU kernel's lookup tables to local memory.
//!
//! The threads of a subgroup look up scattered entries. The first cache level serves those a line
//! at a time, and local memory a bank at a time. Where there is room, each entry is repeated across
//! the banks, so that no two threads meet in one.

use super::ir::{Kernel, Op};
use super::rewrite::{expand_operations, old_value, retrace};
use super::{I32, Ptr, Val, gpu, local, repeat_range, table};

/// A block of this many threads has a processor to itself, and enough work to repay large copies.
const LARGE_BLOCK: u32 = 512;
const MOST_REPEATED_BYTES: u32 = 48 << 10;

/// The kernel with its tables copied at its start, unless that would pass `most_bytes` of local memory.
pub(crate) fn keep_local(kernel: Kernel, most_bytes: u32) -> Kernel {
    let is_looked_up = |&(index, _): &(u32, _)| kernel.uses(|op| *op == Op::Lookup(index));
    let tables: Vec<(u32, Vec<u32>)> = (0..).zip(kernel.tables.clone()).filter(is_looked_up).collect();
    let bytes: u32 = tables.iter().map(|(_, words)| (4 * words.len() as u32).next_multiple_of(64)).sum();
    let room = most_bytes.saturating_sub(kernel.local_bytes);
    if tables.is_empty() || bytes > room {
        return kernel;
    }
    let fits =
        |copies: &u32| kernel.threads >= LARGE_BLOCK && copies * bytes <= room.min(MOST_REPEATED_BYTES);
    let copies = [32, 16].into_iter().find(fits).unwrap_or(1);
    let threads = kernel.threads;
    retrace(kernel, |body| {
        let copy = |(index, words): &(u32, Vec<u32>)| {
            let entries = words.len() as u32;
            let start = local(4 * entries * copies);
            repeat_range(gpu::thread(), entries, threads, |entry| {
                let word = table(words).at(entry, 4).load_int();
                let lanes = copies.min(4);
                // Neighbouring threads start in different banks.
                for turn in 0..copies / lanes {
                    let place = start.at(entry, 4 * copies).at((entry + turn) % (copies / lanes), 4 * lanes);
                    place.store(I32, word.splat(lanes));
                }
            });
            LocalTable { index: *index, start: start.at(gpu::thread() % copies, 4), entries, copies }
        };
        let tables: Vec<LocalTable> = tables.iter().map(copy).collect();
        gpu::barrier();
        expand_operations(body, &|op, operands| {
            let table = tables.iter().find(|table| *op == Op::Lookup(table.index))?;
            Some(table.look_up(old_value(operands[0])))
        });
    })
}

struct LocalTable {
    /// Among the kernel's tables.
    index: u32,
    start: Ptr,
    entries: u32,
    copies: u32,
}

impl LocalTable {
    fn look_up(&self, entry: Val) -> Val {
        self.start.at(entry & (self.entries - 1), 4 * self.copies).load_int()
    }
}
