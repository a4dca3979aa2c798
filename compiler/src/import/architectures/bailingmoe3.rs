//! Ling 3, for text: as Kimi Linear, with a rope, gates on attention, and bounds on decays and activations.

use sinter_ir::{Gating, Unary, ValueId};

use crate::import::blocks::{
    Decoder, DeltaAttention, Experts, Gate, LatentAttention, RopeLayout, has_attention, hidden_width,
    is_dense_layer, latent_attention,
};
use crate::import::{ImportError, Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, mixer, feed_forward)
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if has_attention(model)? {
        let layout = Some(RopeLayout::Adjacent.unless_sectioned(model));
        let form = LatentAttention { layout, gate: Some(Unary::Sigmoid), ..Default::default() };
        return latent_attention(model, form, x);
    }
    let (keys, key) = (model.keys, "kda.gate_lower_bound");
    let floor: f32 = keys.required(key, keys.get(key)?)?;
    if keys.get("kda.safe_gate")? == Some(false) || !(f32::MIN..0.0).contains(&floor) {
        return Err(ImportError::Unsupported(format!(
            "a decay without a negative `{}`",
            keys.full_name(key)
        )));
    }
    DeltaAttention { floor: Some(floor), has_full_rank: true, epsilon: None }.build(model, x)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let keys = model.keys;
    let gate = |key| keys.cap(key).map(|limit| limit.map_or(Gate::Silu, Gate::Held));
    let unrouted = gate("swiglu_clamp_shexp")?;
    if is_dense_layer(model)? {
        return unrouted.block(model, "", x, hidden_width(model)?);
    }
    let experts = Experts { gate: gate("swiglu_clamp_exp")?, ..Experts::read(model, Gating::Sigmoid)? };
    let routed = experts.build(model, x)?;
    experts.add_shared(model, unrouted, x, routed)
}
