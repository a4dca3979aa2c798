//! The frame of a transformer: embedding, residual layers and output.

use sinter_ir::{EmbedIndex, Op, ValueId};

use super::primitives::{Norm, add_bias};
use crate::import::{Importer, Result};

/// Each layer adds attention and then a feed-forward block to the residual stream, and normalizes
/// the input of both.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    pub norm: Norm,
    /// Adds a trained row for its position to each token's embedding.
    pub learned_positions: bool,
}

impl Decoder {
    /// The kind that has rope in its attention.
    pub const RMS: Self = Self { norm: Norm::Rms, learned_positions: false };

    /// Returns the logits. `feed_forward` is also told its layer.
    pub fn build(
        self,
        model: &mut Importer,
        attention: impl Fn(&mut Importer, ValueId) -> Result<ValueId>,
        feed_forward: impl Fn(&mut Importer, ValueId, u32) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let width = model.width;
        let embedding = model.matrix("token_embd.weight", model.vocabulary, width)?;
        let embedding = model.weight(embedding);
        let mut stream = model.op("token_embd", Op::Embed(EmbedIndex::Token), &[embedding])?;
        if self.learned_positions {
            let table = model.matrix("position_embd.weight", model.trained_context, width)?;
            let table = model.weight(table);
            let positions = model.op("position_embd", Op::Embed(EmbedIndex::Position), &[table])?;
            stream = model.add("input", stream, positions)?;
        }
        for layer in 0..model.layers {
            stream = model.within(Some(layer), |model| {
                let input = self.norm.apply(model, "attn_norm", stream, width)?;
                let update = attention(model, input)?;
                let stream = model.add("attn_residual", update, stream)?;
                let input = self.norm.apply(model, "ffn_norm", stream, width)?;
                let update = feed_forward(model, input, layer)?;
                model.add("ffn_residual", update, stream)
            })?;
        }
        self.logits(model, stream, embedding)
    }

    fn logits(self, model: &mut Importer, stream: ValueId, embedding: ValueId) -> Result<ValueId> {
        let selected = model.op("selected", Op::SelectOutputs, &[stream])?;
        let input = self.norm.apply(model, "output_norm", selected, model.width)?;
        let matrix = if model.has("output.weight") {
            let matrix = model.matrix("output.weight", model.vocabulary, model.width)?;
            model.weight(matrix)
        } else {
            embedding
        };
        let logits = model.op("logits", Op::Product, &[matrix, input])?;
        let bias = model.optional_vector("output.bias", model.vocabulary)?;
        add_bias(model, "logits", logits, bias)
    }
}
