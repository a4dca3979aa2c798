//! OpenAI's Responses API, without stored state: `/v1/responses` and `/v1/responses/input_tokens`.

mod input;
mod items;
mod reply;
mod tools;

use std::time::SystemTime;

use serde_json::{Value, json};
use sinter_chat::Conversation;

use self::reply::Reply;
use self::tools::Catalog;
use super::fields::convert;
use super::options::{self, MOST_LOGPROBS};
use super::sampling::decimal;
use super::writer::{new_id, unix_seconds};
use super::{Fields, Prepared, conversation, images};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

/// Fields that need a server that stores responses, and what a client can do without one.
const STATEFUL: [(&str, &str); 6] = [
    ("previous_response_id", "send the earlier items in input"),
    ("conversation", "send the earlier items in input"),
    ("context_management", "shorten input in the client"),
    ("prompt", "send its text in instructions"),
    ("background", "wait for the reply, or stream it"),
    ("store", "set it to false"),
];

/// Some clients send back only a reasoning item's `encrypted_content`. Here that is its text, after this.
const REASONING_MARK: &str = "plain:";

pub fn prepare(mut fields: Fields, shared: &Shared) -> ApiResult<Prepared> {
    let mut response = echo(&fields, shared);
    let include: Vec<String> = fields.or("include", Vec::new())?;
    let includes = |name: &str| include.iter().any(|included| included == name);
    let top_logprobs = fields.whole_number("top_logprobs", 0, MOST_LOGPROBS)?.unwrap_or(0);
    let top_logprobs = (top_logprobs > 0 || includes("message.output_text.logprobs")).then_some(top_logprobs);

    let (conversation, catalog) = read_conversation(&mut fields, shared)?;
    let request = options::request(&mut fields, top_logprobs, shared)?;
    response["temperature"] = decimal(request.sampling.temperature).into();
    response["top_p"] = decimal(request.sampling.top_p).into();
    response["max_output_tokens"] = request.max_tokens.into();
    response["tools"] = catalog.offered.clone().into();
    let (work, call_ids) =
        conversation::work(conversation, request, &mut fields, shared).map_err(own_names)?;

    let delivery = options::delivery(&mut fields)?;
    let mut reply = Reply::new(response, &shared.model, catalog.targets, call_ids, delivery);
    reply.seals_reasoning = includes("reasoning.encrypted_content");
    Ok(Prepared { work, delivery, writer: Box::new(reply) })
}

pub fn count_tokens(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    let (conversation, _) = read_conversation(&mut fields, shared)?;
    let mut count = conversation::count_tokens(conversation, shared).map_err(own_names)?;
    count["object"] = "response.input_tokens".into();
    Ok(count.to_string())
}

/// The answer of every route under `/v1/responses/ID`.
pub fn not_stored() -> ApiError {
    ApiError::new(axum::http::StatusCode::NOT_FOUND, "this server stores no responses")
}

/// A response without output, which repeats its request.
fn echo(fields: &Fields, shared: &Shared) -> Value {
    let given = |name: &str, default: Value| match fields.peek(name) {
        Value::Null => default,
        value => value.clone(),
    };
    json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": unix_seconds(SystemTime::now()),
        "status": "in_progress",
        "model": shared.model.name,
        "output": [],
        "error": null,
        "incomplete_details": null,
        "usage": null,
        "instructions": fields.peek("instructions"),
        "metadata": given("metadata", json!({})),
        "parallel_tool_calls": given("parallel_tool_calls", true.into()),
        "reasoning": given("reasoning", json!({"effort": null, "summary": null})),
        "text": given("text", json!({"format": {"type": "text"}})),
        "tool_choice": given("tool_choice", "auto".into()),
        "previous_response_id": null,
        "background": false,
        "store": false,
        "truncation": "disabled",
    })
}

fn read_conversation(fields: &mut Fields, shared: &Shared) -> ApiResult<(Conversation, Catalog)> {
    for (name, advice) in STATEFUL {
        if fields.value(name).is_some_and(|value| !options::is_empty(&value)) {
            let message = format!("{name} needs stored state, and this server keeps none: {advice}");
            return Err(ApiError::invalid(name, message).with_code("unsupported_parameter"));
        }
    }
    let (instructions, mut input): (_, Value) = (fields.get("instructions")?, fields.required("input")?);
    let images = images::take(input.as_array_mut().unwrap_or(&mut Vec::new()), "input", shared)?;
    let messages = input::read(instructions, input)?;
    let effort = convert("reasoning", fields.object("reasoning")?["effort"].clone())?;
    let mut conversation = conversation::start(messages, images, effort, fields, shared)?;
    let catalog;
    (conversation.tools, catalog) = tools::read(fields)?;
    conversation.schema = schema(&fields.object("text")?["format"])?;
    Ok((conversation, catalog))
}

fn schema(format: &Value) -> ApiResult<Option<Value>> {
    match (format["type"].as_str(), &format["schema"]) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema"), schema @ Value::Object(_)) => Ok(Some(schema.clone())),
        _ => Err(ApiError::invalid(
            "text",
            "text.format.type must be text, json_object, or json_schema with a schema",
        )),
    }
}

/// The chat layer names the fields of chat completions.
fn own_names(error: ApiError) -> ApiError {
    let param = match error.param {
        Some("messages") => Some("input"),
        Some("response_format") => Some("text"),
        other => other,
    };
    ApiError { param, ..error }
}
