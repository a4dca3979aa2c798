//! Records the graphs and decisions of a compilation, for `sinter-inspect` to show.

mod code;

use std::collections::HashMap;

use sinter_gguf::Model;
use sinter_inspect::{Argument, Decisions, EntryPoint, GraphRecord, Inspection, Launch, NearMiss};
use sinter_ir::{Node, NodeId, Type, ValueId};
use sinter_kernels::Context;
use sinter_plan::{Address, Region, Retention, Vision, sampling};

pub use code::{CodeForm, all_kernel_code, kernel_code};

use crate::blueprint::{Blueprint, ModelGraph};
use crate::models::import_verified;
use crate::schedule::{Action, NodeLaunch, Program, SampleProgram};
use crate::{Models, Options, Report, Result};

/// Makes every decision about a model, but lowers no code and reads no weights.
pub fn inspect(model: &Model, options: &Options) -> Result<Inspection> {
    inspect_models(Models::only(model), options)
}

/// [`inspect`] for a plan with several graphs.
pub fn inspect_models(models: Models, options: &Options) -> Result<Inspection> {
    let blueprint = Blueprint::new(models, options)?;
    Ok(record(&blueprint, &Report::new(&blueprint, options)))
}

/// The imported graph alone, which a model has even if it cannot be compiled.
pub fn inspect_import(model: &Model, options: &Options) -> Result<Inspection> {
    let imported = import_verified(model, 0, options)?;
    Ok(Inspection { model_name: imported.name, imported: imported.graph, ..Inspection::default() })
}

pub(crate) fn record(blueprint: &Blueprint, report: &Report) -> Inspection {
    let devices =
        blueprint.devices.iter().zip(&report.devices).map(|(contents, device)| sinter_inspect::Device {
            name: device.name.clone(),
            target: device.target.clone(),
            generator: device.generator.clone(),
            kind: contents.device.kind(),
            budget_bytes: device.budget_bytes,
            weights_bytes: device.weights_bytes,
            kv_bytes: device.kv_bytes,
            scratch_bytes: device.scratch_bytes,
        });
    let fingerprints = blueprint
        .devices
        .iter()
        .map(|contents| contents.kernels.borrow().kernels().iter().map(code::fingerprint).collect());
    let recorder = Recorder { blueprint, fingerprints: fingerprints.collect() };
    let mut entry_points: Vec<EntryPoint> =
        blueprint.graphs.iter().map(|graph| recorder.entry_point(graph)).collect();
    entry_points.extend(blueprint.sample.iter().map(|sample| recorder.sample(sample)));
    let GraphRecord { model_name, imported, programs } =
        entry_points[0].graph.take().expect("it has a model");
    Inspection {
        model_name,
        imported,
        entry_points,
        shown: 0,
        limits: Some(blueprint.capacity.limits),
        kv_pages: Some(blueprint.capacity.kv_pages),
        max_outputs: Some(blueprint.capacity.outputs),
        max_drafts: blueprint.capacity.drafts,
        has_axes: blueprint.capacity.has_axes,
        image_capacity: blueprint.vision.as_ref().map(Vision::capacity),
        devices: devices.collect(),
        programs,
        report_text: report.to_string(),
        report: serde_json::json!(report),
    }
}

struct Recorder<'a> {
    blueprint: &'a Blueprint,
    /// Of each kernel of each device.
    fingerprints: Vec<Vec<String>>,
}

