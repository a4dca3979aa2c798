//! Indexers, which choose the positions of sparse attention, and the pooling of positions into compressed caches.

use sinter_ir::{Angles, CacheFormat, EmbedIndex, Op, Pairing, ValueId};

use super::primitives::{Norm, add_bias, apply_linear, keep_latest, project};
use super::rope::{Rope, RopeLayout, context};
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

/// Of the norm on an indexer's keys, where a file has none.
const EPSILON: f32 = 1e-6;
const MOST_STRIDE: u32 = 1024;

/// Its KV cache holds half floats, whatever the type of the others: it is small, and rounding would flip choices.
#[derive(Clone, Copy)]
pub struct Indexer {
    pub heads: u32,
    pub size: u32,
    pub top_k: u32,
}

/// What a layer's indexer reads.
#[derive(Clone, Copy)]
pub struct Cues {
    pub x: ValueId,
    /// The low-rank form of the attention's queries, and its width.
    pub reduced: (ValueId, u32),
    pub rope: Rope,
}

impl Indexer {
    pub fn read(model: &Importer) -> Result<Self> {
        let count = |key: &str, limit| model.keys.required_count(&format!("attention.indexer.{key}"), limit);
        Ok(Self {
            heads: count("head_count", limits::HEADS)?,
            size: count("key_length", limits::HEAD_SIZE)?,
            top_k: count("top_k", limits::CONTEXT)?,
        })
    }

    /// DeepSeek sparse attention (DSA): every position has a key.
    pub fn by_position(self, model: &mut Importer, cues: Cues, layout: RopeLayout) -> Result<ValueId> {
        let rope = Rope { divisors: None, ..cues.rope };
        let pairing = self.pairing(&rope, layout)?;
        let queries = self.queries(model, cues.reduced, pairing)?;
        let queries = rope.apply(model, "indexer.q", queries, self.size)?;
        let keys = self.keys(model, cues.x, pairing, EPSILON)?;
        let keys = rope.apply(model, "indexer.k", keys, self.size)?;
        self.choose(model, [queries, keys], Some(cues.x), 1, false)
    }

    /// Each block of positions has one key, a gated mean of theirs, and is chosen whole.
    pub fn by_gated_blocks(self, model: &mut Importer, cues: Cues) -> Result<ValueId> {
        let (keys, tail) = (model.keys, "attention.indexer.kpool_select_tail");
        let stride = keys.required_count("attention.indexer.kpool", MOST_STRIDE)?;
        if keys.get(tail)? == Some(false) {
            let what = format!("attention that skips the latest positions (`{}`)", keys.full_name(tail));
            return Err(ImportError::Unsupported(what));
        }
        let queries = self.queries(model, cues.reduced, None)?;
        let each =
            self.keys(model, cues.x, None, keys.cap("attention.layer_norm_epsilon")?.unwrap_or(EPSILON))?;
        let pooled = gated_pool(model, "indexer_compressor", [each, cues.x], [1, self.size], stride)?;
        self.choose(model, [queries, pooled], Some(cues.x), stride, true)
    }

    /// Qwen sparse attention (QSA): as [`Self::by_gated_blocks`], with a plain mean and heads of equal weight.
    pub fn by_mean_blocks(
        self,
        model: &mut Importer,
        x: ValueId,
        rope: Rope,
        stride: u32,
    ) -> Result<ValueId> {
        let pairing = self.pairing(&rope, RopeLayout::Halves)?;
        let projected = |model: &mut Importer, stem: &str, heads: u32| {
            let linear = model.linear(stem, heads * self.size, model.width)?;
            apply_linear(model, stem, linear.paired(pairing), x)
        };
        let positioned = |model: &mut Importer, stem: &str, rope: Rope, x: ValueId| {
            let gain = model.vector(&format!("{stem}.weight"), self.size)?.paired(pairing);
            let normalized = Norm::Rms.apply_with_gain(model, stem, x, self.size, gain)?;
            rope.apply(model, stem, normalized, self.size)
        };
        let queries = projected(model, "indexer.q_proj", self.heads)?;
        let queries = positioned(model, "indexer.q_norm", rope, queries)?;
        let each = projected(model, "indexer.k_proj", 1)?;
        let each = keep_latest(model, "indexer.latest_k", each, 1, stride)?;
        let pooled = model.op("indexer.pooled_k", Op::Pool { stride }, &[each])?;
        let pooled = positioned(model, "indexer.k_norm", at_block_starts(rope, stride), pooled)?;
        self.choose(model, [queries, pooled], None, stride, true)
    }

    pub fn queries(
        self,
        model: &mut Importer,
        (x, rank): (ValueId, u32),
        pairing: Option<Pairing>,
    ) -> Result<ValueId> {
        let linear = model.linear("indexer.attn_q_b", self.heads * self.size, rank)?;
        apply_linear(model, "indexer.q", linear.paired(pairing), x)
    }

