//! The functions that kernels call.

use std::cell::RefCell;

use sinter_plan::simulated::{Access, Block, Collective, Host, Signal, Thread};

use crate::fiber::{Stop, suspend};
use crate::local::Piece;
use crate::memory::Memory;
use crate::state::State;
use crate::{Problem, halves};

/// What [`Thread::block`] really points at.
#[repr(C)]
pub(crate) struct Context<'a> {
    pub block: Block,
    pub memory: &'a Memory,
    pub state: &'a RefCell<State>,
}

pub(crate) fn functions() -> Host {
    let (pack_halves, halves_sub, halves_mul_add) = halves::functions();
    Host { check, meet, signal, copy_start, exp2, pack_halves, halves_sub, halves_mul_add }
}

unsafe extern "C" fn check(thread: *const Thread, address: u64, access: Access, bytes: u32) {
    let action = |index, state: &mut State, memory: &Memory| match access {
        Access::GlobalRead | Access::GlobalWrite => memory.translate(access, address, bytes).map(drop),
        Access::LocalRead | Access::LocalWrite => state.local.check(index, access, address, bytes),
    };
    // SAFETY: a kernel passes its own argument.
    unsafe { serve(thread, action) }
}

unsafe extern "C" fn meet(thread: *const Thread, collective: Collective, parameter: u32, site: u32) {
    // SAFETY: a kernel passes its own argument.
    unsafe { suspend(thread, Stop::Meeting { collective, parameter, site }) }
}

unsafe extern "C" fn signal(thread: *const Thread, signal: Signal, parameter: u32) {
    // SAFETY: a kernel passes its own argument.
    unsafe { serve(thread, |index, state, _| state.signal(index, signal, parameter)) }
}

unsafe extern "C" fn copy_start(thread: *const Thread, local: u64, global: u64) {
    let action = |index, state: &mut State, memory: &Memory| {
        let source = memory.translate(Access::GlobalRead, global, size_of::<Piece>() as u32)?;
        // SAFETY: `translate` has checked the range.
        let piece = unsafe { source.cast::<Piece>().read() };
        state.start_copy(index, local, piece)
    };
    // SAFETY: a kernel passes its own argument.
    unsafe { serve(thread, action) }
}

extern "C" fn exp2(x: f32) -> f32 {
    x.exp2()
}

/// Acts for the running thread, and stops it for good if there is a problem.
///
/// # Safety
///
/// `thread` is the argument of the running kernel.
unsafe fn serve(thread: *const Thread, action: impl FnOnce(u32, &mut State, &Memory) -> Result<(), Problem>) {
    // SAFETY: the scheduler makes every thread, and its block is the first field of a `Context`.
    let (index, context) = unsafe { ((*thread).index, &*(*thread).block.cast::<Context>()) };
    let outcome = action(index, &mut context.state.borrow_mut(), context.memory);
    if let Err(problem) = outcome {
        context.state.borrow_mut().problem = Some(problem);
        // SAFETY: no borrow of the state is left, and the scheduler never resumes a faulted thread.
        unsafe { suspend(thread, Stop::Faulted) }
    }
}
