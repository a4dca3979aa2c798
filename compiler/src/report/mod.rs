//! What a compilation decided, for people and as JSON.

mod images;
mod offload;
mod prediction;
mod runner_memory;
mod speculation;
mod summary;

use std::collections::BTreeSet;

use serde::Serialize;
use sinter_ir::{Graph, Op, Type, ValueId};
use sinter_plan::{Capacity, IMAGE, Limits, PAGE_POSITIONS, Pooling, sampling};

use crate::blueprint::{Blueprint, ModelGraph};
use crate::placement::{HOST, is_routed};
use crate::schedule::{Action, DeviceContents, Program, reads_table};
use crate::{Options, Weights};
pub use images::ImageReport;
pub use offload::{ExpertCacheReport, StreamingReport};
use prediction::step_seconds;
use runner_memory::runner_bytes;
pub use speculation::SpeculationReport;

/// What `--json` prints. Memory and kernels count all graphs, and the rest is of the main one.
///
/// Its [`Display`](std::fmt::Display) form is the summary.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    pub model: ModelReport,
    pub limits: Limits,
    /// The KV pool that all sequences share, in whole pages.
    pub kv_tokens: u32,
    /// The names of the functions that the plan exports.
    pub entry_points: Vec<String>,
    /// Present if it embeds or ranks texts. It then has no KV pool, and decodes nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<EmbeddingReport>,
    /// Present if it has an image encoder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<ImageReport>,
    /// Absent if it has no source of drafts.
    pub speculation: Option<SpeculationReport>,
    /// The weights stay in the GGUF. On the host they then take private memory.
    pub external_weights: bool,
    /// The host comes first, and GPUs without work last.
    pub devices: Vec<DeviceReport>,
    /// Before fusion, when each node is one operation.
    pub imported_nodes: usize,
    pub programs: Vec<ProgramReport>,
    /// The program that runs a step of one token.
    pub decode: ProgramReport,
    /// Tokens a second for one sequence at the start of its context, by the devices' `bandwidth`.
    pub predicted_decode_tps: f64,
    /// Absent if no step streams the host's weights through a GPU.
    pub streaming: Option<StreamingReport>,
    /// Absent if no GPU caches the host's experts.
    pub expert_cache: Option<ExpertCacheReport>,
    /// Decisions that differ from what the options say at first sight.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// Present when a plan was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EmbeddingReport {
    pub pooling: Pooling,
    /// The length of a vector, or a classifier's number of classes.
    pub dimensions: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ModelReport {
    pub name: String,
    pub architecture: String,
    /// The length of a row of logits.
    pub vocabulary: u32,
    pub trained_context: u32,
    /// Bytes of weights that a single-token step reads.
    pub bytes_read_per_token: u64,
    /// Multiplications and additions with weights for each token of a prefill step.
    pub operations_per_token: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    pub name: String,
    pub target: String,
    /// The code generator that lowers its kernels.
    pub generator: String,
    /// Distinct kernels of all programs.
    pub kernels: usize,
    /// Zero where it has no budget.
    pub budget_bytes: u64,
    /// The part of the budget that is left to the driver.
    pub driver_bytes: u64,
    /// With its cache of the host's experts.
    pub weights_bytes: u64,
    pub expert_cache_bytes: u64,
    pub kv_bytes: u64,
    /// Activations, counters, the inputs of a step, and the buffers that carry ports between entry points or
    /// weights from the host.
    pub scratch_bytes: u64,
    /// On the host, the most that `sinter-run serve` takes beside the plan: the program, the tokenizer,
    /// checkpoints and open requests. The other commands take less.
    pub runner_bytes: u64,
    /// The most bytes of activations that are live at once.
    pub live_peak_bytes: u64,
    /// The bytes a second that placement and the prediction assume of its memory.
    pub bandwidth: u64,
    /// The layers of which it has any matrix but the routed experts.
    pub layers: Vec<u32>,
    /// The layers of which it has any routed experts.
    pub expert_layers: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProgramReport {
    pub max_tokens: u32,
    /// Kernel calls, one for each node after fusion.
    pub launches: usize,
    /// Values that pass from one device to another.
    pub transfers: usize,
}

impl Report {
    pub(crate) fn new(blueprint: &Blueprint, options: &Options) -> Self {
        let main = blueprint.main();
        let programs: Vec<ProgramReport> = main.programs.iter().map(ProgramReport::new).collect();
        let (capacity, decode) = (blueprint.capacity, &main.programs[0].graph);
        let idle: Vec<_> = blueprint.idle.iter().cloned().map(DeviceContents::new).collect();
        let devices = (0..).zip(blueprint.devices.iter().chain(&idle));
        let layers = main.imported.layers_before_output();
        let mut devices: Vec<_> = devices
            .map(|(index, contents)| DeviceReport::new(contents, index, decode, layers, capacity))
            .collect();
        devices[blueprint.devices.len()..].iter_mut().for_each(|idle| idle.scratch_bytes = 0);
        devices[0].runner_bytes = runner_bytes(blueprint);
        let mut notes = Vec::from_iter(shared_cache_note(&main.imported, options));
        notes.extend(blueprint.left_out.clone());
        let has_drafter = blueprint.speculation.is_some_and(|speculation| speculation.drafter.is_some());
        let is_companion = |graph: &&ModelGraph| !(has_drafter && graph.entry_point.starts_with("draft."));
        for ModelGraph { entry_point, model, .. } in
            blueprint.graphs[1..].iter().filter(is_companion).filter(|graph| graph.entry_point != IMAGE)
        {
            notes.push(format!(
                "the memory includes {entry_point}, of {} ({})",
                model.name, model.architecture
            ));
        }
        let dimensions = main.programs[0].vocabulary();
        let embedding = blueprint.embedding.map(|each| EmbeddingReport { pooling: each.pooling, dimensions });
        notes.extend(pool_note(capacity, options).filter(|_| embedding.is_none()));
        if (1..devices[0].serving_bytes()).contains(&devices[0].budget_bytes) {
            notes.push("the host's budget covers the plan, and a busy server can pass it".into());
        }
        let sample = blueprint.sample.as_ref().map(|_| sampling::ENTRY_POINT);
        let entry_points = blueprint.graphs.iter().map(|graph| &*graph.entry_point).chain(sample);
        Self {
            model: ModelReport::new(&main.model),
            limits: capacity.limits,
            kv_tokens: if embedding.is_some() { 0 } else { capacity.kv_tokens() },
            embedding,
            entry_points: entry_points.map(String::from).collect(),
            images: ImageReport::new(blueprint),
            speculation: SpeculationReport::new(blueprint),
            external_weights: options.weights == Weights::External,
            devices,
            imported_nodes: main.imported.node_count(),
            decode: programs[0],
            programs,
            predicted_decode_tps: match embedding {
                Some(_) => 0.0,
                None => (10.0 / step_seconds(&main.programs[0], &blueprint.devices)).round() / 10.0,
            },
            streaming: StreamingReport::new(blueprint),
            expert_cache: ExpertCacheReport::new(blueprint),
            notes,
            warnings: blueprint.warnings.clone(),
            plan_bytes: None,
        }
    }
}

impl ModelReport {
    fn new(model: &sinter_plan::Model) -> Self {
        Self {
            name: model.name.clone(),
            architecture: model.architecture.clone(),
            vocabulary: model.vocabulary,
            trained_context: model.trained_context,
            bytes_read_per_token: model.bytes_read_per_token,
            operations_per_token: model.operations_per_token,
        }
    }
}

impl DeviceReport {
    /// What the plan takes at load, and what a budget covers.
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes + self.kv_bytes + self.scratch_bytes
    }

    /// The most that it needs under a busy server.
    pub fn serving_bytes(&self) -> u64 {
        self.total_bytes() + self.runner_bytes
    }

    fn new(
        contents: &DeviceContents,
        index: u32,
        graph: &Graph,
        layer_count: u32,
        capacity: Capacity,
    ) -> Self {
        let layers = |routed: bool| {
            let held = graph.node_ids().filter(|&node| index == HOST || !reads_table(graph, node));
            let nodes = held.map(|node| graph.node(node)).filter(|node| node.device == index);
            let matmuls = nodes.filter(|node| {
                node.operations.iter().any(|each| each.op == Op::Matmul && is_routed(each) == routed)
            });
            matmuls
                .filter_map(|node| node.layer.filter(|&layer| layer < layer_count))
                .collect::<BTreeSet<u32>>()
                .into_iter()
                .collect()
        };
        let device = &contents.device;
        Self {
            name: device.name.clone(),
            target: device.machine.name().to_owned(),
            generator: device.machine.generator().to_owned(),
            kernels: contents.kernels.borrow().kernels().len(),
            budget_bytes: device.budget_bytes.unwrap_or(0),
            driver_bytes: device.driver_bytes,
            weights_bytes: contents.weights_bytes(),
            expert_cache_bytes: contents.offloaded.cache_bytes,
            kv_bytes: contents.cache_bytes(capacity),
            scratch_bytes: contents.working_bytes(capacity),
            runner_bytes: 0,
            live_peak_bytes: contents.live_peak_bytes,
            bandwidth: device.speed.bandwidth as u64,
            layers: layers(false),
            expert_layers: layers(true),
        }
    }
}

