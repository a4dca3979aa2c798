//! Gated DeltaNet: a recurrent stand-in for attention, whose state does not grow with the sequence.

use sinter_ir::{DeltaRule, Op, Unary, ValueId};

use super::convolution::Taps;
use super::primitives::{Norm, apply_linear, project, scaled};
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Linear, interleaved};
use crate::import::{Importer, Result};

/// With `consecutive`, the heads that share a key are neighbours, and so are their rows in joined tensors.
/// `gate` activates the gates on the result.
pub fn gated_delta_net(model: &mut Importer, consecutive: bool, gate: Unary, x: ValueId) -> Result<ValueId> {
    let keys = model.keys;
    let heads = keys.required_count("ssm.time_step_rank", limits::HEADS)?;
    let key_heads = keys.required_count("ssm.group_count", heads)?;
    let size = keys.required_count("ssm.state_size", limits::HEAD_SIZE)?;
    let rule = DeltaRule { consecutive, ..DeltaRule::new(key_heads, size, Norm::Rms.epsilon(model)?) };
    let (sharing, inner) = (heads / key_heads, heads * size);
    let channels = 2 * key_heads * size + inner;

    let (parts, to_gates) = if model.has("ssm_in.weight") && !model.has("attn_qkv.weight") {
        let joined = model.linear("ssm_in", channels + inner, model.width)?;
        let [queries, keys, values, gates] = interleaved([size, size, sharing * size, sharing * size]);
        let parts = [("attn_q", queries), ("attn_k", keys), ("attn_v", values)];
        let parts = parts.map(|(name, rows)| (name, joined.part(name, rows), key_heads * rows.count));
        (parts.to_vec(), joined.part("gate", gates))
    } else {
        model.ignore("ssm_in.weight");
        let [to_channels, to_gates] =
            pair(model, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", inner)])?;
        (vec![("attn_qkv", to_channels, channels)], to_gates)
    };
    let [to_strengths, to_rates] = if consecutive {
        let joined = model.linear("ssm_ba", 2 * heads, model.width)?;
        let [strengths, rates] = interleaved([sharing; 2]);
        [joined.part("beta", strengths), joined.part("alpha", rates)]
    } else {
        pair(model, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)])?
    };

    let taps = Taps::read(model, "ssm.conv_kernel", "ssm_conv1d.weight", &[channels])?;
    let (mut operands, mut first) = (Vec::new(), 0);
    for (name, linear, width) in parts {
        let inputs = apply_linear(model, name, linear, x)?;
        let inputs = taps.apply(model, "ssm_conv1d", first..first + width, inputs)?;
        operands.push(model.unary("ssm_conv1d.silu", Unary::Silu, inputs)?);
        first += width;
    }
    let strengths = apply_linear(model, "ssm_beta", to_strengths, x)?;
    let strengths = model.unary("ssm_strengths", Unary::Sigmoid, strengths)?;
    let rates = apply_linear(model, "ssm_alpha", to_rates, x)?;
    let steps = time_steps(model, rates, heads)?;
    let factors = model.vector("ssm_a", heads)?;
    let factors = model.weight(factors);
    operands.extend([model.mul("ssm_log_decays", steps, factors)?, strengths]);

    let recalled = model.op("ssm_recalled", Op::DeltaRule(rule), &operands)?;
    let recalled = Norm::Rms.apply(model, "ssm_norm", recalled, size)?;
    let gates = apply_linear(model, "attn_gate", to_gates, x)?;
    let gates = model.unary("attn_gate.activated", gate, gates)?;
    let gated = model.mul("ssm_gated", recalled, gates)?;
    project(model, "ssm_out", gated, inner, model.width)
}

/// Kimi Delta Attention: each number of a key has its own decay.
#[derive(Clone, Copy, Default)]
pub struct DeltaAttention {
    /// The logarithm of a decay lies between this and zero.
    pub floor: Option<f32>,
    /// The gates have one matrix each, and `ssm_a` is positive.
    pub has_full_rank: bool,
    /// Of the norms on queries and keys, unless it is the usual.
    pub epsilon: Option<f32>,
}

