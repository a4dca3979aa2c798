//! Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without a rope, or feed-forward.

use sinter_ir::{Gating, ValueId};

use crate::import::blocks::{
    Attention, Decoder, Experts, Gate, Norm, expert_count, has_attention, hidden_width, mamba2, project,
};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

const DECODER: Decoder = Decoder { mtp_norm: Some(Norm::Centered), ..Decoder::WITH_POST_ATTENTION_NORM };
const ATTENTION: Attention = Attention::new(None);

pub fn build(model: &mut Importer) -> Result<ValueId> {
    DECODER.build_layers(model, |model, stream| {
        if model.keys.layer < model.layers {
            return DECODER.add_attention(model, stream, block);
        }
        // An MTP block has two.
        let stream = DECODER.add_attention(model, stream, |model, x| ATTENTION.build(model, x))?;
        DECODER.add_feed_forward(model, stream, feed_forward)
    })
}

fn block(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    match model.keys.count_or_zero("feed_forward_length", limits::WIDTH)? {
        0 if has_attention(model)? => ATTENTION.build(model, x),
        0 => mamba2(model, x),
        _ => feed_forward(model, x),
    }
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if expert_count(model)? == 0 {
        return Gate::SquaredRelu.block(model, "", x, hidden_width(model)?);
    }
    let latent = Some(model.keys.count_or_zero("moe_latent_size", limits::WIDTH)?).filter(|&width| width > 0);
    let experts = Experts { gate: Gate::SquaredRelu, latent, ..Experts::read(model, Gating::Sigmoid)? };
    let narrow = latent.map_or(Ok(x), |latent| project(model, "ffn_latent_down", x, model.width, latent))?;
    let routed = experts.build_routed_by(model, x, narrow)?;
    let routed =
        latent.map_or(Ok(routed), |latent| project(model, "ffn_latent_up", routed, latent, model.width))?;
    experts.add_shared(model, experts.gate, x, routed)
}
