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

    pub fn normalize(self, messages: &[Value]) -> Result<Vec<Value>, ChatError> {
        let normalize = |(index, message)| {
            self.normalize_message(message)
                .map_err(|fault| ChatError::InvalidRequest(format!("messages[{index}] {fault}")))
        };
        messages.iter().enumerate().map(normalize).collect()
    }

    fn normalize_message(self, message: &Value) -> Result<Value, String> {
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

        let content = match message.get("content") {
            None if self.wants_null_content && message.contains_key("tool_calls") => Value::Null,
            None => "".into(),
            Some(Value::Array(parts)) => {
                parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n").into()
            }
            Some(Value::String(_)) => return Ok(message.into()),
            Some(_) => return Err("must have content that is a string, a list of text parts or null".into()),
        };
        message.insert("content".into(), content);
        Ok(message.into())
    }
}

/// Turns the arguments of tool calls from JSON text into objects. Text that is no object stays.
pub fn parse_arguments(messages: &mut [Value]) {
    for arguments in all_arguments(messages) {
        if let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str) {
            *arguments = object;
        }
    }
}

/// Turns the arguments of tool calls into JSON text, and says whether there are any.
pub fn write_arguments(messages: &mut [Value]) -> bool {
    let write = |arguments: &mut Value| {
        if !arguments.is_string() {
            *arguments = arguments.to_string().into();
        }
    };
    all_arguments(messages).map(write).count() > 0
}

fn all_arguments(messages: &mut [Value]) -> impl Iterator<Item = &mut Value> {
    let calls =
        messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
    calls.filter_map(|call| call.pointer_mut("/function/arguments"))
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match (&part["type"], part["text"].as_str()) {
        (kind, Some(text)) if kind == "text" => Ok(text),
        (kind, None) if kind == "text" => Err("has a text part without text".into()),
        (kind, _) => Err(format!("has a content part of type {kind}, and only text is supported")),
    }
}
