//! Runs a step one launch at a time, with the scratch open to inspection between them.

use sinter_plan::{Address, Command, Launch, Region};

use crate::inputs::StepInputs;
use crate::machine::Machine;
use crate::pipeline::Pipeline;
use crate::{Error, Result};

/// From [`Engine::probe`](crate::Engine::probe). Its methods panic where a device does not exist.
pub struct Probe<'engine> {
    machine: &'engine mut Machine,
    inputs: &'engine StepInputs,
}

impl<'engine> Probe<'engine> {
    /// Returns when the launch has ended. On the host it runs on the calling thread.
    ///
    /// # Safety
    /// It must be a launch of the plan, from a program that holds the step, and those before it in
    /// that program must have run.
    pub unsafe fn launch(&mut self, device: u32, launch: &Launch) -> Result<()> {
        let grid = [launch.grid.x, launch.grid.y(self.inputs.counts())];
        match device {
            _ if grid.contains(&0) => Ok(()),
            0 => {
                let kernel = &self.machine.devices[0].kernels[launch.kernel as usize];
                // SAFETY: the caller's promise.
                unsafe { self.machine.host.run_alone(kernel, grid, &launch.arguments, self.inputs.words()) }
            }
            _ => self.machine.gpus[device as usize - 1].run_alone(launch, grid),
        }
    }

    /// Runs commands that bring weights from the host, and returns when they have ended.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn offload(&mut self, commands: &[Command]) -> Result<()> {
        self.machine.stage_step(self.inputs.words())?;
        Pipeline::new(commands, self.machine).start(self.inputs, self.machine, None)?;
        self.machine.wait()
    }

    /// Reads from the scratch or from a buffer.
    pub fn read(&mut self, device: u32, address: Address, bytes: u64) -> Result<Vec<u8>> {
        self.check_range(device, address, bytes)?;
        let mut contents = vec![0; bytes as usize];
        match device {
            0 => {
                let from = self.machine.host.region(address.region).wrapping_add(address.offset as usize);
                // SAFETY: the range is inside its region, and no device is at work.
                unsafe { from.copy_to(contents.as_mut_ptr(), contents.len()) }
            }
            _ => self.machine.gpus[device as usize - 1].read(address, &mut contents)?,
        }
        Ok(contents)
    }

    pub fn write_scratch(&mut self, device: u32, offset: u64, contents: &[u8]) -> Result<()> {
        self.check_range(device, Address { region: Region::Scratch, offset }, contents.len() as u64)?;
        match device {
            // SAFETY: the range is inside the scratch, and no device is at work.
            0 => unsafe { self.machine.host_scratch(offset).copy_from(contents.as_ptr(), contents.len()) },
            _ => self.machine.gpus[device as usize - 1]
                .write(Address { region: Region::Scratch, offset }, contents)?,
        }
        Ok(())
    }

    pub(crate) fn new(machine: &'engine mut Machine, inputs: &'engine StepInputs) -> Result<Self> {
        let step: Vec<u8> = inputs.words().iter().flat_map(|word| word.to_le_bytes()).collect();
        for gpu in &mut machine.gpus {
            gpu.write(Address { region: Region::Step, offset: 0 }, &step)?;
        }
        Ok(Self { machine, inputs })
    }

    fn check_range(&self, device: u32, Address { region, offset }: Address, bytes: u64) -> Result<()> {
        let device = &self.machine.devices[device as usize];
        let room = match region {
            Region::Scratch => device.scratch_bytes,
            Region::Cache(index) => device.caches.get(index as usize).map_or(0, |cache| cache.page_bytes),
            _ => 0,
        };
        if offset.saturating_add(bytes) > room {
            let message = format!("{bytes} bytes at {offset} end outside {region:?}");
            return Err(Error::Driver { device: device.name.clone(), message });
        }
        Ok(())
    }
}
