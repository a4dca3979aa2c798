//! The tools of a request, and their place in the prompt where the template gives them none.

use serde_json::{Value, json};

use super::Fields;
use crate::error::{ApiError, ApiResult};
use crate::grammar::Tool;
use crate::reply::Dialect;
use crate::reply::form::Form;

const MOST_TOOLS: usize = 256;
const LONGEST_NAME: usize = 128;

pub struct Offer {
    /// What the prompt shows, as the request has it.
    pub listed: Vec<Value>,
    pub callable: Vec<Tool>,
    pub must_call: bool,
    pub several: bool,
}

impl Offer {
    pub fn read(fields: &mut Fields, form: &Form) -> ApiResult<Self> {
        let listed: Vec<Value> = fields.or("tools", Vec::new())?;
        if listed.len() > MOST_TOOLS {
            let message = format!("{} tools are over the limit of {MOST_TOOLS}", listed.len());
            return Err(ApiError::invalid("tools", message));
        }
        let mut callable: Vec<Tool> = Vec::new();
        for (index, tool) in listed.iter().enumerate() {
            let refuse = |fault| ApiError::invalid("tools", format!("tools[{index}] {fault}"));
            let tool = read_tool(tool).map_err(refuse)?;
            if callable.iter().any(|earlier| earlier.name == tool.name) {
                return Err(refuse(format!("repeats the name {}", tool.name)));
            }
            callable.push(tool);
        }

        let mut offer = Self {
            listed,
            callable,
            must_call: false,
            several: fields.or("parallel_tool_calls", form.several_by_default)?,
        };
        let choice = fields.or("tool_choice", Value::from("auto"))?;
        let refuse = |message| Err(ApiError::invalid("tool_choice", message));
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("auto"), _) => {}
            (Some("none"), _) => (offer.listed, offer.callable) = Default::default(),
            (Some("required"), _) => offer.must_call = true,
            (_, Some(name)) => {
                offer.callable.retain(|tool| tool.name == name);
                (offer.must_call, offer.several) = (true, false);
            }
            _ => return refuse("tool_choice must be none, auto, required or a function by name"),
        }
        if offer.must_call && offer.callable.is_empty() {
            return refuse("tool_choice asks for a tool that is not in tools");
        }
        Ok(offer)
    }
}

/// Lists the tools and the way to call them, in the system message or else in the first.
pub fn describe(tools: &[Value], dialect: &Dialect, messages: &mut Vec<Value>) {
    let listing: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let call = dialect.form.write([("NAME", r#"{"PARAMETER": VALUE}"#)]);
    let description = format!("You can call these functions:\n{listing}\nTo call one, write:\n{call}");
    match messages.first_mut() {
        Some(first @ Value::Object(_)) if !dialect.template_takes_system => append(first, description),
        Some(first) if first["role"] == "system" || first["role"] == "developer" => {
            append(first, description)
        }
        _ => messages.insert(0, json!({"role": "system", "content": description})),
    }
}

/// Makes earlier calls part of the assistant's text, and their results a message of the user.
pub fn write_calls_as_text(messages: &mut Vec<Value>, form: &Form) -> ApiResult<()> {
    let mut follows_result = false;
    for (index, mut message) in std::mem::take(messages).into_iter().enumerate() {
        let refuse = |fault| ApiError::invalid("messages", format!("messages[{index}] {fault}"));
        if let Some(calls) = message["tool_calls"].as_array().filter(|calls| !calls.is_empty()) {
            let calls: Option<Vec<_>> = calls.iter().map(read_call).collect();
            let calls = calls.ok_or_else(|| refuse("has a tool call without a function's name"))?;
            let text = form.write(calls.iter().map(|(name, arguments)| (*name, arguments.as_str())));
            message["tool_calls"] = Value::Null;
            append(&mut message, text);
        }
        let is_result = message["role"] == "tool";
        if is_result {
            let result =
                text_of(&message["content"]).ok_or_else(|| refuse("must have text as its content"))?;
            let text = format!("<tool_response>\n{result}\n</tool_response>");
            // Many templates insist that the user and the assistant take turns.
            match messages.last_mut().filter(|_| follows_result) {
                Some(results) => append(results, text),
                None => messages.push(json!({"role": "user", "content": text})),
            }
        } else {
            messages.push(message);
        }
        follows_result = is_result;
    }
    Ok(())
}

fn read_tool(tool: &Value) -> Result<Tool, String> {
    let function = &tool["function"];
    if tool["type"] != "function" || !function.is_object() {
        return Err("must have the type \"function\" and a function".into());
    }
    let is_name = |name: &&str| {
        (1..=LONGEST_NAME).contains(&name.len())
            && name.chars().all(|c| c.is_alphanumeric() || "_-./:".contains(c))
    };
    let name = function["name"].as_str().filter(is_name);
    let name = name.ok_or(format!("needs a name of at most {LONGEST_NAME} letters, digits and _-./:"))?;
    let parameters = match &function["parameters"] {
        Value::Null => json!({"properties": {}}),
        schema @ Value::Object(_) => schema.clone(),
        _ => return Err("must have a JSON schema as its parameters".into()),
    };
    Ok(Tool { name: name.into(), parameters, strict: function["strict"] == true })
}

fn read_call(call: &Value) -> Option<(&str, String)> {
    let arguments = match &call["function"]["arguments"] {
        Value::String(text) => text.clone(),
        Value::Null => "{}".into(),
        other => other.to_string(),
    };
    Some((call["function"]["name"].as_str()?, arguments))
}

fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::Null => Some(String::new()),
        Value::Array(parts) => {
            Some(parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        other => other.as_str().map(str::to_owned),
    }
}

/// Content of a wrong type stays, for the template's check to refuse.
fn append(message: &mut Value, text: String) {
    match &mut message["content"] {
        content if content.is_null() || content == "" => *content = text.into(),
        Value::String(content) => *content += &format!("\n\n{text}"),
        Value::Array(parts) => parts.push(json!({"type": "text", "text": text})),
        _ => {}
    }
}
