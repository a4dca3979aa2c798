//! How programs share blocks among threads.

use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::Mmap;
use sinter_kernels::lang::*;
use sinter_plan::abi::{self, FINISHED_STRIDE, Worker};
use sinter_plan::{Address, Grid, Launch, Region, RowCount, StepCounts};

use super::super::{append_programs, lower_kernels};
use super::{executable, processor};

const ACROSS: u32 = 7;
const MOST_BLOCKS: usize = 256;

/// What `record` writes for each block: the times that it ran, its thread's mark, whether it was
/// that thread's first, and the times that block 0 of the launch before had run.
type Record = [u32; 4];

/// Launch `i` records in slice `i + 1` of the scratch region.
struct Fixture {
    code: Mmap,
    entry: usize,
    threads: u32,
    launches: usize,
    step: [AtomicU32; 3],
    scratch: Vec<AtomicU32>,
    claims: Vec<AtomicU32>,
    finished: Vec<AtomicU32>,
}

impl Fixture {
    fn new(grids: &[Grid], counts: StepCounts, threads: u32) -> Self {
        let record = trace("record", 1, || {
            let place = argument(1).at(block_y() * ACROSS + block_x(), 16);
            let first = first_block().select(1, 0);
            place.store(
                I32,
                vector(&[place.load_int() + 1, local(4).load_int(), first, argument(0).load_int()]),
            );
        });
        let slice =
            |index: usize| Address { region: Region::Scratch, offset: (16 * MOST_BLOCKS * index) as u64 };
        let launch =
            |(index, &grid)| Launch { kernel: 1, grid, arguments: vec![slice(index), slice(index + 1)] };
        let host = processor("native");
        let (mut code, entries) = lower_kernels(&host, &[trace("unused", 1, || {}), record]).unwrap();
        let programs = [Vec::new(), grids.iter().enumerate().map(launch).collect()];
        let entry = append_programs(&host, &mut code, &entries, &programs).unwrap()[1] as usize;
        let zeros = |count| (0..count).map(|_| AtomicU32::new(0)).collect();
        Self {
            code: executable(&code),
            entry,
            threads,
            launches: grids.len(),
            step: [counts.tokens, counts.outputs, counts.spans].map(AtomicU32::new),
            scratch: zeros(4 * MOST_BLOCKS * (grids.len() + 1)),
            claims: zeros(threads as usize * grids.len()),
            finished: zeros(FINISHED_STRIDE * grids.len()),
        }
    }

    fn run(&self, index: u32) {
        unsafe extern "C" fn wait(_: *const Worker, counter: *const AtomicU32, goal: u32) {
            // SAFETY: the counter is an entry of `finished`.
            while unsafe { &*counter }.load(Ordering::Acquire) < goal {
                std::thread::yield_now();
            }
        }
        let regions = [std::ptr::null(), self.scratch.as_ptr(), self.step.as_ptr()];
        let mut mark = 100 + index;
        let worker = Worker {
            regions: regions.as_ptr().cast(),
            local: (&raw mut mark).cast(),
            claims: self.claims.as_ptr(),
            finished: self.finished.as_ptr(),
            wait,
            index,
            threads: self.threads,
            claims_stride: self.launches as u32,
        };
        // SAFETY: this is a program's entry, and the worker has all that it uses.
        unsafe { std::mem::transmute::<*const u8, abi::Program>(self.code[self.entry..].as_ptr())(&worker) }
    }

    /// Of the blocks that have run.
    fn records(&self, launch: usize) -> Vec<Record> {
        let words = values(&self.scratch[4 * MOST_BLOCKS * (launch + 1)..][..4 * MOST_BLOCKS]);
        words.as_chunks().0.iter().copied().filter(|record: &Record| record[0] > 0).collect()
    }
}

fn values(words: &[AtomicU32]) -> Vec<u32> {
    words.iter().map(|word| word.load(Ordering::Relaxed)).collect()
}

#[test]
fn every_block_runs_once_and_after_the_launch_before() {
    let grids = [
        Grid::fixed(ACROSS, 3),
        Grid::tiled(ACROSS, RowCount::Tokens, 4),
        Grid { x: ACROSS, rows: RowCount::Tokens, per_row: 2, tile: 3, per_span: 2, extra: 1 },
        Grid::fixed(1, 1),
        Grid::tiled(ACROSS, RowCount::Outputs, 1),
    ];
    for (threads, tokens, outputs, spans) in [(1, 1, 1, 1), (2, 13, 0, 0), (3, 32, 2, 3), (16, 5, 1, 2)] {
        let counts = StepCounts { tokens, outputs, spans };
        let fixture = &Fixture::new(&grids, counts, threads);
        std::thread::scope(|scope| {
            (0..threads).for_each(|index| drop(scope.spawn(move || fixture.run(index))))
        });
        for (launch, grid) in grids.iter().enumerate() {
            let records = fixture.records(launch);
            assert_eq!(records.len() as u32, grid.x * grid.y(counts), "{grid:?} with {counts:?}");
            assert!(records.iter().all(|record| record[0] == 1 && record[3] == u32::from(launch > 0)));
            for mark in records.iter().map(|record| record[1]) {
                assert_eq!(records.iter().filter(|record| record[1] == mark && record[2] == 1).count(), 1);
            }
        }
    }
}

#[test]
fn a_lone_thread_starts_with_its_share_and_late_ones_do_nothing() {
    let fixture = Fixture::new(&[Grid::fixed(ACROSS, 2)], StepCounts { tokens: 1, outputs: 1, spans: 1 }, 3);
    for index in [1, 0, 2] {
        fixture.run(index);
        let expected: Vec<Record> = (0..14).map(|block| [1, 101, u32::from(block == 4), 0]).collect();
        assert_eq!(fixture.records(0), expected);
        assert_eq!(values(&fixture.claims), [4, 5, 5]);
        assert_eq!(values(&fixture.finished)[0], 14);
    }
}
