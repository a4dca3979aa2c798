//! What turns the patches of each cell into a row that a language model reads.

use sinter_ir::{Op, Pool, Unary, ValueId};

use super::encoder::{States, linear, norm};
use super::{Kind, Projector};
use crate::import::blocks::Norm;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer, projector: &Projector, states: &States) -> Result<ValueId> {
    let (width, patches) = (model.width, projector.preparation.merge.pow(2));
    let (join, mean) = (Op::Collect(Pool::Join(patches)), Op::Collect(Pool::Mean(patches)));
    match projector.kind {
        Kind::SmolVlm => {
            let cells = model.op("cells", join, &[states.last])?;
            Ok(linear(model, "proj.model.fc", cells, patches * width)?.0)
        }
        Kind::Gemma3 => {
            let cells = model.op("cells", mean, &[states.last])?;
            let cells = Norm::Rms.apply(model, "proj.soft_emb_norm", cells, width)?;
            Ok(linear(model, "proj.input_projection", cells, width)?.0)
        }
        Kind::Gemma4 => {
            let cells = model.op("cells", mean, &[states.last])?;
            let cells = standardized(model, cells)?;
            let cells = Norm::Rms.apply_without_gain(model, "cells.unit", cells, width)?;
            Ok(linear(model, "proj.input_projection", cells, width)?.0)
        }
        Kind::Mistral3 => {
            let normalized = Norm::Rms.apply(model, "proj.input_norm", states.last, width)?;
            let cells = model.op("cells", join, &[normalized])?;
            let (cells, _) = linear(model, "proj.patch_merger", cells, patches * width)?;
            let (rows, width) = perceptron(model, ["proj.1", "proj.2"], cells, width)?;
            with_line_breaks(model, rows, width, states.shares.expect("line breaks need shares"))
        }
        Kind::Qwen25 | Kind::Qwen3 => {
            let cells = model.op("cells", join.clone(), &[states.last])?;
            let (mut rows, _) = perceptron(model, ["proj.0", "proj.2"], cells, patches * width)?;
            for (layer, &state) in states.layers.iter().enumerate() {
                let [own_norm, first, second] =
                    ["norm", "fc1", "fc2"].map(|part| format!("deepstack.{layer}.{part}"));
                if model.has(&format!("{first}.weight")) {
                    let cells = model.op(&format!("deepstack.{layer}.cells"), join.clone(), &[state])?;
                    let cells = norm(model, projector, &own_norm, cells, patches * width)?;
                    let (more, _) = perceptron(model, [&first, &second], cells, patches * width)?;
                    rows = model.op(&format!("deepstack.{layer}.rows"), Op::Concat, &[rows, more])?;
                }
            }
            Ok(rows)
        }
    }
}

/// Returns the width of the result too.
fn perceptron(
    model: &mut Importer,
    [first, second]: [&str; 2],
    x: ValueId,
    width: u32,
) -> Result<(ValueId, u32)> {
    let (hidden, width) = linear(model, first, x, width)?;
    let hidden = model.unary(&format!("{first}.gelu"), Unary::GeluErf, hidden)?;
    linear(model, second, hidden, width)
}

/// Multiplies by the root of the width. The larger models then subtract a bias and apply a scale.
fn standardized(model: &mut Importer, cells: ValueId) -> Result<ValueId> {
    let (width, root) = (model.width, (model.width as f32).sqrt());
    let Some(bias) = model.optional_vector("std_bias", width)? else {
        return model.unary("cells.scaled", Unary::Scale(root), cells);
    };
    let scale = model.vector("std_scale", width)?;
    let [bias, scale] = [bias, scale].map(|vector| model.weight(vector));
    let negated = model.unary("cells.negated", Unary::Scale(-root), cells)?;
    let negated = model.add("cells.centered", negated, bias)?;
    let negated = model.mul("cells.scaled", negated, scale)?;
    model.unary("cells.standardized", Unary::Scale(-1.0), negated)
}

/// Puts a trained row in the place of each output whose shares ask for that.
fn with_line_breaks(model: &mut Importer, rows: ValueId, width: u32, shares: ValueId) -> Result<ValueId> {
    let shares = model.op("shares.of_outputs", Op::Collect(Pool::Mean(1)), &[shares])?;
    let mut share = |name, first| model.op(name, Op::Spread { first, count: 1, times: width }, &[shares]);
    let (is_cell, is_break) = (share("is_cell", 4)?, share("is_break", 5)?);
    let line_break = model.vector("token_embd.img_break", width)?;
    let line_break = model.weight(line_break);
    let (cells, breaks) =
        (model.mul("rows.of_cells", rows, is_cell)?, model.mul("rows.of_breaks", is_break, line_break)?);
    model.add("rows", cells, breaks)
}
