//! EmbeddingGemma: Gemma 3, with attention in both directions.

use sinter_ir::ValueId;

use super::gemma2::{decoder, feed_forward};
use super::gemma3::ATTENTION;
use crate::import::blocks::{Attention, sliding_window};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    decoder(model)?.build(model, attention, feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Attention { window: sliding_window(model, 6)?, ..ATTENTION }.in_both_directions().build(model, x)
}
