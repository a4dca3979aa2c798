//! The frame of a transformer: embedding, residual layers and output.

use sinter_ir::{EmbedIndex, ImageRows, Op, Unary, ValueId};

use super::pooling::Head;
use super::primitives::{Norm, add_bias, apply_scale, scaled};
use super::streams::{Mixer, Streams};
use crate::import::{ImportError, Importer, Result};

/// Each layer adds attention and then a feed-forward block to the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    pub norm: Norm,
    /// Normalizes what each block reads.
    pub pre_norms: bool,
    /// The stems of the norms before the feed-forward block and before the output.
    pub feed_forward_norm: &'static str,
    pub output_norm: &'static str,
    /// Normalizes what each block adds, with the usual epsilon or this one.
    pub post_norms: bool,
    pub post_norm_epsilon: Option<f32>,
    /// Both blocks read one norm of the same stream.
    pub is_parallel: bool,
    /// Multiplies the embedding by the root of its width.
    pub scaled_embedding: bool,
    /// Normalizes the embedding, with no gain.
    pub normalized_embedding: bool,
    /// Adds a trained row for its position to each token's embedding.
    pub learned_positions: bool,
    pub scales: Scales,
    /// Adds `output.bias` to the logits, if the file has it.
    pub output_bias: bool,
    /// Logits approach this bound smoothly.
    pub logit_cap: Option<f32>,
    /// The last norm of an MTP head, if it is of another kind.
    pub mtp_norm: Option<Norm>,
    /// Where there are several, "the stream" is all of them.
    pub streams: Option<Streams>,
}

/// Constants that multiply the embedding, what each block adds, and the logits.
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    pub embedding: Option<f32>,
    pub residual: Option<f32>,
    pub logits: Option<f32>,
}

impl Scales {
    pub const NONE: Self = Self { embedding: None, residual: None, logits: None };
}

impl Decoder {
    /// The kind that has rope in its attention.
    pub const RMS: Self = Self {
        norm: Norm::Rms,
        pre_norms: true,
        feed_forward_norm: "ffn_norm",
        output_norm: "output_norm",
        post_norms: false,
        post_norm_epsilon: None,
        is_parallel: false,
        scaled_embedding: false,
        normalized_embedding: false,
        learned_positions: false,
        scales: Scales::NONE,
        output_bias: true,
        logit_cap: None,
        mtp_norm: None,
        streams: None,
    };

    /// The same, with the name that some files give the norm between the two blocks.
    pub const WITH_POST_ATTENTION_NORM: Self = Self { feed_forward_norm: "post_attention_norm", ..Self::RMS };

