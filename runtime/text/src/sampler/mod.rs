//! Picks the next token from logits.

mod select;
mod settings;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use self::select::{Candidate, Selector, by_likelihood, total_weight};
pub use self::settings::{SamplerError, SamplerSettings};

/// The sampling state of one sequence. It allocates only when it is made.
pub struct Sampler {
    settings: SamplerSettings,
    vocabulary_size: usize,
    random_state: u64,
    selector: Selector,
    /// A copy of the logits, made only when a bias, a penalty or a mask changes them.
    adjusted: Vec<f32>,
    /// The latest tokens. Empty without penalties.
    window: VecDeque<u32>,
    /// By token, and all zero between calls. Empty without penalties.
    counts: Vec<u32>,
    logprobs: Logprobs,
}

/// The model's own probabilities, before any bias, penalty, mask, cut or temperature.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<TokenLogprob>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLogprob {
    pub token: u32,
    pub logprob: f32,
}

impl Sampler {
    /// `vocabulary_size` is the length of a row of logits.
    pub fn new(settings: SamplerSettings, vocabulary_size: usize) -> Result<Self, SamplerError> {
        settings.validate_for(vocabulary_size)?;
        let with_penalties = |size| if settings.has_penalties() { size } else { 0 };
        Ok(Self {
            vocabulary_size,
            random_state: settings.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            selector: Selector::new(vocabulary_size),
            adjusted: Vec::with_capacity(vocabulary_size),
            window: VecDeque::with_capacity(with_penalties(settings.penalty_window)),
            counts: vec![0; with_penalties(vocabulary_size)],
            logprobs: Logprobs { chosen: 0.0, top: Vec::with_capacity(settings.top_logprobs.unwrap_or(0)) },
            settings,
        })
    }

    /// Lets the penalties see tokens that were not sampled here, such as the prompt.
    pub fn observe(&mut self, tokens: &[u32]) {
        for &token in tokens.iter().filter(|&&token| (token as usize) < self.counts.len()) {
            if self.window.len() == self.settings.penalty_window {
                self.window.pop_front();
            }
            self.window.push_back(token);
        }
    }

    /// Picks a token and observes it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32, SamplerError> {
        self.sample_among(logits, None)
    }

    /// As `sample`, among the tokens whose bit is set: token `t` is bit `t % 32` of word `t / 32`. Tokens past
    /// the end of the mask are not allowed.
    pub fn sample_among(&mut self, logits: &[f32], allowed: Option<&[u32]>) -> Result<u32, SamplerError> {
        if logits.len() != self.vocabulary_size {
            return Err(SamplerError::WrongLogitCount {
                expected: self.vocabulary_size,
                found: logits.len(),
            });
        }
        let is_adjusted =
            allowed.is_some() || !self.window.is_empty() || !self.settings.logit_bias.is_empty();
        if is_adjusted {
            self.adjust(logits, allowed);
        }
        let uniform = self.next_uniform();
        let adjusted = if is_adjusted { &self.adjusted } else { logits };
        let token = choose(&self.settings, &mut self.selector, adjusted, uniform)?;
        if let Some(count) = self.settings.top_logprobs {
            self.record_logprobs(logits, token, count);
        }
        self.observe(&[token]);
        Ok(token)
    }

    /// For the token that was last sampled, if the settings ask for them.
    pub fn logprobs(&self) -> Option<&Logprobs> {
        self.settings.top_logprobs.map(|_| &self.logprobs)
    }

    fn adjust(&mut self, logits: &[f32], allowed: Option<&[u32]>) {
        let settings = &self.settings;
        self.adjusted.clear();
        self.adjusted.extend_from_slice(logits);
        for &(token, bias) in &settings.logit_bias {
            self.adjusted[token as usize] += bias;
        }

        self.window.iter().for_each(|&token| self.counts[token as usize] += 1);
        for &token in &self.window {
            let count = std::mem::take(&mut self.counts[token as usize]);
            if count > 0 {
                let logit = &mut self.adjusted[token as usize];
                *logit = if *logit > 0.0 {
                    *logit / settings.repeat_penalty
                } else {
                    *logit * settings.repeat_penalty
                };
                *logit -= count as f32 * settings.frequency_penalty + settings.presence_penalty;
            }
        }

        let Some(allowed) = allowed else { return };
        for (logits, &word) in self.adjusted.chunks_mut(32).zip(allowed.iter().chain(std::iter::repeat(&0))) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => (0..).zip(logits).for_each(|(bit, logit)| {
                    *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                }),
            }
        }
    }

    fn record_logprobs(&mut self, logits: &[f32], chosen: u32, count: usize) {
        let maximum = self.selector.scan(logits);
        let log_total = total_weight(logits, maximum).ln() as f32;
        let logprob = |logit: f32| (logit - maximum - log_total).min(0.0);
        self.logprobs.chosen = logprob(logits[chosen as usize]);
        self.logprobs.top.clear();
        if count > 0 {
            let top = self.selector.likeliest(logits, count).iter();
            self.logprobs
                .top
                .extend(top.map(|top| TokenLogprob { token: top.token, logprob: logprob(top.logit) }));
        }
    }

    /// SplitMix64, written out so that a seed gives the same draws in every release.
    fn next_uniform(&mut self) -> f64 {
        self.random_state = self.random_state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.random_state;
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ bits >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }
}

