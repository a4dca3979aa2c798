//! DeepSeek V4: attention over compressed caches, on several residual streams.

use sinter_ir::{Gating, ValueId};

use crate::import::blocks::{Decoder, Experts, Gate, Mixer, Streams, compressed_attention};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    // Files without an MTP head still have its key, but do not count its block.
    if !model.has(&format!("blk.{}.nextn.eh_proj.weight", model.layers)) {
        model.layers = model.keys.blocks;
    }
    let hashed_layers = model.keys.count_or_zero("hash_layer_count", limits::LAYERS)?;
    let decoder = Decoder { streams: Some(Streams::read(model, Mixer::Balanced)?), ..Decoder::RMS };
    decoder.build(model, compressed_attention, |model, x| {
        // It routes the tokens of images.
        model.ignore("exp_probs_b_vl.bias");
        experts(model, model.keys.layer < hashed_layers, x)
    })
}

pub fn experts(model: &mut Importer, by_token: bool, x: ValueId) -> Result<ValueId> {
    let [gate, unrouted] = gates(model)?;
    let experts = Experts { gate, by_token, ..Experts::read(model, Gating::Sigmoid)? };
    let routed = experts.build(model, x)?;
    experts.add_shared(model, unrouted, x, routed)
}

/// Of routed experts, and of the other blocks.
pub fn gates(model: &Importer) -> Result<[Gate; 2]> {
    let (keys, own_key) = (model.keys, "swiglu_clamp_shexp");
    let routed = keys.cap("swiglu_clamp_exp")?;
    let unrouted = if keys.value(own_key).is_some() { keys.cap(own_key)? } else { routed };
    Ok([routed, unrouted].map(|limit| limit.map_or(Gate::Silu, Gate::Limited)))
}
