//! Gemma 3, for text.

use sinter_ir::ValueId;

use super::gemma2::{decoder, feed_forward, scale_by_width};
use crate::import::blocks::{Attention, RopeLayout, sliding_window};
use crate::import::{Importer, Result};

pub const ATTENTION: Attention =
    Attention { head_norms: true, local_keys: true, ..Attention::new(Some(RopeLayout::Halves)) };

pub fn build(model: &mut Importer) -> Result<ValueId> {
    decoder(model)?.build(model, attention, |model, x, _| feed_forward(model, x))
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Attention { window: sliding_window(model, 6)?, scale: scale_by_width(model, 62)?, ..ATTENTION }
        .build(model, x)
}
