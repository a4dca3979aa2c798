//! Attention over one compressed row for each position, as DeepSeek introduced it.
//!
//! A head's keys and values are linear in the latent row. So its key matrix moves over to the
//! query, its value matrix moves behind the weighted sum, and the KV cache holds only the latent and
//! one small rotated key that all heads share.

use sinter_ir::{Angles, Unary, ValueId};

use super::indexer::Cues;
use super::primitives::{Norm, Weighing, apply_linear, attend, gate_heads, multiply, project, write_cache};
use super::rope::{Rope, RopeLayout, yarn_magnitude};
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Linear, Parameter, interleaved};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct LatentAttention {
    /// Without one, the small key does not turn either.
    pub layout: Option<RopeLayout>,
    /// The activation of a gate on each head's result.
    pub gate: Option<Unary>,
    /// YaRN's correction goes into the scale of the scores, and so reaches the part of a head that does not turn.
    pub yarn_in_scores: bool,
    /// Chooses the positions that a token attends to.
    pub indexer: Option<fn(&mut Importer, Cues) -> Result<ValueId>>,
}

pub fn latent_attention(model: &mut Importer, form: LatentAttention, x: ValueId) -> Result<ValueId> {
    let LatentAttention { layout, gate, yarn_in_scores, indexer } = form;
    let sizes = Sizes::read(model)?;
    let Sizes { heads, latent: latent_size, plain, rotated, value } = sizes;
    let (rope, scale) = rope_and_scale(model, sizes, yarn_in_scores)?;
    let (to_keys, to_values) = expansions(model, sizes)?;
    let pairing = layout.and_then(|layout| rope.pairing(layout, rotated));
    let turned = |model: &mut Importer, name: &str, linear: Linear, x| {
        let x = apply_linear(model, &format!("{name}.rope"), linear.paired(pairing), x)?;
        layout.map_or(Ok(x), |_| rope.apply(model, name, x, rotated))
    };

    let (stem, reduced) = query_input(model, x)?;
    let widen = model.linear(stem, heads * (plain + rotated), reduced.1)?;
    let [plain_rows, rope_rows] = interleaved([plain, rotated]);
    let plain_queries = apply_linear(model, "attn_q.plain", widen.part("plain", plain_rows), reduced.0)?;
    let latent_queries = multiply(model, "attn_q.latent", to_keys, plain_queries)?;

    let compress = model.linear("attn_kv_a_mqa", latent_size + rotated, model.width)?;
    let [latent_rows, key_rows] = interleaved([latent_size, rotated]);
    let latent = apply_linear(model, "attn_kv.latent", compress.part("latent", latent_rows), x)?;
    let latent = Norm::Rms.apply(model, "attn_kv_a_norm", latent, latent_size)?;
    // The latent serves as key and as value, so it gets the finer of their two formats.
    let (key_format, value_format) = (model.options.cache_k, model.options.cache_v);
    let latent =
        write_cache(model, "cache_latent", latent, (1, latent_size), key_format.max(value_format), None)?;

    let mut pairs = vec![latent_queries, latent];
    if rotated > 0 {
        pairs.push(turned(model, "attn_q", widen.part("rope", rope_rows), reduced.0)?);
        let rope_keys = turned(model, "attn_k", compress.part("rope", key_rows), x)?;
        pairs.push(write_cache(model, "cache_k", rope_keys, (1, rotated), key_format, None)?);
    }
    let positions = indexer.map(|indexer| indexer(model, Cues { x, reduced, rope })).transpose()?;
    let mixed = attend(model, &pairs, latent, Weighing { positions, ..Weighing::scaled(scale) })?;
    let values = multiply(model, "attn_v", to_values, mixed)?;
    let values = gate.map_or(Ok(values), |gate| gate_heads(model, gate, x, values, [heads, value]))?;
    project(model, "attn_output", values, heads * value, model.width)
}

/// A head's key is `plain` numbers that derive from the latent, then `rotated` shared ones.
#[derive(Clone, Copy)]
struct Sizes {
    heads: u32,
    latent: u32,
    plain: u32,
    rotated: u32,
    value: u32,
}

