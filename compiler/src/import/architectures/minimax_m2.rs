//! MiniMax M2.

use sinter_ir::{Gating, ValueId};

use super::qwen2;
use crate::import::blocks::{Attention, Decoder, Experts, hidden_width};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let attention = Attention { row_norms: true, ..qwen2::ATTENTION };
    Decoder::RMS.build(model, |model, x| attention.build(model, x), feed_forward)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    Experts { hidden: hidden_width(model)?, ..Experts::normalized(model, Gating::Sigmoid)? }.build(model, x)
}
