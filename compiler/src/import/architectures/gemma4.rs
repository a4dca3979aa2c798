//! Gemma 4, for text: the small models with shared KV caches and an embedding for each layer, the dense
//! ones, and those with experts.

use sinter_ir::{EmbedIndex, Op, Unary, ValueId};

use super::gemma2::{decoder, feed_forward};
use super::gemma3::ATTENTION;
use crate::import::blocks::{
    Attention, Caches, Experts, Gate, Norm, expert_width, project, scale_layer_output, sliding_window,
};
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

pub fn build(model: &mut Importer) -> Result<ValueId> {
    let decoder = decoder(model)?;
    let (mut stream, embedding) = decoder.embed(model)?;
    let layer_inputs = LayerInputs::new(model, stream)?;
    let first_sharing =
        model.layers - model.keys.count_or_zero("attention.shared_kv_layers", model.layers)?;
    // The latest KV caches without a window, and with one.
    let mut latest: [Option<Caches>; 2] = [None; 2];
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| {
            let window = sliding_window(model, 6)?;
            let caches = &mut latest[usize::from(window.is_some())];
            if layer < first_sharing {
                *caches = None;
            } else if caches.is_none() {
                return Err(ImportError::Inconsistent(format!(
                    "layer {layer} has no earlier KV cache to share"
                )));
            }
            let attention = Attention { window, value_norm: true, scale: Some(1.0), ..ATTENTION };
            let attended =
                decoder.add_attention(model, stream, |model, x| attention.build_sharing(model, x, caches))?;
            let mut stream = decoder.add_feed_forward(model, attended, |model, x| {
                let dense = feed_forward(model, x)?;
                if model.has("ffn_gate_inp.weight") { add_experts(model, attended, dense) } else { Ok(dense) }
            })?;
            if let Some(inputs) = &layer_inputs {
                stream = inputs.add(model, stream, layer)?;
            }
            scale_layer_output(model, stream)
        })?;
    }
    decoder.logits(model, stream, embedding)
}

/// The experts run beside the dense block, and each side has its own norms.
fn add_experts(model: &mut Importer, stream: ValueId, dense: ValueId) -> Result<ValueId> {
    let width = model.width;
    let cue = Norm::Rms.apply_without_gain(model, "router_norm.unit", stream, width)?;
    let cue = model.unary("router_norm.shrunk", Unary::Scale((width as f32).sqrt().recip()), cue)?;
    let gain = model.vector("ffn_gate_inp.scale", width)?;
    let gain = model.weight(gain);
    let cue = model.mul("router_norm", cue, gain)?;

    let input = Norm::Rms.apply(model, "pre_ffw_norm_2", stream, width)?;
    let experts = Experts { gate: Gate::Gelu, ..Experts::softmax(expert_width(model)?) };
    let routed = experts.build_routed_by(model, cue, input)?;
    let routed = Norm::Rms.apply(model, "post_ffw_norm_2", routed, width)?;
    let dense = Norm::Rms.apply(model, "post_ffw_norm_1", dense, width)?;
    model.add("ffn_all_experts", dense, routed)
}

/// For each token, `width` numbers for every layer, side by side.
struct LayerInputs {
    all: ValueId,
    width: u32,
}

impl LayerInputs {
    /// The mean, at unit variance, of a second embedding and a projection of the first.
    fn new(model: &mut Importer, embedded: ValueId) -> Result<Option<Self>> {
        let width = model.keys.count_or_zero("embedding_length_per_layer_input", limits::HEAD_SIZE)?;
        if width == 0 {
            return Ok(None);
        }
        let table = model.matrix("per_layer_token_embd.weight", model.vocabulary, width * model.layers)?;
        let table = model.weight(table);
        let own = model.op("per_layer_token_embd", Op::Embed(EmbedIndex::Token), &[table])?;
        let own = model.unary("per_layer_token_embd.scaled", Unary::Scale((width as f32).sqrt()), own)?;

        let projected = project(model, "per_layer_model_proj", embedded, model.width, width * model.layers)?;
        let shrink = Unary::Scale((model.width as f32).sqrt().recip());
        let projected = model.unary("per_layer_model_proj.shrunk", shrink, projected)?;
        let projected = Norm::Rms.apply(model, "per_layer_proj_norm", projected, width)?;
        let sum = model.add("per_layer_sum", projected, own)?;
        let all = model.unary("per_layer_inputs", Unary::Scale(std::f32::consts::FRAC_1_SQRT_2), sum)?;
        Ok(Some(Self { all, width }))
    }

    /// Adds a layer's part to the stream, through a gate that the stream controls.
    fn add(&self, model: &mut Importer, stream: ValueId, layer: u32) -> Result<ValueId> {
        let gate = project(model, "inp_gate", stream, model.width, self.width)?;
        let gate = model.unary("inp_gate.gelu", Unary::Gelu, gate)?;
        let own = model.op(
            "layer_input",
            Op::Columns { first: layer * self.width, count: self.width },
            &[self.all],
        )?;
        let gated = model.mul("layer_input.gated", gate, own)?;
        let update = project(model, "proj", gated, self.width, model.width)?;
        let update = Norm::Rms.apply(model, "post_norm", update, model.width)?;
        model.add("layer_input_residual", update, stream)
    }
}
