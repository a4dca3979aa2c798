//! Reads a request's content blocks into messages.

use serde_json::Value;

use crate::api::transcript::{Transcript, string, text_of};
use crate::error::{ApiError, ApiResult};

pub fn read(system: &Value, messages: &[Value]) -> ApiResult<Vec<Value>> {
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "messages must not be empty"));
    }
    let mut transcript = Transcript::default();
    let system = text_of(system, text_of_block)
        .map_err(|fault| ApiError::invalid("system", format!("system {fault}")))?;
    let system = without_billing_header(&system);
    if !system.is_empty() {
        transcript.say("system", system.into());
    }
    for (index, message) in messages.iter().enumerate() {
        add_message(message, &mut transcript)
            .map_err(|fault| ApiError::invalid("messages", format!("messages[{index}] {fault}")))?;
    }
    Ok(transcript.0)
}

/// Some agents start the system prompt with `key=value;` pairs that change with every request. They mean nothing
/// to a model, and would leave no prefix to reuse.
fn without_billing_header(system: &str) -> &str {
    let Some(mut rest) = system.strip_prefix("x-anthropic-billing-header:") else { return system };
    while let Some((pair, after)) = rest.trim_start_matches(' ').split_once(';')
        && pair.contains('=')
        && !pair.contains(char::is_whitespace)
    {
        rest = after;
    }
    rest.trim_start()
}

fn add_message(message: &Value, transcript: &mut Transcript) -> Result<(), String> {
    let role = message["role"].as_str().filter(|role| ["user", "assistant", "system"].contains(role));
    let role = role.ok_or("needs the role user, assistant or system")?;
    let Some(blocks) = message["content"].as_array().filter(|blocks| !blocks.is_empty()) else {
        transcript.say(role, text_of(&message["content"], text_of_block)?);
        return Ok(());
    };
    let mut texts = Vec::new();
    for block in blocks {
        match block["type"].as_str() {
            Some("thinking") => transcript.think(string(block, "thinking")?),
            // Only the server that wrote it can read it.
            Some("redacted_thinking") => {}
            Some("tool_use") => transcript.call(&block["id"], string(block, "name")?, &block["input"]),
            Some("tool_result") => {
                let text = text_of(&block["content"], text_of_block)?;
                let text = if block["is_error"] == true { format!("Error: {text}") } else { text };
                transcript.result(&block["tool_use_id"], text);
            }
            _ => texts.push(text_of_block(block)?),
        }
    }
    // Results must follow their calls, so a user's text comes after them.
    if !texts.is_empty() {
        transcript.say(role, texts.join("\n"));
    }
    Ok(())
}

fn text_of_block(block: &Value) -> Result<String, String> {
    let titled = |text: String| {
        let headings = ["title", "context", "source"].into_iter().filter_map(|name| block[name].as_str());
        headings.chain([text.as_str()]).collect::<Vec<_>>().join("\n")
    };
    let source = &block["source"];
    match (block["type"].as_str(), source["type"].as_str()) {
        (Some("text"), _) => string(block, "text").map(str::to_owned),
        (Some("tool_reference"), _) => string(block, "tool_name").map(str::to_owned),
        (Some("search_result"), _) => text_of(&block["content"], text_of_block).map(titled),
        (Some("document"), Some("text")) => string(source, "data").map(str::to_owned).map(titled),
        (Some("document"), Some("content")) => text_of(&source["content"], text_of_block).map(titled),
        _ => Err(format!("has a block of type {}, which is not supported", block["type"])),
    }
}
