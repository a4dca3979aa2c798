//! Attention in which a group of query heads shares a head of keys and of values.

use sinter_ir::{Op, Sight, Type, Unary, ValueId};

use super::primitives::{Norm, Weighing, apply_linear, attend, gate_heads, project, write_cache};
use super::rope::{Rope, RopeLayout, temper};
use crate::import::hyperparameters::limits;
use crate::import::parameter::{Linear, interleaved};
use crate::import::{ImportError, Importer, Result};

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub rope: Option<RopeLayout>,
    /// Normalizes each head of the queries and keys before the rope.
    pub head_norms: bool,
    /// Normalizes all their heads together instead.
    pub row_norms: bool,
    /// Normalizes each head of the values, with no gain. The keys' matrix may then stand in for theirs.
    pub value_norm: bool,
    /// Each head's query is followed by a gate for its result.
    pub gated: bool,
    /// The activation of gates that have a matrix of their own.
    pub gate: Option<Unary>,
    /// Queries grow with the logarithm of their position.
    pub tempered: bool,
    /// Of the scores, unless it is one over the root of the head size.
    pub scale: Option<f32>,
    pub cap: Option<f32>,
    pub window: Option<u32>,
    pub sight: Sight,
    /// Any biases of queries, keys and values count for nothing.
    pub drops_biases: bool,
    /// Those that an indexer chose.
    pub positions: Option<ValueId>,
    pub sliding_rope: SlidingRope,
}

/// How the rope of a layer with a window differs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlidingRope {
    Same,
    /// It may have a base of its own.
    OwnBase,
    Unstretched,
    /// As `Own`, and without the file's factor on the magnitude.
    Plain,
    /// It has its own keys, for its head size too. Its base defaults to this, or else to that of the others.
    Own {
        base: Option<f32>,
    },
}

/// A layer's keys and values, which later layers may read too.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    pub keys: ValueId,
    pub values: ValueId,
}

impl Attention {
    pub const fn new(rope: Option<RopeLayout>) -> Self {
        Self {
            rope,
            head_norms: false,
            value_norm: false,
            gated: false,
            scale: None,
            cap: None,
            window: None,
            sight: Sight::Causal,
            drops_biases: false,
            positions: None,
            row_norms: false,
            gate: None,
            tempered: false,
            sliding_rope: SlidingRope::Same,
        }
    }

    /// Each token sees its whole text, or half of the window on either side.
    pub fn in_both_directions(self) -> Self {
        let sight = if self.window.is_some() { Sight::Around } else { Sight::Span };
        Self { sight, window: self.window.map(|window| window / 2 + 1), ..self }
    }

    pub fn build(self, model: &mut Importer, x: ValueId) -> Result<ValueId> {
        self.build_sharing(model, x, &mut None)
    }

    /// Only writes the keys and values of `x`.
    pub fn write_caches(self, model: &mut Importer, x: ValueId) -> Result<Caches> {
        let layer = Layer::read(self, model)?;
        let (_, to_caches) = layer.projections(model, true)?;
        layer.write_caches(model, to_caches.expect("they were asked for"), x)
    }

    /// Reads `caches` if they are given. Otherwise it makes its own, and leaves them there.
    pub fn build_sharing(
        mut self,
        model: &mut Importer,
        x: ValueId,
        caches: &mut Option<Caches>,
    ) -> Result<ValueId> {
        // A decoder may have been trained further to embed with attention in both directions.
        if model.pooling.is_some()
            && self.sight.is_causal()
            && model.keys.get("attention.causal")? == Some(false)
        {
            self = self.in_both_directions();
        }
        if model.images.is_some_and(|images| images.sees_ahead[usize::from(self.window.is_none())]) {
            self.sight = Sight::Image;
        }
        let layer = Layer::read(self, model)?;
        let Layer { heads, key_size, value_size, .. } = layer;
        let (mut to_queries, to_caches) = layer.projections(model, caches.is_none())?;
        let mut to_gates = None;
        if self.gated {
            let [query_rows, gate_rows] = interleaved([key_size; 2]);
            to_gates = Some(to_queries.part("gate", gate_rows));
            to_queries = to_queries.part("query", query_rows);
        }
        let mut queries = layer.positioned(model, "attn_q", heads, to_queries, x)?;
        if self.tempered {
            queries = temper(model, queries)?;
        }
        if let Some(matrices) = to_caches {
            *caches = Some(layer.write_caches(model, matrices, x)?);
            model.taps.caches[usize::from(self.window.is_some())] = *caches;
        }
        let Caches { keys, values } = caches.expect("the layer has made caches unless it was given some");
        if let Type::Cache(shared) = model.ty(keys)
            && shared.head_size != padded(key_size)
        {
            let fault = format!("queries of {key_size} numbers meet shared keys of {}", shared.head_size);
            return Err(ImportError::Inconsistent(fault));
        }

        let sinks = model.optional_vector("attn_sinks.weight", heads)?.map(|sinks| model.weight(sinks));
        let scale = self.scale.unwrap_or(1.0 / (key_size as f32).sqrt());
        let mut mixed = attend(
            model,
            &[queries, keys],
            values,
            Weighing {
                scale,
                cap: self.cap,
                sinks,
                sight: self.sight,
                positions: self.positions,
                recent: None,
            },
        )?;
        mixed = resized(model, "attn.unpadded", mixed, padded(value_size), value_size)?;
        if let Some(to_gates) = to_gates {
            let gates = layer.project(model, "attn_gate", to_gates, x)?;
            let gates = model.unary("attn_gate.sigmoid", Unary::Sigmoid, gates)?;
            mixed = model.mul("attn_gated", mixed, gates)?;
        }
        if let Some(gate) = self.gate {
            mixed = gate_heads(model, gate, x, mixed, [heads, value_size])?;
        }
        project(model, "attn_output", mixed, heads * value_size, model.width)
    }
}

