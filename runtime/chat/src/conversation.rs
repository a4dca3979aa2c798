//! The one form of a chat request, and the prompt that it becomes.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use sinter_generation::{ControlTokens, Grammars, Request};
use sinter_image::{Attachments, Placements};
use sinter_text::{ChatError, Codec, Draft, UNSETTLED_TOKENS};

use crate::error::Result;
use crate::form::{Layout, Position};
use crate::grammar::Shape;
use crate::history::{self, Renderer};
use crate::reply::{Markup, Offer};
use crate::{CallIds, Dialect, Effort, Error, Grammar, Parser, Subject, Tools};

pub struct Conversation {
    /// As in OpenAI's chat completions: `{"role": "user", "content": "Hello"}`. An assistant's message may have
    /// `reasoning_content` and `tool_calls`, and a `tool` message has a `tool_call_id`. Any order is taken.
    pub messages: Vec<Value>,
    /// Those that the texts of messages have stand-ins for.
    pub images: Attachments,
    pub tools: Tools,
    /// The answer must be JSON that fits it.
    pub schema: Option<Value>,
    /// End with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// The reply goes on from the end of the last message, which must be the assistant's.
    pub continue_final_message: bool,
    /// It overrides `variables`.
    pub effort: Effort,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// A rendered conversation, and the means to hold and read its reply.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Placements,
    pub text: String,
    pub call_ids: CallIds,
    markup: Arc<Markup>,
    position: Position,
    /// The prompt ends in the middle of the reply's text.
    continues: bool,
    user_turn_end: Option<usize>,
    shown: ControlTokens,
    must_call: bool,
    schema: Option<Value>,
}

impl Conversation {
    /// Asks for the assistant's next turn.
    pub fn new(messages: Vec<Value>) -> Self {
        Self {
            messages,
            images: Attachments::default(),
            tools: Tools::default(),
            schema: None,
            add_generation_prompt: true,
            continue_final_message: false,
            effort: Effort::Unset,
            variables: Map::new(),
        }
    }

    /// With `finds_user_turn`, the prompt knows where its latest user turn ends. In a tool loop that takes a
    /// second rendering, and only models with sliding or recurrent state gain by it.
    pub fn render(self, codec: &Codec, dialect: &Dialect, finds_user_turn: bool) -> Result<Prompt> {
        let Self {
            messages,
            images,
            tools,
            schema,
            add_generation_prompt,
            continue_final_message,
            effort,
            mut variables,
        } = self;
        effort.apply(&dialect.switches, &mut variables);
        let template = codec.template().map_err(Error::new)?;
        let messages = history::clean(messages)?;
        let (tokenizer, layout) = (codec.tokenizer(), &dialect.layout);
        let renderer = Renderer { template, tokenizer, dialect, tools: &tools.listed, variables: &variables };
        let render = |messages: &[Value]| -> Result<(Draft, Position)> {
            let mut draft = renderer.render(messages, add_generation_prompt).map_err(refusal)?;
            if add_generation_prompt {
                open_turn(&mut draft, &renderer, messages, effort == Effort::Off);
            }
            let position = layout.position_after(&draft.text());
            Ok((draft, position))
        };

        let continued =
            if continue_final_message { continued_field(&messages, schema.is_some())? } else { None };
        let (draft, position) = match continued {
            Some(field) => continue_reply(&renderer, &messages, field)?,
            None if continue_final_message && messages.len() > 1 => render(&messages[..messages.len() - 1])?,
            None => render(&messages)?,
        };
        let (tokens, placements, text) = images.encode(&draft, tokenizer);
        let last_user =
            messages.iter().rposition(|message| message["role"] == "user").filter(|_| finds_user_turn);
        let user_turn_end = match last_user.filter(|index| index + 1 < messages.len()) {
            Some(index) => render(&messages[..=index]).ok().map(|(then, _)| {
                let then = images.encode(&then, tokenizer).0;
                let common = then.iter().zip(&tokens).take_while(|(then, now)| then == now).count();
                then.len().min(common + UNSETTLED_TOKENS)
            }),
            None => last_user.map(|_| tokens.len()),
        };

        let offer = (!tools.callable.is_empty()).then(|| Offer {
            form: dialect.form.clone(),
            tools: tools.callable.into(),
            several: tools.several.unwrap_or(!dialect.habits.takes_one_call),
        });
        let earlier_calls =
            messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten().count();
        Ok(Prompt {
            tokens,
            images: placements,
            text,
            call_ids: CallIds { shape: dialect.form.ids, earlier_calls },
            markup: Arc::new(Markup::new(layout.clone(), offer, schema.is_some() && !tools.must_call)),
            position,
            continues: continued.is_some(),
            user_turn_end,
            shown: ControlTokens::These(dialect.markup_tokens()),
            must_call: tools.must_call,
            schema,
        })
    }
}

