//! A head for multi-token prediction: one more block of the target's own architecture.
//!
//! At each position it joins the token with the hidden state of the position before, and predicts the next
//! token. For the drafts after the first, its own hidden state stands in for the target's.

use sinter_gguf::Model;
use sinter_ir::{Graph, ValueId};
use sinter_plan::{DRAFT_LOGITS, DrafterKind};

use super::taps::{keep_rows, project_joined};
use super::{Part, Wiring, caches_from, check_width, unsuited};
use crate::import::blocks::Mixer;
use crate::import::{ImportError, Imported, Importer, Result, architectures};

pub fn has_head(model: &Model) -> bool {
    model.tensors().iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"))
}

pub fn build(model: &mut Importer, target: &Imported) -> Result<Wiring> {
    let (keys, width, taps) = (model.keys, model.width, &target.taps);
    if keys.architecture != target.architecture {
        return unsuited(format!(
            "it is a head for {}, and the target is {}",
            keys.architecture, target.architecture
        ));
    }
    check_width(model, target, width)?;
    model.layers -= keys.count_or_zero("nextn_predict_layers", keys.blocks - 1)?;
    let block = model.layers;
    let own = |name: &str| format!("blk.{block}.nextn.{name}");
    if !model.has(&own("eh_proj.weight")) {
        return unsuited("the file has no MTP head".into());
    }
    // A file of its own has copies of what a model's own head shares with the model.
    let is_apart = model.options.model_index > 0;
    let tensors = |own: &str, shared: &[&str]| -> Vec<String> {
        [own].iter().chain(if is_apart { shared } else { &[] }).map(|&name| name.to_owned()).collect()
    };

    let decoder = taps.decoder.expect("every architecture has a head");
    let (hidden, previous) = taps.previous_hidden(model)?;
    let embedded = taps.embed(model, &tensors(&own("embed_tokens.weight"), &["token_embd.weight"]))?;
    let embedded = decoder.norm.apply(model, &own("enorm"), embedded, width)?;
    let previous = match decoder.mtp_streams() {
        Some(streams) if streams.mixer == Mixer::Gated => {
            streams.normalize(model, &own("hnorm"), previous)?
        }
        _ => decoder.norm.apply(model, &own("hnorm"), previous, width)?,
    };
    model.mtp_input = Some(project_joined(model, &own("eh_proj"), &[embedded, previous], width)?);
    let stream = architectures::find(keys.architecture)?(model)?;
    if is_recurrent_from(model.graph(), hidden) {
        return Err(ImportError::Unsupported("a recurrent MTP block".into()));
    }
    let fed = caches_from(model, hidden);

    let single = match decoder.mtp_streams() {
        Some(streams) if streams.mixer == Mixer::Gated => streams.collapse(model, &own("hc_head"), stream)?,
        Some(streams) => streams.collapse(model, "output_hc", stream)?,
        None => stream,
    };
    let mut norms = tensors(&own("shared_head_norm"), &[decoder.output_norm]);
    norms.insert(1, format!("blk.{block}.layer_output_norm"));
    let guessed = match norms.iter().find(|stem| model.has(&format!("{stem}.weight"))) {
        Some(stem) => decoder.mtp_norm.unwrap_or(decoder.norm).apply(model, stem, single, width)?,
        None => taps.normalize(model, single)?,
    };
    let kept = keep_rows(model, "guessed_hidden", decoder.mtp_streams().map_or(guessed, |_| stream))?;
    let heads = tensors(&own("shared_head_head.weight"), &["output.weight", "token_embd.weight"]);
    let logits = taps.logits(model, &heads, guessed)?;
    let output = decoder.shaped(model, logits)?;
    model.refuse_unused(|other| other == Some(block))?;
    Ok(wiring(fed, Part { entry_point: DRAFT_LOGITS, output, kept: vec![kept], given: vec![hidden] }))
}

/// The part is given the target's hidden states first, and keeps its own guesses in their place.
pub fn wiring(fed: Vec<ValueId>, part: Part) -> Wiring {
    let aliases = vec![(part.kept[0], part.given[0])];
    Wiring { kind: DrafterKind::Mtp, most_drafts: None, fed, parts: vec![part], aliases }
}

fn is_recurrent_from(graph: &Graph, first: ValueId) -> bool {
    graph.operations().any(|operation| operation.result >= first && operation.op.is_recurrent())
}
