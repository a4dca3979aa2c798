//! What the compiler records, and its stored form.

use std::fmt;

use serde::{Deserialize, Serialize};
use sinter_ir::Graph;
use sinter_plan::{Address, Capacity, DeviceKind, Grid, IMAGE, Limits, PlanFile, Port, Vision};

use crate::{Error, Layers, Result, Selection, Stage, plain};

/// Far more than the graphs of any model take.
const MOST_UNPACKED_BYTES: usize = 1 << 30;

/// `model_name`, `imported` and `programs` are those of the graph that is [shown](Self::show), which
/// is at first the main one. Only the first two are filled if only the import ran.
#[derive(Default, Serialize, Deserialize)]
pub struct Inspection {
    pub model_name: String,
    pub imported: Graph,
    pub limits: Option<Limits>,
    /// Release 0.1.0 recorded neither; see [`capacity`](Self::capacity).
    pub kv_pages: Option<u32>,
    pub max_outputs: Option<u32>,
    #[serde(default)]
    pub max_drafts: u32,
    /// A plan's manifest has these two, so they are not stored.
    #[serde(skip)]
    pub has_axes: bool,
    #[serde(skip)]
    pub image_capacity: Option<Capacity>,
    /// The host comes first.
    pub devices: Vec<Device>,
    /// In order of `max_tokens`.
    pub programs: Vec<Program>,
    /// A record of release 0.1.0 has none, and takes them from its plan.
    #[serde(default)]
    pub entry_points: Vec<EntryPoint>,
    /// An index into those.
    #[serde(skip)]
    pub shown: usize,
    /// The compile report, for people and as data.
    pub report_text: String,
    pub report: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
pub struct EntryPoint {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Absent while it is shown, and where it runs no model.
    pub graph: Option<GraphRecord>,
    /// What it runs in place of a graph.
    pub launches: Vec<Launch>,
}

#[derive(Serialize, Deserialize)]
pub struct GraphRecord {
    pub model_name: String,
    pub imported: Graph,
    pub programs: Vec<Program>,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub target: String,
    pub generator: String,
    pub kind: DeviceKind,
    /// Zero where it has no budget.
    pub budget_bytes: u64,
    pub weights_bytes: u64,
    pub kv_bytes: u64,
    pub scratch_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub max_tokens: u32,
    pub graph: Graph,
    /// One for each node of the graph's schedule.
    pub decisions: Vec<Decisions>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Decisions {
    pub near_misses: Vec<NearMiss>,
    pub launch: Launch,
}

/// A merge that a rule wanted and did not get.
#[derive(Serialize, Deserialize)]
pub struct NearMiss {
    pub rule: String,
    /// A result of the other node.
    pub with: String,
    pub reason: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Launch {
    pub device: String,
    /// Absent for a copy between devices.
    pub kernel: Option<String>,
    /// A hash of the kernel's code, without its name.
    pub fingerprint: String,
    pub grid: Option<Grid>,
    pub arguments: Vec<Argument>,
}

#[derive(Serialize, Deserialize)]
pub struct Argument {
    /// Absent for the step's inputs, counters, temporaries and recurrent state.
    pub value: Option<String>,
    /// An index into the devices.
    pub device: u32,
    #[serde(flatten)]
    pub address: Address,
    /// For a KV cache, the bytes of one page.
    pub bytes: u64,
    /// Its region is the buffer of a port, and no KV cache.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_buffer: bool,
}

impl Inspection {
    /// Reads the record that a plan carries. None of the plan's code runs.
    pub fn of_plan(plan: &PlanFile) -> Result<Self> {
        let refuse = |reason: &str| Error(format!("{} {reason}", plan.path().display()));
        let packed = plan.inspection().map_err(|error| Error(error.to_string()))?;
        let packed = packed.ok_or_else(|| refuse("holds no graphs"))?;
        let json = miniz_oxide::inflate::decompress_to_vec_with_limit(&packed, MOST_UNPACKED_BYTES).ok();
        let record = json.and_then(|json| serde_json::from_slice(&json).ok()).filter(Self::is_whole);
        let mut record = record.ok_or_else(|| {
            let producer = plain(&plan.manifest().producer);
            refuse(&format!("holds graphs from {producer}, which this release cannot read"))
        })?;
        record.has_axes = plan.manifest().capacity().has_axes;
        record.image_capacity = plan.manifest().vision.as_ref().map(Vision::capacity);
        if record.entry_points.is_empty() {
            record.entry_points = plan.manifest().entry_points.iter().map(EntryPoint::declared).collect();
        }
        Ok(record)
    }

    pub fn capacity(&self) -> Option<Capacity> {
        let plain = Capacity::of(self.limits?);
        let kv_pages = self.kv_pages.unwrap_or(plain.kv_pages);
        Some(Capacity {
            has_axes: self.has_axes,
            kv_pages,
            outputs: self.max_outputs.unwrap_or(plain.outputs),
            drafts: self.max_drafts,
            ..plain
        })
    }

    /// That of the graph that is shown, since an image encoder has its own.
    pub fn shown_capacity(&self) -> Option<Capacity> {
        let is_encoder = self.entry_points.get(self.shown).is_some_and(|shown| shown.name == IMAGE);
        if is_encoder { self.image_capacity } else { self.capacity() }
    }

    /// Compressed JSON.
    pub fn to_bytes(&self) -> Vec<u8> {
        miniz_oxide::deflate::compress_to_vec(&serde_json::to_vec(self).expect("all keys are strings"), 3)
    }

    /// The programs that a selection shows; none for the imported stage.
    pub(crate) fn selected_programs(&self, selection: Selection) -> Result<&[Program]> {
        let layers = self.imported.layer_count();
        if let Layers::Only(layer) = selection.layers
            && layer >= layers
        {
            return Err(Error(format!(
                "there is no layer {layer}: the model has {layers} layers, counted from 0"
            )));
        }
        match (selection.stage, selection.tokens) {
            (Stage::Imported, _) => Ok(&[]),
            (_, None) => Ok(&self.programs),
            (_, Some(tokens)) => {
                let program = self.programs.iter().find(|program| program.max_tokens >= tokens);
                program.map(std::slice::from_ref).ok_or_else(|| {
                    let most = self.programs.last().map_or(0, |program| program.max_tokens);
                    Error(format!("no program runs {tokens} tokens: a step has at most {most}"))
                })
            }
        }
    }

    fn is_whole(&self) -> bool {
        let is_whole = |Program { graph, decisions, .. }: &Program| {
            decisions.len() == graph.node_count()
                && graph.node_ids().all(|node| (graph.node(node).device as usize) < self.devices.len())
        };
        let others = self.entry_points.iter().filter_map(|entry_point| entry_point.graph.as_ref());
        let mut graphs = others.map(|graph| &graph.programs).chain([&self.programs]);
        graphs.all(|programs| !programs.is_empty() && programs.iter().all(is_whole))
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "no {} with {}: {}", self.rule, self.with, self.reason)
    }
}

impl Device {
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes.saturating_add(self.kv_bytes).saturating_add(self.scratch_bytes)
    }
}

impl Program {
    /// `1 token` or `up to 512 tokens`.
    pub(crate) fn batch_size(&self) -> String {
        if self.max_tokens == 1 { "1 token".into() } else { format!("up to {} tokens", self.max_tokens) }
    }
}
