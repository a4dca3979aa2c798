//! Every decision about a plan, made from the models' metadata alone.

use std::collections::BTreeSet;

use sinter_ir::{EmbedIndex, Graph, Op, ValueId, WeightShape};
use sinter_plan::{
    Capacity, DRAFT_LOGITS, EMBED, Element, Embedding, EntryPoint, IMAGE, IMAGE_ROWS, LOGITS, PAGE_POSITIONS,
    POOLED, Port, RowCount, SpecType, Speculation, Vision,
};

use crate::cost::{operations_per_token, weight_uses};
use crate::family::{Family, Role};
use crate::fit::{Placed, place};
use crate::import::Imported;
use crate::levels::each_level;
use crate::models::import_verified;
use crate::placement::{Device, HOST};
use crate::schedule::{DeviceContents, Program, SampleProgram};
use crate::speculation::{self, Drafter, Sources};
use crate::vision::Encoder;
use crate::{Error, Models, Options, Result};

pub struct Blueprint {
    pub capacity: Capacity,
    pub speculation: Option<Speculation>,
    pub embedding: Option<Embedding>,
    /// With it, the last graph is an image encoder.
    pub vision: Option<Vision>,
    /// Why it lacks each source of drafts that plans have by default.
    pub left_out: Vec<String>,
    /// The main graph comes first.
    pub graphs: Vec<ModelGraph>,
    /// Present if its logits are on a GPU.
    pub sample: Option<SampleProgram>,
    /// The host comes first.
    pub devices: Vec<DeviceContents>,
    /// GPUs that were offered, but got no work.
    pub idle: Vec<Device>,
    pub warnings: Vec<String>,
}

/// The graph of one model, and the entry point that it exports.
pub struct ModelGraph {
    pub entry_point: String,
    pub model: sinter_plan::Model,
    /// As it was before devices were assigned.
    pub imported: Graph,
    /// In order of `max_tokens`.
    pub programs: Vec<Program>,
}

impl Blueprint {
    pub fn new(models: Models, options: &Options) -> Result<Self> {
        let mut options = each_level(options)?.remove(0);
        let notes = crate::resolve_vendors(&mut options)?;
        let options = &options;
        let prefixes = models.prefixes()?;
        let mut imports = vec![import_verified(models.main, 0, options)?];
        if imports[0].embedding.is_some() {
            return Self::of_embedder(&imports[0], models, options, &notes);
        }
        let mut capacity = options.capacity(imports[0].trained_context)?;
        let encoder = Encoder::new(models, options, capacity.limits.context)?;
        if let Some(encoder) = &encoder {
            (imports[0], capacity) = encoder.join(models.main, options, capacity)?;
        }
        let options = &Options { context: Some(capacity.limits.context), ..options.clone() };
        for (index, companion) in (1..).zip(models.companions) {
            imports.push(import_verified(companion.model, index, options)?);
        }
        let imports: Vec<_> = imports.iter().zip(prefixes.iter().map(String::as_str)).collect();
        let mut warnings = [notes, capacity_warnings(capacity, options)].concat();
        let mut candidates = speculation::candidates(models, imports[0].0, options, capacity, &mut warnings)?;
        let build = |sources: &Sources| {
            Self::with_sources(&imports, sources, encoder.as_ref(), options, capacity, &warnings)
        };

        let (last, mut plainest) = (candidates.pop().expect("there is a candidate"), None);
        let mut left_out = Vec::new();
        for sources in &candidates {
            let reason = match build(sources) {
                Ok(blueprint)
                    if blueprint.devices.len() + blueprint.idle.len() == 1
                        || blueprint.on_host().is_empty() =>
                {
                    return Ok(Self { left_out, ..blueprint });
                }
                Ok(blueprint) => {
                    let plain = plainest.take().map_or_else(|| build(&last), Ok)?;
                    let count = plain.main().imported.values().len();
                    let own = blueprint.on_host().into_iter().filter(|value| (value.0 as usize) < count);
                    if own.collect::<BTreeSet<_>>().is_subset(&plain.on_host()) {
                        return Ok(Self { left_out, ..blueprint });
                    }
                    plainest = Some(plain);
                    "move work off a GPU"
                }
                Err(Error::OverBudget { .. }) => "not fit the budgets",
                Err(error) if sources.drafter.is_none() => return Err(error),
                Err(_) => "not compile",
            };
            let name = if sources.drafter.is_some() { SpecType::DraftMtp } else { SpecType::NgramMod };
            left_out.push(format!(
                "there is no {name}, since it would {reason}; --spec-type {name} insists on it"
            ));
        }
        Ok(Self { left_out, ..plainest.map_or_else(|| build(&last), Ok)? })
    }

