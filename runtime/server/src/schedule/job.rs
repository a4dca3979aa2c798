//! What passes between a request and the scheduler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sinter_text::{Logprobs, SamplerSettings};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::ApiError;
use crate::grammar::Constraint;

/// One answer to one prompt.
pub struct Job {
    /// Its index among the choices of its request.
    pub choice: usize,
    /// Checked to be shorter than the context and inside the vocabulary.
    pub prompt: Arc<[u32]>,
    pub recipe: Arc<Recipe>,
    /// The job is dropped once nobody receives these. Their number is bounded by the context.
    pub events: UnboundedSender<(usize, Event)>,
    pub queued_at: Instant,
    pub _place: OwnedSemaphorePermit,
}

/// How to write the answers of a request.
pub struct Recipe {
    pub sampling: SamplerSettings,
    pub max_tokens: u32,
    pub stops: Vec<String>,
    pub constraint: Option<Constraint>,
    /// Control tokens that mark reasoning and tool calls become text, for the parser to find.
    pub shows_markup: bool,
    pub reuses_cache: bool,
}

pub enum Event {
    /// The text lags behind the tokens while it may be the start of a stop string or of a character.
    Text {
        text: String,
        token: Option<(u32, Logprobs)>,
    },
    Finished(Summary),
    Failed(ApiError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub new_tokens: usize,
    /// From getting a slot to the first token, and from there to the last.
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

impl Job {
    pub fn send(&self, event: Event) {
        self.events.send((self.choice, event)).ok();
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }
}
