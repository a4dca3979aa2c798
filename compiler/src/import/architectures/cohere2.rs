//! Command R7B and Command A. Only their sliding layers have a rope.

use sinter_ir::ValueId;

use crate::import::blocks::{
    Attention, Decoder, Norm, RopeLayout, Scales, dense_feed_forward, sliding_window,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let attention = |model: &mut Importer, x| {
        let window = sliding_window(model, 4)?;
        Attention { window, ..Attention::new(window.and(Some(RopeLayout::Adjacent))) }.build(model, x)
    };
    decoder(model, Norm::Centered)?.build(model, attention, dense_feed_forward)
}

pub fn decoder(model: &Importer, norm: Norm) -> Result<Decoder> {
    let scales = Scales { logits: model.keys.cap("logit_scale")?, ..Scales::NONE };
    Ok(Decoder { norm, scales, is_parallel: true, ..Decoder::RMS })
}
