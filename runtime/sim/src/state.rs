//! The state of a running block, and the operations that its threads perform together or wait for.

use std::collections::VecDeque;
use std::ops::Range;

use sinter_plan::simulated::{Collective, Signal};

use crate::error::Blame;
use crate::local::{Local, Piece, WgmmaReads};
use crate::tiles::{self, Registers, TILE_THREADS};
use crate::{Problem, wmma};

/// Threads that start a wgmma together.
const WGMMA_THREADS: usize = 128;

#[derive(Default)]
pub(crate) struct State {
    pub local: Local,
    /// Set by a thread just before it stops with [`Stop::Faulted`](crate::fiber::Stop::Faulted).
    pub problem: Option<Problem>,
    /// The exchange registers of each [`TILE_THREADS`] threads.
    exchange: Vec<Registers>,
    threads: Vec<ThreadState>,
}

#[derive(Default)]
struct ThreadState {
    /// The local address and the bytes of each copy.
    copies: InFlight<(u64, Piece)>,
    wgmma: InFlight<WgmmaReads>,
    wgmma_started: u32,
    wgmma_fenced: bool,
}

/// Asynchronous operations, each with the number of its group.
struct InFlight<T> {
    operations: VecDeque<(u32, T)>,
    open_group: u32,
}

impl State {
    pub fn reset(&mut self, threads: u32, local_bytes: u32, strict: bool) {
        self.local.reset(threads, local_bytes, strict);
        let groups = (threads as usize).div_ceil(TILE_THREADS);
        if self.exchange.len() < groups {
            self.exchange.resize(groups, [[0; TILE_THREADS]; _]);
        }
        self.threads.resize_with(threads as usize, ThreadState::default);
        for thread in &mut self.threads {
            thread.copies.operations.clear();
            thread.wgmma.operations.clear();
            (thread.wgmma_started, thread.wgmma_fenced) = (0, false);
        }
    }

    pub fn exchange_of(&mut self, thread: u32) -> *mut u32 {
        let (group, lane) = (thread as usize / TILE_THREADS, thread as usize % TILE_THREADS);
        self.exchange.as_mut_ptr().wrapping_add(group).cast::<u32>().wrapping_add(lane)
    }

    /// Performs an operation at which all threads of a subgroup or a wave have arrived.
    pub fn perform(
        &mut self,
        collective: Collective,
        parameter: u32,
        threads: Range<u32>,
    ) -> Result<(), Blame> {
        if collective == Collective::ShuffleXor {
            return self.shuffle(parameter, threads);
        }
        if !threads.len().is_multiple_of(TILE_THREADS) {
            return Err((threads.start, Problem::Deadlock { collective, absent: threads.end }));
        }
        if collective == Collective::Wmma {
            let lanes = wmma::lanes(parameter) as usize;
            if !threads.len().is_multiple_of(lanes) {
                return Err((threads.start, Problem::Deadlock { collective, absent: threads.end }));
            }
            let groups = &mut self.exchange
                [threads.start as usize / TILE_THREADS..threads.end as usize / TILE_THREADS];
            groups.chunks_mut(lanes / TILE_THREADS).for_each(|wave| wmma::multiply(wave, parameter as usize));
            return Ok(());
        }
        for first in threads.step_by(TILE_THREADS) {
            let registers = &mut self.exchange[first as usize / TILE_THREADS];
            match collective {
                Collective::LoadTiles => tiles::load(registers, parameter == 1, &mut self.local, first)?,
                Collective::Mma => tiles::mma(registers),
                Collective::Wgmma => {
                    let reads = tiles::wgmma(registers, parameter, &mut self.local, first)?;
                    for index in first..first + TILE_THREADS as u32 {
                        let thread = &mut self.threads[index as usize];
                        if !thread.wgmma_fenced {
                            return Err((index, Problem::WgmmaUnfenced));
                        }
                        thread.wgmma.start(reads);
                        thread.wgmma_started += 1;
                    }
                }
                Collective::Barrier | Collective::ShuffleXor | Collective::Wmma => {
                    unreachable!("not an operation on tiles")
                }
            }
        }
        Ok(())
    }

