//! A program's commands, grouped into the segments that one device runs without the others.
//!
//! A GPU runs its own commands in order, so devices wait for each other only where they meet in host
//! memory. Launches that follow a download overlap with the host's work on that download.

use std::time::Instant;

use sinter_plan::{Address, Command, Dispatch, HostSum, Launch, Region, StepCounts, abi};

use crate::Result;
use crate::gpu::{Length, Operation, Segment};
use crate::inputs::StepInputs;
use crate::machine::Machine;
use crate::offload::Wave;
use crate::profile::{Activity, Profile};

pub(crate) struct Pipeline {
    stages: Vec<Stage>,
    /// For each GPU, whether it reads the step region and no stage uploads that yet.
    awaits_step: Vec<bool>,
}

enum Stage {
    Host {
        program: abi::Program,
        kernels: Vec<u32>,
    },
    Gpu {
        gpu: usize,
        segment: Segment,
        /// It copies to or from host memory that other devices use.
        meets_others: bool,
    },
    Dispatch {
        dispatch: Dispatch,
        wave: Segment,
    },
    /// The upload of a large sum of the host's experts, in whose place zeros will do if there were none.
    Sum {
        gpu: usize,
        to: u64,
        upload: Segment,
    },
    Prefetch {
        device: u32,
        group: u32,
        buffer: u32,
    },
    AwaitPrefetch {
        device: u32,
    },
}

#[derive(Default)]
enum HostShare {
    #[default]
    Unrelated,
    /// It computes the experts that this GPU does not.
    Experts { device: u32 },
    /// It would only sum no experts. A large sum has a [`Stage::Sum`].
    Nothing { offset: u64, bytes: u64, is_large: bool },
}

