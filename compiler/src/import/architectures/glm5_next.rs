//! GLM 5.3 Flash: Kimi Delta Attention between layers of sparse latent attention, on several residual streams.

use sinter_ir::ValueId;

use super::deepseek4;
use crate::import::blocks::{
    Cues, Decoder, DeltaAttention, Indexer, LatentAttention, Mixer, Streams, has_attention, hidden_width,
    is_dense_layer, latent_attention, own_or_shared,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let streams = Streams::read(model, Mixer::BalancedThenMean)?;
    Decoder { streams: Some(streams), ..Decoder::RMS }.build(model, mixer, feed_forward)
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if has_attention(model)? {
        return latent_attention(
            model,
            LatentAttention { indexer: Some(positions), ..Default::default() },
            x,
        );
    }
    let floor = model.keys.get::<f32>("kda.gate_lower_bound")?.filter(|floor| floor.is_finite());
    DeltaAttention { floor, has_full_rank: false, epsilon: Some(1e-6) }.build(model, x)
}

fn positions(model: &mut Importer, cues: Cues) -> Result<ValueId> {
    own_or_shared(model, true, |model| Indexer::read(model)?.by_gated_blocks(model, cues))
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if is_dense_layer(model)? {
        return deepseek4::gates(model)?[1].block(model, "", x, hidden_width(model)?);
    }
    deepseek4::experts(model, false, x)
}
