//! Qwen 3 with experts.

use sinter_ir::ValueId;

use super::qwen3::ATTENTION;
use crate::import::blocks::{Decoder, Experts, experts_used, hidden_width};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, |model, x| ATTENTION.build(model, x), feed_forward)
}

fn feed_forward(model: &mut Importer, x: ValueId, _layer: u32) -> Result<ValueId> {
    let hidden = match model.keys.count_or_zero("expert_feed_forward_length", limits::WIDTH)? {
        0 => hidden_width(model)?.div_ceil(experts_used(model)?),
        stated => stated,
    };
    Experts::softmax(hidden).build(model, x)
}
