//! Runs one block: each subgroup in turn as far as the next barrier, and within a subgroup each
//! thread in turn as far as the next collective operation.

use std::cell::RefCell;
use std::ops::Range;

use sinter_plan::simulated::{Block, Collective, Kernel, MAX_ARGUMENTS, Thread};

use crate::error::Blame;
use crate::fiber::{Fiber, Stacks, Stop};
use crate::host::{self, Context};
use crate::memory::Memory;
use crate::state::State;
use crate::{Error, Fault, Options, Problem, wmma};

/// The most threads that take part in one shuffle or WMMA.
const WAVE_THREADS: u32 = 64;

/// What the blocks of a launch share.
pub(crate) struct Job<'a> {
    pub kernel: Kernel,
    pub code_to_device: u64,
    pub arguments: [u64; MAX_ARGUMENTS],
    pub threads: u32,
    pub local_bytes: u32,
    pub options: Options,
    pub memory: &'a Memory,
}

/// Runs blocks one after another, and keeps its memory between them.
#[derive(Default)]
pub(crate) struct Processor {
    stacks: Stacks,
    state: RefCell<State>,
}

struct Scheduler<'a> {
    job: &'a Job<'a>,
    context: &'a Context<'a>,
    stacks: &'a mut Stacks,
    fibers: Vec<Fiber>,
}

impl Processor {
    pub fn run(&mut self, job: &Job, [x, y]: [u32; 2]) -> Result<(), Error> {
        self.stacks.reserve(job.threads as usize)?;
        let state = self.state.get_mut();
        state.reset(job.threads, job.local_bytes, job.options.strict);
        let block = Block {
            host: host::functions(),
            arguments: job.arguments.as_ptr(),
            allocations: job.memory.table(),
            code_to_device: job.code_to_device,
            local: state.local.start(),
            local_unchecked: if job.options.strict { 0 } else { job.local_bytes.into() },
            x,
            y,
        };
        let context = Context { block, memory: job.memory, state: &self.state };
        let fibers = (0..job.threads).map(|_| Fiber::UNSTARTED).collect();
        let mut scheduler = Scheduler { job, context: &context, stacks: &mut self.stacks, fibers };
        scheduler.run_block().map_err(|(thread, problem)| Fault { block: [x, y], thread, problem }.into())
    }
}

impl Scheduler<'_> {
    fn run_block(&mut self) -> Result<(), Blame> {
        loop {
            let mut leader = None;
            for wave in self.in_turn(0..self.job.threads, WAVE_THREADS) {
                let stopped = self.run_wave(wave)?;
                agree(*leader.get_or_insert(stopped), stopped)?;
            }
            let mut state = self.context.state.borrow_mut();
            state.check_wgmma_match()?;
            match leader {
                Some((_, Stop::Meeting { .. })) => state.local.pass_barrier(),
                _ => return state.check_wgmma_finished(),
            }
        }
    }

    /// Odd blocks take their threads' runs backwards, so that no kernel can rely on one order.
    fn in_turn(&self, threads: Range<u32>, width: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        let count = (threads.end - threads.start).div_ceil(width);
        let backwards = (self.context.block.x ^ self.context.block.y) & 1 == 1;
        (0..count).map(move |turn| {
            let first = threads.start + width * if backwards { count - 1 - turn } else { turn };
            first..threads.end.min(first + width)
        })
    }

    /// Runs until all of the threads are at one barrier, or have ended. Gives the first that did.
    fn run_wave(&mut self, threads: Range<u32>) -> Result<(u32, Stop), Blame> {
        loop {
            let mut leader = None;
            for subgroup in self.in_turn(threads.clone(), self.job.options.subgroup) {
                let stopped = (subgroup.start, self.run_subgroup(subgroup)?);
                agree(*leader.get_or_insert(stopped), stopped)?;
            }
            match leader.expect("a wave has a subgroup") {
                (_, Stop::Meeting { collective, parameter, .. }) if collective != Collective::Barrier => {
                    self.context.state.borrow_mut().perform(collective, parameter, threads.clone())?;
                }
                stopped => return Ok(stopped),
            }
        }
    }

    /// Runs until all of the threads wait for other subgroups, or have ended.
    fn run_subgroup(&mut self, threads: Range<u32>) -> Result<Stop, Blame> {
        loop {
            let mut leader = None;
            for thread in threads.clone() {
                let stop = self.resume(thread);
                if stop == Stop::Faulted {
                    let problem = self.context.state.borrow_mut().problem.take();
                    return Err((thread, problem.expect("a thread that faults says why")));
                }
                agree((threads.start, *leader.get_or_insert(stop)), (thread, stop))?;
            }
            match leader.expect("a subgroup has a thread") {
                Stop::Meeting { collective, parameter, .. } if !spans_subgroups(collective, parameter) => {
                    self.context.state.borrow_mut().perform(collective, parameter, threads.clone())?;
                }
                stop => return Ok(stop),
            }
        }
    }

    #[inline]
    fn resume(&mut self, index: u32) -> Stop {
        let start = || {
            let exchange = self.context.state.borrow_mut().exchange_of(index);
            (self.job.kernel, Thread { block: std::ptr::from_ref(self.context).cast(), exchange, index })
        };
        // SAFETY: the context outlives the scheduler and its fibers, and the state's buffers do not
        // move while a block runs.
        unsafe { self.fibers[index as usize].resume(self.stacks, start) }
    }
}

fn spans_subgroups(collective: Collective, parameter: u32) -> bool {
    match collective {
        Collective::Barrier => true,
        Collective::ShuffleXor => parameter >= WAVE_THREADS / 2,
        Collective::Wmma => wmma::lanes(parameter) == WAVE_THREADS,
        _ => false,
    }
}

/// Two threads that should have stopped at the same place.
#[inline]
fn agree(a: (u32, Stop), b: (u32, Stop)) -> Result<(), Blame> {
    if a.1 == b.1 { Ok(()) } else { Err(disagreement(a, b)) }
}

#[cold]
fn disagreement(a: (u32, Stop), b: (u32, Stop)) -> Blame {
    for ((thread, stop), (absent, _)) in [(a, b), (b, a)] {
        if let Stop::Meeting { collective, .. } = stop
            && collective != Collective::Barrier
        {
            return (thread, Problem::Deadlock { collective, absent });
        }
    }
    let (thread, absent) = if a.1 == Stop::Ended { (b.0, a.0) } else { (a.0, b.0) };
    (thread, Problem::BarrierNotReached { absent })
}