    fn of_embedder(
        imported: &Imported,
        models: Models,
        options: &Options,
        warnings: &[String],
    ) -> Result<Self> {
        if models.iter().count() > 1 || options.spec_types.as_ref().is_some_and(|types| !types.is_empty()) {
            return Err(Error::Refused(
                "this model embeds texts, so it takes no drafts, no second model and no projector".into(),
            ));
        }
        if imported.graph.operations().any(|each| matches!(each.op, Op::Relevance | Op::Pool { .. })) {
            return Err(Error::Refused("a model with sparse attention cannot embed texts".into()));
        }
        let capacity = options.packed_capacity(imported.trained_context)?;
        Self::with_sources(&[(imported, "")], &Sources::default(), None, options, capacity, warnings)
    }

    /// `imports` has each model but the drafter, with the prefix of its names.
    fn with_sources(
        imports: &[(&Imported, &str)],
        sources: &Sources,
        encoder: Option<&Encoder>,
        options: &Options,
        plain: Capacity,
        warnings: &[String],
    ) -> Result<Self> {
        let (capacity, mut imports) = (sources.widen(plain, options)?, imports.to_vec());
        let alone = |(index, (imported, prefix)): (usize, &(&Imported, &str))| match imported.embedding {
            Some(_) => Family::of_embedder(imported.graph.clone()),
            None => Family::alone(imported.graph.clone(), index, prefix),
        };
        let mut families: Vec<Family> = imports.iter().enumerate().map(alone).collect();
        match &sources.drafter {
            Some(Drafter::Attached(attached)) => families[0] = Family::with_drafter(attached, capacity),
            Some(Drafter::Simple(imported)) => {
                families.push(Family::of_draft_model(imported, families.len()));
                imports.push((imported, "draft."));
            }
            None => {}
        }
        let mut all_warnings = Vec::new();
        for &(imported, prefix) in &imports {
            refuse_unknown_positions(&imported.graph, capacity.limits.context)?;
            all_warnings.extend(imported.warning.clone());
            all_warnings.extend(context_warning(imported, prefix, capacity.limits.context));
        }
        all_warnings.extend_from_slice(warnings);
        if let Some(encoder) = encoder {
            families.push(Family::of_encoder(
                encoder.imported.graph.clone(),
                families.len(),
                encoder.capacity(),
            ));
            imports.push((&encoder.imported, ""));
        }

        let Placed { devices, idle, programs, sample, .. } =
            place(&families, options, capacity, &mut all_warnings)?;
        let members = families.iter().zip(&imports).flat_map(|(family, (imported, _))| {
            family.members.iter().map(move |member| (*imported, member, member.cut(&family.graph)))
        });
        let graphs: Vec<ModelGraph> = members
            .zip(programs)
            .map(|((imported, member, graph), programs)| {
                ModelGraph::new(imported, &member.role, graph, programs, &devices)
            })
            .collect();
        let drafter = sources.kind().map(|kind| {
            let draft =
                graphs.iter().find(|graph| graph.entry_point == DRAFT_LOGITS).expect("a drafter exports it");
            let is_sampled = sample.is_some() && draft.programs[0].logits == graphs[0].programs[0].logits;
            sinter_plan::Drafter { kind, is_sampled }
        });
        let speculation = Speculation { max_drafts: capacity.drafts, ngrams: sources.ngrams, drafter };
        let speculation = (!sources.is_empty()).then_some(speculation);
        Ok(Self {
            capacity,
            speculation,
            embedding: imports[0].0.embedding,
            vision: encoder.zip(graphs.last()).map(|(encoder, graph)| encoder.describe(&graph.programs[0])),
            left_out: Vec::new(),
            graphs,
            sample,
            devices,
            idle,
            warnings: all_warnings,
        })
    }

