//! The interface of the `sample` entry point, which reduces each row of logits to a token on its GPU.
//!
//! Biases apply first, then penalties, then the mask. Top-k, top-p and min-p cut what is left, and the draw
//! is made at the temperature, as `sinter_text::Sampler` does on the host. The logits stay as they were.

use crate::{Element, Port, RowCount, Source};

pub const ENTRY_POINT: &str = "sample";

/// The names of its ports.
pub const LOGITS: &str = crate::LOGITS;
pub const SETTINGS: &str = "settings";
pub const EDITS: &str = "edits";
pub const MASKS: &str = "masks";
pub const TOKENS: &str = "tokens";

/// The words of a row of [`SETTINGS`], which has one for each row of logits.
pub mod setting {
    /// A float. Zero picks the likeliest token, and the lowest id among equals.
    pub const TEMPERATURE: u32 = 0;
    /// Below the size of the vocabulary. Zero is off.
    pub const TOP_K: u32 = 1;
    /// A float. One is off.
    pub const TOP_P: u32 = 2;
    /// A float: the logarithm of min-p. Negative infinity is off.
    pub const LOG_MIN_P: u32 = 3;
    /// A float in [0, 1): the request's own random number for this token.
    pub const UNIFORM: u32 = 4;
    /// The row's run of [edits](super::edit), counted in edits from the start of the port.
    pub const FIRST_EDIT: u32 = 5;
    pub const EDIT_COUNT: u32 = 6;
    /// The row of [`MASKS`](super::MASKS) that applies, or [`NO_MASK`](super::NO_MASK).
    pub const MASK: u32 = 7;
    pub const WORDS: u32 = 8;
}

/// The words of a change to one token's logit. A row's edits have rising, distinct tokens.
///
/// ```text
/// x = logit + bias
/// x = (if x > 0 { x / repeat_penalty } else { x * repeat_penalty }) - subtracted
/// ```
pub mod edit {
    pub const TOKEN: u32 = 0;
    /// A float. Negative infinity bans the token.
    pub const BIAS: u32 = 1;
    /// A float.
    pub const REPEAT_PENALTY: u32 = 2;
    /// A float: the frequency and presence penalties together.
    pub const SUBTRACTED: u32 = 3;
    pub const WORDS: u32 = 4;
}

/// [`EDITS`] has room for this many times the limit on outputs. The rows of a step share it in any proportion.
pub const EDITS_PER_ROW: u32 = 4096;

pub const NO_MASK: u32 = u32::MAX;

/// In [`TOKENS`], in place of a token: a logit of the row, before any edit, is infinite or not a number.
pub const NOT_FINITE: u32 = u32::MAX;
/// In [`TOKENS`], in place of a token: each is banned or masked.
pub const NO_CANDIDATE: u32 = u32::MAX - 1;

/// Token `t` is allowed if bit `t % 32` of word `t / 32` is set.
pub fn mask_words(vocabulary: u32) -> u32 {
    vocabulary.div_ceil(32)
}

/// `model` is the entry point whose logits it reads where they lie.
pub fn inputs(model: &str, vocabulary: u32) -> Vec<Port> {
    let logits = Source::Output { entry_point: model.into(), port: LOGITS.into() };
    vec![
        Port { source: Some(logits), ..Port::new(LOGITS, Element::F32, RowCount::Outputs, vocabulary) },
        words(SETTINGS, setting::WORDS),
        words(EDITS, EDITS_PER_ROW * edit::WORDS),
        words(MASKS, mask_words(vocabulary)),
    ]
}

pub fn outputs() -> Vec<Port> {
    vec![words(TOKENS, 1)]
}

/// The rows of these ports lie without gaps.
fn words(name: &str, columns: u32) -> Port {
    Port::new(name, Element::U32, RowCount::Outputs, columns)
}
