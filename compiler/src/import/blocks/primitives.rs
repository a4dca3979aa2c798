//! Norms, projections and the core of attention, which the larger blocks share.

use sinter_ir::{CacheFormat, Op, Sight, Type, Unary, ValueId};

use crate::import::parameter::{Linear, Parameter};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norm {
    Rms,
    /// Subtracts the mean first.
    Centered,
    /// Centered, and with a bias.
    Layer,
}

/// How dot products of queries and keys become shares of the values.
#[derive(Clone, Copy, Debug)]
pub struct Weighing {
    pub scale: f32,
    pub cap: Option<f32>,
    pub sinks: Option<ValueId>,
    pub sight: Sight,
    /// In sparse attention, the chosen positions, and a cache of the latest ones that is seen too.
    pub positions: Option<ValueId>,
    pub recent: Option<ValueId>,
}

impl Weighing {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, cap: None, sinks: None, sight: Sight::Causal, positions: None, recent: None }
    }
}

impl Norm {
    /// Normalizes each `group` columns, with the weights named `stem`.
    pub fn apply(self, model: &mut Importer, stem: &str, x: ValueId, group: u32) -> Result<ValueId> {
        let gain = model.vector(&format!("{stem}.weight"), group)?;
        let scaled = self.apply_with_gain(model, stem, x, group, gain)?;
        if self != Self::Layer {
            return Ok(scaled);
        }
        let bias = model.vector(&format!("{stem}.bias"), group)?;
        add_bias(model, stem, scaled, Some(bias))
    }

    pub(super) fn apply_with_gain(
        self,
        model: &mut Importer,
        name: &str,
        x: ValueId,
        group: u32,
        gain: Parameter,
    ) -> Result<ValueId> {
        let unit = self.apply_without_gain(model, &format!("{name}.unit"), x, group)?;
        let gain = model.weight(gain);
        model.mul(name, unit, gain)
    }

    pub fn apply_without_gain(
        self,
        model: &mut Importer,
        name: &str,
        x: ValueId,
        group: u32,
    ) -> Result<ValueId> {
        model.op(name, Op::Norm { group, epsilon: self.epsilon(model)?, centered: self != Self::Rms }, &[x])
    }

    pub(super) fn epsilon(self, model: &Importer) -> Result<f32> {
        let mut keys = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
        keys.rotate_left(usize::from(self != Self::Rms));
        // Some converters write the other kind's key.
        let epsilon =
            model.keys.number(keys[0])?.map_or_else(|| model.keys.number(keys[1]), |own| Ok(Some(own)))?;
        model.keys.required(keys[0], epsilon)
    }
}

/// Multiplies by the weights named `stem`, from `columns` wide to `rows` wide.
pub fn project(model: &mut Importer, stem: &str, x: ValueId, columns: u32, rows: u32) -> Result<ValueId> {
    let linear = model.linear(stem, rows, columns)?;
    apply_linear(model, stem, linear, x)
}

pub fn apply_linear(model: &mut Importer, name: &str, linear: Linear, x: ValueId) -> Result<ValueId> {
    let matmul = multiply(model, name, linear.matrix, x)?;
    let scaled = apply_scale(model, name, matmul, linear.scale)?;
    add_bias(model, name, scaled, linear.bias)
}

pub fn apply_scale(
    model: &mut Importer,
    name: &str,
    x: ValueId,
    scale: Option<Parameter>,
) -> Result<ValueId> {
    let Some(scale) = scale else { return Ok(x) };
    let scale = model.weight(scale);
    model.mul(&format!("{name}.scaled"), x, scale)
}

/// Multiplies the stream by the layer's trained number, if it has one.
pub fn scale_layer_output(model: &mut Importer, stream: ValueId) -> Result<ValueId> {
    let Some(scale) = model.optional_vector("layer_output_scale.weight", 1)? else { return Ok(stream) };
    let scale = model.weight(scale);
    model.mul("layer_output", stream, scale)
}

/// Multiplies by a constant, if there is one.
pub fn scaled(model: &mut Importer, name: &str, factor: Option<f32>, x: ValueId) -> Result<ValueId> {
    factor.filter(|&factor| factor != 1.0).map_or(Ok(x), |factor| model.unary(name, Unary::Scale(factor), x))
}

