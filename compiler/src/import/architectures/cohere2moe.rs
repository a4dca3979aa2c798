//! Cohere's models with experts.

use sinter_ir::ValueId;

use super::{cohere2, glm4moe};
use crate::import::blocks::{Attention, Norm, RopeLayout, is_dense_layer, scaled, sliding_window_after_full};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let norm = model.keys.cap("attention.layer_norm_rms_epsilon")?.map_or(Norm::Centered, |_| Norm::Rms);
    cohere2::decoder(model, norm)?.build(model, attention, feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let window = sliding_window_after_full(model, 4)?;
    let turns = window.is_some() || is_dense_layer(model)? || model.keys.layer >= model.layers;
    Attention { window, ..Attention::new(turns.then_some(RopeLayout::Adjacent)) }.build(model, x)
}

/// A shared expert is averaged with the routed ones.
fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let sum = glm4moe::feed_forward(model, x)?;
    scaled(model, "ffn_mean", model.has("ffn_up_shexp.weight").then_some(0.5), sum)
}
