use std::sync::mpsc::SyncSender;
use std::time::Duration;

use serde_json::{Map, Value};
use sinter_chat::Effort;
use sinter_plan::serving;
use sinter_text::SamplerSettings;

/// What the operator chooses. Start from the default, and set its fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// A request must carry one of these. With none, no key is asked for.
    pub api_keys: Vec<String>,
    /// Web origins whose pages may call the server; `*` stands for all.
    pub cors_origins: Vec<String>,
    /// Whether `/` has a page to chat in.
    pub chat_page: bool,
    /// A larger request body is refused with 413.
    pub max_body_bytes: usize,
    /// Sequences that may wait for a slot. Further requests are refused with 429.
    pub max_queue: u32,
    /// The time that a client has to send its headers, to send its body, and to take more of a reply.
    pub idle_timeout: Duration,
    /// A ceiling on the new tokens of each answer.
    pub max_tokens: Option<u32>,
    /// Copies of sliding or recurrent state that are kept in host memory for each slot, so that later prompts
    /// can skip their common prefix.
    pub checkpoints: u32,
    /// Where a plan's checkpoints would take more memory than this, its slots share as many as fit, and at
    /// least one slot's.
    pub checkpoint_budget_bytes: u64,
    /// Used where a request does not say otherwise.
    pub sampling: SamplerSettings,
    /// Variables for the chat template, which a request's own override.
    pub template_variables: Map<String, Value>,
    /// How much the model reasons, where a request does not say.
    #[doc(hidden)]
    pub effort: Effort,
    /// `/slots` answers.
    pub shows_slots: bool,
    /// Gets a line for each refusal and each answer, never with text from either side. Lines are dropped
    /// while it is full.
    pub log: Option<SyncSender<String>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            cors_origins: Vec::new(),
            chat_page: true,
            max_body_bytes: serving::BODY_BYTES,
            max_queue: serving::QUEUED_SEQUENCES,
            idle_timeout: Duration::from_secs(75),
            max_tokens: None,
            checkpoints: serving::CHECKPOINTS_PER_SEQUENCE,
            checkpoint_budget_bytes: serving::CHECKPOINT_BUDGET_BYTES,
            sampling: SamplerSettings::default(),
            template_variables: Map::new(),
            effort: Effort::Unset,
            shows_slots: true,
            log: None,
        }
    }
}

impl Config {
    pub(crate) fn checkpoint_count(&self, slots: u32, each_bytes: u64) -> u64 {
        serving::checkpoints(slots, self.checkpoints, each_bytes, self.checkpoint_budget_bytes)
    }

    pub(crate) fn log(&self, line: std::fmt::Arguments) {
        if let Some(log) = &self.log {
            log.try_send(line.to_string()).ok();
        }
    }
}