impl Pipeline {
    pub fn new<'a>(commands: impl IntoIterator<Item = &'a Command> + Clone, machine: &Machine) -> Self {
        let mut pipeline = Self { stages: Vec::new(), awaits_step: vec![false; machine.gpus.len()] };
        for command in commands.clone() {
            let (device, launches) = match command {
                Command::Launch { device, launch } => (device, std::slice::from_ref(launch)),
                Command::Dispatch(Dispatch { device, wave, .. }) => (device, &wave[..]),
                _ => continue,
            };
            let mut arguments = launches.iter().flat_map(|launch| &launch.arguments);
            pipeline.awaits_step[*device as usize - 1] |=
                arguments.any(|address| address.region == Region::Step);
        }
        let operation = |device: u32, launch: &Launch| {
            let gpu = &machine.gpus[device as usize - 1];
            let arguments = launch.arguments.iter().map(|&address| gpu.address(address)).collect();
            Operation::Launch { kernel: launch.kernel, grid: launch.grid, arguments }
        };
        let scratch = |device: u32, offset| {
            machine.gpus[device as usize - 1].address(Address { region: Region::Scratch, offset })
        };
        // The place of the next upload that is a stage of its own.
        let mut large_sum = None;
        for command in commands {
            match *command {
                Command::Host { entry, ref launches } => {
                    pipeline.stages.push(Stage::Host {
                        program: machine.host.program(entry),
                        kernels: launches.clone(),
                    });
                }
                Command::Launch { device, ref launch } => {
                    pipeline.push(device, operation(device, launch), false, machine)
                }
                Command::Dispatch(ref dispatch) => {
                    large_sum = dispatch.host_input.and(dispatch.host_sum).map(|sum| sum.offset);
                    let mut wave = pipeline.new_segment(dispatch.device, machine);
                    dispatch.wave.iter().for_each(|launch| wave.push(operation(dispatch.device, launch)));
                    pipeline.stages.push(Stage::Dispatch { dispatch: dispatch.clone(), wave });
                }
                Command::Prefetch { device, group, buffer } => {
                    pipeline.stages.push(Stage::Prefetch { device, group, buffer })
                }
                Command::AwaitPrefetch { device } => pipeline.stages.push(Stage::AwaitPrefetch { device }),
                Command::Copy { from: 0, from_offset, to, to_offset, rows, row_bytes }
                    if large_sum.take_if(|offset| *offset == from_offset).is_some() =>
                {
                    let (mut upload, length) =
                        (pipeline.new_segment(to, machine), Length::Rows { rows, row_bytes });
                    let (gpu, to) = (to as usize - 1, scratch(to, to_offset));
                    upload.push(Operation::Upload { to, from: machine.host_scratch(from_offset), length });
                    pipeline.stages.push(Stage::Sum { gpu, to, upload });
                }
                Command::Copy { from, from_offset, to, to_offset, rows, row_bytes } => {
                    let length = Length::Rows { rows, row_bytes };
                    let host = match (from, to) {
                        (0, _) => machine.host_scratch(from_offset),
                        (_, 0) => machine.host_scratch(to_offset),
                        _ => machine.pinned.relay,
                    };
                    if from != 0 {
                        let download =
                            Operation::Download { to: host, from: scratch(from, from_offset), length };
                        pipeline.push(from, download, true, machine);
                    }
                    if to != 0 {
                        let upload = Operation::Upload { to: scratch(to, to_offset), from: host, length };
                        pipeline.push(to, upload, true, machine);
                    }
                }
            }
        }
        pipeline
    }

    /// Records GPU graphs now for steps of this shape.
    pub fn prepare(&mut self, counts: StepCounts, machine: &mut Machine) -> Result<()> {
        for stage in &mut self.stages {
            if let Stage::Gpu { gpu, segment, .. } = stage {
                segment.prepare(&mut machine.gpus[*gpu], counts)?;
            }
        }
        Ok(())
    }

    /// Returns when the host has done its part. The GPUs' last work may only be queued.
    pub fn start(
        &mut self,
        inputs: &StepInputs,
        machine: &mut Machine,
        mut profile: Option<&mut Profile>,
    ) -> Result<()> {
        let (words, counts) = (inputs.words(), inputs.counts());
        // What the host's next stage is to a dispatch, and the bytes of zeros that stand for its sum.
        let (mut share, mut zeros) = (HostShare::Unrelated, None);
        machine.is_busy = true;
        for stage in &mut self.stages {
            match stage {
                Stage::Host { program, kernels } => {
                    machine.await_fences()?;
                    match std::mem::take(&mut share) {
                        HostShare::Nothing { offset, bytes, is_large: false } => {
                            // SAFETY: a checked manifest's rows are inside the scratch, and no device uses them now.
                            unsafe { machine.host_scratch(offset).write_bytes(0, bytes as usize) };
                            continue;
                        }
                        HostShare::Nothing { bytes, .. } => {
                            zeros = Some(bytes);
                            continue;
                        }
                        other => share = other,
                    }
                    let start = Instant::now();
                    let times = machine.host.run(*program, kernels.len(), words, profile.is_some());
                    if let Some(profile) = &mut profile {
                        for (&kernel, &time) in kernels.iter().zip(times) {
                            profile.add(0, Activity::Kernel(kernel), time);
                        }
                    }
                    if let HostShare::Experts { device } = std::mem::take(&mut share) {
                        machine.offloading(device).0.host_took(start.elapsed());
                    }
                }
                Stage::Dispatch { dispatch, wave } => {
                    let wave = &mut Wave { launches: wave, counts, profile: profile.as_deref_mut() };
                    let (offloader, gpu, _) = machine.offloading(dispatch.device);
                    offloader.run_cached(gpu, dispatch, wave)?;
                    machine.fill_caches()?;
                    machine.await_fences()?;
                    let (offloader, gpu, host) = machine.offloading(dispatch.device);
                    share = match (offloader.dispatch(gpu, host, dispatch, wave)?, dispatch.host_sum) {
                        (true, _) => HostShare::Experts { device: dispatch.device },
                        (false, None) => HostShare::Unrelated,
                        (false, Some(HostSum { offset, row_bytes })) => {
                            let bytes = u64::from(dispatch.rows.of(counts)) * row_bytes;
                            HostShare::Nothing { offset, bytes, is_large: dispatch.host_input.is_some() }
                        }
                    };
                }
                Stage::Sum { gpu, to, upload } => {
                    let gpu = &mut machine.gpus[*gpu];
                    match (zeros.take(), &mut profile) {
                        (Some(bytes), _) => gpu.queue_zeros(*to, bytes)?,
                        (None, Some(profile)) => upload.run_timed(gpu, counts, profile)?,
                        (None, None) => upload.run(gpu, counts)?,
                    }
                    gpu.set_fence()?;
                }
                Stage::Prefetch { device, group, buffer } => {
                    let (offloader, gpu, _) = machine.offloading(*device);
                    offloader.prefetch(gpu, *group, *buffer)?;
                }
                Stage::AwaitPrefetch { device } => {
                    let (offloader, gpu, _) = machine.offloading(*device);
                    offloader.await_prefetch(gpu, profile.as_deref_mut())?;
                }
                Stage::Gpu { gpu: index, segment, meets_others } => {
                    if *meets_others {
                        let mut others =
                            machine.gpus.iter_mut().enumerate().filter(|(other, _)| other != index);
                        others.try_for_each(|(_, gpu)| gpu.await_fence())?;
                    }
                    let gpu = &mut machine.gpus[*index];
                    match &mut profile {
                        Some(profile) => segment.run_timed(gpu, counts, profile)?,
                        None => segment.run(gpu, counts)?,
                    }
                    if *meets_others {
                        gpu.set_fence()?;
                    }
                }
            }
        }
        machine.fill_caches()
    }

    fn push(&mut self, device: u32, operation: Operation, meets: bool, machine: &Machine) {
        let index = device as usize - 1;
        let is_download = matches!(operation, Operation::Download { .. });
        if let Some(Stage::Gpu { gpu, segment, meets_others }) = self.stages.last_mut()
            && *gpu == index
            && (is_download || !segment.ends_with_download())
        {
            segment.push(operation);
            *meets_others |= meets;
            return;
        }
        let mut segment = self.new_segment(device, machine);
        segment.push(operation);
        self.stages.push(Stage::Gpu { gpu: index, segment, meets_others: meets });
    }

    /// A GPU's first starts with the upload of the step's inputs.
    fn new_segment(&mut self, device: u32, machine: &Machine) -> Segment {
        let (index, mut segment) = (device as usize - 1, Segment::default());
        if std::mem::take(&mut self.awaits_step[index]) {
            let to = machine.gpus[index].address(Address { region: Region::Step, offset: 0 });
            segment.push(Operation::Upload {
                to,
                from: machine.pinned.step,
                length: Length::Step(machine.layout),
            });
        }
        segment
    }
}
