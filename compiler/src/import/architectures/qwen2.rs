//! Qwen 1.5, 2 and 2.5, the models distilled into them, and the text side of Qwen 2 VL and 2.5 VL.

use sinter_ir::ValueId;

use crate::import::blocks::{Attention, Decoder, RopeLayout, dense_feed_forward};
use crate::import::{Importer, Result};

pub const ATTENTION: Attention = Attention::new(Some(RopeLayout::Halves));

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder { output_bias: model.keys.architecture != "qwen2vl", ..Decoder::RMS }.build(
        model,
        |model, x| ATTENTION.build(model, x),
        dense_feed_forward,
    )
}
