//! Brings up every device of a plan.

use sinter_plan::{Device, DeviceKind, PlanFile, Region, StepLayout};

use crate::gpu::Gpu;
use crate::host::Host;
use crate::loading::Loading;
use crate::offload::Offloader;
use crate::pinned::Pinned;
use crate::self_test::test_gpus;
use crate::system::check_host_code;
use crate::{Error, Options, Result};

/// The devices of a plan, with their code and memory.
pub(crate) struct Machine {
    pub host: Host,
    /// The plan's device `n + 1` is entry `n`.
    pub gpus: Vec<Gpu>,
    /// For each GPU that takes weights from the host during a step.
    pub offloaders: Vec<Option<Offloader>>,
    pub devices: Vec<Device>,
    pub layout: StepLayout,
    pub pinned: Pinned,
    /// A GPU may have work in its queue.
    pub is_busy: bool,
}

// SAFETY: the pointers are to memory that the machine owns, and drivers bind no state to a thread.
unsafe impl Send for Machine {}
// SAFETY: nothing is written, and no driver is called, through a shared reference.
unsafe impl Sync for Machine {}

/// A device that has passed its self-test, if the plan has one for it.
pub struct TestedDevice {
    pub device: Device,
    /// Whether a GPU replays steps as graphs.
    pub has_graphs: bool,
}

/// Makes every check and self-test of a load, and moves no weights.
pub fn test_devices(plan: &PlanFile, options: &Options) -> Result<Vec<TestedDevice>> {
    let (loading, mut gpus, _) = Machine::start(plan, options, &|_, _| {})?;
    Host::load_code(&loading)?;
    let graphs = [false].into_iter().chain(gpus.iter_mut().map(Gpu::has_graphs));
    let devices = plan.manifest().devices.iter().cloned().zip(graphs);
    Ok(devices.map(|(device, has_graphs)| TestedDevice { device, has_graphs }).collect())
}

impl Machine {
    /// All that comes before any weight moves: checks, the GPUs' memory and code, and their self-tests.
    fn start<'a>(
        plan: &'a PlanFile,
        options: &'a Options,
        progress: &'a (dyn Fn(u64, u64) + Sync),
    ) -> Result<(Loading<'a>, Vec<Gpu>, Pinned)> {
        if !options.trust.is_empty() {
            plan.check_signature(&options.trust)?;
            plan.check_all_but_weights()?;
        }
        if let Some(share) = options.host_expert_share.filter(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::Unsupported(format!(
                "the host's share of the experts is {share}, but must be from 0 to 1"
            )));
        }
        let manifest = plan.manifest();
        for device in manifest.devices.iter().filter(|device| !device.kernels.is_empty()) {
            if let DeviceKind::Cpu(code) | DeviceKind::Simulated { host: code, .. } = &device.kind {
                check_host_code(code, &device.target)?;
            }
        }
        let mut gpus = (1..manifest.devices.len())
            .map(|index| Gpu::open(manifest, index, options))
            .collect::<Result<Vec<_>>>()?;
        let loading = Loading::new(plan, options, progress)?;
        let host_bytes = Host::check_memory(&loading)?;
        for gpu in &mut gpus {
            gpu.allocate(&loading, host_bytes)?;
        }
        let pinned = match gpus.first_mut() {
            Some(gpu) => Pinned::allocate(gpu, &loading)?,
            None => Pinned::default(),
        };
        for gpu in &mut gpus {
            gpu.load_code(plan)?;
        }
        test_gpus(manifest, &mut gpus, pinned)?;
        Ok((loading, gpus, pinned))
    }

    pub fn load(plan: &PlanFile, options: &Options, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Self> {
        let (loading, mut gpus, pinned) = Self::start(plan, options, progress)?;
        let manifest = plan.manifest();
        let readers =
            gpus.iter_mut().zip(&manifest.devices[1..]).filter(|(_, device)| device.offload.is_some());
        let host =
            Host::load(&loading, pinned.scratch, &mut readers.map(|(gpu, _)| gpu).collect::<Vec<_>>())?;
        let (devices, layout) = (manifest.devices.clone(), manifest.step);
        let mut machine =
            Self { host, gpus, offloaders: Vec::new(), devices, layout, pinned, is_busy: false };
        for (index, gpu) in (1..).zip(&mut machine.gpus) {
            gpu.load_weights(&loading)?;
            // SAFETY: the machine waits for the GPUs before it drops the host.
            let offloader = manifest.devices[index].offload.as_ref().map(|offload| unsafe {
                // Its buffers must have been zeroed before the other queue writes them.
                gpu.synchronize()?;
                Offloader::new(manifest, (index, offload), gpu, &machine.host, options.host_expert_share)
            });
            machine.offloaders.push(offloader.transpose()?);
        }
        Ok(machine)
    }

    /// A GPU by its place in the plan's devices, with what an offloading command needs.
    pub fn offloading(&mut self, device: u32) -> (&mut Offloader, &mut Gpu, &Host) {
        let index = device as usize - 1;
        let offloader =
            self.offloaders[index].as_mut().expect("a checked manifest has an offload for the command");
        (offloader, &mut self.gpus[index], &self.host)
    }

    pub fn fill_caches(&mut self) -> Result<()> {
        let mut offloading = self.offloaders.iter_mut().zip(&mut self.gpus);
        offloading
            .try_for_each(|(offloader, gpu)| offloader.as_mut().map_or(Ok(()), |each| each.fill_cache(gpu)))
    }

    pub fn await_fences(&mut self) -> Result<()> {
        self.gpus.iter_mut().try_for_each(Gpu::await_fence)
    }

    pub fn host_scratch(&self, offset: u64) -> *mut u8 {
        self.host.region(Region::Scratch).wrapping_add(offset as usize)
    }

    /// Returns when every GPU is idle, even if one of them has failed.
    pub fn wait(&mut self) -> Result<()> {
        let mut result = Ok(());
        if std::mem::take(&mut self.is_busy) {
            for gpu in &mut self.gpus {
                result = result.and(gpu.synchronize());
            }
        }
        result
    }

    /// Gives the GPUs the step region that the following calls upload.
    pub fn stage_step(&mut self, words: &[u32]) -> Result<()> {
        self.wait()?;
        if !self.gpus.is_empty() {
            // SAFETY: the buffer holds the whole region, and all GPUs are idle.
            unsafe { self.pinned.step.cast::<u32>().copy_from_nonoverlapping(words.as_ptr(), words.len()) };
        }
        Ok(())
    }
}

impl Drop for Machine {
    /// One GPU may still be copying to memory that another is about to free.
    fn drop(&mut self) {
        for gpu in &mut self.gpus {
            gpu.synchronize().ok();
        }
        for (gpu, _) in
            self.gpus.iter_mut().zip(&self.devices[1..]).filter(|(_, device)| device.offload.is_some())
        {
            gpu.await_weights().ok();
        }
        self.gpus.iter_mut().for_each(Gpu::release_weights);
    }
}