impl Prompt {
    /// Makes a request one for this prompt, whose text keeps the markup that a [`parser`](Self::parser) must see.
    pub fn complete(&self, request: Request) -> Request {
        let (prompt, images) = (self.tokens[..].into(), self.images.clone());
        Request { prompt, images, user_turn_end: self.user_turn_end, shown: self.shown.clone(), ..request }
    }

    pub fn needs_grammar(&self) -> bool {
        self.markup.offer.is_some() || self.schema.is_some()
    }

    /// What the reply may look like.
    pub fn grammar(&self, grammars: &Grammars) -> Result<Grammar> {
        let Self { ref markup, position, must_call, .. } = *self;
        Grammar::new(&Shape { markup, position, schema: self.schema.as_ref(), must_call }, grammars)
    }

    /// Clone it for each reply.
    pub fn parser(&self) -> Parser {
        Parser::new(self.markup.clone(), self.position, self.continues)
    }
}

fn refusal(error: ChatError) -> Error {
    Error::about(Subject::Messages, error)
}

/// Makes up for a template that ends the model's turn after a result, or that has no switch for reasoning.
fn open_turn(draft: &mut Draft, renderer: &Renderer, messages: &[Value], closes_thought: bool) {
    let Dialect { layout, habits, .. } = renderer.dialect;
    let ends_in_result = messages.last().is_some_and(|last| last["role"] == "tool");
    if ends_in_result
        && habits.turn_closer.as_ref().is_some_and(|closer| draft.text().trim_end().ends_with(closer))
    {
        let greeting = [json!({"role": "user", "content": "Hello"})];
        let [closed, opened] =
            [false, true].map(|opens| renderer.render(&greeting, opens).map(|it| it.text()));
        if let (Ok(closed), Ok(opened)) = (closed, opened) {
            draft.push_markup(opened.strip_prefix(&closed).unwrap_or_default());
        }
    }
    if closes_thought && let Position::InThought(tags) = layout.position_after(&draft.text()) {
        draft.push_markup(&layout.thoughts[tags].close.spell(""));
    }
}

/// The field of the last message that the reply goes on from, unless the message is empty.
fn continued_field(messages: &[Value], has_schema: bool) -> Result<Option<&'static str>> {
    let refuse =
        |subject, need| Err(Error::about(subject, format!("to be continued, the final message {need}")));
    let last = &messages[messages.len() - 1];
    if last["role"] != "assistant" || last["tool_calls"].is_array() {
        return refuse(Subject::Messages, "must be the assistant's, without tool calls");
    } else if has_schema && last["content"] != "" {
        return refuse(Subject::Schema, "must not have begun an answer that a schema is to hold");
    }
    Ok(["content", "reasoning_content"]
        .into_iter()
        .find(|&field| last[field].as_str().is_some_and(|it| !it.is_empty())))
}

/// The conversation up to the end of that field's text.
fn continue_reply(renderer: &Renderer, messages: &[Value], field: &str) -> Result<(Draft, Position)> {
    let (mut marked, word) = (messages.to_vec(), history::random_word());
    let text = messages[messages.len() - 1][field].as_str().unwrap_or_default();
    let layout = &renderer.dialect.layout;
    // A thought is continued from the prompt that opens one, since templates drop or reword finished thoughts.
    let thought = if field == "content" { open_thought(layout, text) } else { Some((0, text)) };
    if let Some((tags, thought)) = thought.filter(|_| !layout.thoughts.is_empty() && messages.len() > 1) {
        let mut draft = renderer.render(&messages[..messages.len() - 1], true).map_err(refusal)?;
        let tags = match layout.position_after(&draft.text()) {
            Position::InThought(tags) => tags,
            _ => {
                draft.push_markup(&layout.thoughts[tags].open.spell(""));
                tags
            }
        };
        draft.push_text(renderer.tokenizer, &renderer.dialect.protocol, thought);
        return Ok((draft, Position::InThought(tags)));
    }
    marked[messages.len() - 1][field] = format!("{text}{word}").into();
    let mut draft = renderer.render(&marked, false).map_err(refusal)?;
    if !draft.cut_at(&word) {
        return Err(Error::about(
            Subject::Messages,
            "the chat template leaves out the text that is to be continued",
        ));
    }
    Ok((draft, Position::InAnswer))
}

/// The tags and the text of a thought that `text` opens and does not close.
fn open_thought<'a>(layout: &Layout, text: &'a str) -> Option<(usize, &'a str)> {
    layout.thoughts.iter().enumerate().find_map(|(index, tags)| {
        let thought = text.trim_start().strip_prefix(&tags.open.spell(""))?;
        (!thought.contains(&tags.close.spell(""))).then_some((index, thought))
    })
}
