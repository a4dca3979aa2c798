//! Qwen 1.5 and 2 with experts.

use sinter_ir::{Unary, ValueId};

use super::qwen2;
use crate::import::blocks::{Decoder, Experts, Gate, expert_width, hidden_width, project};
use crate::import::hyperparameters::limits;
use crate::import::{Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(
        model,
        |model, x| qwen2::ATTENTION.build(model, x),
        |model, x| feed_forward(model, false, x),
    )
}

/// Beside the routed experts is a shared one, whose factor each token sets.
pub fn feed_forward(model: &mut Importer, normalize: bool, x: ValueId) -> Result<ValueId> {
    let routed = Experts { normalize, ..Experts::softmax(expert_width(model)?) }.build(model, x)?;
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
