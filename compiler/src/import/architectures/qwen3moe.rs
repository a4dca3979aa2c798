//! Qwen 3 with experts.

use sinter_ir::ValueId;

use super::qwen3::ATTENTION;
use crate::import::blocks::{Decoder, Experts, expert_width};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, |model, x| ATTENTION.build(model, x), feed_forward)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Experts::softmax(expert_width(model)?).build(model, x)
}