/// In a hybrid, the layers without key heads are recurrent. No MTP block is.
pub fn has_attention(model: &Importer) -> Result<bool> {
    let keys = model.keys;
    Ok(keys.layer >= model.layers || keys.get::<u32>("attention.head_count_kv")? != Some(0))
}

/// The window of the current layer. Unless the file says otherwise, every `period`th layer has none.
pub fn sliding_window(model: &Importer, period: u32) -> Result<Option<u32>> {
    window_unless(model, period, model.keys.layer + 1)
}

/// The same where the first layer has none.
pub fn sliding_window_after_full(model: &Importer, period: u32) -> Result<Option<u32>> {
    window_unless(model, period, model.keys.layer)
}

/// There is none where the period divides `count`, nor in an MTP block.
fn window_unless(model: &Importer, period: u32, count: u32) -> Result<Option<u32>> {
    let (keys, pattern) = (model.keys, "attention.sliding_window_pattern");
    let slides = match keys.switch_of_layer(pattern)? {
        Some(slides) => slides,
        None => {
            keys.layer < model.layers && count.checked_rem(keys.get(pattern)?.unwrap_or(period)) != Some(0)
        }
    };
    let window = keys.count_or_zero("attention.sliding_window", limits::CONTEXT)?;
    Ok((slides && window > 0).then_some(window))
}

/// Kernels take heads in vectors of 16 numbers. Others get zeros, up to whole blocks of a quantized cache.
fn padded(head_size: u32) -> u32 {
    if head_size.is_multiple_of(16) { head_size } else { head_size.next_multiple_of(32) }
}

fn resized(model: &mut Importer, name: &str, x: ValueId, from: u32, to: u32) -> Result<ValueId> {
    if from == to { Ok(x) } else { model.op(name, Op::Resize { from, to }, &[x]) }
}

/// One layer's sizes and rope.
#[derive(Clone, Copy)]
struct Layer {
    form: Attention,
    heads: u32,
    key_heads: u32,
    key_size: u32,
    value_size: u32,
    rope: Option<Rope>,
}

