//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.

mod blocks;
mod reply;

use serde_json::{Value, json};
use sinter_chat::{Conversation, Effort, ToolChoice, Tools};

use self::reply::Reply;
use super::fields::convert;
use super::{Fields, Prepared, conversation, images, options, transcript};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

/// The start of both paths.
pub const PATH: &str = "/v1/messages";

pub fn prepare(mut fields: Fields, shared: &Shared) -> ApiResult<Prepared> {
    let request = options::request(&mut fields, None, shared)?;
    let conversation = read_conversation(&mut fields, shared)?;
    let (work, call_ids) = conversation::work(conversation, request, &mut fields, shared)?;
    let writer = Box::new(Reply::new(&shared.model, call_ids));
    Ok(Prepared { work, delivery: options::delivery(&mut fields)?, writer })
}

pub fn count_tokens(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    conversation::count_tokens(read_conversation(&mut fields, shared)?, shared).map(|count| count.to_string())
}

/// An error in the shape that Anthropic's clients expect.
pub fn error_json(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Agents know by these words that they must shorten the conversation.
    let message = error.overflow.map_or_else(
        || error.message.clone(),
        |overflow| format!("prompt is too long: {} tokens > {} maximum", overflow.tokens, overflow.room - 1),
    );
    json!({"type": "error", "error": {"type": kind, "message": message}})
}

fn read_conversation(fields: &mut Fields, shared: &Shared) -> ApiResult<Conversation> {
    for name in ["container", "mcp_servers"] {
        if fields.value(name).is_some_and(|value| !options::is_empty(&value)) {
            return Err(ApiError::invalid(
                name,
                format!("{name} is not supported: this server runs no tools"),
            ));
        }
    }
    let system = fields.value("system").unwrap_or_default();
    let mut messages: Vec<Value> = fields.required("messages")?;
    let images = images::take(&mut messages, "messages", shared)?;
    let messages = blocks::read(&system, &messages)?;
    let is_prefilled =
        messages.last().is_some_and(|last| last["role"] == "assistant" && last["tool_calls"].is_null());

    let output = fields.object("output_config")?;
    let thinks = thinks(fields)?;
    let level: Option<String> = convert("output_config", output["effort"].clone())?;
    let level = if thinks == Some(false) { Some("none".into()) } else { level };
    let mut conversation = conversation::start(messages, images, level, fields, shared)?;
    if thinks == Some(true) && !matches!(conversation.effort, Effort::Level(_)) {
        conversation.effort = Effort::On;
    }
    (conversation.continue_final_message, conversation.add_generation_prompt) = (is_prefilled, !is_prefilled);
    conversation.tools = tools(fields)?;
    conversation.schema = schema(&fields.value("output_format").unwrap_or_else(|| output["format"].clone()))?;
    Ok(conversation)
}

/// Without an answer, the template decides.
fn thinks(fields: &mut Fields) -> ApiResult<Option<bool>> {
    let Some(thinking) = fields.value("thinking") else { return Ok(None) };
    match thinking["type"].as_str() {
        Some("enabled" | "adaptive") => Ok(Some(true)),
        Some("disabled") => Ok(Some(false)),
        _ => Err(ApiError::invalid("thinking", "thinking.type must be enabled, adaptive or disabled")),
    }
}

fn schema(format: &Value) -> ApiResult<Option<Value>> {
    match &format["schema"] {
        _ if format.is_null() => Ok(None),
        schema @ Value::Object(_) if format["type"] == "json_schema" => Ok(Some(schema.clone())),
        _ => Err(ApiError::invalid(
            "output_config",
            "output_config.format needs the type json_schema and a schema",
        )),
    }
}

fn tools(fields: &mut Fields) -> ApiResult<Tools> {
    let translate = |(index, tool): (usize, &Value)| match &tool["type"] {
        kind if kind.is_null() || kind == "custom" => Ok(transcript::function(
            &tool["name"],
            &tool["description"],
            &tool["input_schema"],
            &tool["strict"],
        )),
        kind => {
            let message = format!(
                "tools[{index}] has the type {kind}, and only tools with an input_schema are supported"
            );
            Err(ApiError::invalid("tools", message))
        }
    };
    let given: Vec<Value> = fields.or("tools", Vec::new())?;
    let listed = given.iter().enumerate().map(translate).collect::<ApiResult<_>>()?;

    let wish = fields.or("tool_choice", json!({"type": "auto"}))?;
    let choice = match (wish["type"].as_str(), wish["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("any"), _) => ToolChoice::Required,
        (Some("tool"), Some(name)) => ToolChoice::Named(name.into()),
        _ => {
            let message = "tool_choice.type must be auto, any, none, or tool with a name";
            return Err(ApiError::invalid("tool_choice", message));
        }
    };
    Ok(Tools::new(listed, choice, wish["disable_parallel_tool_use"].as_bool().map(|is_off| !is_off))?)
}
