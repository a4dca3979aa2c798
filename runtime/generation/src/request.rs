//! What a client asks for.

use std::sync::Arc;

use sinter_image::Placements;
use sinter_plan::Capacity;
use sinter_runtime::check_tokens;
use sinter_text::SamplerSettings;

use crate::{Constraint, ControlTokens, Error};

/// One answer to one prompt.
#[derive(Clone)]
pub struct Request {
    pub prompt: Arc<[u32]>,
    /// Where the prompt has images.
    pub images: Placements,
    /// In a conversation, the length that the prompt had when it ended with the latest user turn. A later
    /// user turn may rewrite all that follows, so sliding and recurrent state is kept from there.
    pub user_turn_end: Option<usize>,
    pub sampling: SamplerSettings,
    /// With zero, the prompt is only prefilled.
    pub max_tokens: Option<u32>,
    /// The text ends just before the first of these.
    pub stops: Vec<String>,
    pub constraint: Option<Constraint>,
    pub shown: ControlTokens,
    /// It may skip a prefix that is already in the KV cache.
    pub reuses_cache: bool,
}

/// What a loaded engine can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub capacity: Capacity,
    pub vocabulary: u32,
}

impl Request {
    /// Plain text, until an end token or a full context.
    pub fn new(prompt: impl Into<Arc<[u32]>>, sampling: SamplerSettings) -> Self {
        Self {
            prompt: prompt.into(),
            images: Placements::default(),
            user_turn_end: None,
            sampling,
            max_tokens: None,
            stops: Vec::new(),
            constraint: None,
            shown: ControlTokens::None,
            reuses_cache: true,
        }
    }
}

impl Bounds {
    /// Most tokens in a prompt and its answer together.
    pub fn longest_sequence(self) -> u32 {
        self.capacity.limits.context.min(self.capacity.kv_tokens())
    }

    /// Sequences that run at once. Each must be able to put a token in every step, and get its logits.
    pub fn slots(self) -> u32 {
        let Capacity { limits, outputs, .. } = self.capacity;
        limits.sequences.min(limits.step_tokens).min(outputs)
    }

    /// Refuses a prompt that could never be answered, even alone.
    pub fn check(self, prompt: &[u32]) -> Result<(), Error> {
        self.check_with_images(prompt, &Placements::default())
    }

    pub fn check_with_images(self, prompt: &[u32], images: &Placements) -> Result<(), Error> {
        let room = self.capacity.limits.step_tokens + 1 - self.slots();
        let (tokens, context, pool) = (prompt.len(), self.capacity.limits.context, self.capacity.kv_tokens());
        if tokens >= context as usize {
            Err(Error::Context { tokens, context })
        } else if tokens >= pool as usize {
            Err(Error::Pool { tokens, pool })
        } else if images.longest_span() > room as usize {
            Err(Error::Image { tokens: images.longest_span(), room })
        } else {
            let mut texts = images.text_of(prompt).filter(|text| !text.is_empty() || prompt.is_empty());
            Ok(texts.try_for_each(|text| check_tokens(text, 0, context, self.vocabulary))?)
        }
    }
}
