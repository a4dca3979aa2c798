//! The manifest of plan format 1, which loads as one entry point with a whole context for each sequence.

use serde::Deserialize;

use crate::{
    Blob, Capacity, Command, Device, EntryPoint, ExternalWeights, LOGITS, Limits, Location, Model, StepLayout,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    producer: String,
    model: Model,
    limits: Limits,
    step: StepLayout,
    devices: Vec<Device>,
    programs: Vec<Program>,
    external: Option<ExternalWeights>,
    text: Option<Blob>,
    inspection: Option<Blob>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Program {
    max_tokens: u32,
    body: Vec<Command>,
    head: Vec<Command>,
    logits: Logits,
}

/// They lie in the scratch.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Logits {
    device: u32,
    offset: u64,
    row_bytes: u64,
}

impl From<Manifest> for crate::Manifest {
    fn from(old: Manifest) -> Self {
        let Manifest { producer, model, limits, step, devices, programs, external, text, inspection } = old;
        let programs = programs.into_iter().map(|Program { max_tokens, body, head, logits }| {
            let logits = Location::in_scratch(logits.device, logits.offset, logits.row_bytes);
            crate::Program::with_logits(max_tokens, body, head, logits)
        });
        let capacity = Capacity::of(limits);
        Self {
            entry_points: vec![EntryPoint::of_model(LOGITS, model.vocabulary, programs.collect())],
            kv_pages: capacity.kv_pages,
            max_outputs: capacity.outputs,
            speculation: None,
            embedding: None,
            vision: None,
            producer,
            model,
            limits,
            step,
            devices,
            external,
            text,
            inspection,
        }
    }
}