fn choose(
    settings: &SamplerSettings,
    selector: &mut Selector,
    logits: &[f32],
    uniform: f64,
) -> Result<u32, SamplerError> {
    let maximum = selector.scan(logits);
    if maximum == f32::NEG_INFINITY {
        return Err(SamplerError::NoCandidate);
    }
    if settings.temperature == 0.0 || maximum == f32::INFINITY {
        return Ok(selector.at_least(logits, maximum)[0].token);
    }

    let candidates = shortlist(settings, selector, logits, maximum);
    let weight =
        |candidate: &Candidate| f64::from(((candidate.logit - maximum) / settings.temperature).exp());
    let mut remaining = uniform * candidates.iter().map(weight).sum::<f64>();
    let drawn = candidates.iter().find(|candidate| {
        remaining -= weight(candidate);
        remaining < 0.0
    });
    // Rounding can leave a remainder after the last candidate.
    Ok(drawn
        .or_else(|| candidates.iter().min_by(|a, b| by_likelihood(a, b)))
        .expect("the maximum is kept")
        .token)
}

/// The tokens that top-k, top-p and min-p leave. Each keeps a run of the likeliest, so the shortest run wins.
fn shortlist<'a>(
    settings: &SamplerSettings,
    selector: &'a mut Selector,
    logits: &[f32],
    maximum: f32,
) -> &'a [Candidate] {
    let weight = |candidate: &Candidate| f64::from((candidate.logit - maximum).exp());
    let min_p_floor = maximum + settings.min_p.ln();
    let top_p = f64::from(settings.top_p);
    let (sorted, total) = if (1..logits.len()).contains(&settings.top_k) {
        let sorted = selector.likeliest(logits, settings.top_k);
        let total = sorted.iter().map(weight).sum();
        (sorted, total)
    } else if top_p < 1.0 {
        // Tokens below this share of the weight cannot add up to the tail that top-p drops, so it drops them all.
        let total = total_weight(logits, maximum);
        let top_p_floor = maximum + (total * (1.0 - top_p) / logits.len() as f64).ln() as f32;
        let sorted = selector.at_least(logits, min_p_floor.max(top_p_floor).min(maximum));
        sorted.sort_unstable_by(by_likelihood);
        (sorted, total)
    } else {
        return selector.at_least(logits, min_p_floor);
    };

    let mut covered = 0.0;
    let is_kept = |candidate: &&Candidate| {
        let is_in_nucleus = covered == 0.0 || top_p == 1.0 || covered < top_p * total;
        covered += weight(candidate);
        is_in_nucleus && candidate.logit >= min_p_floor
    };
    &sorted[..sorted.iter().take_while(is_kept).count()]
}