impl Sizes {
    fn read(model: &Importer) -> Result<Self> {
        let keys = model.keys;
        // Files with split matrices use the ordinary keys for the sizes of the KV cache.
        let head_size = |key: &str| match keys.count_or_zero(&format!("{key}_mla"), limits::HEAD_SIZE)? {
            0 => keys.required_count(key, limits::HEAD_SIZE),
            size => Ok(size),
        };
        let key = head_size("attention.key_length")?;
        let rotated = keys.count_or_zero("rope.dimension_count", limits::HEAD_SIZE)?;
        keys.required("rope.dimension_count", keys.value("rope.dimension_count"))?;
        if rotated >= key {
            let fault = format!("rope turns {rotated} of a key's {key} numbers, leaving none to the latent");
            return Err(ImportError::Inconsistent(fault));
        }
        Ok(Self {
            heads: keys.required_count("attention.head_count", limits::HEADS)?,
            latent: keys.required_count("attention.kv_lora_rank", limits::HEAD_SIZE)?,
            plain: key - rotated,
            rotated,
            value: head_size("attention.value_length")?,
        })
    }
}

/// The rope, and the scale of the scores.
fn rope_and_scale(model: &mut Importer, sizes: Sizes, yarn_in_scores: bool) -> Result<(Rope, f32)> {
    let key_size = sizes.plain + sizes.rotated;
    if sizes.rotated == 0 {
        let none = Rope { angles: Angles::plain(0, 1.0), divisors: None, yarn_factor: None };
        return Ok((none, (key_size as f32).sqrt().recip()));
    }
    let mut rope = Rope::read(model, key_size)?;
    let mut correction = 1.0;
    let log_multiplier = model.keys.number("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    if let Some(factor) = rope.yarn_factor.filter(|_| yarn_in_scores) {
        if log_multiplier != 0.0 {
            rope.angles.magnitude = model.keys.factor("rope.scaling.attn_factor")?;
        }
        correction = rope.angles.magnitude * yarn_magnitude(factor, log_multiplier);
    }
    Ok((rope, correction * correction / (key_size as f32).sqrt()))
}

/// The stem of the matrix that makes the queries, with its input and that one's width.
fn query_input(model: &mut Importer, x: ValueId) -> Result<(&'static str, (ValueId, u32))> {
    Ok(match model.keys.count_or_zero("attention.q_lora_rank", limits::WIDTH)? {
        0 => ("attn_q", (x, model.width)),
        rank => {
            let reduced = project(model, "attn_q_a", x, model.width, rank)?;
            ("attn_q_b", (Norm::Rms.apply(model, "attn_q_a_norm", reduced, rank)?, rank))
        }
    })
}

/// For each head, the matrix that takes its plain query into the latent space, and the one that
/// takes a latent to its value.
fn expansions(model: &mut Importer, sizes: Sizes) -> Result<(Parameter, Parameter)> {
    let Sizes { heads, latent, plain, value, .. } = sizes;
    // Some files hold both forms. The keys say which of them follows the standard.
    let is_split = match (model.has("attn_k_b.weight"), model.has("attn_kv_b.weight")) {
        (split, joined) if split != joined => split,
        _ => model.keys.count_or_zero("attention.key_length_mla", limits::HEAD_SIZE)? > 0,
    };
    if is_split {
        model.ignore("attn_kv_b.weight");
        let to_keys = model.matrices("attn_k_b.weight", heads, latent, plain)?;
        return Ok((to_keys, model.matrices("attn_v_b.weight", heads, value, latent)?));
    }
    let joined = model.matrix("attn_kv_b.weight", heads * (plain + value), latent)?;
    model.ignore("attn_k_b.weight");
    model.ignore("attn_v_b.weight");
    let [key_rows, value_rows] = interleaved([plain, value]);
    Ok((
        joined.part("k", key_rows).per_head(heads).transposed(),
        joined.part("v", value_rows).per_head(heads),
    ))
}
