//! Turns one sequence's logits into tokens and text.

use sinter_text::{Decoder, Sampler, StopMatcher};

use super::{Event, Finish, Job};
use crate::Model;
use crate::error::{ApiError, ApiResult};
use crate::grammar::Constraint;

pub struct Writer {
    sampler: Sampler,
    constraint: Option<Constraint>,
    decoder: Decoder,
    stops: StopMatcher,
    most_tokens: usize,
    pub new_tokens: usize,
}

pub enum Next {
    Token(u32),
    End(Finish),
}

impl Writer {
    pub fn new(job: &Job, model: &Model) -> ApiResult<Self> {
        let recipe = &job.recipe;
        let mut settings = recipe.sampling.clone();
        settings.seed = settings.seed.map(|seed| seed.wrapping_add(job.choice as u64));
        let mut sampler = Sampler::new(settings, model.vocabulary as usize).map_err(ApiError::bad_request)?;
        sampler.observe(&job.prompt);
        Ok(Self {
            sampler,
            constraint: recipe.constraint.clone(),
            decoder: Decoder::new(true),
            stops: StopMatcher::new(&recipe.stops),
            most_tokens: (recipe.max_tokens as usize).min(model.limits.context as usize - job.prompt.len()),
            new_tokens: 0,
        })
    }

    /// Picks a token, and sends whatever text it settles.
    pub fn write(&mut self, logits: &[f32], job: &Job, model: &Model) -> ApiResult<Next> {
        if self.most_tokens == 0 {
            return Ok(Next::End(Finish::Length));
        }
        let mask = self.constraint.as_mut().map(Constraint::allowed_tokens).transpose()?;
        let allowed = mask.as_ref().map(|mask| mask.as_slice());
        let token = self.sampler.sample_among(logits, allowed).map_err(ApiError::bad_request)?;
        self.new_tokens += 1;
        let tokenizer = model.tokenizer();
        if tokenizer.is_end_of_generation(token) {
            return Ok(self.end(job, Finish::Stop));
        }
        let is_complete = self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.take(token))?;

        let is_shown =
            !tokenizer.is_control(token) || job.recipe.shows_markup && model.dialect.is_markup(token);
        let text = if is_shown { self.stops.push(self.decoder.push(tokenizer, token)) } else { "" };
        let logprobs = self.sampler.logprobs().map(|logprobs| (token, logprobs.clone()));
        if !text.is_empty() || logprobs.is_some() {
            job.send(Event::Text { text: text.into(), token: logprobs });
        }
        Ok(if is_complete || self.stops.matched().is_some() {
            self.end(job, Finish::Stop)
        } else if self.new_tokens == self.most_tokens {
            self.end(job, Finish::Length)
        } else {
            Next::Token(token)
        })
    }

    fn end(&mut self, job: &Job, finish: Finish) -> Next {
        let text = self.stops.push(self.decoder.finish()).to_owned() + self.stops.finish();
        if !text.is_empty() {
            job.send(Event::Text { text, token: None });
        }
        Next::End(finish)
    }
}
