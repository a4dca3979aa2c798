//! Reads a request's input items into messages.

use serde_json::{Value, json};

use super::REASONING_MARK;
use super::tools::{FREE_TEXT, full_name};
use crate::api::transcript::{Transcript, string, text_of};
use crate::error::{ApiError, ApiResult};

pub fn read(instructions: Option<String>, input: Value) -> ApiResult<Vec<Value>> {
    let mut transcript = Transcript::default();
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        transcript.say("system", text);
    }
    match input {
        Value::String(text) => transcript.say("user", text),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                add_item(item, &mut transcript)
                    .map_err(|fault| ApiError::invalid("input", format!("input[{index}] {fault}")))?;
            }
        }
        _ => return Err(ApiError::invalid("input", "input must be a text or a list of items")),
    }
    if transcript.0.is_empty() {
        return Err(ApiError::invalid("input", "input must not be empty"));
    }
    Ok(transcript.0)
}

fn add_item(item: &Value, transcript: &mut Transcript) -> Result<(), String> {
    let is_reference = item["role"].is_null() && item["id"].is_string();
    let name = || string(item, "name").map(|name| full_name(item["namespace"].as_str(), name));
    match item["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" }) {
        "message" => {
            let is_known = |role: &&str| ["user", "assistant", "system", "developer"].contains(role);
            let role = item["role"].as_str().filter(is_known);
            let role = role.ok_or("needs the role user, assistant, system or developer")?;
            transcript.say(role, text_of(&item["content"], text_of_part)?);
        }
        "reasoning" => transcript.think(&reasoning(item)?),
        "function_call" => transcript.call(&item["call_id"], &name()?, &item["arguments"]),
        "custom_tool_call" => transcript.call(&item["call_id"], &name()?, &json!({FREE_TEXT: item["input"]})),
        "function_call_output" | "custom_tool_call_output" => {
            transcript.result(&item["call_id"], text_of(&item["output"], text_of_part)?);
        }
        "item_reference" => {
            return Err(
                "refers to a stored item, and this server keeps none: set store to false in the client, \
                        so that it sends the item itself"
                    .into(),
            );
        }
        other => return Err(format!("has the type {other}, which is not supported")),
    }
    Ok(())
}

/// Another server's encrypted reasoning cannot be read, and its summary stands in.
fn reasoning(item: &Value) -> Result<String, String> {
    let content = text_of(&item["content"], text_of_part)?;
    match item["encrypted_content"].as_str().and_then(|sealed| sealed.strip_prefix(REASONING_MARK)) {
        _ if !content.is_empty() => Ok(content),
        Some(text) => Ok(text.into()),
        None => text_of(&item["summary"], text_of_part),
    }
}

fn text_of_part(part: &Value) -> Result<String, String> {
    let text = match part["type"].as_str() {
        Some("input_text" | "output_text" | "reasoning_text" | "summary_text" | "text") => {
            string(part, "text")
        }
        Some("refusal") => string(part, "refusal"),
        _ => Err(format!("has a part of type {}, which is not supported", part["type"])),
    };
    text.map(str::to_owned)
}