    /// Subgroups compute their parts of a wgmma alone, so this checks at each barrier that
    /// all four have kept up.
    pub fn check_wgmma_match(&self) -> Result<(), Blame> {
        let started = |thread: usize| self.threads.get(thread).map_or(0, |thread| thread.wgmma_started);
        for other in (0..self.threads.len().next_multiple_of(WGMMA_THREADS)).step_by(TILE_THREADS) {
            let first = other - other % WGMMA_THREADS;
            if started(first) != started(other) {
                let (thread, absent) =
                    if started(first) > started(other) { (first, other) } else { (other, first) };
                let collective = Collective::Wgmma;
                return Err((thread as u32, Problem::Deadlock { collective, absent: absent as u32 }));
            }
        }
        Ok(())
    }

    pub fn check_wgmma_finished(&self) -> Result<(), Blame> {
        let unfinished = self.threads.iter().position(|thread| !thread.wgmma.operations.is_empty());
        unfinished.map_or(Ok(()), |thread| Err((thread as u32, Problem::WgmmaUnfinished)))
    }

    fn shuffle(&mut self, mask: u32, threads: Range<u32>) -> Result<(), Blame> {
        let groups = &mut self.exchange[threads.start as usize / TILE_THREADS..];
        let mut sent = [[0; TILE_THREADS]; 2];
        for (sent, registers) in sent.iter_mut().zip(&groups[..threads.len().div_ceil(TILE_THREADS)]) {
            *sent = registers[0];
        }
        let sent = &sent.as_flattened()[..threads.len()];
        for (lane, thread) in threads.enumerate() {
            let Some(&value) = sent.get(lane ^ mask as usize) else {
                let collective = Collective::ShuffleXor;
                return Err((thread, Problem::Deadlock { collective, absent: thread ^ mask }));
            };
            groups[lane / TILE_THREADS][0][lane % TILE_THREADS] = value;
        }
        Ok(())
    }

    /// The piece lands at the local address when the thread has waited for its group.
    pub fn start_copy(&mut self, index: u32, address: u64, piece: Piece) -> Result<(), Problem> {
        self.local.start_copy(index, address)?;
        self.threads[index as usize].copies.start((address, piece));
        Ok(())
    }

    pub fn signal(&mut self, index: u32, signal: Signal, parameter: u32) -> Result<(), Problem> {
        let thread = &mut self.threads[index as usize];
        match signal {
            Signal::CopyCommit => thread.copies.commit(),
            Signal::CopyWait => {
                while let Some((address, piece)) = thread.copies.finish(parameter) {
                    self.local.finish_copy(index, address, piece);
                }
            }
            Signal::WgmmaFence => thread.wgmma_fenced = true,
            Signal::WgmmaCommit => thread.wgmma.commit(),
            Signal::WgmmaWait => {
                while let Some(reads) = thread.wgmma.finish(parameter) {
                    if (index as usize).is_multiple_of(TILE_THREADS) {
                        self.local.finish_wgmma_read(index, reads)?;
                    }
                }
            }
            Signal::ProxyFence => self.local.publish(index),
            Signal::Stuck => return Err(Problem::Stuck),
        }
        Ok(())
    }
}

impl<T> InFlight<T> {
    fn start(&mut self, operation: T) {
        self.operations.push_back((self.open_group, operation));
    }

    fn commit(&mut self) {
        self.open_group = self.open_group.wrapping_add(1);
    }

    /// The oldest operation that is in neither the open group nor the last `unfinished` closed ones.
    fn finish(&mut self, unfinished: u32) -> Option<T> {
        let is_due = |(group, _): &mut (u32, T)| self.open_group.wrapping_sub(*group) > unfinished;
        self.operations.pop_front_if(is_due).map(|(_, operation)| operation)
    }
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self { operations: VecDeque::new(), open_group: 0 }
    }
}
