//! Seed-OSS.

use sinter_ir::ValueId;

use super::qwen2;
use crate::import::blocks::{Decoder, dense_feed_forward};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::WITH_POST_ATTENTION_NORM.build(
        model,
        |model, x| qwen2::ATTENTION.build(model, x),
        dense_feed_forward,
    )
}
