//! Every decision about a plan, made from the model's metadata alone.

use sinter_gguf::Model;
use sinter_ir::{EmbedIndex, Graph, Op, Operation, Rows, Type, Weight, WeightShape, verify};
use sinter_plan::Limits;

use crate::import::{ImportOptions, Imported, import};
use crate::placement::assign_devices;
use crate::program::{DeviceContents, Program};
use crate::{Error, Options, Result};

pub struct Blueprint {
    pub model: sinter_plan::Model,
    pub limits: Limits,
    /// As it was before devices were assigned.
    pub imported: Graph,
    /// The host comes first.
    pub devices: Vec<DeviceContents>,
    /// In order of `max_tokens`.
    pub programs: Vec<Program>,
    pub warnings: Vec<String>,
}

impl Blueprint {
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let Imported { graph: imported, name, architecture, vocabulary, trained_context, mut warnings } =
            import_verified(model, options)?;
        let limits = options.limits(trained_context)?;
        refuse_unknown_positions(&imported, limits)?;
        if limits.context > trained_context {
            warnings.push(format!(
                "the context of {} tokens is longer than the {trained_context} that the model was trained for",
                limits.context
            ));
        }

        let mut assigned = imported.clone();
        let mut devices: Vec<DeviceContents> =
            assign_devices(&mut assigned, options)?.into_iter().map(DeviceContents::new).collect();
        let busiest = devices[devices.len() - 1].device.machine.target();
        let programs: Vec<Program> = sinter_kernels::step_classes(&busiest, limits)
            .into_iter()
            .map(|max_tokens| Program::build(assigned.clone(), limits, max_tokens, &mut devices))
            .collect::<Result<_>>()?;

        let model = sinter_plan::Model {
            name,
            architecture,
            vocabulary,
            trained_context,
            bytes_read_per_token: bytes_read_per_token(&programs[0].graph, &devices),
            operations_per_token: operations_per_token(&programs[programs.len() - 1].graph),
        };
        Ok(Self { model, limits, imported, devices, programs, warnings })
    }
}

pub fn import_verified(model: &Model, options: &Options) -> Result<Imported> {
    let context = options.context.unwrap_or(ImportOptions::default().context);
    let imported =
        import(model, &ImportOptions { cache_k: options.cache_k, cache_v: options.cache_v, context })?;
    verify(&imported.graph).map_err(|error| Error::Internal(format!("in the imported graph: {error}")))?;
    Ok(imported)
}

fn refuse_unknown_positions(graph: &Graph, limits: Limits) -> Result<()> {
    for (_, operation, weight) in weight_uses(graph) {
        if let (Op::Embed(EmbedIndex::Position), WeightShape::Matrices { rows, .. }) =
            (&operation.op, weight.shape)
            && rows < limits.context
        {
            return Err(Error::Refused(format!(
                "the context (-c) is {}, but the model has embeddings for only {rows} positions",
                limits.context
            )));
        }
    }
    Ok(())
}

fn bytes_read_per_token(graph: &Graph, devices: &[DeviceContents]) -> u64 {
    let bytes_read = |(device, operation, weight): (u32, &Operation, &Weight)| {
        let bytes = devices[device as usize].weights.extent(weight).map_or(0, |extent| extent.bytes);
        match (&operation.op, weight.shape) {
            (Op::Embed(_), WeightShape::Matrices { rows, .. }) => bytes / u64::from(rows),
            (_, WeightShape::Matrices { count, .. }) => {
                bytes / u64::from(count) * matrices_used(graph, operation, count)
            }
            (_, WeightShape::Vector { .. }) => bytes,
        }
    };
    weight_uses(graph).map(bytes_read).sum()
}

/// The head is left out, since it runs for few of a prompt's tokens.
fn operations_per_token(graph: &Graph) -> u64 {
    let operations = |(_, operation, weight): (u32, &Operation, &Weight)| match weight.shape {
        WeightShape::Matrices { count, rows, columns }
            if operation.op == Op::Product && graph.ty(operation.result).rows() == Some(Rows::Tokens) =>
        {
            2 * matrices_used(graph, operation, count) * u64::from(rows) * u64::from(columns)
        }
        _ => 0,
    };
    weight_uses(graph).map(operations).sum()
}

fn matrices_used(graph: &Graph, product: &Operation, count: u32) -> u64 {
    match product.inputs.get(2).map(|&routing| graph.ty(routing)) {
        Some(&(Type::Routing { used, .. } | Type::ExpertTiles { used, .. })) => used.into(),
        _ => count.into(),
    }
}

/// Each weight that an operation reads, with that operation and its device.
fn weight_uses(graph: &Graph) -> impl Iterator<Item = (u32, &Operation, &Weight)> {
    let nodes = graph.node_ids().map(|node| graph.node(node));
    let operations = nodes.flat_map(|node| node.operations.iter().map(|operation| (node.device, operation)));
    operations.flat_map(move |(device, operation)| {
        operation.inputs.iter().filter_map(move |&input| match graph.ty(input) {
            Type::Weight(weight) => Some((device, operation, weight)),
            _ => None,
        })
    })
}
