//! The attention of DeepSeek V4. All heads share one row for each position, which is both key and value.
//!
//! A token sees a window of the latest rows, and in most layers a compressed cache too. With blocks of four
//! positions an indexer chooses among those rows (CSA), and with longer blocks it sees them all (HCA).

use sinter_ir::{Angles, ValueId, WeightShape};

use super::indexer::{Indexer, at_block_starts, compression, gated_pool};
use super::primitives::{
    Norm, Weighing, apply_scale, attend, multiply, project, write_cache, write_compressed,
};
use super::rope::Rope;
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

/// Blocks of this many positions are indexed, and each row also pools the block before its own.
const INDEXED_STRIDE: u32 = 4;

pub fn compressed_attention(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let (keys, width, stride) = (model.keys, model.width, compression(model)?);
    let heads = keys.required_count("attention.head_count", limits::HEADS)?;
    let size = keys.required_count("attention.key_length", limits::HEAD_SIZE)?;
    let rank = keys.required_count("attention.q_lora_rank", limits::WIDTH)?;
    let window = keys.required_count("attention.sliding_window", limits::CONTEXT)?;
    // A row serves as key and as value, so it gets the finer of their two formats.
    let format = model.options.cache_k.max(model.options.cache_v);
    let rope = rope_at_end(model, size, stride)?;

    let reduced = project(model, "attn_q_a", x, width, rank)?;
    let reduced = Norm::Rms.apply(model, "attn_q_a_norm", reduced, rank)?;
    let queries = project(model, "attn_q_b", reduced, rank, heads * size)?;
    let queries = Norm::Rms.apply_without_gain(model, "attn_q.unit", queries, size)?;
    let queries = rope.apply(model, "attn_q", queries, size)?;
    let rows = project(model, "attn_kv", x, width, size)?;
    let rows = Norm::Rms.apply(model, "attn_kv_a_norm", rows, size)?;
    let rows = rope.apply(model, "attn_kv", rows, size)?;
    let recent = write_cache(model, "cache_kv", rows, (1, size), format, Some(window))?;

    let sinks = model.vector("attn_sinks.weight", heads)?;
    let mut weighing =
        Weighing { sinks: Some(model.weight(sinks)), ..Weighing::scaled((size as f32).sqrt().recip()) };
    let mut main = recent;
    if stride > 0 {
        let pooled = compress(model, "attn_compressor", x, size, stride)?;
        main = write_compressed(model, "cache_compressed", pooled, size, format, stride)?;
        weighing.recent = Some(recent);
        weighing.positions =
            (stride == INDEXED_STRIDE).then(|| choose(model, x, (reduced, rank))).transpose()?;
    }
    let mixed = attend(model, &[queries, main], main, weighing)?;
    // The values have turned too, so the result turns back by the token's own position.
    let backward = Rope { angles: Angles { backward: true, ..rope.angles }, ..rope };
    let mixed = backward.apply(model, "attention", mixed, size)?;
    project_in_groups(model, mixed, heads, size)
}

fn choose(model: &mut Importer, x: ValueId, reduced: (ValueId, u32)) -> Result<ValueId> {
    let indexer = Indexer::read(model)?;
    let queries = indexer.queries(model, reduced, None)?;
    let queries =
        rope_at_end(model, indexer.size, INDEXED_STRIDE)?.apply(model, "indexer.q", queries, indexer.size)?;
    let keys = compress(model, "indexer_compressor", x, indexer.size, INDEXED_STRIDE)?;
    indexer.choose(model, [queries, keys], Some(x), INDEXED_STRIDE, false)
}

/// The row that stands for each block of positions.
fn compress(model: &mut Importer, stem: &str, x: ValueId, size: u32, stride: u32) -> Result<ValueId> {
    let parts = 1 + u32::from(stride == INDEXED_STRIDE);
    let values = project(model, &format!("{stem}_kv"), x, model.width, parts * size)?;
    let pooled = gated_pool(model, stem, [values, x], [parts, size], stride)?;
    let normalized = Norm::Rms.apply(model, &format!("{stem}_norm"), pooled, size)?;
    at_block_starts(rope_at_end(model, size, stride)?, stride).apply(model, stem, normalized, size)
}

/// A rope over the last numbers of a head. Only layers with compression stretch it, and none magnifies it.
fn rope_at_end(model: &mut Importer, size: u32, stride: u32) -> Result<Rope> {
    let (keys, key) = (model.keys, "attention.compress_rope_freq_base");
    let base = keys.required(key, keys.number(key)?)?;
    let rope = match stride {
        0 => Rope::read(model, size)?.unstretched(),
        _ => Rope::read_with_base(model, size, Some(base))?,
    };
    let angles =
        Angles { pairs: size / 2, unturned: size / 2 - rope.angles.pairs, magnitude: 1.0, ..rope.angles };
    Ok(Rope { angles, divisors: None, ..rope })
}

/// Each group of heads has a narrow matrix of its own, before the one that all share.
fn project_in_groups(model: &mut Importer, mixed: ValueId, heads: u32, size: u32) -> Result<ValueId> {
    let (keys, name) = (model.keys, "attn_output_a.weight");
    let count = keys.required_count("attention.output_group_count", heads)?;
    let rows = keys.required_count("attention.output_lora_rank", limits::WIDTH)?;
    if !heads.is_multiple_of(count) {
        return Err(ImportError::Inconsistent(format!("{heads} heads cannot form {count} equal groups")));
    }
    let columns = heads / count * size;
    let mut matrices = match model.rows_of(name)? == u64::from(rows) {
        true => model.matrices(name, count, rows, columns)?,
        false => model.matrix(name, count * rows, columns)?,
    };
    matrices.weight.shape = WeightShape::Matrices { count, rows, columns };
    let narrow = multiply(model, "attn_output_a", matrices, mixed)?;
    let scale = model.matrix_scale("attn_output_a")?;
    let narrow = apply_scale(model, "attn_output_a", narrow, scale)?;
    project(model, "attn_output_b", narrow, count * rows, model.width)
}
