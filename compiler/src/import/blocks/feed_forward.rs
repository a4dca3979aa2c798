//! Feed-forward blocks that every token passes through whole.

use sinter_ir::{Binary, Op, Unary, ValueId};

use super::primitives::project;
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

/// The gated block of a layer without experts.
pub fn dense_feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    gated_feed_forward(model, "", x, hidden_width(model)?)
}

/// SwiGLU, with the tensors whose stems end in `suffix`.
pub fn gated_feed_forward(model: &mut Importer, suffix: &str, x: ValueId, hidden: u32) -> Result<ValueId> {
    let gate = project(model, &format!("ffn_gate{suffix}"), x, model.width, hidden)?;
    let up = project(model, &format!("ffn_up{suffix}"), x, model.width, hidden)?;
    let gated = swiglu(model, suffix, gate, up)?;
    project(model, &format!("ffn_down{suffix}"), gated, hidden, model.width)
}

pub fn gelu_feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let hidden = hidden_width(model)?;
    let up = project(model, "ffn_up", x, model.width, hidden)?;
    let activated = model.op("ffn_gelu", Op::Unary(Unary::Gelu), &[up])?;
    project(model, "ffn_down", activated, hidden, model.width)
}

pub fn hidden_width(model: &Importer) -> Result<u32> {
    model.keys.required_count("feed_forward_length", limits::WIDTH)
}

pub(super) fn swiglu(model: &mut Importer, suffix: &str, gate: ValueId, up: ValueId) -> Result<ValueId> {
    let gate = model.op(&format!("ffn_silu{suffix}"), Op::Unary(Unary::Silu), &[gate])?;
    model.op(&format!("ffn_gated{suffix}"), Op::Binary(Binary::Mul), &[gate, up])
}
