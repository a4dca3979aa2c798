//! A request inside the scheduler.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use sinter_image::{Encoder, Placements, Room};
use sinter_runtime::Span;
use sinter_text::{Codec, SamplerState};

use crate::kv_pool::{KvPool, Lease, PAGE};
use crate::sampling::Picker;
use crate::speculation::{Acceptance, Ngrams, Round};
use crate::state::Stops;
use crate::{Bounds, Error, Finish, Request, mailbox};

pub(crate) struct Sequence {
    /// Its place in the order of arrival.
    pub id: u64,
    pub queued_at: Instant,
    /// Choices of one request share it. It becomes the lease's tokens when the sequence first has a slot.
    pub prompt: Arc<[u32]>,
    pub images: Placements,
    pub lease: Lease,
    pub stops: Stops,
    pub reuses_cache: bool,
    pub mailbox: mailbox::Sender,
    /// Absent while a worker has it.
    pub picker: Option<Box<Picker>>,
    /// The most tokens that it may reach, and the reason.
    pub longest: usize,
    pub at_longest: Finish,

    /// The KV pool has room for it. Otherwise it holds no pages.
    pub is_admitted: bool,
    /// Its reader is behind.
    pub is_paused: bool,
    /// Its latest logits have yet to become a token.
    pub awaits_token: bool,
    /// Those logits while they wait for their mask, and then a row for each open draft.
    pub logits: VecDeque<Vec<f32>>,
    /// Once set, it runs no more, and leaves when its picker is back.
    pub ending: Option<Ending>,
    /// The most tokens that it has ever had in the KV cache.
    pub furthest: usize,
    pub served_in: u64,
    /// Its tokens in the current step, without drafts.
    pub share: usize,

    pub round: Round,
    pub acceptance: Acceptance,
    pub ngrams: Ngrams,
    /// The tokens that a draft model has in its state slot.
    pub drafted: usize,
}

pub(crate) enum Ending {
    Finished(Finish),
    Failed(Error),
    /// Its reader wants no more.
    Closed,
}

impl Sequence {
    pub fn new(
        request: Request,
        bounds: Bounds,
        codec: Arc<Codec>,
        mailbox: mailbox::Sender,
    ) -> Result<Self, Error> {
        let Request { prompt, images, sampling, max_tokens, constraint, reuses_cache, user_turn_end, .. } =
            request;
        let mut sampler = SamplerState::with_codec(sampling, bounds.vocabulary as usize, Some(codec))?;
        sampler.observe(&prompt);
        let room = bounds.longest_sequence() as usize;
        let asked = max_tokens.map(|tokens| prompt.len() + tokens as usize).filter(|&length| length <= room);
        Ok(Self {
            id: 0,
            queued_at: Instant::now(),
            lease: Lease::default(),
            stops: Stops::new(user_turn_end),
            prompt,
            images,
            reuses_cache,
            mailbox,
            picker: Some(Box::new(Picker { sampler, constraint })),
            longest: asked.unwrap_or(room),
            at_longest: if asked.is_some() { Finish::MaxTokens } else { Finish::ContextFull },
            is_admitted: false,
            is_paused: false,
            awaits_token: false,
            logits: VecDeque::new(),
            ending: None,
            furthest: 0,
            served_in: 0,
            share: 0,
            round: Round::default(),
            acceptance: Acceptance::default(),
            ngrams: Ngrams::default(),
            drafted: 0,
        })
    }

    /// Whether it would run if it had its pages.
    pub fn is_ready(&self) -> bool {
        self.ending.is_none() && !self.is_paused && !self.awaits_token
    }

    pub fn can_run(&self) -> bool {
        self.is_admitted && self.is_ready()
    }

    /// It is in its prompt, or computes its tokens again after a preemption.
    pub fn is_prefilling(&self) -> bool {
        self.lease.tokens.len() == self.prompt.len() || self.lease.pending() > 1
    }

    /// The pages that it will soon hold: for its tokens so far, and a page of answer.
    pub fn pages_wanted(&self) -> usize {
        (self.lease.tokens.len() + PAGE).min(self.longest).div_ceil(PAGE)
    }

    /// What its images let its next span hold.
    pub fn image_room(&self, encoder: &Encoder) -> Room<'_> {
        self.images.room(self.lease.cached(), encoder)
    }

    /// Its part of the current step.
    pub fn span(&self) -> Span<'_> {
        match self.round.tokens() {
            Some(tokens) => self.lease.span_at(self.lease.cached(), tokens, tokens.len()),
            None => self.lease.span(self.share, self.has_output()),
        }
    }

    pub fn mark_drafted(&mut self, pool: &mut KvPool, end: usize) {
        self.drafted = end;
        pool.mark_drafted(&self.lease, end);
    }

    /// Ends its round, and returns the rows of logits of the drafts that were open.
    pub fn drop_drafts(&mut self, pool: &mut KvPool) -> VecDeque<Vec<f32>> {
        let kept = self.logits.len().saturating_sub(self.round.open().len());
        self.round.end();
        self.drafted = self.drafted.min(self.lease.cached());
        pool.settle(&mut self.lease);
        self.logits.split_off(kept)
    }

    /// Whether its share of the current step leads to a token.
    pub fn has_output(&self) -> bool {
        self.share > 0 && self.share == self.lease.pending() && self.lease.tokens.len() < self.longest
    }
}
