//! The vision transformer, which all supported projectors have in common.

use sinter_ir::{CacheFormat, EmbedIndex, Op, Sight, Unary, ValueId};
use sinter_plan::vision::{Positions, ports};

use super::{Kind, Projector, padded_columns, padded_head};
use crate::import::blocks::{Norm, Weighing, add_bias, attend, project, scaled};
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

/// The width of [`ports::SHARES`].
const SHARE_COLUMNS: u32 = 16;

pub struct States {
    /// The residual stream after each layer.
    pub layers: Vec<ValueId>,
    /// The last of those, after any final norm.
    pub last: ValueId,
    pub shares: Option<ValueId>,
}

pub fn build(model: &mut Importer, projector: &Projector) -> Result<States> {
    let preparation = &projector.preparation;
    let has_shares =
        preparation.has_line_breaks || matches!(preparation.positions, Positions::Interpolated { .. });
    let mut input = |name: &str, width: u32| model.op(name, Op::Input { width }, &[]);
    let shares = has_shares.then(|| input(ports::SHARES, SHARE_COLUMNS)).transpose()?;
    let has_rope = !preparation.turns.is_empty();
    let angles = has_rope.then(|| input(ports::ANGLES, padded_head(projector.head_size))).transpose()?;
    let columns = padded_columns(3 * preparation.patch.pow(2));
    let patches = input(ports::PATCHES, columns)?;

    let stream = project(model, "patch_embd", patches, columns, model.width)?;
    let stream = add_positions(model, preparation.positions, stream, shares)?;
    let mut stream = norm_if_present(model, projector, "pre_ln", stream)?;
    let mut layers = Vec::new();
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| {
            let x = norm(model, projector, "ln1", stream, model.width)?;
            let attended = attention(model, projector, x, angles)?;
            let attended = norm_if_present(model, projector, "attn_post_norm", attended)?;
            let stream = model.add("attn_residual", attended, stream)?;

            let x = norm(model, projector, "ln2", stream, model.width)?;
            let fed = feed_forward(model, projector, x)?;
            let fed = norm_if_present(model, projector, "ffn_post_norm", fed)?;
            model.add("ffn_residual", fed, stream)
        })?;
        layers.push(stream);
    }
    Ok(States { layers, last: norm_if_present(model, projector, "post_ln", stream)?, shares })
}

/// The projector's own kind, with a bias if the file has one.
pub fn norm(
    model: &mut Importer,
    projector: &Projector,
    stem: &str,
    x: ValueId,
    width: u32,
) -> Result<ValueId> {
    let is_centered = matches!(projector.kind, Kind::SmolVlm | Kind::Gemma3 | Kind::Qwen3);
    let x = if is_centered { Norm::Centered } else { Norm::Rms }.apply(model, stem, x, width)?;
    let bias = model.optional_vector(&format!("{stem}.bias"), width)?;
    add_bias(model, stem, x, bias)
}

/// To as many columns as its matrix has rows, which it returns too. Gemma 4 may clamp the input and the result.
pub fn linear(model: &mut Importer, stem: &str, x: ValueId, columns: u32) -> Result<(ValueId, u32)> {
    let rows = model.rows_of(&format!("{stem}.weight"))?.min(limits::WIDTH.into()) as u32;
    let x = clamped(model, &format!("{stem}.input"), x)?;
    let result = project(model, stem, x, columns, rows)?;
    Ok((clamped(model, &format!("{stem}.output"), result)?, rows))
}

fn clamped(model: &mut Importer, name: &str, x: ValueId) -> Result<ValueId> {
    let bound = |end: &str| model.keys.get::<f32>(&format!("{}_{end}", model.full_name(name)));
    match (bound("min")?, bound("max")?) {
        (None, None) => Ok(x),
        (low, high) => {
            let (low, high) = (low.unwrap_or(f32::MIN).max(f32::MIN), high.unwrap_or(f32::MAX).min(f32::MAX));
            model.unary(name, Unary::Clamp { low, high }, x)
        }
    }
}

fn norm_if_present(model: &mut Importer, projector: &Projector, stem: &str, x: ValueId) -> Result<ValueId> {
    if model.has(&format!("{stem}.weight")) { norm(model, projector, stem, x, model.width) } else { Ok(x) }
}

