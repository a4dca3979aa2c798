//! Checks the entry points: their ports, and the commands of their programs.

use std::collections::BTreeSet;

use super::{Checked, buffer, code_bytes, fits, has_kernel};
use crate::{
    Command, DRAFT_LOGITS, DRAFT_SELECTOR, Device, DeviceKind, EMBED, Element, EntryPoint, IMAGE, LOGITS,
    Launch, Location, Manifest, POOLED, Port, Program, Region, RowCount, Source, StepCounts, limits,
    sampling,
};

/// Of a grid under CUDA, and under MUSA, which follows it.
const MOST_BLOCKS_DOWN: u32 = 65_535;

impl Manifest {
    pub(super) fn validate_entry_points(&self) -> Checked {
        let (entry_points, vocabulary) = (&self.entry_points, self.model.vocabulary);
        require!(entry_points.len() <= limits::ENTRY_POINTS, "it has too many entry points");
        let has_ports = |entry_point: &EntryPoint, inputs: &[Port], outputs: &[Port]| {
            entry_point.inputs.starts_with(inputs) && entry_point.outputs.starts_with(outputs)
        };
        let model = EntryPoint::of_model(LOGITS, vocabulary, Vec::new());
        let first = entry_points.first().filter(|first| first.inputs.starts_with(&model.inputs));
        if self.embedding.is_some() {
            let is_pooled =
                |port: &Port| *port == Port::new(POOLED, Element::F32, RowCount::Outputs, port.columns);
            require!(
                first
                    .is_some_and(|first| first.name == EMBED && first.outputs.first().is_some_and(is_pooled)),
                "its first entry point does not turn ids into pooled rows"
            );
            require!(self.limits.context <= self.limits.step_tokens, "its longest text fits no step");
            require!(self.limits.sequences <= self.max_outputs, "it has more texts in a step than outputs");
        } else {
            require!(
                first.is_some_and(|first| first.name == LOGITS && first.outputs.starts_with(&model.outputs)),
                "its first entry point does not turn ids into logits"
            );
        }
        for (index, entry_point) in entry_points.iter().enumerate() {
            let (name, earlier) = (&entry_point.name, &entry_points[..index]);
            require!(earlier.iter().all(|other| other.name != *name), "two entry points are named {name}");
            require!(
                name != sampling::ENTRY_POINT
                    || has_ports(entry_point, &sampling::inputs(LOGITS, vocabulary), &sampling::outputs()),
                "the entry point {name} lacks a sampler's ports"
            );
            if name != IMAGE {
                self.validate_entry_point(entry_point, earlier)
                    .map_err(|reason| format!("entry point {name}: {reason}"))?;
            }
        }
        Ok(())
    }

    pub(super) fn validate_entry_point(&self, entry_point: &EntryPoint, earlier: &[EntryPoint]) -> Checked {
        let programs = &entry_point.programs;
        require!(entry_point.ports().count() <= limits::PORTS, "it has too many ports");
        let names: BTreeSet<_> = entry_point.ports().map(|port| &port.name).collect();
        require!(names.len() == entry_point.ports().count(), "two of its ports have one name");
        require!(entry_point.outputs.iter().all(|port| port.source.is_none()), "an output has a source");
        require!(
            programs.is_sorted_by(|before, after| before.max_tokens < after.max_tokens),
            "its programs are out of order"
        );
        // A drafter may never see a prompt.
        let is_drafter = [DRAFT_LOGITS, DRAFT_SELECTOR].contains(&&*entry_point.name);
        let least = if is_drafter { 1 } else { self.limits.step_tokens };
        require!(
            programs.last().is_some_and(|program| program.max_tokens >= least),
            "no program holds a step of {least} tokens"
        );
        for program in programs {
            self.validate_program(entry_point, program)
                .map_err(|reason| format!("the program for {} tokens: {reason}", program.max_tokens))?;
        }
        entry_point.inputs.iter().try_for_each(|input| validate_input(entry_point, input, earlier))
    }

