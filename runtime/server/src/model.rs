//! What the server knows of a model before its weights are loaded.

use std::sync::OnceLock;

use sinter_runtime::{Limits, PlanFile};
use sinter_text::{ChatError, ChatTemplate, TextModel, Tokenizer};

use crate::Error;
use crate::error::{ApiError, ApiResult};
use crate::grammar::Grammars;
use crate::reply::Dialect;

/// The text side of a served model.
pub struct Model {
    /// The name in `/v1/models` and in replies.
    pub name: String,
    pub(crate) limits: Limits,
    /// The length of a row of logits, which may differ from the tokenizer's size.
    pub(crate) vocabulary: u32,
    pub(crate) tokenizer: Tokenizer,
    /// A model whose template cannot be parsed still completes text.
    pub(crate) template: Result<ChatTemplate, ChatError>,
    pub(crate) dialect: Dialect,
    grammars: OnceLock<ApiResult<Grammars>>,
}

impl Model {
    /// `limits` are those that the engine will have. `template` takes the place of the model's own.
    pub fn of_plan(plan: &PlanFile, limits: Limits, template: Option<&str>) -> Result<Self, Error> {
        let mut text = TextModel::from_bytes(plan.text().ok_or(Error::NoTokenizer)?)?;
        if let Some(template) = template {
            ChatTemplate::from_source(template)?;
            text.chat_template = Some(template.into());
            text.named_chat_templates.clear();
        }
        let name = plan.path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Self::new(name, &text, limits, plan.manifest().model.vocabulary)
    }

    /// `vocabulary` is the length of a row of logits.
    pub fn new(name: String, text: &TextModel, limits: Limits, vocabulary: u32) -> Result<Self, Error> {
        let tokenizer = Tokenizer::new(text)?;
        let template = ChatTemplate::new(text);
        let dialect = Dialect::detect(template.as_ref().ok(), &tokenizer);
        Ok(Self { name, limits, vocabulary, tokenizer, template, dialect, grammars: OnceLock::new() })
    }

    /// What the operator should hear once, at the start.
    pub fn warnings(&self) -> Vec<String> {
        let about_template = match &self.template {
            Ok(template) => template.warning().map(str::to_owned),
            Err(error) => Some(format!("{error}; chat requests will be refused")),
        };
        self.tokenizer.warnings().iter().cloned().chain(about_template).collect()
    }

    /// Sequences that run at once. Each must be able to put a token in every step.
    pub fn slots(&self) -> u32 {
        self.limits.sequences.min(self.limits.step_tokens)
    }

    /// Built on first use, since the index of the vocabulary takes time and memory.
    pub(crate) fn grammars(&self) -> ApiResult<&Grammars> {
        self.grammars.get_or_init(|| Grammars::new(self)).as_ref().map_err(ApiError::clone)
    }

    /// The end tokens that have a logit.
    pub(crate) fn end_tokens(&self) -> impl Iterator<Item = u32> {
        self.tokenizer.end_of_generation().iter().copied().filter(|&token| token < self.vocabulary)
    }
}
