//! DFlash: a drafter that fills in a whole block of mask tokens at once.
//!
//! Its keys and values for the sequence so far come from the inputs of some of the target's layers. The tokens
//! of a block see those and each other. DFlash 2 adds short convolutions within the block, and a *selector*
//! that scores each candidate against the token chosen before it.

use sinter_gguf::Metadata;
use sinter_ir::{EmbedIndex, Op, RowSlice, Sight, ValueId};
use sinter_plan::{DRAFT_LOGITS, DRAFT_SELECTOR, DrafterKind};

use super::taps::{keep_rows, project_joined};
use super::{Part, Wiring, check_width, unsuited};
use crate::import::blocks::{
    Attention, Decoder, Gate, Norm, RopeLayout, Scales, hidden_width, multiply, project, scale_layer_output,
    scaled, sliding_window,
};
use crate::import::hyperparameters::limits;
use crate::import::parameter::Parameter;
use crate::import::{ImportError, Imported, Importer, Result};

pub const ARCHITECTURE: &str = "dflash";
pub const SELECTOR_GATE: &str = "selector_hidden.weight";

const USUAL_BLOCK: u32 = 16;
const MOST_TAPS: u32 = 16;

pub fn build(model: &mut Importer, target: &Imported, metadata: &Metadata) -> Result<Wiring> {
    refuse_other_variants(model)?;
    let (keys, width, taps) = (model.keys, model.width, &target.taps);
    check_width(model, target, width)?;
    let mask: u32 = metadata.require("tokenizer.ggml.mask_token_id")?;
    if mask >= model.vocabulary {
        return unsuited(format!("its mask is token {mask}, and the target has only {}", model.vocabulary));
    }
    let features = features(model, target)?;

    let mut stream = taps.embed(model, &["token_embd.weight"])?;
    stream = scaled(model, "token_embd.scaled", keys.cap("embedding_scale")?, stream)?;
    let mut aliases = Vec::new();
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| add_layer(model, features, stream, &mut aliases))?;
    }
    let x = Norm::Rms.apply(model, "output_norm", stream, width)?;
    let output = taps.logits(model, &["output.weight"], x)?;
    let mut parts = vec![Part { entry_point: DRAFT_LOGITS, output, kept: Vec::new(), given: Vec::new() }];
    let selector_top_k = model.has(SELECTOR_GATE).then(|| add_selector(model, x, &mut parts)).transpose()?;
    model.refuse_unused(|_| true)?;

    let block = keys.count("block_size", limits::CONTEXT)?.unwrap_or(USUAL_BLOCK);
    let fed = aliases.iter().map(|&(_, fed)| fed).collect();
    let kind = DrafterKind::Block { mask, selector_top_k };
    Ok(Wiring { kind, most_drafts: Some(block - 1), fed, parts, aliases })
}

fn refuse_other_variants(model: &Importer) -> Result<()> {
    let has_key = |key| Ok::<_, ImportError>(model.keys.count_or_zero(key, limits::WIDTH)? > 0);
    let variant = if model.has("markov_w1.weight") {
        "a DSpark drafter"
    } else if model.has("d2t") {
        "a drafter with a reduced vocabulary (`d2t`)"
    } else if has_key("hyper_connection.count")? || has_key("attention.kv_lora_rank")? {
        "a DFlash drafter with latent attention"
    } else {
        return Ok(());
    };
    Err(ImportError::Unsupported(variant.into()))
}

/// What the drafter knows of each position of the sequence.
fn features(model: &mut Importer, target: &Imported) -> Result<ValueId> {
    let (streams, mut inputs) = (&target.taps.streams, Vec::new());
    for layer in model.keys.indexes("target_layers", limits::LAYERS)? {
        let Some(&stream) = streams.get(layer as usize) else {
            return unsuited(format!(
                "it reads layer {layer}, and the target has {} layers",
                streams.len() - 1
            ));
        };
        inputs.push(target.taps.single(model, stream)?);
    }
    if inputs.len() > streams.len() {
        return unsuited(format!(
            "it reads {} layers, and the target has {}",
            inputs.len(),
            streams.len() - 1
        ));
    }
    let joined = project_joined(model, "fc", &inputs, model.width)?;
    Norm::Rms.apply(model, "enc.output_norm", joined, model.width)
}

fn add_layer(
    model: &mut Importer,
    features: ValueId,
    stream: ValueId,
    aliases: &mut Vec<(ValueId, ValueId)>,
) -> Result<ValueId> {
    let attention = attention(model)?;
    let fed = attention.write_caches(model, features)?;
    let stream = add_block(model, "attn", "post_attention_norm", stream, |model, x| {
        let mut caches = None;
        let mixed = attention.build_sharing(model, x, &mut caches)?;
        aliases.extend(caches.into_iter().flat_map(|own| [(own.keys, fed.keys), (own.values, fed.values)]));
        scaled(model, "attn_output.scaled", model.keys.cap("attention.value_scale")?, mixed)
    })?;
    let stream = add_block(model, "ffn", "post_ffw_norm", stream, |model, x| {
        gate(model)?.block(model, "", x, hidden_width(model)?)
    })?;
    scale_layer_output(model, stream)
}

