//! Muse Glimmer, for text. Only its sliding layers have a rope.

use sinter_ir::{Unary, ValueId};

use crate::import::blocks::{
    Attention, Decoder, RopeLayout, Scales, SlidingRope, dense_feed_forward, sliding_window,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let decoder = Decoder {
        normalized_embedding: true,
        post_norms: true,
        post_norm_epsilon: Some(1e-8),
        scales: Scales { logits: model.keys.cap("logit_scale")?, ..Scales::NONE },
        logit_cap: model.keys.cap("final_logit_softcapping")?,
        ..Decoder::RMS
    };
    decoder.build(model, attention, dense_feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let window = sliding_window(model, 4)?;
    let attention = Attention {
        window,
        head_norms: true,
        gate: Some(Unary::Sigmoid),
        sliding_rope: SlidingRope::Own { base: None },
        ..Attention::new(window.and(Some(RopeLayout::Adjacent)))
    };
    attention.build(model, x)
}