impl Recorder<'_> {
    fn entry_point(&self, graph: &ModelGraph) -> EntryPoint {
        let record = GraphRecord {
            model_name: graph.model.name.clone(),
            imported: graph.imported.clone(),
            programs: graph.programs.iter().map(|program| self.program(program)).collect(),
        };
        EntryPoint { graph: Some(record), ..EntryPoint::declared(&graph.declaration()) }
    }

    fn sample(&self, sample: &SampleProgram) -> EntryPoint {
        let (device, contents) = (sample.device, &self.blueprint.devices[sample.device as usize]);
        let argument = |&address: &Address| {
            let port = sample.ports.iter().find(|(_, port)| port.region == address.region);
            let bytes = match address.region {
                Region::Cache(buffer) => contents.caches[buffer as usize].page_bytes,
                _ => sample.temporary_bytes,
            };
            Argument {
                value: port.map(|(name, _)| name.clone()),
                device,
                address,
                bytes,
                is_buffer: port.is_some(),
            }
        };
        let launch = |launch: &sinter_plan::Launch| Launch {
            arguments: launch.arguments.iter().map(argument).collect(),
            ..self.call(device, launch)
        };
        EntryPoint {
            name: sampling::ENTRY_POINT.into(),
            inputs: sample.inputs.clone(),
            outputs: sample.outputs.clone(),
            graph: None,
            launches: sample.launches.iter().map(launch).collect(),
        }
    }

    fn program(&self, program: &Program) -> sinter_inspect::Program {
        let graph = &program.graph;
        let mut decisions: HashMap<_, Decisions> = HashMap::new();
        for action in program.actions() {
            let (node, launch) = match action {
                Action::Launch(launch) => (launch.node, self.launch(program, launch)),
                Action::Transfer(transfer) => (transfer.node, self.by_engine(program, transfer.node)),
                Action::Dispatch(dispatch) => {
                    decisions.entry(Some(dispatch.stream)).or_default().launch =
                        self.by_engine(program, dispatch.stream);
                    (dispatch.node, self.by_engine(program, dispatch.node))
                }
                Action::Prefetch(_) | Action::AwaitPrefetch(_) => continue,
            };
            decisions.entry(Some(node)).or_default().launch = launch;
        }
        for miss in &program.near_misses {
            decisions.entry(graph.producer(miss.anchor)).or_default().near_misses.push(NearMiss {
                rule: miss.rule.to_owned(),
                with: graph.value(miss.other).name.clone(),
                reason: miss.reason.clone(),
            });
        }
        let decisions =
            graph.schedule().into_iter().map(|node| decisions.remove(&Some(node)).unwrap_or_default());
        sinter_inspect::Program {
            max_tokens: program.max_tokens,
            graph: graph.clone(),
            decisions: decisions.collect(),
        }
    }

    /// A node without a kernel, which reads one value and writes another.
    fn by_engine(&self, program: &Program, node: NodeId) -> Launch {
        let graph = &program.graph;
        let end = |value: ValueId| {
            let device = graph.node(graph.producer(value).expect("it is no weight")).device;
            let buffer = &program.buffers[device as usize][&value];
            Argument {
                value: Some(graph.value(value).name.clone()),
                device,
                address: Address { region: Region::Scratch, offset: buffer.start },
                bytes: buffer.end - buffer.start,
                is_buffer: false,
            }
        };
        let Node { operations, device, .. } = graph.node(node);
        Launch {
            device: self.blueprint.devices[*device as usize].device.name.clone(),
            arguments: [operations[0].inputs[0], operations[0].result].map(end).into(),
            ..Launch::default()
        }
    }

    fn launch(&self, program: &Program, NodeLaunch { device, launch, values, .. }: &NodeLaunch) -> Launch {
        let contents = &self.blueprint.devices[*device as usize];
        let max_tokens = program.max_tokens;
        let context = Context::new(contents.device.machine.target(), self.blueprint.capacity, max_tokens);
        let argument = |(position, &address): (usize, &Address)| {
            let value = values[position].map(|value| program.graph.value(value));
            let bytes = match (value.map(|value| &value.ty), address.region) {
                (_, Region::Cache(cache)) => contents.caches[cache as usize].page_bytes,
                (Some(Type::Weight(weight)), _) => {
                    contents.weights.extent(weight).map_or(0, |extent| extent.bytes)
                }
                (Some(ty), _) => sinter_kernels::value_bytes(ty, &context),
                (None, _) => contents.kernels.borrow().private_bytes(launch.kernel, max_tokens, position),
            };
            let is_buffer = match address.region {
                Region::Cache(cache) => contents.caches[cache as usize].retention == Retention::Buffer,
                _ => false,
            };
            Argument {
                value: value.map(|value| value.name.clone()),
                device: *device,
                address,
                bytes,
                is_buffer,
            }
        };
        Launch {
            arguments: launch.arguments.iter().enumerate().map(argument).collect(),
            ..self.call(*device, launch)
        }
    }

    /// A launch without its arguments.
    fn call(&self, device: u32, launch: &sinter_plan::Launch) -> Launch {
        let contents = &self.blueprint.devices[device as usize];
        Launch {
            device: contents.device.name.clone(),
            kernel: Some(contents.kernels.borrow().kernels()[launch.kernel as usize].name.clone()),
            fingerprint: self.fingerprints[device as usize][launch.kernel as usize].clone(),
            grid: Some(launch.grid),
            arguments: Vec::new(),
        }
    }
}
