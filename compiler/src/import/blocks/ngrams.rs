//! Hashed n-gram embeddings: the latest few tokens pick rows of a very large table, which each residual stream
//! takes in as far as they agree with it.

use sinter_ir::{Blend, EmbedIndex, NgramHash, Op, Unary, ValueId};

use super::convolution::Taps;
use super::primitives::{apply_scale, keep_latest, project};
use super::streams::Streams;
use crate::import::hyperparameters::limits;
use crate::import::{ImportError, Importer, Result};

const TABLE: &str = "per_layer_token_embd";
const LONGEST_NGRAM: u32 = 8;
const MOST_ROWS: u32 = i32::MAX as u32;

/// Gives the streams as they are, unless the keys list the current layer.
pub fn add_ngrams(model: &mut Importer, form: Streams, streams: ValueId) -> Result<ValueId> {
    let (keys, width) = (model.keys, model.width);
    if !keys.list::<u32>("ple.layers")?.contains(&keys.layer) {
        return Ok(streams);
    }
    let length = keys.required_count("ple.ngram_size", LONGEST_NGRAM)?;
    let (rows, columns) = look_up(model, length)?;
    let key = project(model, "ple_key", rows, columns, form.count * width)?;
    let value = project(model, "ple_value", rows, columns, width)?;

    let key = form.normalize(model, "ple_norm_key", key)?;
    let query = form.normalize(model, "ple_norm_query", streams)?;
    let products = model.mul("ple.products", key, query)?;
    let mut gates = model.op("ple.dots", Op::Sum { group: width }, &[products])?;
    let steps =
        [Unary::Scale((width as f32).sqrt().recip()), Unary::SignedRoot { least: 1e-6 }, Unary::Sigmoid];
    for (name, unary) in ["ple.scores", "ple.roots", "ple.gates"].into_iter().zip(steps) {
        gates = model.unary(name, unary, gates)?;
    }
    let gated = model.op(
        "ple.gated",
        Op::Blend(Blend { inputs: 1, outputs: form.count, first: 0 }),
        &[value, gates],
    )?;

    let normalized = form.normalize(model, "ple_norm_conv", gated)?;
    let taps = Taps::read(model, "ple.conv_kernel", "ple_conv1d.weight", &[form.count * width])?;
    let mixed = taps.apply_dilated(model, "ple_conv1d", form.count * width, length, normalized)?;
    let mixed = model.unary("ple_conv1d.silu", Unary::Silu, mixed)?;
    let update = model.add("ple.update", gated, mixed)?;
    model.add("ple.streams", update, streams)
}

/// Every head's row side by side, and their width.
fn look_up(model: &mut Importer, length: u32) -> Result<(ValueId, u32)> {
    let hash = read_hash(model, length)?;
    let columns = model.keys.required_count("embedding_length_per_layer_input", limits::HEAD_SIZE)?;
    let width = hash.counts.len() as u32 * columns;
    let needed = hash
        .firsts
        .iter()
        .zip(&hash.counts)
        .map(|(&first, &count)| u64::from(first) + u64::from(count))
        .max();
    let (table, scale) = model.within(None, |model| {
        let name = format!("{TABLE}.weight");
        let rows = model.rows_of(&name)?;
        if Some(rows) < needed || rows > MOST_ROWS.into() {
            return Err(ImportError::Inconsistent(format!(
                "the n-gram heads do not fit the {rows} rows of `{name}`"
            )));
        }
        Ok((model.matrix(&name, rows as u32, columns)?, model.matrix_scale(TABLE)?))
    })?;

    let own = model.op("ple.tokens", Op::TokenDigits, &[])?;
    let latest = keep_latest(model, "ple.latest_tokens", own, 1, length)?;
    let earlier =
        (1..length).map(|lag| model.op(&format!("ple.tokens{lag}"), Op::CacheRead { lag }, &[latest]));
    let earlier: Vec<ValueId> = earlier.collect::<Result<_>>()?;
    let operands = [model.weight(table), model.op("ple.hashes", Op::HashNgrams(hash), &earlier)?];
    let rows = model.op("ple.rows", Op::Embed(EmbedIndex::Given), &operands)?;
    Ok((apply_scale(model, "ple.rows", rows, scale)?, width))
}

fn read_hash(model: &Importer, length: u32) -> Result<NgramHash> {
    let keys = model.keys;
    let heads = (length - 1) * keys.required_count("ple.heads_per_ngram", limits::HEADS / LONGEST_NGRAM)?;
    let mut hash = NgramHash {
        multipliers: keys.list("ple.layer_multipliers")?,
        firsts: keys.list("ple.head_offsets")?,
        counts: keys.list("ple.head_vocab_sizes")?,
        end_token: keys.required("ple.eos_token_id", keys.get("ple.eos_token_id")?)?,
    };
    if heads == 0
        || hash.multipliers.len() < length as usize
        || hash.firsts.len().min(hash.counts.len()) < heads as usize
    {
        return Err(ImportError::Inconsistent(format!(
            "n-grams of {length} tokens in {heads} heads lack a hash"
        )));
    }
    hash.multipliers.truncate(length as usize);
    hash.firsts.truncate(heads as usize);
    hash.counts.truncate(heads as usize);
    Ok(hash)
}
