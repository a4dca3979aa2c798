//! The dense Qwen 3 models, and the text side of Qwen 3 VL.

use sinter_ir::ValueId;

use crate::import::blocks::{Attention, Decoder, RopeLayout, dense_feed_forward};
use crate::import::{Importer, Result};

pub const ATTENTION: Attention = Attention { head_norms: true, ..Attention::new(Some(RopeLayout::Halves)) };

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, |model, x| ATTENTION.build(model, x), dense_feed_forward)
}