/// Multiplies the heads' results by gates that follow from `x`: one for each head, or one for each number.
pub fn gate_heads(
    model: &mut Importer,
    gate: Unary,
    x: ValueId,
    mixed: ValueId,
    [heads, size]: [u32; 2],
) -> Result<ValueId> {
    let rows = if model.rows_of("attn_gate.weight")? == u64::from(heads) { heads } else { heads * size };
    let gates = project(model, "attn_gate", x, model.width, rows)?;
    let gates = model.unary("attn_gate.activated", gate, gates)?;
    model.mul("attn_gated", mixed, gates)
}

pub fn multiply(model: &mut Importer, name: &str, matrix: Parameter, x: ValueId) -> Result<ValueId> {
    let matrix = model.weight(matrix);
    model.op(name, Op::Matmul, &[matrix, x])
}

pub fn add_bias(model: &mut Importer, name: &str, x: ValueId, bias: Option<Parameter>) -> Result<ValueId> {
    let Some(bias) = bias else { return Ok(x) };
    let bias = model.weight(bias);
    model.add(&format!("{name}.biased"), x, bias)
}

pub fn write_cache(
    model: &mut Importer,
    name: &str,
    x: ValueId,
    (heads, head_size): (u32, u32),
    format: CacheFormat,
    window: Option<u32>,
) -> Result<ValueId> {
    let packed = model.pooling.is_some();
    let format = if packed { CacheFormat::F16 } else { format };
    let x = rotate(model, name, x, head_size, format)?;
    model.op(name, Op::CacheWrite { heads, format, window, stride: 1, packed }, &[x])
}

/// Keeps the rows of the latest `window` positions as half floats, whatever the type of the KV cache.
pub fn keep_latest(model: &mut Importer, name: &str, x: ValueId, heads: u32, window: u32) -> Result<ValueId> {
    let (format, window) = (CacheFormat::F16, Some(window));
    model.op(name, Op::CacheWrite { heads, format, window, stride: 1, packed: false }, &[x])
}

/// A KV cache of one head, with a row for every `stride` positions.
pub fn write_compressed(
    model: &mut Importer,
    name: &str,
    x: ValueId,
    head_size: u32,
    format: CacheFormat,
    stride: u32,
) -> Result<ValueId> {
    let x = rotate(model, name, x, head_size, format)?;
    model.op(name, Op::CacheWrite { heads: 1, format, window: None, stride, packed: false }, &[x])
}

/// A quantized KV cache holds rotated heads, so that a few large numbers do not swamp the scale of
/// their block. Queries are rotated alike, and a mix of values is rotated back.
fn rotate(
    model: &mut Importer,
    name: &str,
    x: ValueId,
    head_size: u32,
    format: CacheFormat,
) -> Result<ValueId> {
    if format == CacheFormat::F16 {
        return Ok(x);
    } else if !head_size.is_multiple_of(32) {
        let what = format!("a quantized KV cache with heads of {head_size} numbers, not a multiple of 32,");
        return Err(ImportError::Unsupported(what));
    }
    model.op(&format!("{name}.rotated"), Op::Hadamard { size: 1 << head_size.trailing_zeros().min(7) }, &[x])
}

fn rotate_for(model: &mut Importer, name: &str, x: ValueId, cache: ValueId) -> Result<ValueId> {
    match *model.ty(cache) {
        Type::Cache(cache) => rotate(model, name, x, cache.head_size, cache.format),
        _ => unreachable!("`write_cache` made it"),
    }
}

/// Weighs `values` by the softmax of the scores of one or more pairs of queries and cached keys.
pub fn attend(
    model: &mut Importer,
    pairs: &[ValueId],
    values: ValueId,
    weighing: Weighing,
) -> Result<ValueId> {
    let Weighing { scale, cap, sinks, sight, positions, recent } = weighing;
    let reach: Vec<ValueId> = positions.into_iter().chain(recent).collect();
    let mut pairs = pairs.to_vec();
    for pair in pairs.chunks_mut(2) {
        pair[0] = rotate_for(model, "queries", pair[0], pair[1])?;
    }
    let scores = model.op("scores", Op::Scores { scale, cap, sight }, &[&pairs[..], &reach].concat())?;
    let shares = model.op("softmax", Op::Softmax, &[&[scores], sinks.as_slice()].concat())?;
    let mixed = model.op("attention", Op::Mix, &[&[shares, values], &reach[..]].concat())?;
    rotate_for(model, "attention", mixed, values)
}
