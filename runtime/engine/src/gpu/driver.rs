//! All that the runtime asks of a GPU vendor.

use std::time::Duration;

use sinter_plan::Kernel;

/// The error says what failed, without the device's name.
pub(crate) type DriverResult<T = ()> = Result<T, String>;

/// One device. Work that is queued runs in order, and may end after the call returns.
/// Dropping the driver frees everything that it handed out.
pub(crate) trait Driver {
    /// `None` where the driver cannot say.
    fn free_bytes(&mut self) -> DriverResult<Option<u64>>;

    /// Whether its memory is the host's, so that both draw on [`Self::free_bytes`].
    fn shares_host_memory(&self) -> bool {
        false
    }

    /// The address of a range for each size, aligned to 256 bytes. Their contents are undefined.
    fn allocate(&mut self, sizes: &[u64]) -> DriverResult<Vec<u64>>;

    /// Frees a range that was allocated alone, once no queued work uses it.
    fn free(&mut self, address: u64) -> DriverResult;

    /// Zeroed host memory, aligned to 256 bytes, that the driver's devices copy at full speed.
    fn allocate_pinned(&mut self, bytes: u64) -> DriverResult<*mut u8>;

    /// # Safety
    /// Nothing may use the memory again, queued work included.
    unsafe fn free_pinned(&mut self, memory: *mut u8) -> DriverResult;

    /// Launches then name these kernels by index.
    fn load(&mut self, code: &[u8], kernels: &[Kernel]) -> DriverResult;

    fn zero(&mut self, address: u64, bytes: u64) -> DriverResult;

    /// # Safety
    /// The host's range must be pinned, and stay valid and unchanged until the copy has run.
    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult;

    /// # Safety
    /// The host's range must be pinned, and stay valid and unused until the copy has run.
    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: u64) -> DriverResult;

    /// Neither side of the grid is zero. With `early`, the previous work in the queue is a launch,
    /// and this kernel waits for its end by itself.
    fn launch(&mut self, kernel: u32, grid: [u32; 2], arguments: &[u64], early: bool) -> DriverResult;

    /// Waits for all queued work.
    fn synchronize(&mut self) -> DriverResult;

    /// Only `timed` events can be given to [`elapsed`](Self::elapsed).
    fn create_event(&mut self, timed: bool) -> DriverResult<Event>;

    /// Sets the event to the present end of the queue.
    fn record(&mut self, event: Event) -> DriverResult;

    /// Waits until the queue has reached the event. Returns at once if it was never recorded.
    fn await_event(&mut self, event: Event) -> DriverResult;

    /// The time between two events that the queue has reached.
    fn elapsed(&mut self, start: Event, end: Event) -> DriverResult<Duration>;

    /// Holds the queue back, so that timed work is all queued before it starts.
    fn stall(&mut self, _time: Duration) -> DriverResult {
        Ok(())
    }

    /// Lets copies read a range of the host's own memory at full speed, until [`unpin`](Self::unpin).
    ///
    /// # Safety
    /// The range must be mapped for as long.
    unsafe fn pin(&mut self, _start: *mut u8, _bytes: u64, _is_writable: bool) -> DriverResult {
        Ok(())
    }

    /// No queued work may read the range.
    fn unpin(&mut self) {}

    /// As [`upload`](Self::upload), from memory that need not be pinned. If it is not, the driver stages the
    /// copy, and the call takes about as long.
    ///
    /// # Safety
    /// The host's range must stay valid and unchanged until the copy has run.
    unsafe fn upload_weights(&mut self, to: u64, from: *const u8, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.upload(to, from, bytes) }
    }

    /// Chooses the queue of all later calls. A driver may have only one for both.
    fn use_queue(&mut self, queue: Queue) -> DriverResult;

    /// Has later work wait until the other queue has reached an event.
    fn follow(&mut self, event: Event) -> DriverResult;

    /// `None` where the driver cannot record and replay work.
    fn graphs(&mut self) -> Option<&mut dyn Graphs> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Queue {
    #[default]
    Compute,
    /// It brings weights from the host meanwhile.
    Weights,
}

/// Replays many launches and copies at the cost of one.
pub(crate) trait Graphs {
    /// Work that is queued from now until [`end`](Self::end) is recorded and not run.
    fn begin(&mut self) -> DriverResult;

    fn end(&mut self) -> DriverResult<Graph>;

    fn replay(&mut self, graph: Graph) -> DriverResult;

    fn destroy(&mut self, graph: Graph) -> DriverResult;

    /// Whether some releases of the driver have these functions, but cannot record all that a step does.
    fn needs_test(&self) -> bool {
        false
    }

    /// Has [`Driver::graphs`] give `None` from now on.
    fn give_up(&mut self) {}
}

/// An index that means something to the driver that gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Event(pub usize);

/// A handle that means something to the driver that gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Graph(pub usize);

/// The offset of each range in one allocation, and its size. Drivers round each allocation up, CUDA to 2 MiB.
pub(super) fn pack_ranges(sizes: &[u64]) -> (Vec<u64>, u64) {
    const ALIGNMENT: u64 = 4096;
    let (mut offsets, mut end) = (Vec::new(), 0);
    for bytes in sizes {
        offsets.push(end);
        end += bytes.next_multiple_of(ALIGNMENT);
    }
    (offsets, end.max(ALIGNMENT))
}
