//! Kimi Linear: recurrent layers, and in every few latent attention without a rope.

use sinter_ir::{Gating, ValueId};

use crate::import::blocks::{
    Decoder, DeltaAttention, Experts, LatentAttention, dense_feed_forward, has_attention, is_dense_layer,
    latent_attention,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, mixer, feed_forward)
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if has_attention(model)? {
        latent_attention(model, LatentAttention::default(), x)
    } else {
        DeltaAttention::default().build(model, x)
    }
}

/// After a few dense layers, experts whose factors sum to one before any scale.
fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if is_dense_layer(model)? {
        return dense_feed_forward(model, x);
    }
    Experts { normalize: true, ..Experts::read(model, Gating::Sigmoid)? }.build_with_shared(model, x)
}
