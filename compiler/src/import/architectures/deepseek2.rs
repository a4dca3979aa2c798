//! DeepSeek V2, V3 and R1, and Kimi K2.

use sinter_ir::{Gating, ValueId};

use crate::import::blocks::{
    Decoder, Experts, LatentAttention, RopeLayout, dense_feed_forward, is_dense_layer, latent_attention,
};
use crate::import::{Importer, Result};

pub const ATTENTION: LatentAttention =
    LatentAttention { layout: Some(RopeLayout::Adjacent), gate: None, yarn_in_scores: true, indexer: None };

pub fn build(model: &mut Importer) -> Result<ValueId> {
    // Early files of GLM 4.7 Flash name no gating, and only their sizes tell them from DeepSeek V2.
    let is_glm_flash = model.vocabulary == 154_880 && matches!(model.layers, 47 | 48);
    let gating = if is_glm_flash { Gating::Sigmoid } else { Gating::Softmax };
    Decoder::RMS.build(
        model,
        |model, x| latent_attention(model, ATTENTION, x),
        |model, x| feed_forward(model, gating, x),
    )
}

/// `gating` holds where the file names none.
pub fn feed_forward(model: &mut Importer, gating: Gating, x: ValueId) -> Result<ValueId> {
    if is_dense_layer(model)? {
        return dense_feed_forward(model, x);
    }
    Experts::read(model, gating)?.build_with_shared(model, x)
}
