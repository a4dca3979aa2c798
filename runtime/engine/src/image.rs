//! The image encoder of a plan, which runs a stage at a time.
//!
//! It has inputs and a part of the scratch of its own, so steps of text may come between its stages.

use sinter_plan::{Command, IMAGE, IMAGE_ROWS, Manifest, Vision};

use crate::inputs::{Patches, StepInputs};
use crate::machine::Machine;
use crate::pipeline::Pipeline;
use crate::port::Port;
use crate::profile::Profile;
use crate::{InputError, Result, Rows};

pub(crate) struct Encoder {
    pub vision: Vision,
    stages: Vec<Pipeline>,
    inputs: StepInputs,
    pub ports: Vec<Port>,
}

impl Encoder {
    pub fn load(manifest: &Manifest, machine: &mut Machine) -> Result<Option<Self>> {
        let described = manifest.entry_points.iter().find(|entry_point| entry_point.name == IMAGE);
        let Some((vision, described)) = manifest.vision.clone().zip(described) else { return Ok(None) };
        let mut commands = described.programs[0].commands();
        // A pipeline uploads the step in the layout that its machine has when it is made.
        let text_layout = std::mem::replace(&mut machine.layout, vision.step);
        let stages = Vec::from_iter(vision.stages.iter().map(|stage| {
            let own: Vec<&Command> = commands.by_ref().take(stage.commands as usize).collect();
            Pipeline::new(own, machine)
        }));
        machine.layout = text_layout;
        let ports = Port::all_of(described, vision.capacity(), machine)?;
        Ok(Some(Self { stages, inputs: StepInputs::of_encoder(&vision), ports, vision }))
    }

    /// Fills the start of an input, or of the rows that the last stage yields.
    pub fn write(&mut self, port: &str, words: &[u32], machine: &mut Machine) -> Result<()> {
        let index = self.port(port)?;
        machine.wait()?;
        self.ports[index].write(words, 0, machine)
    }

    pub fn run(
        &mut self,
        patches: &Patches,
        stage: usize,
        machine: &mut Machine,
        profile: Option<&mut Profile>,
    ) -> Result<()> {
        self.inputs.fill_patches(patches, self.vision.stages[stage].is_windowed)?;
        machine.stage_step(self.inputs.words())?;
        let started = self.stages[stage].start(&self.inputs, machine, profile);
        started.and(machine.wait()).and_then(|()| machine.host.check_weights())
    }

    pub fn read<'a>(&self, rows: usize, machine: &'a mut Machine) -> Result<Rows<'a>> {
        let (port, rows) = (&self.ports[self.port(IMAGE_ROWS)?], 0..rows.min(self.vision.rows as usize));
        port.fetch(0, rows.clone(), machine)?;
        Ok(port.fetched(0, rows, machine))
    }

    fn port(&self, name: &str) -> Result<usize, InputError> {
        let index = self.ports.iter().position(|port| port.name == name);
        index.ok_or_else(|| InputError::Port(format!("{name} is no port of {IMAGE}")))
    }
}
