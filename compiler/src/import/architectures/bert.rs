//! BERT with RoBERTa and XLM-RoBERTa, and Nomic's BERT, which has a rope and SwiGLU.

use sinter_ir::{EmbedIndex, Op, Unary, ValueId};
use sinter_plan::TOKEN_TYPES;

use crate::import::blocks::{
    Attention, Decoder, Head, Norm, RopeLayout, dense_feed_forward, gelu_feed_forward,
};
use crate::import::{Importer, Result};

const MOST_TOKEN_TYPES: u64 = 256;

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let is_nomic = model.keys.architecture == "nomic-bert";
    let (stream, _) = Decoder { learned_positions: !is_nomic, ..Decoder::RMS }.embed(model)?;
    let stream = add_token_types(model, stream)?;
    let mut stream = Norm::Layer.apply(model, "token_embd_norm", stream, model.width)?;
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| add_layer(model, stream, is_nomic))?;
    }
    Head::BERT.build(model, stream)
}

fn add_token_types(model: &mut Importer, stream: ValueId) -> Result<ValueId> {
    let Ok(types) = model.rows_of("token_types.weight") else { return Ok(stream) };
    let table = model.matrix("token_types.weight", types.min(MOST_TOKEN_TYPES) as u32, model.width)?;
    let table = model.weight(table);
    let rows = model.op(TOKEN_TYPES, Op::Embed(EmbedIndex::Input), &[table])?;
    model.add("input.typed", stream, rows)
}

/// The norms come after each sum.
fn add_layer(model: &mut Importer, stream: ValueId, is_nomic: bool) -> Result<ValueId> {
    let attention = Attention::new(is_nomic.then_some(RopeLayout::Halves)).in_both_directions();
    let attended = attention.build(model, stream)?;
    let stream = model.add("attn_residual", attended, stream)?;
    let stream = Norm::Layer.apply(model, "attn_output_norm", stream, model.width)?;

    let fed = match is_nomic {
        true => dense_feed_forward(model, stream)?,
        false => gelu_feed_forward(model, Unary::GeluErf, stream)?,
    };
    let stream = model.add("ffn_residual", fed, stream)?;
    Norm::Layer.apply(model, "layer_output_norm", stream, model.width)
}
