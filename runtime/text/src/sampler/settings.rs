//! What a request may ask of the sampler.

use super::{SamplerError, SamplerStage};

/// The defaults are llama.cpp's. The biases apply first, and then the samplers in [`order`](Self::order).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplerSettings {
    /// Added to a token's logit. Negative infinity bans the token.
    pub logit_bias: Vec<(u32, f32)>,
    /// How many of the latest tokens the three penalties look at. 0 turns them off.
    pub penalty_window: usize,
    /// Divides the positive logit of a token in the window, and multiplies a negative one. 1 is off.
    pub repeat_penalty: f32,
    /// Subtracted once for each time that a token is in the window.
    pub frequency_penalty: f32,
    /// Subtracted once if a token is in the window.
    pub presence_penalty: f32,
    /// Keeps this many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this. 1 is off.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest. 0 is off.
    pub min_p: f32,
    /// 0 always picks the likeliest token.
    pub temperature: f32,
    /// `None` draws a fresh one.
    pub seed: Option<u64>,
    /// Report each chosen token's log-probability, with this many of the likeliest beside it.
    pub top_logprobs: Option<usize>,
    /// Keeps the tokens within this many standard deviations of the largest logit. 0 or less is off.
    pub top_n_sigma: f32,
    /// Keeps the tokens of most typical surprise, until their probabilities pass this. 1 is off.
    pub typical_p: f32,
    /// The chance that, of the tokens that reach `xtc_threshold`, only the least likely stays. 0 is off.
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
    /// Top-p, min-p, typical and XTC leave at least this many tokens.
    pub min_keep: usize,
    /// The temperature moves up to this far either way, and rises with the entropy. 0 is off.
    pub dynatemp_range: f32,
    /// The power that the entropy, as a share of its maximum, is raised to.
    pub dynatemp_exponent: f32,
    /// A token that would lengthen a repetition of `n` tokens, `dry_allowed_length` or more, loses
    /// `dry_multiplier * dry_base ^ (n - dry_allowed_length)`. 0 is off.
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    /// How many of the latest tokens DRY looks at. 0 turns it off.
    pub dry_window: usize,
    /// No repetition reaches back past one of these, and a token that holds one is not penalized.
    pub dry_breakers: Vec<String>,
    /// Version 1 or 2 of Mirostat, which replaces every sampler but a fixed temperature. 0 is off.
    pub mirostat: u8,
    /// The surprise that Mirostat aims at, in bits, and its learning rate.
    pub mirostat_tau: f32,
    pub mirostat_eta: f32,
    /// Adaptive-p favours tokens of about this probability, if `order` lists it. Below 0 is off.
    pub adaptive_target: f32,
    /// How much of the average probability of earlier draws each draw keeps.
    pub adaptive_decay: f32,
    /// A sampler that is not listed is off.
    pub order: Vec<SamplerStage>,
    /// Report the log-probabilities of the draw itself, after every sampler, in place of the model's.
    pub logprobs_after_sampling: bool,
}

impl Default for SamplerSettings {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            penalty_window: 64,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
            seed: None,
            top_logprobs: None,
            top_n_sigma: -1.0,
            typical_p: 1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            min_keep: 0,
            dynatemp_range: 0.0,
            dynatemp_exponent: 1.0,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_window: 64,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            adaptive_target: -1.0,
            adaptive_decay: 0.9,
            order: SamplerStage::DEFAULT_ORDER.into(),
            logprobs_after_sampling: false,
        }
    }
}

pub(super) const LONGEST_PENALTY_WINDOW: usize = 1 << 24;
const MOST_STAGES: usize = 16;
const MOST_BREAKERS: usize = 256;
/// In bytes.
pub(super) const LONGEST_BREAKER: usize = 64;

