//! What every device needs while it loads.

use std::sync::atomic::{AtomicU64, Ordering};

use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};
use sinter_plan::{Capacity, Device, LoadStep, PlanFile};

use crate::external::{self, WeightFile};
use crate::system::Arrangement;
use crate::{Error, Options, Result};

/// Bytes after every region, which kernels may read and prefetch past its end.
pub(crate) const SLACK_BYTES: u64 = 4096;

/// More threads than this do not make memory any busier.
const MOST_LOADER_THREADS: u32 = 12;

pub(crate) struct Loading<'a> {
    pub plan: &'a PlanFile,
    pub options: &'a Options,
    pub threads: u32,
    pub capacity: Capacity,
    pub arrangement: Arrangement,
    /// The shards of external weights.
    pub files: Vec<WeightFile<'a>>,
    loaded_bytes: AtomicU64,
    total_bytes: u64,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Loading<'a> {
    pub fn new(
        plan: &'a PlanFile,
        options: &'a Options,
        progress: &'a (dyn Fn(u64, u64) + Sync),
    ) -> Result<Self> {
        let manifest = plan.manifest();
        let arrangement = Arrangement::of_this_host(options.numa);
        let mut total_bytes =
            manifest.devices.iter().flat_map(|device| &device.weights).map(|blob| blob.bytes).sum();
        let mut files = Vec::new();
        if let Some(external) = &manifest.external {
            files = external::bind(external, plan.path(), options.gguf.as_deref())?;
            total_bytes += external.steps.iter().map(|step| step.source_bytes).sum::<u64>();
        }
        Ok(Self {
            plan,
            options,
            threads: options.thread_count(arrangement.processors())?,
            capacity: options.capacity(plan)?,
            arrangement,
            files,
            loaded_bytes: AtomicU64::new(0),
            total_bytes,
            progress,
        })
    }

    pub fn steps(&self, device: usize) -> Vec<LoadStep> {
        let steps = self.plan.manifest().external.iter().flat_map(|external| &external.steps);
        steps.filter(|step| step.device as usize == device).copied().collect()
    }

    /// The size of each of a device's caches.
    pub fn cache_bytes(&self, device: &'a Device) -> impl Iterator<Item = u64> {
        device.caches.iter().map(|cache| cache.bytes(self.capacity))
    }

    pub fn report(&self, bytes: u64) {
        let loaded = self.loaded_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        (self.progress)(loaded.min(self.total_bytes), self.total_bytes);
    }

    /// Calls `work` on every item, roughly in order, on threads that end with it. `state` is a thread's own.
    pub fn in_parallel<Item: Send, State: Default>(
        &self,
        items: Vec<Item>,
        work: impl Fn(&mut State, Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = (self.threads.min(MOST_LOADER_THREADS) as usize).min(items.len()).max(1);
        let drain = || items.into_iter().par_bridge().try_for_each_init(State::default, &work);
        let pool = ThreadPoolBuilder::new().num_threads(threads);
        let result = pool.build_scoped(|thread| thread.run(), |pool| pool.install(drain));
        result.map_err(std::io::Error::other).map_err(Error::system("start the threads that load weights"))?
    }
}

/// Sizes come from a file, so a sum too large to hold must still compare as too large.
pub(crate) fn total_bytes(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
