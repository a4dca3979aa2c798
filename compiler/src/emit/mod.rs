//! Lowers a blueprint to code and writes the plan.

mod code;
mod embed;
mod progress;
mod repack;
mod work;

use std::rc::Rc;

use sinter_gguf::Model;
use sinter_plan::{
    Capacity, Command, Dispatch, EntryPoint, IMAGE, Launch, Manifest, PlanWriter, StepLayout, sampling,
};

use crate::blueprint::{Blueprint, ModelGraph};
use crate::placement::{Device, HOST};
use crate::schedule::{
    Action, DeviceContents, NodeDispatch, NodeLaunch, NodePrefetch, NodeTransfer, Program, SampleProgram,
};
use crate::{Models, Options, Result, Weights};
use code::write_code;
use progress::progress;
use repack::external_weights;

/// The blobs that the compiler only passes on.
pub struct Attachments {
    pub text: Option<Vec<u8>>,
    pub inspection: Vec<u8>,
}

/// Returns the size of the plan.
pub fn write_plan(
    mut plan: PlanWriter,
    blueprint: Blueprint,
    attachments: &Attachments,
    models: Models,
    options: &Options,
) -> Result<u64> {
    let fallbacks = blueprint.fallbacks(models, options)?;
    let text = attachments.text.as_ref().map(|text| plan.blob(text)).transpose()?;
    let inspection = Some(plan.blob(&attachments.inspection)?);
    let best = Manifest { text, inspection, ..write_devices(&mut plan, blueprint, None, models, options)? };
    let fallbacks = fallbacks
        .into_iter()
        .map(|blueprint| write_devices(&mut plan, blueprint, Some(&best), models, options));
    let fallbacks = fallbacks.collect::<Result<Vec<_>>>()?;
    models.iter().try_for_each(Model::check_unchanged)?;
    Ok(plan.finish_with_fallbacks(&best, &fallbacks)?)
}

/// Writes a blueprint's code, and its weights unless it shares those and the attachments of a manifest.
fn write_devices(
    plan: &mut PlanWriter,
    blueprint: Blueprint,
    shared: Option<&Manifest>,
    models: Models,
    options: &Options,
) -> Result<Manifest> {
    let external = match options.weights {
        Weights::Embed | Weights::Shared => None,
        Weights::External => Some(external_weights(&blueprint.devices, models)?),
    };

    let mut segments = Vec::new();
    let mut entry_points: Vec<EntryPoint> =
        blueprint.graphs.iter().map(|graph| entry_point(graph, &mut segments)).collect();
    entry_points.extend(blueprint.sample.iter().map(|sample| sample_entry_point(sample, blueprint.capacity)));

    let mut devices: Vec<sinter_plan::Device> = Vec::new();
    for (index, contents) in (0..).zip(&blueprint.devices) {
        let mut device = without_blobs(contents, &blueprint.devices[0].device);
        let is_twin = |(_, earlier): &(_, &DeviceContents)| Rc::ptr_eq(&earlier.kernels, &contents.kernels);
        if let Some((twin, _)) = devices.iter().zip(&blueprint.devices).find(is_twin) {
            device.code.clone_from(&twin.code);
            device.kernels.clone_from(&twin.kernels);
            device.self_test.clone_from(&twin.self_test);
        } else if index == HOST {
            let entries = write_code(plan, &mut device, contents, &segments, options)?;
            let programs = entry_points.iter_mut().flat_map(|entry_point| &mut entry_point.programs);
            for command in programs.flat_map(|program| program.body.iter_mut().chain(&mut program.head)) {
                if let Command::Host { entry, .. } = command {
                    *entry = entries[*entry as usize];
                }
            }
        } else {
            write_code(plan, &mut device, contents, &[], options)?;
        }
        if let Some(shared) = shared {
            device.weights.clone_from(&shared.devices[index as usize].weights);
        } else if external.is_none() && device.weights_bytes > 0 {
            let message = format!("Repacking weights for {}", device.name);
            let progress = progress(options, message, Some(device.weights_bytes));
            device.weights = Some(embed::embed(&contents.weights, models, plan, options.weights, &progress)?);
        }
        devices.push(device);
    }

    work::describe(&blueprint, &mut devices);
    let capacity = blueprint.capacity;
    Ok(Manifest {
        entry_points,
        producer: concat!("sinter ", env!("CARGO_PKG_VERSION")).to_owned(),
        model: blueprint.main().model.clone(),
        limits: capacity.limits,
        kv_pages: capacity.kv_pages,
        max_outputs: capacity.outputs,
        step: StepLayout::new(capacity),
        devices,
        speculation: blueprint.speculation,
        embedding: blueprint.embedding,
        vision: blueprint.vision.clone(),
        external,
        text: shared.and_then(|shared| shared.text.clone()),
        inspection: shared.and_then(|shared| shared.inspection.clone()),
    })
}

