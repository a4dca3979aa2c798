//! Prompts that go to the model as they are, without a chat template.

use std::sync::Arc;

use serde_json::Value;
use sinter_chat::{Grammar, Parser};
use sinter_generation::Request;
use sinter_text::{EncodeOptions, Tokenizer};

use super::cutoff::Cutoff;
use super::options::{self, MOST_CHOICES};
use super::{Fields, Rules, Work};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

/// Each prompt of `prompt`. A list is one prompt if it has a token id, and otherwise several.
pub fn read(fields: &mut Fields) -> ApiResult<Vec<Value>> {
    let prompts = match fields.required("prompt")? {
        Value::Array(prompts) if !prompts.is_empty() && !prompts.iter().any(Value::is_number) => prompts,
        prompt => vec![prompt],
    };
    if prompts.len() > MOST_CHOICES {
        let message = format!("{} prompts are over the limit of {MOST_CHOICES}", prompts.len());
        return Err(ApiError::invalid("prompt", message));
    }
    Ok(prompts)
}

/// A prompt that the model has room to answer.
pub fn encode(prompt: &Value, shared: &Shared) -> ApiResult<Arc<[u32]>> {
    if prompt.get("multimodal_data").is_some_and(|media| !options::is_empty(media)) {
        return Err(ApiError::invalid(
            "prompt",
            "prompt has multimodal_data, but images go only in chat messages",
        ));
    }
    let prompt = prompt.get("prompt_string").unwrap_or(prompt);
    let tokens = tokens_of("prompt", prompt, EncodeOptions::default(), shared.model.tokenizer())?;
    options::check_prompt(&tokens, "prompt", shared)?;
    Ok(tokens.into())
}

/// A text, or a list of texts and token ids. Only a text at the start can get a BOS.
pub fn tokens_of(
    name: &'static str,
    value: &Value,
    mut options: EncodeOptions,
    tokenizer: &Tokenizer,
) -> ApiResult<Vec<u32>> {
    let mut tokens = Vec::new();
    for piece in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        match (piece.as_str(), piece.as_u64().and_then(|id| u32::try_from(id).ok())) {
            (Some(text), _) => tokens.extend(tokenizer.encode(text, options)),
            (_, Some(id)) if value.is_array() => tokens.push(id),
            _ => {
                let message = format!("{name} must be a text, or a list of texts and token ids, not {piece}");
                return Err(ApiError::invalid(name, message));
            }
        }
        options.add_special = false;
    }
    Ok(tokens)
}

/// The work of continuing each prompt, as often as the request asks.
pub fn work(
    prompts: Vec<Arc<[u32]>>,
    mut request: Request,
    fields: &mut Fields,
    shared: &Shared,
) -> ApiResult<Work> {
    let schema = options::answer_schema(fields)?;
    let rules = match (options::gbnf(fields, &request, schema.is_some(), shared)?, schema) {
        (Some(source), _) => Some(Rules::Gbnf(source)),
        (_, Some(schema)) => Some(Rules::Schemas(Grammar::of_schema(&schema, shared.model.grammars()?)?)),
        _ => None,
    };
    if rules.is_some() {
        request.shown = shared.model.markup();
    }
    let (prompts, cutoff) = (options::choices(fields, prompts)?, Cutoff::read(fields)?);
    Ok(Work { prompts, request, rules, parser: Parser::plain(), cutoff })
}
