//! OLMo 2 and 3, which normalize what a block adds and not what it reads.

use sinter_ir::ValueId;

use super::qwen2;
use crate::import::blocks::{Attention, Decoder, SlidingRope, dense_feed_forward, sliding_window};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder { pre_norms: false, post_norms: true, ..Decoder::RMS }.build(model, attention, dense_feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let (window, sliding_rope) = (sliding_window(model, 4)?, SlidingRope::Unstretched);
    Attention { row_norms: true, window, sliding_rope, ..qwen2::ATTENTION }.build(model, x)
}
