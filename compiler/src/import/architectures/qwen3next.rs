//! Qwen 3 Next: as Qwen 3.5 with experts, but with its recurrent heads in another order.

use sinter_ir::ValueId;

use super::{qwen2moe, qwen35};
use crate::import::blocks::Decoder;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let feed_forward = |model: &mut Importer, x| qwen2moe::feed_forward(model, true, x);
    Decoder::WITH_POST_ATTENTION_NORM.build(model, |model, x| qwen35::mixer(model, true, x), feed_forward)
}