fn add_positions(
    model: &mut Importer,
    positions: Positions,
    mut stream: ValueId,
    shares: Option<ValueId>,
) -> Result<ValueId> {
    let lookups = match positions {
        Positions::None => return Ok(stream),
        Positions::Raster => 1,
        Positions::Axes { .. } => 2,
        Positions::Interpolated { .. } => 4,
    };
    let rows = model.rows_of("position_embd.weight")?.min(limits::WIDTH.into()) as u32;
    let table = model.matrix("position_embd.weight", rows, model.width)?;
    let table = model.weight(table);
    for (first, port) in (0..lookups).zip(ports::POSITIONS) {
        let mut rows = model.op(port, Op::Embed(EmbedIndex::Input), &[table])?;
        if let Some(shares) = shares {
            let share = model.op(
                &format!("{port}.share"),
                Op::Spread { first, count: 1, times: model.width },
                &[shares],
            )?;
            rows = model.mul(&format!("{port}.weighed"), rows, share)?;
        }
        stream = model.add(&format!("{port}.added"), stream, rows)?;
    }
    Ok(stream)
}

fn attention(
    model: &mut Importer,
    projector: &Projector,
    x: ValueId,
    angles: Option<ValueId>,
) -> Result<ValueId> {
    let &Projector { kind, heads, key_heads, head_size, .. } = projector;
    let (padded, is_gemma4) = (padded_head(head_size), kind == Kind::Gemma4);
    let mut part = |stem: &str, heads: u32, turns: bool| {
        let (mut x, width) = linear(model, stem, x, model.width)?;
        if width != heads * padded {
            return Err(ImportError::Inconsistent(format!(
                "`{}` has not {heads} heads",
                model.full_name(stem)
            )));
        }
        if is_gemma4 {
            x = head_norm(model, &format!("{stem}_norm"), x, head_size)?;
        }
        match angles.filter(|_| turns) {
            Some(angles) => model.op(&format!("{stem}.turned"), Op::Rope { head_size: padded }, &[x, angles]),
            None => Ok(x),
        }
    };
    let (queries, keys, values) =
        (part("attn_q", heads, true)?, part("attn_k", key_heads, true)?, part("attn_v", key_heads, false)?);
    let pack =
        Op::CacheWrite { heads: key_heads, format: CacheFormat::F16, window: None, stride: 1, packed: true };
    let (keys, values) = (model.op("keys", pack.clone(), &[keys])?, model.op("values", pack, &[values])?);

    let scale = if is_gemma4 { 1.0 } else { (head_size as f32).sqrt().recip() };
    let mut mixed =
        attend(model, &[queries, keys], values, Weighing { sight: Sight::Span, ..Weighing::scaled(scale) })?;
    if padded != head_size {
        mixed = model.op("attn.unpadded", Op::Resize { from: padded, to: head_size }, &[mixed])?;
    }
    Ok(linear(model, "attn_out", mixed, heads * head_size)?.0)
}

/// An RMS norm of each head, which must not count the zeros that pad it.
fn head_norm(model: &mut Importer, stem: &str, x: ValueId, head_size: u32) -> Result<ValueId> {
    let (group, key) = (padded_head(head_size), "attention.layer_norm_epsilon");
    let share = head_size as f32 / group as f32;
    let epsilon = share * model.keys.required(key, model.keys.number(key)?)?;
    let x = model.op(&format!("{stem}.unit"), Op::Norm { group, epsilon, centered: false }, &[x])?;
    let x = scaled(model, &format!("{stem}.shrunk"), Some(share.sqrt()), x)?;
    let Some(gain) = model.optional_vector(&format!("{stem}.weight"), group)? else { return Ok(x) };
    let gain = model.weight(gain);
    model.mul(stem, x, gain)
}

fn feed_forward(model: &mut Importer, projector: &Projector, x: ValueId) -> Result<ValueId> {
    let activation = if projector.uses_silu { Unary::Silu } else { Unary::Gelu };
    let (up, hidden) = linear(model, "ffn_up", x, model.width)?;
    let activated = if model.has("ffn_gate.weight") {
        let (gate, _) = linear(model, "ffn_gate", x, model.width)?;
        let gate = model.unary("ffn_activated", activation, gate)?;
        model.mul("ffn_gated", gate, up)?
    } else {
        model.unary("ffn_activated", activation, up)?
    };
    Ok(linear(model, "ffn_down", activated, hidden)?.0)
}
