//! Attention in which a group of query heads shares a head of keys and of values.

use sinter_ir::{Pairing, ValueId};

use super::primitives::{Norm, apply_linear, attend, project, write_cache};
use super::rope::{Rope, RopeLayout};
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Linear, interleaved};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub rope: Option<RopeLayout>,
    /// Normalizes each head of the queries and keys before the rope.
    pub head_norms: bool,
}

impl Attention {
    pub fn build(self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        let Sizes { heads, key_heads, key_size, value_size } = Sizes::read(model)?;
        let rope = self.rope.map(|_| Rope::read(model, key_size)).transpose()?;
        let pairing = rope.zip(self.rope).and_then(|(rope, layout)| rope.pairing(layout, key_size));

        let widths = [heads * key_size, key_heads * key_size, key_heads * value_size];
        let [to_queries, to_keys, to_values] = projections(model, widths)?;
        let queries = apply_linear(model, "attn_q", to_queries.paired(pairing), x)?;
        let keys = apply_linear(model, "attn_k", to_keys.paired(pairing), x)?;
        let values = apply_linear(model, "attn_v", to_values, x)?;
        let queries = self.position(model, "attn_q", queries, key_size, rope, pairing)?;
        let keys = self.position(model, "attn_k", keys, key_size, rope, pairing)?;

        let keys = write_cache(model, "cache_k", keys, (key_heads, key_size), model.options.cache_k)?;
        let values = write_cache(model, "cache_v", values, (key_heads, value_size), model.options.cache_v)?;
        let mixed = attend(model, &[queries, keys], values, 1.0 / (key_size as f32).sqrt())?;
        project(model, "attn_output", mixed, heads * value_size, model.width)
    }

    /// What happens to queries and keys alike between their projection and their product.
    fn position(
        self,
        model: &mut Importer,
        stem: &str,
        mut x: ValueId,
        head_size: u32,
        rope: Option<Rope>,
        pairing: Option<Pairing>,
    ) -> Result<ValueId> {
        if self.head_norms {
            let gain = model.vector(&format!("{stem}_norm.weight"), head_size)?.paired(pairing);
            x = Norm::Rms.apply_with_gain(model, &format!("{stem}_norm"), x, head_size, gain)?;
        }
        rope.map_or(Ok(x), |rope| rope.apply(model, stem, x, head_size))
    }
}

struct Sizes {
    heads: u32,
    key_heads: u32,
    key_size: u32,
    value_size: u32,
}

impl Sizes {
    fn read(model: &Importer) -> Result<Self> {
        let keys = model.keys;
        let heads = keys.required_count("attention.head_count", limits::HEADS)?;
        let key_heads = keys.count("attention.head_count_kv", limits::HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(key_heads) {
            let fault = format!("{heads} query heads cannot share {key_heads} key heads evenly");
            return Err(ImportError::Inconsistent(fault));
        }
        // Where layers differ in their number of heads, the size of a head is still the first layer's.
        let usual = model.width / keys.of_layer(0).required_count("attention.head_count", limits::HEADS)?;
        let head_size = |key: &str| {
            let fallback = Some(usual).filter(|size| (1..=limits::HEAD_SIZE).contains(size));
            keys.required(key, keys.count(key, limits::HEAD_SIZE)?.or(fallback))
        };
        let (key_size, value_size) =
            (head_size("attention.key_length")?, head_size("attention.value_length")?);
        Ok(Self { heads, key_heads, key_size, value_size })
    }
}

/// The weights that make queries, keys and values, whether the file joins them or not.
fn projections(model: &mut Importer, widths: [u32; 3]) -> Result<[Linear; 3]> {
    let ([queries, keys, values], columns) = (widths, model.width);
    if !model.has("attn_qkv.weight") {
        return Ok([
            model.linear("attn_q", queries, columns)?,
            model.linear("attn_k", keys, columns)?,
            model.linear("attn_v", values, columns)?,
        ]);
    }
    let joined = model.linear("attn_qkv", queries + keys + values, columns)?;
    let [queries, keys, values] = interleaved(widths);
    Ok([joined.part("q", queries), joined.part("k", keys), joined.part("v", values)])
}
