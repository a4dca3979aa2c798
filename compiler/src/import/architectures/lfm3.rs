//! LFM3: as LFM2, with gates on attention and a window in most of its layers.

use sinter_ir::{Unary, ValueId};

use super::qwen3;
use crate::import::blocks::{
    Attention, Decoder, SlidingRope, dense_feed_forward, gated_convolution, has_attention, sliding_window,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let post_norms = model.has("blk.0.post_attention_norm.weight");
    Decoder { post_norms, ..Decoder::RMS }.build(model, mixer, dense_feed_forward)
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if !has_attention(model)? {
        return gated_convolution(model, x);
    }
    let (window, sliding_rope) = (sliding_window(model, 1)?, SlidingRope::Own { base: None });
    Attention { window, sliding_rope, gate: Some(Unary::Sigmoid), ..qwen3::ATTENTION }.build(model, x)
}
