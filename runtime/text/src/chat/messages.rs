//! Brings messages from OpenAI's forms into those that templates are written for.

use serde_json::{Value, json};

use super::ChatError;
use super::jinja::WIDE_INTEGER;

/// What one template understands, judged from its source.
#[derive(Clone, Copy)]
pub struct Dialect {
    has_developer_role: bool,
    /// Some templates recognize a tool call by its null content, while most fail on null or print "None".
    wants_null_content: bool,
    /// Mistral's find reasoning in a part of the content.
    takes_thinking_parts: bool,
    /// SmolVLM's would write nothing for content that is a string.
    takes_only_parts: bool,
    /// FireFunction's has no `tools`, but fails without `functions` and `datetime`.
    pub takes_functions_as_text: bool,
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
            takes_thinking_parts: has_any(&["== 'thinking'", "== \"thinking\""]),
            takes_only_parts: has_any(&["['content'][0]['type']"]) && !has_any(&["is string"]),
            takes_functions_as_text: has_any(&["+ functions"]) && has_any(&["+ datetime"]),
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

        let is_thought = |part: &Value| self.takes_thinking_parts && part["type"] == "thinking";
        let content = match message.entry("content").or_insert("".into()).take() {
            text @ Value::String(_) => text,
            Value::Array(parts) if parts.iter().any(is_thought) => {
                parts
                    .iter()
                    .filter(|part| !is_thought(part))
                    .try_for_each(|part| text_of_part(part).map(drop))?;
                parts.into()
            }
            Value::Array(parts) => {
                parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n").into()
            }
            _ => return Err("must have content that is a string, a list of text parts or null".into()),
        };
        let is_null = content == "" && spelling.null_content && message.contains_key("tool_calls");
        message["content"] = match content {
            _ if is_null => Value::Null,
            text @ Value::String(_) if self.takes_only_parts => json!([{"type": "text", "text": text}]),
            content => content,
        };
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            respell_arguments(arguments, spelling.text_arguments);
        }
        Ok(message.into())
    }
}

/// Text that is no JSON object stays text.
fn respell_arguments(arguments: &mut Value, as_text: bool) {
    match arguments.as_str().map(|text| serde_json::from_str(&wrap_wide_integers(text))) {
        None if as_text => *arguments = arguments.to_string().into(),
        Some(Ok(object @ Value::Object(_))) if !as_text => *arguments = object,
        _ => {}
    }
}

/// JSON in which the integers that parsing would round have become objects with their digits.
fn wrap_wide_integers(json: &str) -> String {
    let (mut wrapped, mut in_string, mut is_escaped) = (String::with_capacity(json.len()), false, false);
    let is_numeric = |character: char| character.is_ascii_digit() || "+-.eE".contains(character);
    for piece in json.split_inclusive(|character| !is_numeric(character)) {
        let (number, next) = piece.split_at(piece.find(|it| !is_numeric(it)).unwrap_or(piece.len()));
        let is_wide = |integer| !(i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&integer);
        if !in_string && number.parse().is_ok_and(is_wide) {
            wrapped.extend(["{\"", WIDE_INTEGER, "\":\"", number, "\"}", next]);
        } else {
            wrapped += piece;
        }
        let is_plain = !is_escaped || !number.is_empty();
        in_string ^= is_plain && next == "\"";
        is_escaped = is_plain && next == "\\";
    }
    wrapped
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match (&part["type"], part["text"].as_str()) {
        (kind, Some(text)) if kind == "text" => Ok(text),
        (kind, None) if kind == "text" => Err("has a text part without text".into()),
        (kind, _) => Err(format!("has a content part of type {kind}, and only text is supported")),
    }
}