fn attention(model: &Importer) -> Result<Attention> {
    let (keys, pattern) = (model.keys, "attention.rope_pattern");
    let turns =
        keys.switch_of_layer(pattern)?.map_or_else(|| keys.get(pattern).map(|on| on != Some(0)), Ok)?;
    Ok(Attention {
        head_norms: true,
        value_norm: !model.has("attn_v.weight"),
        scale: keys.cap("attention.scale")?,
        window: sliding_window(model, 1)?,
        sight: if keys.get("attention.causal")? == Some(true) { Sight::Causal } else { Sight::Span },
        ..Attention::new(turns.then_some(RopeLayout::Halves))
    })
}

fn gate(model: &Importer) -> Result<Gate> {
    match model.keys.get("hidden_activation")?.unwrap_or("silu") {
        "silu" => Ok(Gate::Silu),
        "gelu" | "gelu_pytorch_tanh" => Ok(Gate::Gelu),
        "swigluoai" => Ok(Gate::Clamped { slope: 1.702, limit: 7.0 }),
        other => Err(ImportError::Unsupported(format!("the activation {other:?}"))),
    }
}

/// Adds attention or a feed-forward block to the stream, between any convolutions.
fn add_block(
    model: &mut Importer,
    stem: &str,
    post_norm: &str,
    stream: ValueId,
    block: impl FnOnce(&mut Importer, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = Norm::Rms.apply(model, &format!("{stem}_norm"), stream, model.width)?;
    let convolutions = Convolutions::read(model, stem, x)?;
    let convolve = |model: &mut Importer, side, x| {
        convolutions.as_ref().map_or(Ok(x), |each| each.apply(model, side, x))
    };
    let x = convolve(model, 0, x)?;
    let update = block(model, x)?;
    let mut update = convolve(model, 1, update)?;
    if model.has(&format!("{post_norm}.weight")) {
        update = Norm::Rms.apply(model, post_norm, update, model.width)?;
    }
    model.add(&format!("{stem}_residual"), update, stream)
}

/// One before a block and one after it. A tap is a trained vector plus, for each group of columns, a number
/// that follows from the token.
struct Convolutions {
    name: String,
    trained: Parameter,
    dynamic: ValueId,
    taps: u32,
    group: u32,
}

impl Convolutions {
    fn read(model: &mut Importer, stem: &str, x: ValueId) -> Result<Option<Self>> {
        let (name, width) = (format!("{stem}_conv"), model.width);
        if !model.has(&format!("{name}_proj.weight")) {
            return Ok(None);
        }
        let taps = model.keys.required_count("conv_kernel_size", MOST_TAPS)?;
        let group = model.keys.required_count("conv_group_size", width)?;
        let trained = model.flattened_array(&format!("{name}_base"), &[width, taps, 2])?;
        let dynamic = project(model, &format!("{name}_proj"), x, width, 2 * taps * (width / group))?;
        Ok(Some(Self { name, trained, dynamic, taps, group }))
    }

    fn apply(&self, model: &mut Importer, side: u32, x: ValueId) -> Result<ValueId> {
        let (width, groups, mut sum) = (model.width, model.width / self.group, x);
        for lag in 0..self.taps {
            let (index, name) = (side * self.taps + lag, format!("{}.{side}.{lag}", self.name));
            let slice = RowSlice { period: 2 * self.taps * width, offset: index * width, count: width };
            let trained = model.weight(self.trained.part(&index.to_string(), slice));
            let spread = Op::Spread { first: index * groups, count: groups, times: self.group };
            let dynamic = model.op(&format!("{name}.dynamic"), spread, &[self.dynamic])?;
            let tap = model.add(&format!("{name}.tap"), dynamic, trained)?;
            if lag == 0 {
                sum = model.mul(&name, tap, x)?;
                continue;
            }
            let earlier = model.op(&format!("{name}.earlier"), Op::Earlier { lag }, &[x])?;
            let term = model.mul(&format!("{name}.term"), tap, earlier)?;
            sum = model.add(&name, term, sum)?;
        }
        Ok(sum)
    }
}

/// Has the block leave a gate at each position, and adds the entry point that reads it. Returns the number
/// of candidates.
fn add_selector(model: &mut Importer, x: ValueId, parts: &mut Vec<Part>) -> Result<u32> {
    let (keys, vocabulary) = (model.keys, model.vocabulary);
    // Its scores are added to the logits, so their scale matters.
    let scales = Scales { logits: keys.cap("logit_scale")?, ..Scales::NONE };
    let decoder = Decoder { scales, logit_cap: keys.cap("final_logit_softcapping")?, ..Decoder::RMS };
    parts[0].output = decoder.shaped(model, parts[0].output)?;

    let rank = keys.required_count("selector_rank", limits::WIDTH)?;
    let gates = project(model, "selector_hidden", x, model.width, rank)?;
    let gates = keep_rows(model, "selector_gates", gates)?;
    parts[0].kept.push(gates);

    let table = model.matrix("selector_predecessor.weight", vocabulary, rank)?;
    let table = model.weight(table);
    let predecessor = model.op("selector_predecessor", Op::Embed(EmbedIndex::Token), &[table])?;
    let gate = model.op("selector_gate", Op::CacheRead { lag: 0 }, &[gates])?;
    let gated = model.mul("selector_gated", predecessor, gate)?;
    let selected = model.op("selector_selected", Op::SelectOutputs, &[gated])?;
    let successors = model.matrix("selector_successor.weight", vocabulary, rank)?;
    let output = multiply(model, "selector_scores", successors, selected)?;
    parts.push(Part { entry_point: DRAFT_SELECTOR, output, kept: Vec::new(), given: vec![gates] });
    keys.required_count("selector_top_k", vocabulary)
}