    /// Returns as [`build_layers`](Self::build_layers) does.
    pub fn build(
        self,
        model: &mut Importer,
        attention: impl Fn(&mut Importer, ValueId) -> Result<ValueId>,
        feed_forward: impl Fn(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        self.build_layers(model, |model, stream| {
            if !self.is_parallel {
                let stream = self.add_attention(model, stream, &attention)?;
                return self.add_feed_forward(model, stream, &feed_forward);
            }
            model.taps.streams.push(stream);
            let x = self.norm.apply(model, "attn_norm", stream, model.width)?;
            let attended = attention(model, x)?;
            let stream = model.add("attn_residual", attended, stream)?;
            let fed = feed_forward(model, x)?;
            model.add("ffn_residual", fed, stream)
        })
    }

    /// Returns the logits or the pooled rows, or the residual stream after an [MTP block](Importer::mtp_input).
    pub fn build_layers(
        self,
        model: &mut Importer,
        add_layer: impl Fn(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let add_layer =
            |model: &mut Importer, stream, layer| model.within(Some(layer), |model| add_layer(model, stream));
        if let Some(stream) = model.mtp_input {
            return add_layer(model, stream, model.layers);
        }
        let (stream, embedding) = self.embed(model)?;
        let stream = (0..model.layers).try_fold(stream, |stream, layer| {
            let stream = add_layer(model, stream, layer)?;
            add_deepstack(model, stream, layer)
        })?;
        self.logits(model, stream, embedding)
    }

    /// The start of the residual stream, and the table of tokens.
    pub fn embed(self, model: &mut Importer) -> Result<(ValueId, ValueId)> {
        if model.mtp_input.is_some() {
            return Err(ImportError::Unsupported(format!("an MTP head in {}", model.keys.architecture)));
        }
        let embedding = model.matrix("token_embd.weight", model.vocabulary, model.width)?;
        let embedding = model.weight(embedding);
        let mut stream = model.op("token_embd", Op::Embed(EmbedIndex::Token), &[embedding])?;
        model.taps.embedded = Some(stream);
        if self.scaled_embedding {
            stream = model.unary("token_embd.scaled", Unary::Scale((model.width as f32).sqrt()), stream)?;
        }
        if let Some(rows) = image_rows(model, 0) {
            stream = model.op("token_embd.with_images", rows, &[stream])?;
        }
        stream = scaled(model, "token_embd.scaled", self.scales.embedding, stream)?;
        if self.normalized_embedding {
            stream = self.norm.apply_without_gain(model, "token_embd.unit", stream, model.width)?;
        }
        if self.learned_positions {
            let table = model.matrix("position_embd.weight", model.trained_context, model.width)?;
            let table = model.weight(table);
            let positions = model.op("position_embd", Op::Embed(EmbedIndex::Position), &[table])?;
            stream = model.add("input", stream, positions)?;
        }
        if let Some(streams) = self.streams {
            stream = streams.repeat(model, "streams", stream)?;
        }
        Ok((stream, embedding))
    }

    pub fn add_attention(
        self,
        model: &mut Importer,
        stream: ValueId,
        block: impl FnOnce(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        model.taps.streams.push(stream);
        self.add(model, ["attn_norm", "post_attention_norm", "attn_residual", "hc_attn"], stream, block)
    }

    pub fn add_feed_forward(
        self,
        model: &mut Importer,
        stream: ValueId,
        block: impl FnOnce(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        self.add(model, [self.feed_forward_norm, "post_ffw_norm", "ffn_residual", "hc_ffn"], stream, block)
    }

    pub fn logits(self, model: &mut Importer, stream: ValueId, embedding: ValueId) -> Result<ValueId> {
        let single =
            self.streams.map_or(Ok(stream), |streams| streams.collapse(model, "output_hc", stream))?;
        model.taps.collapsed = Some(single);
        if model.pooling.is_some() {
            let rows = if self.has_output_norm() {
                self.norm.apply(model, self.output_norm, single, model.width)?
            } else {
                single
            };
            return Head::DECODER.build(model, rows);
        }
        let selected = model.op("selected", Op::SelectOutputs, &[single])?;
        let input = match self.has_output_norm() {
            true => self.norm.apply(model, self.output_norm, selected, model.width)?,
            false => selected,
        };
        let matrix = if model.has("output.weight") {
            let matrix = model.matrix("output.weight", model.vocabulary, model.width)?;
            model.weight(matrix)
        } else {
            embedding
        };
        model.taps.streams.push(stream);
        (model.taps.head, model.taps.decoder) = (Some((matrix, input)), Some(self));
        let logits = model.op("logits", Op::Matmul, &[matrix, input])?;
        let scale = model.matrix_scale("output")?;
        model.taps.head_scale.clone_from(&scale);
        let logits = apply_scale(model, "logits", logits, scale)?;
        let bias = model.optional_vector("output.bias", model.vocabulary)?.filter(|_| self.output_bias);
        let logits = add_bias(model, "logits", logits, bias)?;
        self.shaped(model, logits)
    }

    /// Applies the scale and the cap of the logits.
    pub fn shaped(self, model: &mut Importer, logits: ValueId) -> Result<ValueId> {
        let logits = scaled(model, "logits.tempered", self.scales.logits, logits)?;
        let Some(cap) = self.logit_cap else { return Ok(logits) };
        let shrunk = model.unary("logits.shrunk", Unary::Scale(cap.recip()), logits)?;
        let bounded = model.unary("logits.bounded", Unary::Tanh, shrunk)?;
        model.unary("logits.capped", Unary::Scale(cap), bounded)
    }

    /// Gated streams are normalized as they are collapsed.
    fn has_output_norm(self) -> bool {
        self.streams.is_none_or(|streams| streams.mixer != Mixer::Gated)
    }

    /// Those that an MTP block works on, if it has several.
    pub fn mtp_streams(self) -> Option<Streams> {
        self.streams.filter(|streams| streams.mixer != Mixer::BalancedThenMean)
    }

    fn add(
        self,
        model: &mut Importer,
        [norm, post_norm, sum, mixer]: [&str; 4],
        stream: ValueId,
        block: impl FnOnce(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let width = model.width;
        let normalized_block = |model: &mut Importer, x| {
            let input = if self.pre_norms { self.norm.apply(model, norm, x, width)? } else { x };
            block(model, input)
        };
        if let Some(streams) = if model.mtp_input.is_some() { self.mtp_streams() } else { self.streams } {
            return streams.add(model, mixer, stream, normalized_block);
        }
        let mut update = normalized_block(model, stream)?;
        if let Some(epsilon) = self.post_norm_epsilon {
            let op = Op::Norm { group: width, epsilon, centered: false };
            let unit = model.op(&format!("{post_norm}.unit"), op, &[update])?;
            let gain = model.vector(&format!("{post_norm}.weight"), width)?;
            let gain = model.weight(gain);
            update = model.mul(post_norm, unit, gain)?;
        } else if self.post_norms {
            update = self.norm.apply(model, post_norm, update, width)?;
        }
        let update = scaled(model, &format!("{sum}.update"), self.scales.residual, update)?;
        model.add(sum, update, stream)
    }
}

/// The part of each image row at `index`, if rows have that many parts.
fn image_rows(model: &Importer, index: u32) -> Option<Op> {
    let (images, first) = (model.images?, index * model.width);
    let rows = ImageRows { first, count: model.width, rows: images.rows, width: images.width };
    (first < images.width).then_some(Op::ImageRows(rows))
}

/// DeepStack: an encoder may also give what is added to an image's tokens after each of the first layers.
fn add_deepstack(model: &mut Importer, stream: ValueId, layer: u32) -> Result<ValueId> {
    let Some(rows) = image_rows(model, layer + 1) else { return Ok(stream) };
    model.within(Some(layer), |model| {
        let rows = model.op("deepstack", rows, &[])?;
        model.add("deepstack_residual", stream, rows)
    })
}
