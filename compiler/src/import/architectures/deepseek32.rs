//! DeepSeek V3.2: as V3, with an indexer that chooses the positions of each token's attention.

use sinter_ir::{Gating, ValueId};

use super::deepseek2;
use crate::import::blocks::{
    Cues, Decoder, Indexer, LatentAttention, RopeLayout, ignore_indexer, latent_attention,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    build_with(model, |model, cues| Indexer::read(model)?.by_position(model, cues, RopeLayout::Halves))
}

/// As in llama.cpp, an MTP block attends to every position.
pub fn build_with(
    model: &mut Importer,
    indexer: fn(&mut Importer, Cues) -> Result<ValueId>,
) -> Result<ValueId> {
    let attention = |model: &mut Importer, x| {
        let indexer = (model.keys.layer < model.layers).then_some(indexer);
        if indexer.is_none() {
            ignore_indexer(model);
        }
        latent_attention(model, LatentAttention { indexer, ..deepseek2::ATTENTION }, x)
    };
    Decoder::RMS.build(model, attention, |model, x| deepseek2::feed_forward(model, Gating::Sigmoid, x))
}
