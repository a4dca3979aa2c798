//! Puts the host's weights in memory.

use sinter_files::FaultGuard;
use sinter_plan::{Blob, LoadStep, Watch};

use super::mapping::Mapping;
use crate::external::WeightFile;
use crate::gpu::Gpu;
use crate::loading::Loading;
use crate::system::free_bytes;
use crate::{Error, Executable, Result};

pub(super) struct Weights {
    /// Dropped before the memory.
    source: Option<MappedPlan>,
    memory: Mapping,
    /// Why the GPUs that read them could not pin them.
    pub pin_refusal: Option<String>,
}

/// Mapped weights follow whatever happens to their file.
struct MappedPlan {
    watch: Watch,
    guard: FaultGuard,
}

impl Weights {
    pub fn start(&self) -> *mut u8 {
        self.memory.start()
    }

    fn pin(&mut self, bytes: u64, readers: &mut [&mut Gpu]) {
        // SAFETY: the promise of `load`.
        let pinned = readers
            .iter_mut()
            .try_for_each(|gpu| unsafe { gpu.pin(self.start(), bytes, self.source.is_none()) });
        self.pin_refusal =
            pinned.inspect_err(|_| readers.iter_mut().for_each(|gpu| gpu.release_weights())).err();
    }

    /// Fails if the weights are no longer the plan's, which spoils all that was computed since the last check.
    pub fn check(&mut self) -> Result<()> {
        let Some(MappedPlan { watch, guard }) = &mut self.source else { return Ok(()) };
        watch.check()?;
        Ok(guard.check().map_err(|cause| watch.unreadable(cause))?)
    }
}

/// The bytes of weights that other processes cannot share.
pub(super) fn private_bytes(loading: &Loading) -> u64 {
    let device = &loading.plan.manifest().devices[0];
    if device.weights.is_none() || needs_copy(loading) { device.weights_bytes } else { 0 }
}

/// They are pinned for `readers`, which must release them before they are dropped.
pub(super) fn load(loading: &Loading, code: &Executable, readers: &mut [&mut Gpu]) -> Result<Weights> {
    let private = |memory| Weights { source: None, memory, pin_refusal: None };
    let device = &loading.plan.manifest().devices[0];
    let mut weights = match &device.weights {
        Some(blob) if needs_copy(loading) => private(copy(loading, blob)?),
        Some(blob) => map(loading, blob)?,
        None => private(repack(loading, code)?),
    };
    if loading.options.unpinned_weights && !readers.is_empty() {
        weights.pin_refusal = Some("--no-host forbids it".into());
    } else if weights.source.is_some() && !fits(device.weights_bytes) && !readers.is_empty() {
        weights.pin_refusal = Some("they are larger than the free memory".into());
    } else {
        weights.pin(device.weights_bytes, readers);
        // Not every driver pins the pages of a file.
        if let (Some(_), Some(_), Some(blob)) = (&weights.pin_refusal, &weights.source, &device.weights) {
            drop(weights);
            weights = private(copy(loading, blob)?);
            weights.pin(device.weights_bytes, readers);
        }
    }
    if loading.options.lock_weights {
        weights
            .memory
            .lock()
            .map_err(Error::system("lock the weights in memory (`ulimit -l` gives the limit)"))?;
    }
    Ok(weights)
}

fn map(loading: &Loading, blob: &Blob) -> Result<Weights> {
    let watch = loading.plan.watch(blob)?;
    let memory = Mapping::of_file(loading.plan.file_of(blob), blob.offset, blob.bytes)
        .map_err(Error::system("map the weights"))?;
    // SAFETY: the mapping is of a file, and `Weights` drops the guard first.
    let guard = unsafe { memory.guard() };
    let mut weights = Weights { source: Some(MappedPlan { watch, guard }), memory, pin_refusal: None };
    let populated = populate(loading, &weights.memory, blob);
    weights.check().and(populated).map(|()| weights)
}

fn populate(loading: &Loading, weights: &Mapping, blob: &Blob) -> Result<()> {
    // Where weights exceed memory, reading the last would only evict the first.
    let fits = fits(blob.bytes);
    loading.in_parallel(weights.parts(), |(), part| {
        if fits {
            weights.populate(part.clone()).map_err(Error::system("read the weights"))?;
        }
        loading.report(part.len() as u64);
        Ok(())
    })
}

fn fits(bytes: u64) -> bool {
    free_bytes().is_none_or(|free| bytes <= free)
}

fn copy(loading: &Loading, blob: &Blob) -> Result<Mapping> {
    let (file, weights) =
        (WeightFile::of_plan(loading.plan, loading.options, blob)?, allocate_weights(loading, blob.bytes)?);
    loading.in_parallel(weights.parts(), |(), part| {
        // SAFETY: parts are inside the mapping and disjoint, and each goes to one thread.
        let into = unsafe { std::slice::from_raw_parts_mut(weights.start().add(part.start), part.len()) };
        file.read(blob.offset + part.start as u64, into)?;
        loading.report(part.len() as u64);
        Ok(())
    })?;
    file.finish().map(|()| weights)
}

fn repack(loading: &Loading, code: &Executable) -> Result<Mapping> {
    let device = &loading.plan.manifest().devices[0];
    let weights = allocate_weights(loading, device.weights_bytes)?;
    let steps = loading.steps(0);
    let source_bytes = steps.iter().map(|step| step.source_bytes).max().unwrap_or(0);
    let local_bytes = device.kernels.iter().map(|kernel| kernel.local_bytes).max().unwrap_or(0);
    // Reading into a buffer, not mapping the GGUF, keeps it out of this process's resident memory.
    loading.in_parallel(steps, |buffers: &mut Option<[Mapping; 2]>, step: LoadStep| {
        let [source, local] = match buffers {
            Some(buffers) => buffers,
            None => buffers.insert([allocate(source_bytes)?, allocate(local_bytes.into())?]),
        };
        // SAFETY: the buffer is this thread's own, and holds the largest step's source.
        let into = unsafe { std::slice::from_raw_parts_mut(source.start(), step.source_bytes as usize) };
        loading.files[step.file as usize].read(step.source_offset, into)?;
        let kernel = code.kernel(device.kernels[step.kernel as usize].entry);
        let arguments = [source.start(), weights.start().wrapping_add(step.weights_offset as usize)];
        for block in 0..step.blocks {
            // SAFETY: this is the call that the plan asks for, and steps write disjoint ranges.
            unsafe { kernel(arguments.as_ptr(), local.start(), block, 0, u32::from(block == 0)) };
        }
        loading.report(step.source_bytes);
        Ok(())
    })?;
    Ok(weights)
}

/// Mapped weights would follow a change to the file, after any check.
fn needs_copy(loading: &Loading) -> bool {
    loading.options.copy_weights || !loading.options.trust.is_empty() || loading.arrangement.places_weights()
}

fn allocate_weights(loading: &Loading, bytes: u64) -> Result<Mapping> {
    let weights = allocate(bytes)?;
    let placed = loading.arrangement.place_weights(weights.start(), bytes as usize);
    placed.map(|()| weights).map_err(Error::system("place the weights on memory nodes (--numa)"))
}

fn allocate(bytes: u64) -> Result<Mapping> {
    Mapping::zeroed(bytes).map_err(Error::system("allocate memory for the weights"))
}
