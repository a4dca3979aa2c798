//! Qwen 3.5 with experts.

use sinter_ir::{Unary, ValueId};

use super::qwen35::{DECODER, mixer};
use crate::import::blocks::{Experts, Gate, expert_width, hidden_width, project};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    DECODER.build(model, mixer, feed_forward)
}

/// Beside the routed experts is a shared one, whose factor each token sets.
fn feed_forward(model: &mut Importer, x: ValueId, _layer: u32) -> Result<ValueId> {
    let scale = model.keys.factor("expert_weights_scale")?;
    let routed = Experts { scale, ..Experts::softmax(expert_width(model)?) }.build(model, x)?;
    let hidden = match model.keys.count_or_zero("expert_shared_feed_forward_length", limits::WIDTH)? {
        0 => hidden_width(model)?,
        stated => stated,
    };
    let shared = Gate::Silu.block(model, "_shexp", x, hidden)?;
    let factor = project(model, "ffn_gate_inp_shexp", x, model.width, 1)?;
    let factor = model.unary("ffn_factor_shexp", Unary::Sigmoid, factor)?;
    let shared = model.mul("ffn_weighed_shexp", shared, factor)?;
    model.add("ffn_all_experts", shared, routed)
}
