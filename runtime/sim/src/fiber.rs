//! GPU threads as fibers.

use corosensei::stack::{DefaultStack, Stack, StackPointer};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use sinter_plan::simulated::{Collective, Kernel, Thread};

use crate::Error;

const STACK_BYTES: usize = 256 << 10;

/// Why a thread is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Meeting { collective: Collective, parameter: u32, site: u32 },
    Faulted,
    Ended,
}

/// A thread from its start to its end. Dropping it abandons the thread wherever it has stopped.
pub(crate) struct Fiber(Option<Coroutine<(), Stop, (), StaggeredStack>>);

/// Stacks that no thread is using. The last one returned is the first one taken, so threads that
/// never meet all run on one warm stack.
#[derive(Default)]
pub(crate) struct Stacks {
    spare: Vec<StaggeredStack>,
    made: usize,
}

/// Starts at a different place in its page than its neighbours do, or else the frames of a subgroup
/// would all compete for the same few cache sets.
struct StaggeredStack {
    stack: DefaultStack,
    stagger: usize,
}

/// What a kernel's `thread` argument really points at.
#[repr(C)]
struct Frame<'a> {
    thread: Thread,
    yielder: &'a Yielder<(), Stop>,
}

impl Stacks {
    pub fn reserve(&mut self, count: usize) -> Result<(), Error> {
        while self.spare.len() < count {
            let stack = DefaultStack::new(STACK_BYTES)
                .map_err(|cause| Error::OutOfMemory { bytes: STACK_BYTES as u64, cause })?;
            self.spare.push(StaggeredStack { stack, stagger: self.made * 11 % 64 * 64 });
            self.made += 1;
        }
        Ok(())
    }
}

impl Fiber {
    pub const UNSTARTED: Self = Self(None);

    /// Runs the thread until it stops, first starting it on a reserved stack if need be.
    ///
    /// # Safety
    ///
    /// `start` gives a kernel and its argument, whose pointers stay valid as long as the fiber runs.
    #[inline]
    pub unsafe fn resume(&mut self, stacks: &mut Stacks, start: impl FnOnce() -> (Kernel, Thread)) -> Stop {
        let coroutine = self.0.get_or_insert_with(|| {
            let (kernel, thread) = start();
            let stack = stacks.spare.pop().expect("a stack is reserved for each thread");
            Coroutine::with_stack(stack, move |yielder, ()| {
                let frame = Frame { thread, yielder };
                // SAFETY: the caller of `resume` vouches for both.
                unsafe { kernel((&raw const frame).cast()) }
            })
        });
        match coroutine.resume(()) {
            CoroutineResult::Yield(stop) => stop,
            CoroutineResult::Return(()) => {
                stacks.spare.extend(self.0.take().map(Coroutine::into_stack));
                Stop::Ended
            }
        }
    }
}

/// Returns to [`Fiber::resume`].
///
/// # Safety
///
/// `thread` is the argument of the running kernel, and no caller holds anything that needs dropping.
#[inline]
pub(crate) unsafe fn suspend(thread: *const Thread, stop: Stop) {
    // SAFETY: every kernel argument is the first field of a `Frame` on the running fiber's stack.
    unsafe { &*thread.cast::<Frame>() }.yielder.suspend(stop);
}

impl Drop for Fiber {
    fn drop(&mut self) {
        if let Some(coroutine) = &mut self.0 {
            // SAFETY: a suspended thread holds nothing that needs dropping. Its kernel has no unwind
            // tables, so the usual unwinding would abort.
            unsafe { coroutine.force_reset() }
        }
    }
}

// SAFETY: it is a `DefaultStack`, guard page included, less an aligned 4 KiB at most of its top.
unsafe impl Stack for StaggeredStack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.stack.base().get() - self.stagger).expect("a stack is not at address zero")
    }

    fn limit(&self) -> StackPointer {
        self.stack.limit()
    }
}
