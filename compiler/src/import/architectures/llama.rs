//! Llama 1 to 3, Mistral, SmolLM and, with experts, Mixtral.

use sinter_ir::ValueId;

use crate::import::blocks::{
    Attention, Decoder, Experts, RopeLayout, dense_feed_forward, expert_count, hidden_width,
};
use crate::import::{Importer, Result};

pub const ATTENTION: Attention = Attention::new(Some(RopeLayout::Adjacent));

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, |model, x| ATTENTION.build(model, x), feed_forward)
}

pub fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    match expert_count(model)? {
        0 => dense_feed_forward(model, x),
        _ => Experts::softmax(hidden_width(model)?).build(model, x),
    }
}
