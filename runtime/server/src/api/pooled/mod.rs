//! Embeddings as OpenAI defines them, and reranking as llama-server has it.

mod reply;

use serde_json::Value;
use sinter_embedding::{Error, Output, Reader, Text};

use self::reply::Form;
use super::Fields;
use super::fields::convert;
use crate::error::{ApiError, ApiResult, Overflow};
use crate::shared::Shared;

/// As in OpenAI's API.
const MOST_TEXTS: usize = 2048;

/// A request whose texts have passed every check.
pub struct Pooled {
    pub texts: Vec<Text>,
    pub output: Output,
    pub form: Form,
}

impl Pooled {
    /// About what the request holds until it is answered.
    pub fn bytes(&self) -> usize {
        let words = self.texts.iter().map(|text| text.tokens.len() + self.output.width());
        size_of::<u32>() * words.sum::<usize>() + self.form.bytes()
    }
}

/// `/v1/embeddings`
pub fn embeddings(mut fields: Fields, shared: &Shared) -> ApiResult<Pooled> {
    let form = match fields.get::<String>("encoding_format")?.as_deref() {
        None | Some("float") => Form::Floats,
        Some("base64") => Form::Base64,
        Some(_) => {
            return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64"));
        }
    };
    vectors(fields, form, shared)
}

/// `/embeddings`, llama-server's own.
pub fn native_embeddings(fields: Fields, shared: &Shared) -> ApiResult<Pooled> {
    vectors(fields, Form::Native, shared)
}

/// `/v1/rerank`. With `texts` in place of `documents`, it answers as Text Embeddings Inference does.
pub fn rerank(mut fields: Fields, shared: &Shared) -> ApiResult<Pooled> {
    let is_bare = fields.peek("documents").is_null() && !fields.peek("texts").is_null();
    let name = if is_bare { "texts" } else { "documents" };
    let query = text_of("query", fields.required("query")?)?;
    let documents: Vec<Value> = fields.required(name)?;
    check_count(name, documents.len())?;
    let documents = documents.into_iter().map(|each| text_of(name, each)).collect::<ApiResult<Vec<_>>>()?;

    let texts =
        reader(&mut fields, shared)?.pairs(&query, &documents).map_err(|error| refusal(name, error))?;
    let top = fields.whole_number("top_n", 0, i64::MAX)?.map_or(usize::MAX, |top| top as usize);
    let echoes = fields.or(if is_bare { "return_text" } else { "return_documents" }, false)?;
    let form = Form::Ranking { top, is_bare, documents: echoes.then_some(documents) };
    Ok(Pooled { texts, output: output(shared), form })
}

fn vectors(mut fields: Fields, form: Form, shared: &Shared) -> ApiResult<Pooled> {
    let dimensions = fields.whole_number("dimensions", 1, i64::MAX)?.map(|dimensions| dimensions as usize);
    let is_normalized = match fields.get("embd_normalize")? {
        None | Some(2) => true,
        Some(-1) => false,
        Some(_) => {
            return Err(ApiError::invalid("embd_normalize", "embd_normalize must be 2, or -1 for none"));
        }
    };
    let output =
        output(shared).vector(dimensions, is_normalized).map_err(|error| refusal("dimensions", error))?;

    let name =
        if fields.peek("input").is_null() && !fields.peek("content").is_null() { "content" } else { "input" };
    let inputs = match fields.required(name)? {
        Value::Array(inputs) if !inputs.first().is_some_and(Value::is_number) => inputs,
        input => vec![input],
    };
    check_count(name, inputs.len())?;
    let reader = reader(&mut fields, shared)?;
    let read = |(index, input)| match input {
        Value::String(text) => reader.text(index, &text).map_err(|error| refusal(name, error)),
        ids @ Value::Array(_) => reader.ids(index, convert(name, ids)?).map_err(|error| refusal(name, error)),
        _ => Err(ApiError::invalid(name, format!("{name} at index {index} is neither a text nor token ids"))),
    };
    Ok(Pooled { texts: inputs.into_iter().enumerate().map(read).collect::<ApiResult<_>>()?, output, form })
}

fn output(shared: &Shared) -> Output {
    shared.model.output.expect("the route has chosen a plan that pools")
}

/// `truncate` is the field of Ollama and Text Embeddings Inference, and the other that of vLLM.
fn reader<'a>(fields: &mut Fields, shared: &'a Shared) -> ApiResult<Reader<'a>> {
    let (model, name) = (&shared.model, "truncate_prompt_tokens");
    let most = fields.whole_number(name, -1, model.limits.context.into())?;
    if most == Some(0) {
        return Err(ApiError::invalid(name, format!("{name} must be positive, or -1 for the context")));
    }
    for side in ["truncation_direction", "truncation_side"] {
        if fields.get::<String>(side)?.is_some_and(|side| !side.eq_ignore_ascii_case("right")) {
            return Err(ApiError::invalid(side, format!("{side} must be right: a text loses its end")));
        }
    }
    Ok(Reader {
        codec: &model.codec,
        vocabulary: model.vocabulary,
        context: most.and_then(|most| most.try_into().ok()).unwrap_or(model.limits.context),
        truncates: fields.or("truncate", false)? || most.is_some(),
    })
}

/// A string, or an object with nothing but a `text` to read.
fn text_of(name: &'static str, value: Value) -> ApiResult<String> {
    let has_media = ["image", "video"].iter().any(|key| !value[key].is_null());
    let text = value.as_str().or(value["text"].as_str()).filter(|_| !has_media);
    let refusal =
        || ApiError::invalid(name, format!("{name} takes strings, or objects with a text and no media"));
    text.map(str::to_owned).ok_or_else(refusal)
}

fn check_count(name: &'static str, count: usize) -> ApiResult<()> {
    match count {
        0 => Err(ApiError::invalid(name, format!("{name} is empty"))),
        1..=MOST_TEXTS => Ok(()),
        _ => Err(ApiError::invalid(name, format!("{name} has {count} texts, and the limit is {MOST_TEXTS}"))),
    }
}

fn refusal(name: &'static str, error: Error) -> ApiError {
    match error {
        Error::EmptyQuery => ApiError::invalid("query", error),
        Error::TooLong { tokens, context, .. } | Error::StartTooLong { tokens, context, .. } => {
            let refusal = ApiError::invalid(name, format!("{error}; \"truncate\": true cuts it"));
            let overflow = Some(Overflow { tokens, room: context });
            ApiError { overflow, ..refusal.with_code("context_length_exceeded") }
        }
        _ => ApiError::invalid(name, error),
    }
}
