//! Messages to a prompt, through the model's Jinja template.

mod guard;
mod jinja;
mod messages;
mod python;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Map, Value};

use self::guard::{GuardedText, mark_value};
use self::messages::Dialect;
use crate::{TextModel, Tokenizer};

pub struct ChatTemplate {
    default: Variant,
    /// Some models have a second template for requests with tools.
    tool_use: Option<Variant>,
    warning: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct ChatRequest {
    /// In OpenAI's form: `{"role": "user", "content": "Hello"}`.
    pub messages: Vec<Value>,
    /// In OpenAI's form: `{"type": "function", "function": {..}}`.
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
    /// End with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// The time that `strftime_now` shows, in the local time zone.
    pub now: SystemTime,
}

impl ChatRequest {
    /// A request for the assistant's next turn, made now.
    pub fn new(messages: Vec<Value>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            kwargs: Map::new(),
            add_generation_prompt: true,
            now: SystemTime::now(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChatPrompt {
    /// Ready to run, with one BOS if the model or its template wants one.
    pub tokens: Vec<u32>,
    /// What the template wrote. Do not encode it again: it no longer tells markup from the text of messages.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChatError {
    /// The template called `raise_exception` with this text: it does not accept the conversation.
    #[error("{0}")]
    Raised(String),
    #[error("{0}")]
    InvalidRequest(String),
    #[error("the chat template passed its limit of {0}")]
    TooMuchWork(String),
    #[error("the chat template cannot be parsed: {0}")]
    Syntax(String),
    #[error("the chat template failed: {0}")]
    Failed(String),
}

impl ChatTemplate {
    /// The model's own template, or ChatML with a warning if it has none.
    pub fn new(model: &TextModel) -> Result<Self, ChatError> {
        let named = |name| model.named_chat_templates.get(name);
        let sources = [model.chat_template.as_ref(), named("default"), named("tool_use")];
        let source = sources.into_iter().flatten().find(|source| !source.trim().is_empty());
        Ok(Self {
            default: Variant::new(source.map_or(CHATML, String::as_str))?,
            tool_use: named("tool_use").map(|source| Variant::new(source)).transpose()?,
            warning: source.is_none().then_some(
                "the model has no chat template, so ChatML is used; it may be a base model that cannot chat",
            ),
        })
    }

    /// A template that takes the place of the model's own.
    pub fn from_source(source: &str) -> Result<Self, ChatError> {
        Ok(Self { default: Variant::new(source)?, tool_use: None, warning: None })
    }

    /// What the user should hear once before the first chat.
    pub fn warning(&self) -> Option<&str> {
        self.warning
    }

    /// The Jinja source that serves requests with or without tools.
    pub fn source(&self, has_tools: bool) -> &str {
        &self.variant(has_tools).source
    }

    /// Only the template's own markup becomes control tokens. Nothing in the request does.
    pub fn render(&self, tokenizer: &Tokenizer, request: &ChatRequest) -> Result<ChatPrompt, ChatError> {
        if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| request.kwargs.contains_key(name)) {
            return Err(ChatError::InvalidRequest(format!("the template variable {name:?} cannot be set")));
        }
        let variant = self.variant(!request.tools.is_empty());
        let mut messages = variant.dialect.normalize(&request.messages)?;
        let mut parsed = messages.clone();
        messages::parse_arguments(&mut parsed);
        let rendered = match variant.template.render(variables(tokenizer, request, &parsed)) {
            // A few templates, DeepSeek's among them, add the arguments to a string and so need them as text.
            Err(error @ ChatError::Failed(_)) if messages::write_arguments(&mut messages) => {
                variant.template.render(variables(tokenizer, request, &messages)).map_err(|_| error)
            }
            result => result,
        }?;
        let guarded = GuardedText::from_marked(&rendered);
        Ok(ChatPrompt { tokens: encode(tokenizer, &guarded), text: guarded.text })
    }

    fn variant(&self, has_tools: bool) -> &Variant {
        self.tool_use.as_ref().filter(|_| has_tools).unwrap_or(&self.default)
    }
}

const LONGEST_PROMPT: usize = 64 << 20;
const RESERVED_VARIABLES: [&str; 4] = ["messages", "tools", "bos_token", "eos_token"];
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

struct Variant {
    source: String,
    template: jinja::Template,
    dialect: Dialect,
}

impl Variant {
    fn new(source: &str) -> Result<Self, ChatError> {
        // llama.cpp takes this name in place of a template.
        let source = if source == "chatml" { CHATML } else { source };
        Ok(Self {
            source: source.into(),
            template: jinja::Template::new(source)?,
            dialect: Dialect::of(source),
        })
    }
}

fn variables(tokenizer: &Tokenizer, request: &ChatRequest, messages: &[Value]) -> minijinja::Value {
    let marked = |value| minijinja::Value::from_serialize(mark_value(tokenizer, value));
    let spelling =
        |token: Option<u32>| String::from_utf8_lossy(token.map_or(&[], |token| tokenizer.piece(token)));
    let none = minijinja::Value::from(());
    let tools = request.tools.iter().map(marked).collect();
    let mut variables = BTreeMap::from([
        ("messages", messages.iter().map(marked).collect()),
        ("tools", if request.tools.is_empty() { none.clone() } else { tools }),
        ("documents", none),
        ("add_generation_prompt", request.add_generation_prompt.into()),
        ("bos_token", spelling(tokenizer.bos()).into()),
        ("eos_token", spelling(tokenizer.eos()).into()),
        ("strftime_now", jinja::strftime_at(request.now.into())),
    ]);
    variables.extend(request.kwargs.iter().map(|(name, value)| (name.as_str(), marked(value))));
    variables.into()
}

fn encode(tokenizer: &Tokenizer, guarded: &GuardedText) -> Vec<u32> {
    let text = guarded.text.as_bytes();
    // The template's BOS is taken off as text, since a file may not type it as a control token.
    let bos = tokenizer.bos().map_or(&[][..], |bos| tokenizer.piece(bos));
    let start = if text.starts_with(bos) && guarded.allows_control(0..bos.len()) { bos.len() } else { 0 };
    let mut tokens = Vec::from_iter(tokenizer.bos().filter(|_| start > 0 || tokenizer.adds_bos()));
    let allows_control =
        |bytes: std::ops::Range<usize>| guarded.allows_control(start + bytes.start..start + bytes.end);
    tokenizer.encode_into(&text[start..], allows_control, &mut tokens);
    tokens
}
