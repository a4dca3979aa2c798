//! The tools of a chat completion.

use std::collections::HashSet;

use serde_json::Value;
use sinter_chat::{ToolChoice, Tools};

use super::Fields;
use crate::error::{ApiError, ApiResult};

pub fn read(fields: &mut Fields) -> ApiResult<Tools> {
    let mut tools: Vec<Value> = fields.or("tools", Vec::new())?;
    let mut choice = fields.or("tool_choice", Value::from("auto"))?;
    if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
        let allowed: HashSet<_> = allowed.iter().map(name_of).collect();
        tools.retain(|tool| allowed.contains(&name_of(tool)));
        choice = choice["allowed_tools"]["mode"].clone();
    }
    let choice = match (choice.as_str(), name_of(&choice)) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => {
            let message = "tool_choice must be none, auto, required, allowed_tools or a function by name";
            return Err(ApiError::invalid("tool_choice", message));
        }
    };
    Ok(Tools::new(tools, choice, fields.get("parallel_tool_calls")?)?)
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}
