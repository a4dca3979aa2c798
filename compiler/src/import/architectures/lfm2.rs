//! LFM2, with or without experts: short convolutions, and attention in every few layers.

use sinter_ir::{Gating, ValueId};

use super::qwen3;
use crate::import::blocks::{
    Attention, Decoder, Experts, dense_feed_forward, expert_count, gated_convolution, has_attention,
    is_dense_layer,
};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder { output_norm: "token_embd_norm", ..Decoder::RMS }.build(model, mixer, feed_forward)
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if !has_attention(model)? {
        return gated_convolution(model, x);
    }
    let window = model.keys.count_or_zero("attention.sliding_window", limits::CONTEXT)?;
    Attention { window: (window > 0).then_some(window), ..qwen3::ATTENTION }.build(model, x)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if expert_count(model)? == 0 || is_dense_layer(model)? {
        dense_feed_forward(model, x)
    } else {
        Experts::normalized(model, Gating::Sigmoid)?.build(model, x)
    }
}
