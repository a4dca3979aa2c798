//! Granite 3 and 4: Llama with four constant factors, with or without experts. Most layers of a hybrid are
//! Mamba-2.

use sinter_ir::ValueId;

use crate::import::blocks::{
    Attention, Decoder, Experts, RopeLayout, Scales, dense_feed_forward, expert_count, has_attention,
    hidden_width, mamba2,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let keys = model.keys;
    let scales = Scales {
        embedding: keys.cap("embedding_scale")?,
        residual: keys.cap("residual_scale")?,
        logits: keys.cap("logit_scale")?.map(f32::recip),
    };
    // This key stands in for a switch that the format lacks.
    let turns = keys.get("rope.scaling.finetuned")? != Some(false) || keys.architecture == "granitemoe";
    if !turns {
        model.ignore("rope_freqs.weight");
    }
    let attention = Attention {
        scale: keys.cap("attention.scale")?,
        ..Attention::new(turns.then_some(RopeLayout::Adjacent))
    };
    let mixer = |model: &mut Importer, x| {
        if has_attention(model)? { attention.build(model, x) } else { mamba2(model, x) }
    };
    Decoder { scales, ..Decoder::RMS }.build(model, mixer, feed_forward)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    match expert_count(model)? {
        0 => dense_feed_forward(model, x),
        _ => Experts::softmax(hidden_width(model)?).build_with_shared(model, x),
    }
}
