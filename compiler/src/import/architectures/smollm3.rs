//! SmolLM3: Llama, without a rope in every fourth layer.

use sinter_ir::ValueId;

use crate::import::blocks::{Attention, Decoder, RopeLayout, dense_feed_forward};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let attention = |model: &mut Importer, x| {
        let turns = !(model.keys.layer + 1).is_multiple_of(4);
        Attention::new(turns.then_some(RopeLayout::Adjacent)).build(model, x)
    };
    Decoder::RMS.build(model, attention, dense_feed_forward)
}
