//! Brings the many ways in which clients write a message into one.

use serde_json::{Map, Value, json};

use super::arguments;
use crate::error::{Error, Result, Subject};

const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

/// In the result, `content` is a string, reasoning is in `reasoning_content`, and `tool_calls` is absent or has
/// complete calls, whose arguments are the text of a JSON object.
pub fn clean(messages: Vec<Value>) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(Error::about(Subject::Messages, "messages must not be empty"));
    }
    let clean = |(index, message)| {
        clean_message(message, index)
            .map_err(|fault| Error::about(Subject::Messages, format!("messages[{index}] {fault}")))
    };
    messages.into_iter().enumerate().map(clean).collect()
}

fn clean_message(message: Value, index: usize) -> std::result::Result<Value, String> {
    let Value::Object(mut fields) = message else { return Err("must be an object".into()) };
    fields.retain(|_, field| !field.is_null());
    let is_word =
        |role: &&str| !role.is_empty() && role.chars().all(|it| it.is_alphanumeric() || "_-".contains(it));
    let role =
        fields.get("role").and_then(Value::as_str).filter(is_word).ok_or("needs a role that is one word")?;
    let role = if role == "function" { "tool" } else { role }.to_owned();

    let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
    match fields.get_mut("content").map(Value::take) {
        None => {}
        Some(Value::String(text)) => texts.push(text),
        Some(Value::Array(parts)) => {
            for part in &parts {
                read_part(part, &mut texts, &mut thoughts)?;
            }
        }
        Some(result @ Value::Object(_)) if role == "tool" => texts.push(result.to_string()),
        Some(_) => return Err("must have content that is a string, a list of text parts or null".into()),
    }
    // A client that sends several of these sends the same text in each.
    let sent = REASONING_FIELDS.map(|name| fields.shift_remove(name).map(|field| text_in(&field)));
    let reasoning = sent.into_iter().flatten().chain([thoughts.join("\n")]).find(|text| !text.is_empty());
    fields.extend([("role".into(), role.into()), ("content".into(), texts.join("\n").into())]);
    fields.extend(reasoning.map(|text| ("reasoning_content".into(), text.into())));

    let calls = match (fields.shift_remove("tool_calls"), fields.shift_remove("function_call")) {
        (Some(Value::Array(calls)), _) => calls,
        (Some(_), _) => return Err("must have a list as its tool_calls".into()),
        (None, function) => Vec::from_iter(function.map(|function| json!({"function": function}))),
    };
    if !calls.is_empty() {
        let calls = calls.into_iter().enumerate().map(|(number, call)| clean_call(call, index, number));
        fields.insert(
            "tool_calls".into(),
            calls.collect::<Option<_>>().ok_or("has a tool call without a function's name")?,
        );
    }
    Ok(fields.into())
}

fn read_part(
    part: &Value,
    texts: &mut Vec<String>,
    thoughts: &mut Vec<String>,
) -> std::result::Result<(), String> {
    match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => {
            texts.push(part["text"].as_str().ok_or("has a text part without text")?.into());
        }
        Some("refusal") => texts.push(text_in(&part["refusal"])),
        Some("thinking" | "reasoning") => thoughts.push(text_in(part)),
        // Another provider's encrypted reasoning means nothing to this model.
        Some("redacted_thinking") => {}
        _ => return Err(format!("has a content part of type {}, which is not supported", part["type"])),
    }
    Ok(())
}

/// Reasoning comes as a string, a part or a list of parts.
fn text_in(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => Vec::from_iter(parts.iter().map(text_in)).join("\n"),
        Value::Object(part) => ["thinking", "reasoning", "text"]
            .iter()
            .find_map(|it| part.get(*it))
            .map(text_in)
            .unwrap_or_default(),
        _ => String::new(),
    }
}

/// Some templates write a call as JSON, so its fields get their usual order.
fn clean_call(call: Value, message: usize, number: usize) -> Option<Value> {
    let name = call["function"]["name"].as_str()?;
    let id = call["id"]
        .as_str()
        .filter(|id| !id.is_empty())
        .map_or(format!("call_{message}_{number}"), String::from);
    let function = json!({"name": name, "arguments": arguments::mend(&call["function"]["arguments"])});
    let mut clean = Map::from_iter([
        ("id".into(), id.into()),
        ("type".into(), "function".into()),
        ("function".into(), function),
    ]);
    for (name, field) in call.as_object()?.iter().filter(|(_, field)| !field.is_null()) {
        clean.entry(name).or_insert_with(|| field.clone());
    }
    Some(clean.into())
}
