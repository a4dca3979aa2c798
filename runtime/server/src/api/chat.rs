//! `/v1/chat/completions`

use serde_json::{Value, json};
use sinter_chat::Conversation;

use super::choices::Choices;
use super::options::{self, MOST_LOGPROBS};
use super::{Fields, Prepared, conversation, images, tools};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

pub fn prepare_chat(mut fields: Fields, shared: &Shared) -> ApiResult<Prepared> {
    let top_logprobs =
        match (fields.or("logprobs", false)?, fields.whole_number("top_logprobs", 0, MOST_LOGPROBS)?) {
            (true, count) => count.or(Some(0)),
            (false, None | Some(0)) => None,
            (false, _) => {
                return Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs to be true"));
            }
        };
    let request = options::request(&mut fields, top_logprobs, shared)?;
    let mut conversation = read_conversation(&mut fields, shared)?;
    conversation.schema = options::answer_schema(&mut fields)?;
    let (mut work, call_ids) = conversation::work(conversation, request, &mut fields, shared)?;
    match fields.get::<String>("reasoning_format")?.as_deref() {
        None | Some("auto" | "deepseek") => {}
        Some("none") => work.parser.inline_thoughts(),
        Some(_) => {
            return Err(ApiError::invalid(
                "reasoning_format",
                "reasoning_format must be auto, deepseek or none",
            ));
        }
    }
    work.prompts = options::choices(&mut fields, work.prompts)?;
    let delivery = options::delivery(&mut fields)?;
    let writer = Box::new(Choices::of_chat(&shared.model, &work, delivery, call_ids));
    Ok(Prepared { work, delivery, writer })
}

/// `/v1/chat/completions/input_tokens`
pub fn count_chat_tokens(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    conversation::count_tokens(read_conversation(&mut fields, shared)?, shared).map(|count| count.to_string())
}

/// `/apply-template`: the prompt that a chat request would run.
pub fn apply_template(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    let model = &shared.model;
    let prompt = read_conversation(&mut fields, shared)?.render(&model.codec, &model.dialect, false)?;
    Ok(json!({"prompt": prompt.text}).to_string())
}

fn read_conversation(fields: &mut Fields, shared: &Shared) -> ApiResult<Conversation> {
    let (mut messages, effort): (Vec<Value>, _) = (fields.required("messages")?, read_effort(fields)?);
    let images = images::take(&mut messages, "messages", shared)?;
    let mut conversation = conversation::start(messages, images, effort, fields, shared)?;
    conversation.tools = tools::read(fields)?;
    conversation.add_generation_prompt = fields.or("add_generation_prompt", true)?;
    conversation.continue_final_message = fields.or("continue_final_message", false)?;
    Ok(conversation)
}

/// OpenAI's word for the effort. Clients of OpenRouter, DeepSeek and Qwen's own service each have another field.
fn read_effort(fields: &mut Fields) -> ApiResult<Option<String>> {
    let (reasoning, thinking) =
        (fields.value("reasoning").unwrap_or_default(), fields.value("thinking").unwrap_or_default());
    let word = fields.get("reasoning_effort")?.or(reasoning["effort"].as_str().map(String::from));
    let by_type = thinking["type"].as_str().map(|kind| kind != "disabled");
    let switches = [&reasoning, &reasoning["enabled"], &thinking].map(Value::as_bool);
    let is_on = fields.get("enable_thinking")?.or(by_type).or(switches.into_iter().flatten().next());
    Ok(word.or(is_on.map(|is_on| if is_on { "on" } else { "none" }.into())))
}
