//! GLM 4.5 to 4.7, for text.

use sinter_ir::{Gating, ValueId};

use super::{deepseek2, qwen2};
use crate::import::blocks::{Attention, Decoder};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let attention = |model: &mut Importer, x| {
        Attention { head_norms: model.has("attn_q_norm.weight"), ..qwen2::ATTENTION }.build(model, x)
    };
    Decoder::WITH_POST_ATTENTION_NORM.build(model, attention, feed_forward)
}

/// After a few dense layers, experts that a sigmoid chooses, and a shared one.
pub fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    deepseek2::feed_forward(model, Gating::Sigmoid, x)
}