impl DeltaAttention {
    pub fn build(self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        let Self { floor, has_full_rank, epsilon } = self;
        let (keys, width) = (model.keys, model.width);
        let heads = keys.of_layer(0).required_count("attention.head_count", limits::HEADS)?;
        let size = keys.required_count("kda.head_dim", limits::HEAD_SIZE)?;
        let inner = heads * size;
        let joined =
            model.has("attn_qkv.weight").then(|| model.linear("attn_qkv", 3 * inner, width)).transpose()?;
        let mut operands = Vec::new();
        for (part, rows) in ["q", "k", "v"].into_iter().zip(interleaved([inner; 3])) {
            let (stem, convolution) = (format!("attn_{part}"), format!("ssm_conv1d_{part}"));
            let linear = joined
                .as_ref()
                .map_or_else(|| model.linear(&stem, inner, width), |joined| Ok(joined.part(part, rows)))?;
            // As in llama.cpp, a bias here counts for nothing.
            let inputs = apply_linear(model, &stem, Linear { bias: None, ..linear }, x)?;
            let taps = Taps::read(model, "ssm.conv_kernel", &format!("{convolution}.weight"), &[1, inner])?;
            let inputs = taps.apply(model, &convolution, 0..inner, inputs)?;
            operands.push(model.unary(&format!("{convolution}.silu"), Unary::Silu, inputs)?);
        }

        let gates = |model: &mut Importer, stem: &str| {
            let first =
                project(model, &format!("{stem}_a"), x, width, if has_full_rank { inner } else { size })?;
            if has_full_rank { Ok(first) } else { project(model, &format!("{stem}_b"), first, size, inner) }
        };
        let rates = gates(model, "ssm_f")?;
        let rows = if model.rows_of("ssm_a")? == 1 { 1 } else { heads };
        let factors = model.flattened("ssm_a", rows, heads / rows)?;
        let factors = model.weight(factors);
        let factors =
            model.op("ssm_a.spread", Op::Spread { first: 0, count: heads, times: size }, &[factors])?;
        operands.push(match floor {
            None => {
                let steps = time_steps(model, rates, inner)?;
                model.mul("ssm_log_decays", steps, factors)?
            }
            Some(floor) => {
                let rates = biased_rates(model, rates, inner)?;
                let steep = model.mul("ssm_steep_rates", rates, factors)?;
                let steep =
                    scaled(model, "ssm_steep_rates.negated", (!has_full_rank).then_some(-1.0), steep)?;
                let shares = model.unary("ssm_decay_shares", Unary::Sigmoid, steep)?;
                model.unary("ssm_log_decays", Unary::Scale(floor), shares)?
            }
        });
        let strengths = project(model, "ssm_beta", x, width, heads)?;
        operands.push(model.unary("ssm_strengths", Unary::Sigmoid, strengths)?);

        let rule = DeltaRule {
            decays_by_key: true,
            ..DeltaRule::new(heads, size, epsilon.unwrap_or(Norm::Rms.epsilon(model)?))
        };
        let recalled = model.op("ssm_recalled", Op::DeltaRule(rule), &operands)?;
        let recalled = Norm::Rms.apply(model, "ssm_norm", recalled, size)?;
        let gates = gates(model, "ssm_g")?;
        let gates = model.unary("ssm_g.sigmoid", Unary::Sigmoid, gates)?;
        let gated = model.mul("ssm_gated", recalled, gates)?;
        project(model, "attn_output", gated, inner, width)
    }
}

/// Two projections by their stems and rows, which the file may hold as one.
fn pair(model: &mut Importer, joined: &str, [first, second]: [(&str, u32); 2]) -> Result<[Linear; 2]> {
    if !model.has(&format!("{joined}.weight")) {
        return Ok([
            model.linear(first.0, first.1, model.width)?,
            model.linear(second.0, second.1, model.width)?,
        ]);
    }
    let joined = model.linear(joined, first.1 + second.1, model.width)?;
    let [first_rows, second_rows] = interleaved([first.1, second.1]);
    Ok([joined.part(first.0, first_rows), joined.part(second.0, second_rows)])
}

/// The time that a token lets pass. Times `ssm_a`, which is negative, it is the logarithm of a decay.
pub(super) fn time_steps(model: &mut Importer, rates: ValueId, width: u32) -> Result<ValueId> {
    let biased = biased_rates(model, rates, width)?;
    model.unary("ssm_time_steps", Unary::Softplus, biased)
}

fn biased_rates(model: &mut Importer, rates: ValueId, width: u32) -> Result<ValueId> {
    // Ollama's files leave out the suffix.
    let bias = model.vector(if model.has("ssm_dt") { "ssm_dt" } else { "ssm_dt.bias" }, width)?;
    let bias = model.weight(bias);
    model.add("ssm_alpha.biased", rates, bias)
}
