//! Gemma 3, for text.

use sinter_gguf::Value;
use sinter_ir::ValueId;

use super::gemma2::{decoder, feed_forward, scale_by_width};
use crate::import::blocks::{Attention, RopeLayout, SlidingRope, sliding_window};
use crate::import::{Importer, Result};

pub const ATTENTION: Attention = Attention {
    head_norms: true,
    sliding_rope: SlidingRope::Own { base: Some(10_000.0) },
    ..Attention::new(Some(RopeLayout::Halves))
};

/// What Ollama's files leave out. All but the two smallest models stretch their rope.
static DEFAULTS: [(&str, Value); 2] =
    [("attention.layer_norm_rms_epsilon", Value::F32(1e-6)), ("rope.scaling.factor", Value::F32(8.0))];

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let is_stretched =
        model.keys.value("rope.global.freq_base").is_some() && matches!(model.layers, 34 | 48 | 62);
    model.keys.defaults = &DEFAULTS[..1 + usize::from(is_stretched)];
    decoder(model)?.build(model, attention, feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Attention { window: sliding_window(model, 6)?, scale: scale_by_width(model, 62)?, ..ATTENTION }
        .build(model, x)
}
