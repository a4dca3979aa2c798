//! GPT-2.

use sinter_ir::{Unary, ValueId};

use crate::import::blocks::{Attention, Decoder, Norm, gelu_feed_forward};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder { norm: Norm::Layer, learned_positions: true, ..Decoder::RMS }.build(
        model,
        attention,
        feed_forward,
    )
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    model.require(&["attn_qkv.weight", "attn_qkv.bias", "attn_output.bias"])?;
    Attention::new(None).build(model, x)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    model.require(&["ffn_up.bias", "ffn_down.bias"])?;
    gelu_feed_forward(model, Unary::Gelu, x)
}
