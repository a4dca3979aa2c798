//! Norms, projections and the core of attention, which the larger blocks share.

use sinter_ir::{Binary, CacheFormat, Op, ValueId};

use crate::import::parameter::{Linear, Parameter};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norm {
    Rms,
    /// Centered, and with a bias.
    Layer,
}

impl Norm {
    /// Normalizes each `group` columns, with the weights named `stem`.
    pub fn apply(self, model: &mut Importer, stem: &str, x: ValueId, group: u32) -> Result<ValueId> {
        let gain = model.vector(&format!("{stem}.weight"), group)?;
        let scaled = self.apply_with_gain(model, stem, x, group, gain)?;
        if self == Self::Rms {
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
        let key = match self {
            Self::Rms => "attention.layer_norm_rms_epsilon",
            Self::Layer => "attention.layer_norm_epsilon",
        };
        let epsilon = model.keys.required(key, model.keys.number(key)?)?;
        let norm = Op::Norm { group, epsilon, centered: self == Self::Layer };
        let unit = model.op(&format!("{name}.unit"), norm, &[x])?;
        let gain = model.weight(gain);
        model.op(name, Op::Binary(Binary::Mul), &[unit, gain])
    }
}

/// Multiplies by the weights named `stem`, from `columns` wide to `rows` wide.
pub fn project(model: &mut Importer, stem: &str, x: ValueId, columns: u32, rows: u32) -> Result<ValueId> {
    let linear = model.linear(stem, rows, columns)?;
    apply_linear(model, stem, linear, x)
}

pub fn apply_linear(model: &mut Importer, name: &str, linear: Linear, x: ValueId) -> Result<ValueId> {
    let product = multiply(model, name, linear.matrix, x)?;
    add_bias(model, name, product, linear.bias)
}

pub fn multiply(model: &mut Importer, name: &str, matrix: Parameter, x: ValueId) -> Result<ValueId> {
    let matrix = model.weight(matrix);
    model.op(name, Op::Product, &[matrix, x])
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
) -> Result<ValueId> {
    if format != CacheFormat::F16 && !head_size.is_multiple_of(32) {
        let what = format!("a quantized cache with heads of {head_size} numbers, not a multiple of 32,");
        return Err(ImportError::Unsupported(what));
    }
    model.op(name, Op::CacheWrite { heads, format }, &[x])
}

/// Weighs `values` by the softmax of the scores of one or more pairs of queries and cached keys.
pub fn attend(model: &mut Importer, pairs: &[ValueId], values: ValueId, scale: f32) -> Result<ValueId> {
    let scores = model.op("scores", Op::Scores { scale }, pairs)?;
    let shares = model.op("softmax", Op::Softmax, &[scores])?;
    model.op("attention", Op::Mix, &[shares, values])
}
