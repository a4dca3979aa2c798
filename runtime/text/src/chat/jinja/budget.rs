//! The account of what one rendering has used.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use minijinja::{Error, Value};

use super::values::{Collection, ITEM_BYTES};
use super::{ChatError, raise};

/// Enough for thousands of messages.
pub const STEPS: u64 = 30_000_000;
/// A step can take long, if it compares or searches large values.
const TIME: Duration = Duration::from_secs(5);
const BASE_BYTES: usize = 16 << 20;
/// Templates copy a message a few times over on its way to the prompt.
const BYTES_PER_REQUEST_BYTE: usize = 6;
/// MiniJinja keeps strings up to this length inside their values.
const INLINE_BYTES: usize = 22;

pub struct Budget {
    most_bytes: usize,
    most_time: Duration,
    started: (Instant, Duration),
    ledger: Mutex<Ledger>,
}

/// Holds a reference to each value that the template has made. Where no other is left, the value is dead.
#[derive(Default)]
struct Ledger {
    by_address: HashMap<usize, Entry>,
    held: usize,
    held_after_sweep: usize,
    /// Bytes that are not given back.
    spent: usize,
}

enum Entry {
    Text(Arc<str>),
    Collection(Arc<Collection>, usize),
}

impl Budget {
    pub fn for_request(bytes: usize) -> Self {
        Self {
            most_bytes: BASE_BYTES + BYTES_PER_REQUEST_BYTE * bytes,
            most_time: TIME,
            started: (Instant::now(), processor_time()),
            ledger: Mutex::default(),
        }
    }

    /// Only this thread's own time counts, so that a busy machine fails no prompt.
    pub fn check_time(&self) -> Result<(), Error> {
        if self.started.0.elapsed() > self.most_time && processor_time() - self.started.1 > self.most_time {
            return Err(raise(ChatError::PastLimit(format!("{:?} of processor time", self.most_time))));
        }
        Ok(())
    }

    /// Refuses a value of this size before it is made.
    pub fn check_size(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.most_bytes {
            return Err(raise(ChatError::PastLimit(format!("{} MiB of memory", self.most_bytes >> 20))));
        }
        Ok(())
    }

    /// Counts bytes until the end of the rendering.
    pub fn spend(&self, bytes: usize) -> Result<(), Error> {
        self.update(|ledger| ledger.spent += bytes)
    }

    /// Counts a string or a collection for as long as it lives. Its items have their own entries.
    pub fn hold(&self, value: &Value) -> Result<(), Error> {
        let (address, entry) = if let Some(collection) = value.downcast_object::<Collection>() {
            let bytes = collection.own_bytes();
            (Arc::as_ptr(&collection).addr(), Entry::Collection(collection, bytes))
        } else if value.as_str().is_some_and(|text| text.len() > INLINE_BYTES) {
            let text = Arc::<str>::try_from(value.clone())?;
            (Arc::as_ptr(&text).addr(), Entry::Text(text))
        } else {
            return Ok(());
        };
        self.update(|ledger| {
            ledger.held += entry.bytes();
            ledger.held -= ledger.by_address.insert(address, entry).map_or(0, |earlier| earlier.bytes());
        })
    }

    fn update(&self, change: impl FnOnce(&mut Ledger)) -> Result<(), Error> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut ledger);
        if ledger.held > 2 * ledger.held_after_sweep + (1 << 20) {
            ledger.sweep();
        }
        // A dead collection's items may turn out dead only in the next sweep.
        while ledger.held + ledger.spent > self.most_bytes && ledger.sweep() {}
        self.check_size(ledger.held + ledger.spent)
    }
}

impl Ledger {
    /// Whether anything was freed.
    fn sweep(&mut self) -> bool {
        let before = self.held;
        self.by_address.retain(|_, entry| entry.is_alive());
        self.held = self.by_address.values().map(Entry::bytes).sum();
        self.held_after_sweep = self.held;
        self.held < before
    }
}

impl Entry {
    fn bytes(&self) -> usize {
        let own = match self {
            Self::Text(text) => text.len(),
            Self::Collection(_, bytes) => *bytes,
        };
        // The entry itself, and the allocator's header.
        own + 3 * ITEM_BYTES
    }

    fn is_alive(&self) -> bool {
        match self {
            Self::Text(text) => Arc::strong_count(text) > 1,
            Self::Collection(collection, _) => Arc::strong_count(collection) > 1,
        }
    }
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn working_uses_up_the_time_and_waiting_does_not() {
        let budget = Budget { most_time: Duration::from_millis(50), ..Budget::for_request(0) };
        std::thread::sleep(2 * budget.most_time);
        budget.check_time().unwrap();
        let error = std::iter::repeat_with(|| budget.check_time()).find_map(Result::err).unwrap();
        assert_eq!(super::super::classify(error), ChatError::PastLimit("50ms of processor time".into()));
    }
}
