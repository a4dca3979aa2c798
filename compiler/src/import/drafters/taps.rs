//! What a drafter reads of its target's graph, and the blocks that read it.

use sinter_ir::{Blend, EmbedIndex, Graph, Op, Operation, RowSlice, Type, ValueId, WeightShape};

use crate::import::blocks::{Caches, Decoder, add_bias, apply_scale, keep_latest, multiply};
use crate::import::parameter::{Linear, Parameter};
use crate::import::{Importer, Result};

/// The blocks note these while they build a model.
#[derive(Clone, Debug, Default)]
pub struct Taps {
    /// Each token's row of the embedding table, before any scale.
    pub embedded: Option<ValueId>,
    /// The residual stream before each layer, and after the last.
    pub streams: Vec<ValueId>,
    /// What the last becomes, as a single stream.
    pub collapsed: Option<ValueId>,
    /// The matrix that yields the logits, and its input.
    pub head: Option<(ValueId, ValueId)>,
    pub head_scale: Option<Parameter>,
    pub decoder: Option<Decoder>,
    /// The latest KV caches without a window, and with one.
    pub caches: [Option<Caches>; 2],
}

impl Taps {
    pub fn width(&self, graph: &Graph) -> u32 {
        width_of(graph, self.collapsed.expect("every architecture has a head"))
    }

    /// One of [`Self::streams`], or the mean of a model's several.
    pub fn single(&self, model: &mut Importer, stream: ValueId) -> Result<ValueId> {
        let several = self.decoder.and_then(|decoder| decoder.streams);
        several.map_or(Ok(stream), |several| several.mean(model, "mean_stream", stream))
    }

    /// The tokens' rows of the drafter's own table if it has one, and otherwise of the target's.
    pub fn embed(&self, model: &mut Importer, tables: &[impl AsRef<str>]) -> Result<ValueId> {
        let Some((table, _)) = own_matrix(model, tables)? else {
            return Ok(self.embedded.expect("every architecture embeds its tokens"));
        };
        model.op("token_embd", Op::Embed(EmbedIndex::Token), &[table])
    }

    /// Logits by the drafter's own matrix if it has one, and otherwise by the target's.
    pub fn logits(&self, model: &mut Importer, matrices: &[impl AsRef<str>], x: ValueId) -> Result<ValueId> {
        let own = own_matrix(model, matrices)?;
        let (matrix, scale) = own.unwrap_or_else(|| (self.head().0, self.head_scale.clone()));
        let selected = model.op("selected", Op::SelectOutputs, &[x])?;
        let logits = model.op("logits", Op::Matmul, &[matrix, selected])?;
        apply_scale(model, "logits", logits, scale)
    }

    /// Applies the target's last norm.
    pub fn normalize(&self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        let (graph, mut steps, mut value) = (model.graph(), Vec::new(), self.head().1);
        loop {
            let operation = &graph.node(graph.producer(value).expect("it is a result")).operations[0];
            if operation.op == Op::SelectOutputs {
                break;
            }
            value = operation.inputs[0];
            steps.push(operation.clone());
        }
        steps.into_iter().rev().try_fold(x, |x, Operation { op, mut inputs, .. }| {
            inputs[0] = x;
            model.op("target_norm", op, &inputs)
        })
    }

    /// The cache of what the target multiplies by its head, or of its last streams if an MTP block takes several,
    /// and from there each token's predecessor's row.
    pub fn previous_hidden(&self, model: &mut Importer) -> Result<(ValueId, ValueId)> {
        let hidden = match self.decoder.and_then(Decoder::mtp_streams) {
            Some(_) => *self.streams.last().expect("a model has layers"),
            None => self.normalize(model, self.collapsed.expect("every architecture has a head"))?,
        };
        let cache = keep_rows(model, "hidden", hidden)?;
        Ok((cache, model.op("previous_hidden", Op::CacheRead { lag: 1 }, &[cache])?))
    }

    fn head(&self) -> (ValueId, ValueId) {
        self.head.expect("every architecture has a head")
    }
}

/// Keeps each token's row for its own position and the next.
pub fn keep_rows(model: &mut Importer, name: &str, x: ValueId) -> Result<ValueId> {
    keep_latest(model, name, x, 1, 2)
}

/// Multiplies inputs of one width, side by side, by `STEM.weight`. Each meets its own part of the matrix, so
/// they need not be joined. A later input may be several streams, each of which gets a result of its own.
pub fn project_joined(model: &mut Importer, stem: &str, inputs: &[ValueId], rows: u32) -> Result<ValueId> {
    let (period, columns) = (inputs.len() as u32, width_of(model.graph(), inputs[0]));
    let Linear { mut matrix, scale, bias } = model.linear(stem, rows, period * columns)?;
    matrix.weight.shape = WeightShape::Matrices { count: 1, rows: rows * period, columns };
    let mut sum = None;
    for (offset, &x) in (0..).zip(inputs) {
        let mut part = matrix.part(&offset.to_string(), RowSlice { period, offset, count: 1 });
        let count = width_of(model.graph(), x) / columns;
        if count > 1 {
            part.weight.shape = WeightShape::Matrices { count, rows, columns };
            part.weight.source.tensors = vec![part.weight.source.tensors[0].clone(); count as usize];
            let repeat = Op::Blend(Blend { inputs: 1, outputs: count, first: 0 });
            sum = sum.map(|sum| model.op(&format!("{stem}.repeated"), repeat, &[sum])).transpose()?;
        }
        let product = multiply(model, &format!("{stem}.{offset}"), part, x)?;
        sum = Some(sum.map_or(Ok(product), |sum| model.add(&format!("{stem}.sum{offset}"), product, sum))?);
    }
    let sum = apply_scale(model, stem, sum.expect("there is an input"), scale)?;
    add_bias(model, stem, sum, bias)
}

/// The first of these tensors that the file has, with a row for each token, and any scale of it.
fn own_matrix(
    model: &mut Importer,
    tensors: &[impl AsRef<str>],
) -> Result<Option<(ValueId, Option<Parameter>)>> {
    let Some(tensor) = tensors.iter().map(AsRef::as_ref).find(|tensor| model.has(tensor)) else {
        return Ok(None);
    };
    let matrix = model.matrix(tensor, model.vocabulary, model.width)?;
    let scale = model.matrix_scale(tensor.trim_end_matches(".weight"))?;
    Ok(Some((model.weight(matrix), scale)))
}

fn width_of(graph: &Graph, value: ValueId) -> u32 {
    match graph.ty(value) {
        Type::Activation(activation) => activation.width,
        other => unreachable!("{other} is no activation"),
    }
}
