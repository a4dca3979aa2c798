//! The dense GLM 4 models, for text.

use sinter_ir::ValueId;

use crate::import::blocks::{Attention, Decoder, RopeLayout, joined_feed_forward};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let attention = Attention::new(Some(RopeLayout::Adjacent.unless_sectioned(model)));
    Decoder { post_norms: true, ..Decoder::RMS }.build(
        model,
        |model, x| attention.build(model, x),
        joined_feed_forward,
    )
}
