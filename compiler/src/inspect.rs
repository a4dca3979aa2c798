//! The graphs and decisions of a compilation, kept for `sinter inspect`.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sinter_gguf::Model;
use sinter_ir::{Graph, Listing, NodeId, ValueId};
use sinter_plan::{Address, Grid, PlanFile, Region};

use crate::blueprint::{Blueprint, import_verified};
use crate::program::{Action, NodeLaunch, Program};
use crate::{Error, Options, Report, Result};

/// Far more than the graphs of any model take.
const MOST_UNPACKED_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The graph as the importer built it.
    Imported,
    /// The nodes of each program, and the merges that were refused.
    Fused,
    /// The same nodes with their kernels and addresses.
    Placed,
}

/// Stored in a plan as compressed JSON.
#[derive(Serialize, Deserialize)]
pub struct Inspection {
    imported: Graph,
    programs: Vec<InspectedProgram>,
    /// Absent if nothing but the import ran.
    report: Option<Report>,
}

#[derive(Serialize, Deserialize)]
struct InspectedProgram {
    max_tokens: u32,
    graph: Graph,
    /// One for each node of the graph's schedule.
    decisions: Vec<Decisions>,
}

#[derive(Serialize, Deserialize)]
struct Decisions {
    near_misses: Vec<NearMiss>,
    /// Absent for a transfer.
    launch: Option<InspectedLaunch>,
}

#[derive(Serialize, Deserialize)]
struct NearMiss {
    rule: String,
    with: String,
    reason: String,
}

#[derive(Serialize, Deserialize)]
struct InspectedLaunch {
    device: String,
    kernel: String,
    grid: Grid,
    /// The name of what each argument points at, and its address.
    arguments: Vec<(String, Address)>,
}

impl Inspection {
    /// Takes a model as far as `stage`, without lowering any code.
    pub fn of_model(model: &Model, options: &Options, stage: Stage) -> Result<Self> {
        if stage == Stage::Imported {
            return Ok(Self {
                imported: import_verified(model, options)?.graph,
                programs: Vec::new(),
                report: None,
            });
        }
        let blueprint = Blueprint::new(model, options)?;
        Ok(Self::new(&blueprint, &Report::new(&blueprint, options)))
    }

    pub fn of_plan(plan: &PlanFile) -> Result<Self> {
        let refuse = |reason: &str| Error::Refused(format!("{} {reason}", plan.path().display()));
        let packed = plan.inspection()?.ok_or_else(|| refuse("holds no graphs"))?;
        let json = miniz_oxide::inflate::decompress_to_vec_with_limit(packed, MOST_UNPACKED_BYTES).ok();
        json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
            refuse(&format!("holds graphs from {}, which this release cannot read", plan.manifest().producer))
        })
    }

    /// The text form of each of a stage's graphs, with the decisions as comments.
    pub fn text(&self, stage: Stage, layer: Option<u32>) -> Result<String> {
        self.check_layer(layer)?;
        if stage == Stage::Imported {
            return Ok(Listing { graph: &self.imported, layer, comments: &[] }.to_string());
        }
        let mut sections = Vec::new();
        if let (Stage::Placed, Some(report)) = (stage, &self.report) {
            sections.push(report.to_string().lines().flat_map(|line| ["# ", line, "\n"]).collect());
        }
        for InspectedProgram { max_tokens, graph, decisions } in &self.programs {
            let comments: Vec<String> = decisions.iter().map(|decisions| decisions.comment(stage)).collect();
            let listing = Listing { graph, layer, comments: &comments };
            let tokens =
                if *max_tokens == 1 { "1 token".into() } else { format!("up to {max_tokens} tokens") };
            sections
                .push(format!("# === The program for {tokens}: {} nodes ===\n{listing}", graph.node_count()));
        }
        Ok(sections.join("\n"))
    }

    /// What [`text`](Self::text) shows, as data. Operations refer to values by name.
    pub fn json(&self, stage: Stage, layer: Option<u32>) -> Result<serde_json::Value> {
        self.check_layer(layer)?;
        if stage == Stage::Imported {
            return Ok(graph_json(&self.imported, &[], stage, layer));
        }
        let programs = self.programs.iter().map(|program| {
            let mut json = graph_json(&program.graph, &program.decisions, stage, layer);
            json["max_tokens"] = program.max_tokens.into();
            json
        });
        Ok(json!({ "report": self.report, "programs": programs.collect::<Vec<_>>() }))
    }

    pub(crate) fn new(blueprint: &Blueprint, report: &Report) -> Self {
        let programs = blueprint.programs.iter().map(|program| InspectedProgram::new(program, blueprint));
        Self {
            imported: blueprint.imported.clone(),
            programs: programs.collect(),
            report: Some(report.clone()),
        }
    }

    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).map_err(|error| Error::Internal(error.to_string()))?;
        Ok(miniz_oxide::deflate::compress_to_vec(&json, 3))
    }

    fn check_layer(&self, layer: Option<u32>) -> Result<()> {
        let layers = self.imported.layer_count();
        match layer {
            Some(layer) if layer >= layers => Err(Error::Refused(format!(
                "there is no layer {layer}: the model has {layers} layers, counted from 0"
            ))),
            _ => Ok(()),
        }
    }
}

