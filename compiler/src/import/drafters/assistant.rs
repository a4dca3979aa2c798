//! Gemma 4's assistant: a few narrow layers that have no KV cache of their own.
//!
//! They read the target's last sliding cache and its last full one. Every draft of a round stands at the
//! position of the first, so the drafts know of each other only through the hidden state.

use sinter_ir::{Sight, Unary, ValueId};
use sinter_plan::DRAFT_LOGITS;

use super::taps::{keep_rows, project_joined};
use super::{Part, Wiring, check_width, mtp, unsuited};
use crate::import::architectures::GEMMA_ATTENTION;
use crate::import::blocks::{
    Attention, Decoder, Gate, Norm, hidden_width, project, scale_layer_output, sliding_window,
};
use crate::import::hyperparameters::limits;
use crate::import::{Imported, Importer, Result};

pub const ARCHITECTURE: &str = "gemma4-assistant";

const DECODER: Decoder = Decoder { post_norms: true, ..Decoder::RMS };

pub fn build(model: &mut Importer, target: &Imported) -> Result<Wiring> {
    if target.architecture != "gemma4" {
        return unsuited(format!("it is an assistant for gemma4, and the target is {}", target.architecture));
    }
    let (taps, outer) = (&target.taps, model.keys.required_count("embedding_length_out", limits::WIDTH)?);
    check_width(model, target, outer)?;
    let (hidden, previous) = taps.previous_hidden(model)?;
    let embedded = taps.embed(model, &[""; 0])?;
    let embedded = model.unary("token_embd.scaled", Unary::Scale((outer as f32).sqrt()), embedded)?;
    let mut stream = project_joined(model, "nextn.pre_projection", &[embedded, previous], model.width)?;
    for layer in 0..model.layers {
        stream = model.within(Some(layer), |model| add_layer(model, target, stream))?;
    }

    let x = Norm::Rms.apply(model, "output_norm", stream, model.width)?;
    let guessed = project(model, "nextn.post_projection", x, model.width, outer)?;
    let kept = keep_rows(model, "guessed_hidden", guessed)?;
    model.require(&["token_embd.weight"])?;
    let output = taps.logits(model, &["token_embd.weight"], x)?;
    // These only speed up the search for the largest logit.
    model.ignore("masked_embd_centroids.weight");
    model.ignore("masked_embd_ordering");
    model.refuse_unused(|_| true)?;

    let shared = taps.caches.iter().flatten().flat_map(|caches| [caches.keys, caches.values]);
    let given = [hidden].into_iter().chain(shared).collect();
    Ok(mtp::wiring(vec![hidden], Part { entry_point: DRAFT_LOGITS, output, kept: vec![kept], given }))
}

fn add_layer(model: &mut Importer, target: &Imported, stream: ValueId) -> Result<ValueId> {
    let window = sliding_window(model, 6)?;
    let mut caches = target.taps.caches[usize::from(window.is_some())];
    if caches.is_none() {
        let kind = if window.is_some() { "sliding" } else { "full" };
        return unsuited(format!("it reads a {kind} KV cache, and the target has none"));
    }
    let attention = Attention { window, scale: Some(1.0), sight: Sight::Settled, ..GEMMA_ATTENTION };
    let stream =
        DECODER.add_attention(model, stream, |model, x| attention.build_sharing(model, x, &mut caches))?;
    let stream = DECODER
        .add_feed_forward(model, stream, |model, x| Gate::Gelu.block(model, "", x, hidden_width(model)?))?;
    model.require(&["layer_output_scale.weight"])?;
    scale_layer_output(model, stream)
}
