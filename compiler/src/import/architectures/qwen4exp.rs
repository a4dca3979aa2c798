//! The successor of Qwen 3 Next, for text: sparse attention, several residual streams, and n-gram embeddings.

use sinter_ir::{Unary, ValueId};

use super::{qwen2moe, qwen3, qwen35};
use crate::import::blocks::{
    Attention, Decoder, Indexer, Mixer, Rope, Streams, add_ngrams, compression, gated_delta_net,
    ignore_indexer,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let form = Streams::read(model, Mixer::Gated)?;
    // Its mixers do the normalizing.
    let decoder = Decoder { streams: Some(form), pre_norms: false, ..Decoder::RMS };
    decoder.build_layers(model, |model, streams| {
        let streams = add_ngrams(model, form, streams)?;
        let streams = decoder.add_attention(model, streams, mixer)?;
        decoder.add_feed_forward(model, streams, |model, x| qwen2moe::feed_forward(model, true, x))
    })
}

fn mixer(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    if qwen35::is_recurrent(model)? {
        return gated_delta_net(model, false, Unary::Sigmoid, x);
    }
    let (indexer, stride) = (Indexer::read(model)?, compression(model)?);
    let rope = Rope::read(model, indexer.size)?;
    let positions = (stride > 0).then(|| indexer.by_mean_blocks(model, x, rope, stride)).transpose()?;
    ignore_indexer(model);
    Attention { gated: true, drops_biases: true, positions, ..qwen3::ATTENTION }.build(model, x)
}