impl Layer {
    fn read(form: Attention, model: &mut Importer) -> Result<Self> {
        let keys = model.keys;
        let heads = keys.required_count("attention.head_count", limits::HEADS)?;
        let key_heads = keys.count("attention.head_count_kv", limits::HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(key_heads) {
            let fault = format!("{heads} query heads cannot share {key_heads} key heads evenly");
            return Err(ImportError::Inconsistent(fault));
        }
        // Where layers differ in their number of heads, the size of a head is still the first layer's.
        let first = keys.of_layer(0).count_or_zero("attention.head_count", limits::HEADS)?;
        let usual = model.width.checked_div(first).unwrap_or(model.width / heads);
        let sliding = if form.window.is_some() { form.sliding_rope } else { SlidingRope::Same };
        let is_local = matches!(sliding, SlidingRope::Own { .. } | SlidingRope::Plain);
        let head_size = |key: &str| {
            let local = keys.count(&format!("{key}_swa"), limits::HEAD_SIZE)?.filter(|_| is_local);
            let fallback = Some(usual).filter(|size| (1..=limits::HEAD_SIZE).contains(size));
            keys.required(key, local.or(keys.count(key, limits::HEAD_SIZE)?).or(fallback))
        };
        let (key_size, value_size) =
            (head_size("attention.key_length")?, head_size("attention.value_length")?);
        let mut rope = match sliding {
            _ if form.rope.is_none() => None,
            SlidingRope::Same => Some(Rope::read(model, key_size)?),
            SlidingRope::Unstretched => Some(Rope::read(model, key_size)?.unstretched()),
            SlidingRope::OwnBase => {
                Some(Rope::read_with_base(model, key_size, keys.number("rope.freq_base_swa")?)?)
            }
            SlidingRope::Plain => Some(Rope::read_local(model, key_size, None)?.unstretched()),
            SlidingRope::Own { base } => Some(Rope::read_local(model, key_size, base)?),
        };
        rope.iter_mut().for_each(|rope| rope.angles.settled = form.sight == Sight::Settled);
        Ok(Self { form, heads, key_heads, key_size, value_size, rope })
    }

    /// The weights that make queries and, if wanted, keys and values, whether the file joins them or not.
    fn projections(self, model: &mut Importer, has_caches: bool) -> Result<(Linear, Option<[Linear; 2]>)> {
        let queries = self.heads * self.key_size * (1 + u32::from(self.form.gated));
        let (keys, values, columns) =
            (self.key_heads * self.key_size, self.key_heads * self.value_size, model.width);
        // Gated queries are cut again, and a weight has only one slice.
        if model.has("attn_qkv.weight") && !self.form.gated {
            let joined = model.linear("attn_qkv", queries + keys + values, columns)?;
            let [queries, keys, values] = interleaved([queries, keys, values]);
            return Ok((
                joined.part("q", queries),
                has_caches.then(|| [joined.part("k", keys), joined.part("v", values)]),
            ));
        }
        let to_queries = model.linear("attn_q", queries, columns)?;
        if !has_caches {
            ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"]
                .iter()
                .for_each(|name| model.ignore(name));
            return Ok((to_queries, None));
        }
        let value_stem =
            if self.form.value_norm && !model.has("attn_v.weight") { "attn_k" } else { "attn_v" };
        Ok((
            to_queries,
            Some([model.linear("attn_k", keys, columns)?, model.linear(value_stem, values, columns)?]),
        ))
    }

    fn project(self, model: &mut Importer, name: &str, linear: Linear, x: ValueId) -> Result<ValueId> {
        apply_linear(
            model,
            name,
            Linear { bias: linear.bias.filter(|_| !self.form.drops_biases), ..linear },
            x,
        )
    }

    /// What happens to queries and keys alike before their dot product.
    fn positioned(
        self,
        model: &mut Importer,
        stem: &str,
        heads: u32,
        linear: Linear,
        x: ValueId,
    ) -> Result<ValueId> {
        let head_size = self.key_size;
        let pairing =
            self.rope.zip(self.form.rope).and_then(|(rope, layout)| rope.pairing(layout, head_size));
        let mut x = self.project(model, stem, linear.paired(pairing), x)?;
        if self.form.head_norms || self.form.row_norms {
            let group = if self.form.row_norms { heads * head_size } else { head_size };
            let gain = model.vector(&format!("{stem}_norm.weight"), group)?.paired(pairing);
            x = Norm::Rms.apply_with_gain(model, &format!("{stem}_norm"), x, group, gain)?;
        }
        let x = resized(model, &format!("{stem}.padded"), x, head_size, padded(head_size))?;
        self.rope.map_or(Ok(x), |rope| rope.apply(model, stem, x, padded(head_size)))
    }

    fn write_caches(
        self,
        model: &mut Importer,
        [to_keys, to_values]: [Linear; 2],
        x: ValueId,
    ) -> Result<Caches> {
        let Self { key_heads, key_size, value_size, .. } = self;
        let keys = self.positioned(model, "attn_k", key_heads, to_keys, x)?;
        let mut values = self.project(model, "attn_v", to_values, x)?;
        if self.form.value_norm {
            values = Norm::Rms.apply_without_gain(model, "attn_v_norm", values, value_size)?;
        }
        let values = resized(model, "attn_v.padded", values, value_size, padded(value_size))?;
        let (options, window) = (model.options, self.form.window);
        let (key_size, value_size) = (padded(key_size), padded(value_size));
        Ok(Caches {
            keys: write_cache(model, "cache_k", keys, (key_heads, key_size), options.cache_k, window)?,
            values: write_cache(model, "cache_v", values, (key_heads, value_size), options.cache_v, window)?,
        })
    }
}
