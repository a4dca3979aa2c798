//! Phi 3, 3.5 and 4.
//!
//! Their files state sliding windows that converters got wrong, so llama.cpp attends to the whole
//! context, and so does this.

use sinter_ir::ValueId;

use crate::import::blocks::{Attention, Decoder, RopeLayout, joined_feed_forward};
use crate::import::{Importer, Result};

const ATTENTION: Attention = Attention::new(Some(RopeLayout::Halves));

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, |model, x| ATTENTION.build(model, x), joined_feed_forward)
}
