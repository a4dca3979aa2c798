//! A plan's tokenizer and chat template, loaded together.

use crate::{ChatError, ChatTemplate, CorruptTextModel, ModelSampling, TextModel, Tokenizer, TokenizerError};

/// What turns a user's text into one model's tokens, and back.
pub struct Codec {
    tokenizer: Tokenizer,
    /// A model whose template cannot be used still continues raw prompts.
    template: Result<ChatTemplate, ChatError>,
    pub(crate) sampling: ModelSampling,
    rerank_template: Option<String>,
}

/// Why a plan cannot take text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    #[error("this plan's model has no tokenizer")]
    NoTokenizer,
    #[error(transparent)]
    Corrupt(#[from] CorruptTextModel),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
}

impl Codec {
    /// `stored` is what `PlanFile::text` gives.
    pub fn load(stored: Option<&[u8]>) -> Result<Self, CodecError> {
        let model = TextModel::from_bytes(stored.ok_or(CodecError::NoTokenizer)?)?;
        Ok(Self {
            tokenizer: Tokenizer::new(&model)?,
            template: ChatTemplate::new(&model),
            rerank_template: model.named_chat_templates.get("rerank").cloned(),
            sampling: model.sampling,
        })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn template(&self) -> Result<&ChatTemplate, ChatError> {
        self.template.as_ref().map_err(ChatError::clone)
    }

    /// The prompt of a decoder that ranks, with `{query}` and `{document}` in it.
    #[doc(hidden)]
    pub fn rerank_template(&self) -> Option<&str> {
        self.rerank_template.as_deref()
    }

    /// Takes this template in place of the model's own.
    pub fn set_template(&mut self, template: ChatTemplate) {
        self.template = Ok(template);
    }

    /// Faults of the tokenizer and the template that the user should hear of once, before a chat.
    pub fn warnings(&self) -> Vec<String> {
        let about_template = match &self.template {
            Ok(template) => template.warning().map(str::to_owned),
            Err(error) => Some(format!("{error}; only raw prompts will work")),
        };
        self.tokenizer.warnings().iter().cloned().chain(about_template).collect()
    }
}
