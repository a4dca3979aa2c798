//! Gated DeltaNet: a recurrent stand-in for attention, whose state does not grow with the sequence.

use sinter_ir::{DeltaRule, Op, RowSlice, Unary, ValueId};

use super::primitives::{Norm, apply_linear, project};
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Linear, interleaved};
use crate::import::{Importer, Result};

const MOST_TAPS: u32 = 16;

pub fn gated_delta_net(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let keys = model.keys;
    let heads = keys.required_count("ssm.time_step_rank", limits::HEADS)?;
    let rule = DeltaRule {
        key_heads: keys.required_count("ssm.group_count", limits::HEADS)?,
        head_size: keys.required_count("ssm.state_size", limits::HEAD_SIZE)?,
        epsilon: Norm::Rms.epsilon(model)?,
    };
    let (channels, inner) = ((2 * rule.key_heads + heads) * rule.head_size, heads * rule.head_size);
    let [to_channels, to_gates] =
        pair(model, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", inner)])?;
    let [to_strengths, to_rates] =
        pair(model, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)])?;

    let inputs = apply_linear(model, "attn_qkv", to_channels, x)?;
    let inputs = convolve(model, inputs, channels)?;
    let inputs = model.unary("ssm_conv1d.silu", Unary::Silu, inputs)?;
    let strengths = apply_linear(model, "ssm_beta", to_strengths, x)?;
    let strengths = model.unary("ssm_strengths", Unary::Sigmoid, strengths)?;
    let rates = apply_linear(model, "ssm_alpha", to_rates, x)?;
    let log_decays = log_decays(model, rates, heads)?;

    let recalled = model.op("ssm_recalled", Op::DeltaRule(rule), &[inputs, log_decays, strengths])?;
    let recalled = Norm::Rms.apply(model, "ssm_norm", recalled, rule.head_size)?;
    let gates = apply_linear(model, "attn_gate", to_gates, x)?;
    let gates = model.unary("attn_gate.silu", Unary::Silu, gates)?;
    let gated = model.mul("ssm_gated", recalled, gates)?;
    project(model, "ssm_out", gated, inner, model.width)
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

fn convolve(model: &mut Importer, x: ValueId, channels: u32) -> Result<ValueId> {
    let period = model.keys.required_count("ssm.conv_kernel", MOST_TAPS)?;
    let taps = model.flattened("ssm_conv1d.weight", channels, period)?;
    let tap =
        |offset| model.weight(taps.part(&format!("tap{offset}"), RowSlice { period, offset, count: 1 }));
    let operands: Vec<ValueId> = [x].into_iter().chain((0..period).map(tap)).collect();
    model.op("ssm_conv1d", Op::Convolve, &operands)
}

/// Each head's `ssm_a`, which is negative, times a time step that the token chooses.
fn log_decays(model: &mut Importer, rates: ValueId, heads: u32) -> Result<ValueId> {
    let (bias, factor) = (model.vector("ssm_dt.bias", heads)?, model.vector("ssm_a", heads)?);
    let (bias, factor) = (model.weight(bias), model.weight(factor));
    let biased = model.add("ssm_alpha.biased", rates, bias)?;
    let steps = model.unary("ssm_time_steps", Unary::Softplus, biased)?;
    model.mul("ssm_log_decays", steps, factor)
}
