//! The dense Qwen 3.5 models, for text. Their rope has sections for an image's axes, but text has
//! the same position on every axis, which leaves the ordinary rope.

use sinter_ir::{Unary, ValueId};

use super::qwen3;
use crate::import::blocks::{Attention, Decoder, dense_feed_forward, gated_delta_net};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::WITH_POST_ATTENTION_NORM.build(model, |model, x| mixer(model, false, x), dense_feed_forward)
}

pub fn mixer(model: &mut Importer, consecutive: bool, x: ValueId) -> Result<ValueId> {
    if is_recurrent(model)? {
        return gated_delta_net(model, consecutive, Unary::Silu, x);
    }
    Attention { gated: true, ..qwen3::ATTENTION }.build(model, x)
}

/// Most layers are recurrent, and every few has attention. So has the MTP block.
pub fn is_recurrent(model: &Importer) -> Result<bool> {
    let keys = model.keys;
    let interval = keys.count("full_attention_interval", limits::LAYERS)?.unwrap_or(4);
    let stated = keys.switch_of_layer("attention.recurrent_layers")?;
    Ok(keys.layer < model.layers && stated.unwrap_or(!(keys.layer + 1).is_multiple_of(interval)))
}