    /// The results of the main graph's weights and caches that the host works out for a token.
    fn on_host(&self) -> BTreeSet<ValueId> {
        let graph = &self.main().programs[0].graph;
        let nodes = graph.node_ids().map(|node| graph.node(node)).filter(|node| node.device == HOST);
        let is_placed =
            |op: &Op| matches!(op, Op::Matmul | Op::Embed(_) | Op::CacheWrite { .. }) || op.is_recurrent();
        nodes
            .flat_map(|node| &node.operations)
            .filter(|each| is_placed(&each.op))
            .map(|each| each.result)
            .collect()
    }

    pub fn main(&self) -> &ModelGraph {
        &self.graphs[0]
    }

    /// The blueprints of all levels of processors and GPUs but the first, which is this one.
    pub fn fallbacks(&self, models: Models, options: &Options) -> Result<Vec<Self>> {
        let fallback = |level: &Options| {
            let blueprint = Self::new(models, level)?;
            let mut pairs = blueprint.devices.iter().zip(&self.devices);
            if blueprint.devices.len() == self.devices.len()
                && pairs.all(|(own, best)| own.weights.matches(&best.weights))
            {
                return Ok(blueprint);
            }
            let [own, best] = [&blueprint, self].map(|each| {
                each.devices
                    .iter()
                    .map(|contents| contents.device.machine.name())
                    .collect::<Vec<_>>()
                    .join(" with ")
            });
            Err(Error::Refused(format!(
                "{own} and {best} would place the weights differently; compile a plan for each"
            )))
        };
        each_level(options)?[1..].iter().map(fallback).collect()
    }
}

impl ModelGraph {
    /// Its name and its ports, without programs.
    pub fn declaration(&self) -> EntryPoint {
        let mut declared = EntryPoint::of_model(&self.entry_point, self.model.vocabulary, Vec::new());
        let first = &self.programs[0];
        if self.entry_point == EMBED {
            declared.outputs = vec![Port::new(POOLED, Element::F32, RowCount::Outputs, first.vocabulary())];
        }
        if self.entry_point == IMAGE {
            declared.inputs.clear();
            declared.outputs =
                vec![Port::new(IMAGE_ROWS, Element::F32, RowCount::Outputs, first.vocabulary())];
        }
        declared.inputs.extend(first.ports.iter().map(|(port, _)| port.clone()));
        declared
    }

    fn new(
        imported: &Imported,
        role: &Role,
        graph: Graph,
        programs: Vec<Program>,
        devices: &[DeviceContents],
    ) -> Self {
        let model = sinter_plan::Model {
            name: imported.name.clone(),
            architecture: imported.architecture.clone(),
            vocabulary: imported.vocabulary,
            trained_context: imported.trained_context,
            bytes_read_per_token: programs[0].bytes_read_per_token(devices),
            operations_per_token: operations_per_token(&programs[programs.len() - 1].graph),
        };
        Self { entry_point: role.entry_point.clone(), model, imported: graph, programs }
    }
}

fn refuse_unknown_positions(graph: &Graph, context: u32) -> Result<()> {
    for (operation, weight) in graph.node_ids().flat_map(|node| weight_uses(graph, node)) {
        if let (Op::Embed(EmbedIndex::Position), WeightShape::Matrices { rows, .. }) =
            (&operation.op, weight.shape)
            && rows < context
        {
            return Err(Error::Refused(format!(
                "the context (-c) is {context}, but the model has embeddings for only {rows} positions"
            )));
        }
    }
    Ok(())
}

fn context_warning(imported: &Imported, prefix: &str, context: u32) -> Option<String> {
    let trained = imported.trained_context;
    let owner = if prefix.is_empty() { String::new() } else { format!("{prefix}{LOGITS}: ") };
    (context > trained).then(|| {
        format!("{owner}the context of {context} tokens is longer than the {trained} that the model was trained for")
    })
}

fn capacity_warnings(capacity: Capacity, options: &Options) -> Vec<String> {
    let (sequences, mut warnings) = (capacity.limits.sequences, Vec::new());
    if sequences > options.step_tokens {
        warnings.push(format!(
            "-np {sequences} is above -ub {}, so one step cannot advance every sequence; raise -ub to \
             {sequences} or more",
            options.step_tokens
        ));
    }
    if sequences > capacity.kv_pages {
        warnings.push(format!(
            "the KV pool has pages for only {} of {sequences} sequences at once; raise --kv-tokens to {} or more",
            capacity.kv_pages,
            sequences * PAGE_POSITIONS
        ));
    }
    warnings
}
