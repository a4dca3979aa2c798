//! gpt-oss.

use sinter_ir::ValueId;

use crate::import::blocks::{
    Attention, Decoder, Experts, Gate, RopeLayout, SlidingRope, expert_width, sliding_window,
};
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::WITH_POST_ATTENTION_NORM.build(model, attention, feed_forward)
}

fn attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    model.require(&["attn_sinks.weight", "attn_output.bias"])?;
    Attention {
        window: sliding_window(model, 2)?,
        sliding_rope: SlidingRope::OwnBase,
        ..Attention::new(Some(RopeLayout::Halves))
    }
    .build(model, x)
}

fn feed_forward(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    model.require(&["ffn_gate_inp.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"])?;
    let gate = Gate::Clamped { slope: 1.702, limit: 7.0 };
    Experts { gate, ..Experts::softmax(expert_width(model)?) }.build(model, x)
}
