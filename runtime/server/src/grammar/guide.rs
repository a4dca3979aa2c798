//! A schema for one answer outside the server.

use std::thread;

use serde_json::Value;
use sinter_text::{Sampler, Tokenizer};

use super::{Answer, Constraint, Grammars, STACK_BYTES, Shape};
use crate::reply::Reasoning;

/// Picks tokens that spell JSON of one schema, and then an end token. An error is a complete message.
pub struct SchemaGuide(Constraint);

impl SchemaGuide {
    pub fn new(schema: &Value, tokenizer: &Tokenizer, vocabulary: u32) -> Result<Self, String> {
        let shape = Shape { reasoning: Reasoning::Off, answer: Answer::Json(schema), calls: None };
        let compile = || Grammars::new(tokenizer, vocabulary, |_| false)?.compile(&shape);
        thread::scope(|scope| {
            let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            let compiled = worker.map_err(|error| format!("cannot start a thread: {error}"))?.join();
            let compiled = compiled.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            compiled.map(Self).map_err(|error| error.message)
        })
    }

    pub fn pick(
        &mut self,
        sampler: &mut Sampler,
        logits: &[f32],
        tokenizer: &Tokenizer,
    ) -> Result<u32, String> {
        let allowed = self.0.allowed_tokens().map_err(|error| error.message)?;
        let token =
            sampler.sample_among(logits, Some(allowed.as_slice())).map_err(|error| error.to_string())?;
        if !tokenizer.is_end_of_generation(token) {
            self.0.take(token).map_err(|error| error.message)?;
        }
        Ok(token)
    }
}
