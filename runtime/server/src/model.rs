//! What the server knows of a model before its weights are loaded.

use std::sync::{Arc, OnceLock};

use sinter_chat::Dialect;
use sinter_embedding::Output;
use sinter_generation::{ControlTokens, Grammars};
use sinter_image::Preparer;
use sinter_runtime::{Limits, PlanFile};
use sinter_text::{Codec, SamplerSettings, Tokenizer};

use crate::error::{ApiError, ApiResult};

/// The text side of a served model.
pub struct Model {
    /// The name in `/v1/models` and in replies.
    pub name: String,
    /// Further names that requests may use.
    pub aliases: Vec<String>,
    /// Where it is present, it takes the place of the server's own defaults.
    pub sampling: Option<SamplerSettings>,
    pub(crate) limits: Limits,
    /// The length of a row of logits, which may differ from the tokenizer's size.
    pub(crate) vocabulary: u32,
    pub(crate) codec: Arc<Codec>,
    pub(crate) dialect: Dialect,
    /// Present if it embeds or ranks, and so does not generate.
    pub(crate) output: Option<Output>,
    /// Present if it takes images.
    pub(crate) preparer: Option<Arc<Preparer>>,
    grammars: OnceLock<ApiResult<Grammars>>,
}

/// What a route needs of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ability {
    Generate,
    Embed,
    Rank,
}

impl Ability {
    /// As `/v1/models` lists it.
    pub fn name(self) -> &'static str {
        ["completion", "embedding", "rerank"][self as usize]
    }

    fn describe(self) -> &'static str {
        ["generate text", "embed texts", "rerank documents"][self as usize]
    }
}

impl Model {
    /// `limits` are those that the engine will have. The name is that of the plan's file.
    pub fn new(plan: &PlanFile, codec: Codec, limits: Limits) -> Self {
        let name = plan.path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let output = Output::of(plan);
        // The texts in a step take no slots.
        let limits = if output.is_some() { Limits { sequences: 1, ..limits } } else { limits };
        let preparer = plan.manifest().vision.as_ref().map(Preparer::new);
        Self { output, preparer, ..Self::without_plan(name, codec, limits, plan.vocabulary()) }
    }

    /// For a backend that is no engine.
    #[doc(hidden)]
    pub fn without_plan(name: String, codec: Codec, limits: Limits, vocabulary: u32) -> Self {
        let dialect = Dialect::detect(codec.template().ok(), codec.tokenizer());
        Self {
            name,
            aliases: Vec::new(),
            sampling: None,
            limits,
            vocabulary,
            codec: Arc::new(codec),
            dialect,
            output: None,
            preparer: None,
            grammars: OnceLock::new(),
        }
    }

    /// Sequences that run at once. Each must be able to put a token in every step.
    pub fn slots(&self) -> u32 {
        self.limits.sequences.min(self.limits.step_tokens)
    }

    pub(crate) fn ability(&self) -> Ability {
        match self.output {
            None => Ability::Generate,
            Some(Output::Vector { .. }) => Ability::Embed,
            Some(Output::Score { .. }) => Ability::Rank,
        }
    }

    pub(crate) fn require(&self, wanted: Ability) -> ApiResult<()> {
        let own = self.ability();
        if own == wanted {
            return Ok(());
        }
        let route = ["/v1/chat/completions", "/v1/embeddings", "/v1/rerank"][own as usize];
        let message = format!(
            "the model {} cannot {}; it can {}, at {route}",
            self.name,
            wanted.describe(),
            own.describe()
        );
        Err(ApiError::invalid("model", message).with_code("model_not_supported"))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        self.codec.tokenizer()
    }

    /// The first call builds the index of the vocabulary, and others wait for it.
    pub(crate) fn grammars(&self) -> ApiResult<&Grammars> {
        let build = || {
            Grammars::new(self.tokenizer(), self.vocabulary, &self.markup()).map_err(ApiError::bad_request)
        };
        self.grammars.get_or_init(build).as_ref().map_err(ApiError::clone)
    }

    /// Markup is text to a grammar, as it is to the parser.
    pub(crate) fn markup(&self) -> ControlTokens {
        ControlTokens::These(self.dialect.markup_tokens())
    }

    /// The end tokens that have a logit.
    pub(crate) fn end_tokens(&self) -> impl Iterator<Item = u32> {
        self.tokenizer().end_of_generation().iter().copied().filter(|&token| token < self.vocabulary)
    }
}