    /// Caches the keys, and gives the chosen positions. The heads' weights follow from `cue`. The models also
    /// scale them and rotate both operands, neither of which changes a choice.
    pub fn choose(
        self,
        model: &mut Importer,
        [queries, keys]: [ValueId; 2],
        cue: Option<ValueId>,
        stride: u32,
        whole_blocks: bool,
    ) -> Result<ValueId> {
        if whole_blocks && !self.top_k.is_multiple_of(stride) {
            let fault = format!("an indexer cannot choose {} positions in blocks of {stride}", self.top_k);
            return Err(ImportError::Inconsistent(fault));
        }
        let write =
            Op::CacheWrite { heads: 1, format: CacheFormat::F16, window: None, stride, packed: false };
        let mut operands = vec![queries, model.op("indexer.cache_k", write, &[keys])?];
        operands
            .extend(cue.map(|cue| project(model, "indexer.proj", cue, model.width, self.heads)).transpose()?);
        let relevance = model.op("indexer.relevance", Op::Relevance, &operands)?;
        let count = if whole_blocks { self.top_k / stride } else { self.top_k };
        let count = count.min(context(model).div_ceil(stride));
        model.op("indexer.chosen", Op::TopK { count, whole_blocks }, &[relevance])
    }

    fn keys(
        self,
        model: &mut Importer,
        x: ValueId,
        pairing: Option<Pairing>,
        epsilon: f32,
    ) -> Result<ValueId> {
        let linear = model.linear("indexer.attn_k", self.size, model.width)?;
        let keys = apply_linear(model, "indexer.k", linear.paired(pairing), x)?;
        let unit = model.op(
            "indexer.k_norm.unit",
            Op::Norm { group: self.size, epsilon, centered: true },
            &[keys],
        )?;
        let gain = model.vector("indexer.k_norm.weight", self.size)?.paired(pairing);
        let bias = model.vector("indexer.k_norm.bias", self.size)?.paired(pairing);
        let gain = model.weight(gain);
        let scaled = model.mul("indexer.k_norm", unit, gain)?;
        add_bias(model, "indexer.k_norm", scaled, Some(bias))
    }

    fn pairing(self, rope: &Rope, layout: RopeLayout) -> Result<Option<Pairing>> {
        let rotated = 2 * rope.angles.pairs;
        if rotated > self.size {
            let fault = format!("rope turns {rotated} numbers of an indexer's head of {}", self.size);
            return Err(ImportError::Inconsistent(fault));
        }
        Ok(rope.pairing(layout, self.size))
    }
}

/// The positions of the current layer: those that `own` chooses, or else those of the latest layer that chose.
pub fn own_or_shared(
    model: &mut Importer,
    usually_chooses: bool,
    own: impl FnOnce(&mut Importer) -> Result<ValueId>,
) -> Result<ValueId> {
    let (keys, key) = (model.keys, "attention.indexer.types");
    if keys.layer >= model.layers || keys.entry_of_layer(key, 1)?.map_or(usually_chooses, |entry| entry == 1)
    {
        model.positions = Some(own(model)?);
    }
    ignore_indexer(model);
    let fault = || format!("layer {} shares an indexer, and none before it has one", keys.layer);
    model.positions.ok_or_else(|| ImportError::Inconsistent(fault()))
}

/// Files may hold the tensors of an indexer for a layer that uses none.
pub fn ignore_indexer(model: &mut Importer) {
    let stems = ["attn_k", "attn_q_b", "k_norm", "k_proj", "proj", "q_norm", "q_proj"]
        .map(|stem| format!("indexer.{stem}"));
    for stem in stems.iter().map(String::as_str).chain(["indexer_compressor_ape", "indexer_compressor_gate"])
    {
        ["weight", "bias", "scale"].iter().for_each(|suffix| model.ignore(&format!("{stem}.{suffix}")));
    }
}

/// The positions that one row of the current layer's compressed cache stands for. Zero if it has none.
pub fn compression(model: &Importer) -> Result<u32> {
    Ok(model.keys.entry_of_layer("attention.compress_ratios", MOST_STRIDE)?.unwrap_or(0))
}

/// Pools `values` by gates that follow from `x` and from the place in the block. A row has a part of `size`
/// for each of the blocks that it counts in.
pub(super) fn gated_pool(
    model: &mut Importer,
    stem: &str,
    [values, x]: [ValueId; 2],
    [parts, size]: [u32; 2],
    stride: u32,
) -> Result<ValueId> {
    let gates = project(model, &format!("{stem}_gate"), x, model.width, parts * size)?;
    let table = model.matrix(&format!("{stem}_ape.weight"), stride, parts * size)?;
    let table = model.weight(table);
    let biases = model.op(&format!("{stem}_ape"), Op::Embed(EmbedIndex::Cycle), &[table])?;
    let gates = model.add(&format!("{stem}_gate.placed"), gates, biases)?;
    let values = keep_latest(model, &format!("{stem}.latest_values"), values, parts, parts * stride)?;
    let gates = keep_latest(model, &format!("{stem}.latest_gates"), gates, parts, parts * stride)?;
    model.op(&format!("{stem}.pooled"), Op::Pool { stride }, &[values, gates])
}

pub(super) fn at_block_starts(rope: Rope, stride: u32) -> Rope {
    Rope { angles: Angles { stride, ..rope.angles }, ..rope }
}