impl SamplerSettings {
    /// Checks what can be checked without a model, so that a command can refuse before it loads one.
    pub fn validate(&self) -> Result<(), SamplerError> {
        let Self { temperature, top_p, min_p, repeat_penalty, frequency_penalty, presence_penalty, .. } =
            *self;
        let is_share = |value| (0.0..=1.0).contains(&value);
        let numbers = [
            ("temperature", temperature, temperature >= 0.0, "0 or more"),
            ("top_p", top_p, is_share(top_p), "from 0 to 1"),
            ("min_p", min_p, is_share(min_p), "from 0 to 1"),
            ("repeat_penalty", repeat_penalty, repeat_penalty > 0.0, "more than 0"),
            ("frequency_penalty", frequency_penalty, true, "a finite number"),
            ("presence_penalty", presence_penalty, true, "a finite number"),
            ("top_n_sigma", self.top_n_sigma, true, "a finite number"),
            ("typical_p", self.typical_p, self.typical_p >= 0.0, "0 or more"),
            ("xtc_probability", self.xtc_probability, is_share(self.xtc_probability), "from 0 to 1"),
            ("xtc_threshold", self.xtc_threshold, is_share(self.xtc_threshold), "from 0 to 1"),
            ("dynatemp_range", self.dynatemp_range, self.dynatemp_range >= 0.0, "0 or more"),
            ("dynatemp_exponent", self.dynatemp_exponent, self.dynatemp_exponent >= 0.0, "0 or more"),
            ("dry_multiplier", self.dry_multiplier, self.dry_multiplier >= 0.0, "0 or more"),
            ("dry_base", self.dry_base, self.dry_base >= 1.0 || self.dry_multiplier == 0.0, "1 or more"),
            ("mirostat", self.mirostat.into(), self.mirostat <= 2, "0, 1 or 2"),
            ("mirostat_tau", self.mirostat_tau, self.mirostat_tau >= 0.0, "0 or more"),
            ("mirostat_eta", self.mirostat_eta, self.mirostat_eta >= 0.0, "0 or more"),
            ("adaptive_target", self.adaptive_target, self.adaptive_target <= 1.0, "at most 1"),
            ("adaptive_decay", self.adaptive_decay, is_share(self.adaptive_decay), "from 0 to 1"),
        ];
        for (name, value, is_in_range, expected) in numbers {
            require(is_in_range && value.is_finite(), name, expected, value)?;
        }
        for &(_, bias) in &self.logit_bias {
            require(bias < f32::INFINITY, "logit_bias", "a finite number or -inf", bias)?;
        }
        let longest_breaker = self.dry_breakers.iter().map(String::len).max().unwrap_or(0);
        let sizes = [
            ("penalty_window", self.penalty_window, LONGEST_PENALTY_WINDOW, ""),
            ("dry_window", self.dry_window, LONGEST_PENALTY_WINDOW, ""),
            ("samplers", self.order.len(), MOST_STAGES, " names"),
            ("dry_sequence_breakers", self.dry_breakers.len(), MOST_BREAKERS, " strings"),
            ("dry_sequence_breakers", longest_breaker, LONGEST_BREAKER, " bytes each"),
        ];
        for (name, size, most, unit) in sizes {
            require(size <= most, name, format_args!("at most {most}{unit}"), size)?;
        }
        Ok(())
    }

    pub(super) fn validate_for(&self, vocabulary_size: usize) -> Result<(), SamplerError> {
        self.validate()?;
        for &(token, _) in &self.logit_bias {
            let expected = format_args!("for a token below {vocabulary_size}");
            require((token as usize) < vocabulary_size, "logit_bias", expected, token)?;
        }
        let count = self.top_logprobs.unwrap_or(0);
        require(count <= vocabulary_size, "top_logprobs", format!("at most {vocabulary_size}"), count)
    }

    /// The same sampling, with an order of just the stages that do something, and all others off.
    pub(super) fn simplified(mut self) -> Self {
        use SamplerStage::{MinP, Penalties, Temperature, TopK, TopP};
        if self.mirostat != 0 {
            (self.order, self.dynatemp_range) = (vec![Temperature], 0.0);
        }
        self.order = self.order.iter().copied().filter(|&stage| self.is_on(stage)).collect();
        let lacks = |stage| !self.order.contains(&stage);
        Self {
            penalty_window: if lacks(Penalties) { 0 } else { self.penalty_window },
            top_k: if lacks(TopK) { 0 } else { self.top_k },
            top_p: if lacks(TopP) { 1.0 } else { self.top_p },
            min_p: if lacks(MinP) { 0.0 } else { self.min_p },
            temperature: if lacks(Temperature) { 1.0 } else { self.temperature },
            dynatemp_range: if lacks(Temperature) { 0.0 } else { self.dynatemp_range },
            logprobs_after_sampling: self.logprobs_after_sampling && self.top_logprobs.is_some(),
            ..self
        }
    }

    /// Whether simplified settings use only the samplers that are on by default, in their default order.
    pub(super) fn is_basic(&self) -> bool {
        use SamplerStage::{MinP, Penalties, Temperature, TopK, TopP};
        let mut basic = [Penalties, TopK, TopP, MinP, Temperature].into_iter();
        let is_in_order = self.order.iter().all(|&stage| basic.any(|next| next == stage));
        let is_plain = self.mirostat == 0 && self.dynatemp_range == 0.0 && self.min_keep <= 1;
        is_in_order && is_plain && !self.logprobs_after_sampling
    }

    fn is_on(&self, stage: SamplerStage) -> bool {
        match stage {
            SamplerStage::Penalties => {
                let amounts = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty);
                self.penalty_window > 0 && amounts != (1.0, 0.0, 0.0)
            }
            SamplerStage::Dry => self.dry_multiplier > 0.0 && self.dry_window > 0,
            SamplerStage::TopNSigma => self.top_n_sigma > 0.0,
            SamplerStage::TopK => self.top_k > 0,
            SamplerStage::TypicalP => self.typical_p < 1.0,
            SamplerStage::TopP => self.top_p < 1.0,
            SamplerStage::MinP => self.min_p > 0.0,
            // No two tokens can both be above a half.
            SamplerStage::Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            SamplerStage::Temperature => self.temperature != 1.0 || self.dynatemp_range > 0.0,
            SamplerStage::Infill => true,
            SamplerStage::AdaptiveP => self.adaptive_target >= 0.0,
        }
    }
}

fn require(
    holds: bool,
    name: &'static str,
    expected: impl ToString,
    value: impl ToString,
) -> Result<(), SamplerError> {
    if holds {
        return Ok(());
    }
    Err(SamplerError::InvalidSetting { name, expected: expected.to_string(), value: value.to_string() })
}