fn entry_point(graph: &ModelGraph, segments: &mut Vec<Vec<Launch>>) -> EntryPoint {
    let entry_point = graph.declaration();
    let program = |program: &Program| {
        // An image encoder can pause after each launch on the host.
        let most = if graph.entry_point == IMAGE { 1 } else { usize::MAX };
        let mut commands =
            |actions: &[Action]| actions.chunks(most).flat_map(|part| commands(part, segments)).collect();
        let (body, head) = (commands(&program.body), commands(&program.head));
        let inputs = program.ports.iter().map(|(port, location)| (port.name.clone(), *location));
        let ports = inputs.chain([(entry_point.outputs[0].name.clone(), program.logits)]).collect();
        sinter_plan::Program { max_tokens: program.max_tokens, body, head, ports }
    };
    EntryPoint { programs: graph.programs.iter().map(program).collect(), ..entry_point }
}

fn sample_entry_point(sample: &SampleProgram, capacity: Capacity) -> EntryPoint {
    let command = |launch: &Launch| Command::Launch { device: sample.device, launch: launch.clone() };
    let program = sinter_plan::Program {
        max_tokens: capacity.limits.step_tokens,
        body: sample.launches.iter().map(command).collect(),
        head: Vec::new(),
        ports: sample.ports.clone(),
    };
    EntryPoint {
        name: sampling::ENTRY_POINT.into(),
        inputs: sample.inputs.clone(),
        outputs: sample.outputs.clone(),
        programs: vec![program],
    }
}

/// Each run of launches on the host is added to `segments`. Until those are compiled, the entry of
/// a host command is the number of its segment.
fn commands(actions: &[Action], segments: &mut Vec<Vec<Launch>>) -> Vec<Command> {
    let on_host = |action: &Action| match action {
        Action::Launch(NodeLaunch { device: HOST, launch, .. }) => Some(launch.clone()),
        _ => None,
    };
    let mut runs = actions.chunk_by(|before, after| on_host(before).is_some() && on_host(after).is_some());
    let mut commands = Vec::new();
    while let Some(run) = runs.next() {
        commands.push(match run[0] {
            Action::Launch(NodeLaunch { device: HOST, .. }) => {
                let segment: Vec<Launch> = run.iter().filter_map(on_host).collect();
                let launches = segment.iter().map(|launch| launch.kernel).collect();
                segments.push(segment);
                Command::Host { entry: segments.len() as u64 - 1, launches }
            }
            Action::Launch(NodeLaunch { device, ref launch, .. }) => {
                Command::Launch { device, launch: launch.clone() }
            }
            Action::Transfer(NodeTransfer { from, from_offset, to, to_offset, rows, row_bytes, .. }) => {
                Command::Copy { from, from_offset, to, to_offset, rows, row_bytes }
            }
            Action::Dispatch(NodeDispatch { ref command, wave_length, .. }) => {
                let wave = runs
                    .by_ref()
                    .take(wave_length + usize::from(command.host_input.is_some()))
                    .flatten()
                    .filter_map(Action::launch);
                Command::Dispatch(Dispatch {
                    wave: wave.map(|each| each.launch.clone()).collect(),
                    ..command.clone()
                })
            }
            Action::Prefetch(NodePrefetch { device, group, buffer, .. }) => {
                Command::Prefetch { device, group, buffer }
            }
            Action::AwaitPrefetch(NodePrefetch { device, .. }) => Command::AwaitPrefetch { device },
        });
    }
    commands
}

/// A device's part of the manifest, before it has code or weights.
fn without_blobs(contents: &DeviceContents, host: &Device) -> sinter_plan::Device {
    sinter_plan::Device {
        name: contents.device.name.clone(),
        target: contents.device.machine.name().to_owned(),
        kind: contents.device.kind(),
        code: None,
        kernels: Vec::new(),
        weights_bytes: contents.weights.bytes(),
        weights: None,
        scratch_bytes: contents.scratch_bytes,
        counters_bytes: contents.counters_bytes,
        caches: contents.caches.clone(),
        self_test: None,
        offload: contents.offload(host),
    }
}
