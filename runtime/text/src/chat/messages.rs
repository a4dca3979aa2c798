//! Brings messages from OpenAI's forms into those that templates are written for.

use serde_json::Value;

use super::ChatError;

/// What one template understands, judged from its source.
#[derive(Clone, Copy)]
pub struct Dialect {
    has_developer_role: bool,
    /// Some templates recognize a tool call by its null content, while most fail on null or print "None".
    wants_null_content: bool,
}

/// One way to pass on a message with tool calls.
#[derive(Clone, Copy)]
pub struct Spelling {
    null_content: bool,
    /// A few templates, DeepSeek's among them, add the arguments to a string.
    text_arguments: bool,
}

impl Dialect {
    pub fn of(source: &str) -> Self {
        let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| source.contains(phrase));
        Self {
            has_developer_role: has_any(&["'developer'", "\"developer\""]),
            wants_null_content: has_any(&[
                "['content'] is none",
                "[\"content\"] is none",
                ".content is none",
            ]),
        }
    }

    /// The likeliest comes first. The others are for a template that fails on it.
    pub fn spellings(self, messages: &[Value]) -> impl Iterator<Item = Spelling> {
        let has_calls = messages.iter().any(|message| message["tool_calls"].is_array());
        let nulls = [true, false].into_iter().skip(usize::from(!self.wants_null_content));
        let all = nulls.flat_map(|null_content| {
            [false, true].map(|text_arguments| Spelling { null_content, text_arguments })
        });
        all.take(if has_calls { usize::MAX } else { 1 })
    }

    pub fn normalize(self, messages: &[Value], spelling: Spelling) -> Result<Vec<Value>, ChatError> {
        let normalize = |(index, message)| {
            self.normalize_message(message, spelling)
                .map_err(|fault| ChatError::InvalidRequest(format!("messages[{index}] {fault}")))
        };
        messages.iter().enumerate().map(normalize).collect()
    }

    fn normalize_message(self, message: &Value, spelling: Spelling) -> Result<Value, String> {
        let mut message = message.as_object().ok_or("must be an object")?.clone();
        // Templates build control tokens out of roles, as in `'<|' + role + '|>'`, so a role must be one word.
        let is_word =
            |role: &&str| !role.is_empty() && role.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let role = message.get("role").and_then(Value::as_str).filter(is_word);
        if role.ok_or("needs a role that is one word")? == "developer" && !self.has_developer_role {
            message.insert("role".into(), "system".into());
        }
        // Clients send back the fields that they do not use as null, and templates test whether a field exists.
        message.retain(|name, field| {
            !field.is_null() && (name != "tool_calls" || field != &Value::Array(Vec::new()))
        });

        let content = match message.entry("content").or_insert("".into()) {
            Value::String(text) => std::mem::take(text),
            Value::Array(parts) => parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n"),
            _ => return Err("must have content that is a string, a list of text parts or null".into()),
        };
        let is_null = content.is_empty() && spelling.null_content && message.contains_key("tool_calls");
        message["content"] = if is_null { Value::Null } else { content.into() };
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            respell_arguments(arguments, spelling.text_arguments);
        }
        Ok(message.into())
    }
}

/// Text that is no JSON object stays text.
fn respell_arguments(arguments: &mut Value, as_text: bool) {
    match arguments.as_str().map(serde_json::from_str) {
        None if as_text => *arguments = arguments.to_string().into(),
        Some(Ok(object @ Value::Object(_))) if !as_text => *arguments = object,
        _ => {}
    }
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match (&part["type"], part["text"].as_str()) {
        (kind, Some(text)) if kind == "text" => Ok(text),
        (kind, None) if kind == "text" => Err("has a text part without text".into()),
        (kind, _) => Err(format!("has a content part of type {kind}, and only text is supported")),
    }
}