impl ProgramReport {
    fn new(program: &Program) -> Self {
        let transfers = program.actions().filter(|action| matches!(action, Action::Transfer(_))).count();
        Self { max_tokens: program.max_tokens, launches: program.launches().count(), transfers }
    }
}

fn pool_note(capacity: Capacity, options: &Options) -> Option<String> {
    let (asked, tokens) = (options.kv_tokens?, capacity.kv_tokens());
    if tokens < capacity.limits.context {
        return Some(format!("the KV pool is smaller than -c, so no sequence can pass {tokens} tokens"));
    }
    let is_cut = asked.div_ceil(PAGE_POSITIONS) > capacity.kv_pages;
    is_cut
        .then(|| format!("the KV pool has {tokens} tokens, since -np sequences of -c tokens can use no more"))
}

/// Says so if a KV cache that serves as keys and as values could not follow both options.
fn shared_cache_note(imported: &Graph, options: &Options) -> Option<String> {
    let is_shared = |cache: ValueId| {
        let readers = imported.users(cache).into_iter().map(|node| &imported.node(node).operations[0].op);
        let (values, keys): (Vec<_>, Vec<_>) = readers.partition(|op| **op == Op::Mix);
        !values.is_empty() && !keys.is_empty()
    };
    (0..).map(ValueId).zip(imported.values()).find_map(|(id, value)| match value.ty {
        Type::Cache(cache) if options.cache_k != options.cache_v && is_shared(id) => Some(format!(
            "the latent cache serves as both K and V, so it is {}, the wider of -ctk and -ctv",
            cache.format
        )),
        _ => None,
    })
}
