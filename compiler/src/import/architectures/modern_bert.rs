//! ModernBERT: a rope, gated feed-forward blocks, and a window in two layers of three.

use sinter_ir::{Unary, ValueId};
use sinter_plan::Pooling;

use crate::import::blocks::{
    Attention, Decoder, Gate, Head, Norm, RopeLayout, SlidingRope, joined_gated_feed_forward,
    sliding_window_after_full,
};
use crate::import::{ImportError, Importer, Result};

const FRAME: Decoder = Decoder { norm: Norm::Centered, ..Decoder::RMS };

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let gate = match model.keys.get("hidden_activation")?.unwrap_or("gelu") {
        "gelu" | "gelu_python" => Gate::GeluErf,
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" | "geglu" => Gate::Gelu,
        "silu" | "swish" | "swiglu" => Gate::Silu,
        other => return Err(ImportError::Unsupported(format!("the activation {other:?}"))),
    };
    let (stream, _) = FRAME.embed(model)?;
    let mut stream = FRAME.norm.apply(model, "token_embd_norm", stream, model.width)?;
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| {
            // The first layer reads the embedding's norm.
            let pre_norms = layer > 0 || model.has("attn_norm.weight");
            let stream = Decoder { pre_norms, ..FRAME }.add_attention(model, stream, attention)?;
            FRAME.add_feed_forward(model, stream, |model, x| joined_gated_feed_forward(model, gate, x))
        })?;
    }
    let rows = FRAME.norm.apply(model, "output_norm", stream, model.width)?;
    Head { pooling: Pooling::Mean, activation: Unary::GeluErf }.build(model, rows)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let attention = Attention {
        window: sliding_window_after_full(model, 3)?,
        sliding_rope: SlidingRope::Own { base: Some(10_000.0) },
        ..Attention::new(Some(RopeLayout::Halves))
    };
    attention.in_both_directions().build(model, x)
}
