//! What the protocols for chat have in common, once each has read its messages.

use serde_json::{Map, Value, json};
use sinter_chat::{CallIds, Conversation, Effort, Parser};
use sinter_generation::Request;
use sinter_image::Attachments;

use super::cutoff::Cutoff;
use super::fields::{count_values, limit_values};
use super::{Fields, Rules, Work, options};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

/// A conversation with the template's variables. `effort` is a word of OpenAI's API.
pub fn start(
    messages: Vec<Value>,
    images: Attachments,
    effort: Option<String>,
    fields: &mut Fields,
    shared: &Shared,
) -> ApiResult<Conversation> {
    let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let arguments = calls.filter_map(|call| call["function"]["arguments"].as_str());
    limit_values("the arguments of calls have", arguments.map(count_values).sum(), 0)?;

    let mut conversation = Conversation { images, ..Conversation::new(messages) };
    let own_variables: Map<String, Value> = fields.or("chat_template_kwargs", Map::new())?;
    conversation.variables.clone_from(&shared.config.template_variables);
    // A request that sets the template's switch itself has the last word.
    let switches = ["enable_thinking", "thinking", "reasoning_effort"];
    if switches.iter().any(|name| own_variables.contains_key(*name)) {
        conversation.variables.extend(effort.map(|word| ("reasoning_effort".into(), word.into())));
    } else if let Some(word) = effort {
        conversation.effort = Effort::named(&word);
    } else if fields.peek("grammar").as_str().is_some_and(|source| !source.is_empty()) {
        // A grammar holds from the first token, which leaves no room for reasoning.
        conversation.effort = Effort::Off;
    } else {
        conversation.effort = shared.config.effort.clone();
    }
    conversation.variables.extend(own_variables);
    Ok(conversation)
}

/// The work for one reply, and the maker of ids for its calls.
pub fn work(
    conversation: Conversation,
    request: Request,
    fields: &mut Fields,
    shared: &Shared,
) -> ApiResult<(Work, CallIds)> {
    let model = &shared.model;
    let prompt = conversation.render(&model.codec, &model.dialect, shared.engine()?.has_checkpoints)?;
    let checked = shared.engine()?.bounds.check_with_images(&prompt.tokens, &prompt.images);
    checked.map_err(|error| ApiError { param: Some("messages"), ..error.into() })?;
    let (rules, parser) = match options::gbnf(fields, &request, prompt.needs_grammar(), shared)? {
        Some(source) => (Some(Rules::Gbnf(source)), Parser::plain()),
        None if prompt.needs_grammar() => {
            (Some(Rules::Schemas(prompt.grammar(model.grammars()?)?)), prompt.parser())
        }
        None => (None, prompt.parser()),
    };
    let request = prompt.complete(request);
    let prompts = vec![request.prompt.clone()];
    Ok((Work { prompts, request, rules, parser, cutoff: Cutoff::read(fields)? }, prompt.call_ids))
}

/// The length of the prompt, even where the context could not hold it.
pub fn count_tokens(conversation: Conversation, shared: &Shared) -> ApiResult<Value> {
    let prompt = conversation.render(&shared.model.codec, &shared.model.dialect, false)?;
    Ok(json!({"input_tokens": prompt.tokens.len()}))
}
