//! `/v1/chat/completions`

use std::sync::Arc;

use serde_json::{Map, json};
use sinter_text::{ChatPrompt, ChatRequest};

use super::fields::{count_values, limit_values};
use super::options::{self, MOST_LOGPROBS};
use super::tools::Offer;
use super::{Fields, Prepared, Style, history};
use crate::error::{ApiError, ApiResult};
use crate::grammar::{Answer, Calls, Shape};
use crate::reply::Toolbox;
use crate::server::Shared;

struct Conversation {
    prompt: ChatPrompt,
    offer: Offer,
    earlier_calls: usize,
}

pub fn prepare_chat(mut fields: Fields, shared: &Shared) -> ApiResult<Prepared> {
    let (model, form) = (&shared.model, shared.model.dialect.form);
    let top_logprobs =
        match (fields.or("logprobs", false)?, fields.whole_number("top_logprobs", 0, MOST_LOGPROBS)?) {
            (true, count) => count.or(Some(0)),
            (false, None | Some(0)) => None,
            (false, _) => {
                return Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs to be true"));
            }
        };
    let mut recipe = options::recipe(&mut fields, top_logprobs, shared)?;
    let Conversation { prompt, offer, earlier_calls } = Conversation::read(&mut fields, shared)?;
    options::check_prompt(&prompt.tokens, "messages", model)?;

    let reasoning = model.dialect.reasoning_after(&prompt.text);
    let schema = options::answer_schema(&mut fields)?;
    let answer =
        if offer.must_call { Answer::None } else { schema.as_ref().map_or(Answer::Text, Answer::Json) };
    let has_tools = !offer.callable.is_empty();
    if has_tools || schema.is_some() {
        let calls = has_tools.then_some(Calls { form, tools: &offer.callable, several: offer.several });
        recipe.constraint = Some(model.grammars()?.compile(&Shape { reasoning, answer, calls })?);
    }
    recipe.shows_markup = true;
    let (names, parameters) = offer.callable.into_iter().map(|tool| (tool.name, tool.parameters)).unzip();
    Ok(Prepared {
        prompts: options::choices(&mut fields, vec![prompt.tokens])?,
        recipe,
        delivery: options::delivery(&mut fields)?,
        style: Style::Chat {
            reasoning,
            tools: has_tools.then(|| Arc::new(Toolbox { form, names, parameters })),
            earlier_calls,
        },
    })
}

/// `/apply-template`: the prompt that a chat request would run.
pub fn apply_template(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    Ok(json!({"prompt": Conversation::read(&mut fields, shared)?.prompt.text}).to_string())
}

impl Conversation {
    fn read(fields: &mut Fields, shared: &Shared) -> ApiResult<Self> {
        let (model, dialect) = (&shared.model, &shared.model.dialect);
        let template = model.codec.template().map_err(ApiError::bad_request)?;
        let mut request = ChatRequest::new(fields.required("messages")?);
        if request.messages.is_empty() {
            return Err(ApiError::invalid("messages", "messages must not be empty"));
        }
        if let Some(index) = request.messages.iter().position(|message| !message.is_object()) {
            return Err(ApiError::invalid("messages", format!("messages[{index}] must be an object")));
        }
        let calls =
            || request.messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
        let arguments = calls().filter_map(|call| call["function"]["arguments"].as_str());
        limit_values("the arguments of calls have", arguments.map(count_values).sum(), 0)?;
        let earlier_calls = calls().count();

        let offer = Offer::read(fields, dialect.form)?;
        history::fit_calls(&mut request.messages, dialect)?;
        if dialect.template_lists_tools {
            request.tools = offer.listed.clone();
        } else if !offer.listed.is_empty() {
            history::describe_tools(&offer.listed, dialect, &mut request.messages);
        }
        request.add_generation_prompt = fields.or("add_generation_prompt", true)?;
        request.kwargs = shared.config.template_variables.clone();
        request
            .kwargs
            .extend(fields.value("reasoning_effort").map(|effort| ("reasoning_effort".into(), effort)));
        request.kwargs.extend(fields.or("chat_template_kwargs", Map::new())?);

        let prompt = template
            .render(model.tokenizer(), &request)
            .map_err(|error| ApiError::invalid("messages", error))?;
        Ok(Self { prompt, offer, earlier_calls })
    }
}