    fn validate_program(&self, entry_point: &EntryPoint, program: &Program) -> Checked {
        require!(program.max_tokens > 0, "it holds no tokens");
        let largest = self.capacity().largest_step(program.max_tokens);
        for command in program.commands() {
            match *command {
                Command::Host { entry, ref launches } => {
                    let host = self.device(0)?;
                    require!(entry < code_bytes(host), "a host program starts outside the code");
                    launches.iter().try_for_each(|&kernel| has_kernel(host, kernel))?;
                }
                Command::Launch { device, ref launch } => {
                    require!(device != 0, "the host takes no GPU launches");
                    self.validate_launch(self.device(device)?, launch, largest)?;
                }
                Command::Copy { from, from_offset, to, to_offset, rows, row_bytes } => {
                    require!(from != to, "a copy stays on device {from}");
                    self.holds_rows(Location::in_scratch(from, from_offset, row_bytes), rows.of(largest))?;
                    self.holds_rows(Location::in_scratch(to, to_offset, row_bytes), rows.of(largest))?;
                }
                Command::Dispatch(ref dispatch) => self.validate_dispatch(dispatch, largest)?,
                Command::Prefetch { device, group, buffer } => {
                    self.validate_prefetch(device, group, buffer)?
                }
                Command::AwaitPrefetch { device } => _ = self.offload_of(device)?,
            }
        }
        for port in entry_point.ports().filter(|port| !matches!(port.source, Some(Source::Batch { .. }))) {
            let name = &port.name;
            let location = *program.ports.get(name).ok_or_else(|| format!("{name} lies nowhere"))?;
            require!(
                port.columns > 0
                    && location.row_bytes >= 4 * u64::from(port.columns)
                    && (location.row_bytes | location.offset).is_multiple_of(4),
                "the rows of {name} are too short or not aligned"
            );
            self.holds_rows(location, port.rows.of(largest))?;
        }
        Ok(())
    }

    pub(super) fn validate_launch(&self, device: &Device, launch: &Launch, largest: StepCounts) -> Checked {
        has_kernel(device, launch.kernel)?;
        let name = &device.kernels[launch.kernel as usize].name;
        let grid = launch.grid;
        let most_blocks_down = u64::from(self.limits.step_tokens) * u64::from(grid.per_row)
            + u64::from(self.limits.sequences) * u64::from(grid.per_span)
            + u64::from(grid.extra);
        require!(grid.tile > 0 && most_blocks_down <= u32::MAX.into(), "{name} has an impossible grid");
        require!(
            grid.y(largest) <= MOST_BLOCKS_DOWN
                || !matches!(device.kind, DeviceKind::Cuda { .. } | DeviceKind::Musa { .. }),
            "{name} is {} blocks tall, and the driver takes {MOST_BLOCKS_DOWN}; compile with a smaller -ub",
            grid.y(largest)
        );
        for argument in &launch.arguments {
            let region_bytes = match argument.region {
                Region::Weights => device.weights_bytes,
                Region::Scratch => device.scratch_bytes,
                Region::Step => 4 * u64::from(self.step.words),
                Region::Counters => device.counters_bytes,
                Region::Cache(cache) => match device.caches.get(cache as usize) {
                    Some(cache) => cache.page_bytes,
                    None => return Err(format!("{} has no cache {cache}", device.name)),
                },
            };
            require!(argument.offset <= region_bytes, "{name} points outside {:?}", argument.region);
        }
        Ok(())
    }

    pub(super) fn holds_rows(&self, location: Location, rows: u32) -> Checked {
        let Location { device, region, offset, row_bytes } = location;
        let device = self.device(device)?;
        let room = match region {
            Region::Scratch => Some(("scratch", device.scratch_bytes)),
            Region::Cache(index) => buffer(device, index).map(|buffer| (&*buffer.name, buffer.page_bytes)),
            _ => None,
        };
        let (name, bytes) = room.ok_or("a port lies neither in the scratch nor in a buffer")?;
        require!(
            fits(offset, row_bytes.saturating_mul(rows.into()), bytes),
            "{rows} rows of {row_bytes} bytes at {offset} end outside the {bytes} bytes of {name} of {}",
            device.name
        );
        Ok(())
    }
}

/// An input is filled before its program is known, so it lies at one place in all of them.
fn validate_input(entry_point: &EntryPoint, input: &Port, earlier: &[EntryPoint]) -> Checked {
    let name = &input.name;
    let mut locations: Vec<_> = match &input.source {
        Some(Source::Batch { .. }) => return Ok(()),
        None => Vec::new(),
        Some(Source::Output { entry_point, port }) => {
            let is_alike = |output: &Port| {
                let shape = |port: &Port| (port.element, port.rows, port.columns);
                output.name == *port && shape(output) == shape(input)
            };
            let mut sources = earlier.iter().filter(|source| source.name == *entry_point);
            let source = sources.find(|source| source.outputs.iter().any(is_alike));
            let source = source.ok_or_else(|| format!("no earlier entry point has the output for {name}"))?;
            source.programs.iter().map(|program| program.ports[port]).collect()
        }
    };
    locations.extend(entry_point.programs.iter().map(|program| program.ports[name]));
    require!(
        locations.iter().all(|location| *location == locations[0] && location.region != Region::Scratch),
        "the input {name} does not lie at one place in a buffer"
    );
    require!(
        input.source.is_some() || locations[0].row_bytes == 4 * u64::from(input.columns),
        "the rows of the input {name} have gaps"
    );
    Ok(())
}
