//! What a request may ask of the sampler.

/// The defaults are llama.cpp's. The steps apply in the order of the fields.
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
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SamplerError {
    #[error("{name} must be {expected}, not {value}")]
    InvalidSetting { name: &'static str, expected: String, value: String },
    #[error("expected {expected} logits, got {found}")]
    WrongLogitCount { expected: usize, found: usize },
    #[error("no token can be chosen: each is banned or has a logit that is not a number")]
    NoCandidate,
}

const LONGEST_PENALTY_WINDOW: usize = 1 << 24;

impl SamplerSettings {
    /// Checks what can be checked without a model, so that a command can refuse before it loads one.
    pub fn validate(&self) -> Result<(), SamplerError> {
        let Self { temperature, top_p, min_p, repeat_penalty, frequency_penalty, presence_penalty, .. } =
            *self;
        let numbers = [
            ("temperature", temperature, temperature >= 0.0, "0 or more"),
            ("top_p", top_p, (0.0..=1.0).contains(&top_p), "from 0 to 1"),
            ("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1"),
            ("repeat_penalty", repeat_penalty, repeat_penalty > 0.0, "more than 0"),
            ("frequency_penalty", frequency_penalty, true, "a finite number"),
            ("presence_penalty", presence_penalty, true, "a finite number"),
        ];
        for (name, value, is_in_range, expected) in numbers {
            require(is_in_range && value.is_finite(), name, expected, value)?;
        }
        for &(_, bias) in &self.logit_bias {
            require(bias < f32::INFINITY, "logit_bias", "a finite number or -inf", bias)?;
        }
        let window = self.penalty_window;
        require(
            window <= LONGEST_PENALTY_WINDOW,
            "penalty_window",
            format!("at most {LONGEST_PENALTY_WINDOW}"),
            window,
        )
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

    pub(super) fn has_penalties(&self) -> bool {
        self.penalty_window > 0
            && (self.repeat_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0)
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