impl InspectedProgram {
    fn new(program: &Program, blueprint: &Blueprint) -> Self {
        let graph = &program.graph;
        let mut near_misses: HashMap<Option<NodeId>, Vec<NearMiss>> = HashMap::new();
        for miss in &program.near_misses {
            near_misses.entry(graph.producer(miss.anchor)).or_default().push(NearMiss {
                rule: miss.rule.to_owned(),
                with: graph.value(miss.other).name.clone(),
                reason: miss.reason.clone(),
            });
        }
        let decisions = program.actions().map(|action| {
            let Action::Launch(NodeLaunch { node, device, launch, values }) = action else {
                return Decisions { near_misses: Vec::new(), launch: None };
            };
            let contents = &blueprint.devices[*device as usize];
            let name = |value: &Option<ValueId>| {
                value.map(|value| graph.value(value).name.clone()).unwrap_or_default()
            };
            let launch = InspectedLaunch {
                device: contents.device.name.clone(),
                kernel: contents.kernels.kernels()[launch.kernel as usize].name.clone(),
                grid: launch.grid,
                arguments: values.iter().map(name).zip(launch.arguments.iter().copied()).collect(),
            };
            Decisions {
                near_misses: near_misses.remove(&Some(*node)).unwrap_or_default(),
                launch: Some(launch),
            }
        });
        Self { max_tokens: program.max_tokens, graph: graph.clone(), decisions: decisions.collect() }
    }
}

impl Decisions {
    fn comment(&self, stage: Stage) -> String {
        if stage == Stage::Fused {
            let line = |miss: &NearMiss| format!("no {} with {}: {}\n", miss.rule, miss.with, miss.reason);
            return self.near_misses.iter().map(line).collect();
        }
        let Some(InspectedLaunch { device, kernel, grid, arguments }) = &self.launch else {
            return String::new();
        };
        let mut lines = vec![format!("{kernel} on {device}, {} blocks across", grid.x)];
        for (name, Address { region, offset }) in arguments {
            let place = match region {
                Region::Weights => format!("weights+{offset:#x}"),
                Region::Scratch => format!("scratch+{offset:#x}"),
                Region::Counters => format!("counters+{offset:#x}"),
                Region::Cache(cache) => format!("cache {cache}"),
                Region::Step => "step".to_owned(),
            };
            lines.push(format!("  {place:<20} {name}").trim_end().to_owned());
        }
        lines.join("\n")
    }
}

fn graph_json(graph: &Graph, decisions: &[Decisions], stage: Stage, layer: Option<u32>) -> serde_json::Value {
    let name = |value: ValueId| &graph.value(value).name;
    let mut values = serde_json::Map::new();
    let mut nodes = Vec::new();
    for (index, node) in graph.schedule().into_iter().map(|node| graph.node(node)).enumerate() {
        if layer.is_some() && node.layer != layer {
            continue;
        }
        for value in node.inputs().into_iter().chain(node.results()) {
            values.entry(name(value)).or_insert_with(|| json!(graph.ty(value)));
        }
        let operations = node.operations.iter().map(|operation| {
            let inputs: Vec<_> = operation.inputs.iter().map(|&input| name(input)).collect();
            json!({ "result": name(operation.result), "op": operation.op, "inputs": inputs })
        });
        let operations: Vec<_> = operations.collect();
        let mut json = json!({ "layer": node.layer, "rules": node.rules, "operations": operations });
        if let Some(decisions) = decisions.get(index) {
            json["near_misses"] = json!(decisions.near_misses);
            if stage == Stage::Placed {
                json["launch"] = json!(decisions.launch);
            }
        }
        nodes.push(json);
    }
    json!({ "nodes": nodes, "values": values, "output": graph.output.map(name) })
}
