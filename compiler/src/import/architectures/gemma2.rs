//! Gemma 2.

use sinter_gguf::Value;
use sinter_ir::ValueId;

use crate::import::blocks::{
    Attention, Decoder, Gate, RopeLayout, SlidingRope, hidden_width, sliding_window,
};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

/// What the first files leave out.
static DEFAULTS: [(&str, Value); 3] = [
    ("attn_logit_softcapping", Value::F32(50.0)),
    ("final_logit_softcapping", Value::F32(30.0)),
    ("attention.sliding_window", Value::U32(4096)),
];

pub fn build(model: &mut Importer) -> Result<ValueId> {
    model.keys.defaults = &DEFAULTS;
    let form = Attention {
        sliding_rope: SlidingRope::OwnBase,
        scale: scale_by_width(model, 46)?,
        cap: model.keys.cap("attn_logit_softcapping")?,
        ..Attention::new(Some(RopeLayout::Halves))
    };
    let attention =
        |model: &mut Importer, x| Attention { window: sliding_window(model, 2)?, ..form }.build(model, x);
    decoder(model)?.build(model, attention, feed_forward)
}

pub fn decoder(model: &Importer) -> Result<Decoder> {
    let logit_cap = model.keys.cap("final_logit_softcapping")?;
    Ok(Decoder { post_norms: true, scaled_embedding: true, logit_cap, ..Decoder::RMS })
}

pub fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Gate::Gelu.block(model, "", x, hidden_width(model)?)
}

/// The 27B models scale scores by a head's share of the width. Only their number of layers says so.
pub fn scale_by_width(model: &Importer, layers: u32) -> Result<Option<f32>> {
    let heads = model.keys.required_count("attention.head_count", limits::HEADS)?;
    Ok((model.layers == layers).then(|| (model.width.div_ceil(heads) as f32).sqrt().recip()))
}
