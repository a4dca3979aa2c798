//! DeepSeek V2, V3 and R1, and Kimi K2.

use sinter_ir::{Gating, ValueId};

use crate::import::blocks::{Decoder, Experts, Gate, dense_feed_forward, latent_attention};
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    Decoder::RMS.build(model, latent_attention, feed_forward)
}

fn feed_forward(model: &mut Importer, x: ValueId, layer: u32) -> Result<ValueId> {
    let keys = model.keys;
    if layer < keys.count_or_zero("leading_dense_block_count", limits::LAYERS)? {
        return dense_feed_forward(model, x);
    }
    let experts = Experts {
        hidden: keys.required_count("expert_feed_forward_length", limits::WIDTH)?,
        gate: Gate::Silu,
        gating: gating(model)?,
        normalize: keys.get("expert_weights_norm")?.unwrap_or(false),
        scale: keys.factor("expert_weights_scale")?,
    };
    let routed = experts.build(model, x)?;
    match keys.count_or_zero("expert_shared_count", limits::EXPERTS)? {
        0 => Ok(routed),
        count => {
            let shared = Gate::Silu.block(model, "_shexp", x, count * experts.hidden)?;
            model.add("ffn_all_experts", shared, routed)
        }
    }
}

fn gating(model: &Importer) -> Result<Gating> {
    // Early files of GLM 4.7 Flash omit the key, and only their sizes tell them from DeepSeek V2.
    let is_glm_flash = model.vocabulary == 154_880 && matches!(model.layers, 47 | 48);
    match model.keys.get::<u32>("expert_gating_func")?.unwrap_or(0) {
        0 if is_glm_flash => Ok(Gating::Sigmoid),
        0 | 1 => Ok(Gating::Softmax),
        2 => Ok(Gating::Sigmoid),
        other => Err(ImportError::Unsupported(format!("expert gating function {other}"))),
    }
}
