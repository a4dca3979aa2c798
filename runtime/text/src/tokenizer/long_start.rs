//! Tells from the start of a huge text that it cannot fit a context, since tokenizing all of it takes seconds.
//!
//! Its length alone proves nothing: a normalizer may drop any number of bytes, and one unknown token may stand
//! for any number.

use super::{EncodeOptions, Tokenizer};

const LEAST_START_BYTES: usize = 1 << 20;
const START_BYTES_PER_POSITION: usize = 32;
/// The word or the special token at the cut may take this many fewer tokens when it is whole. WordPiece, for
/// one, spells 100 characters in up to 100 tokens, and 101 in one.
const CUT_TOKENS: usize = 1024;

/// The first `bytes` of a text, whose `tokens` are already far more than a context holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongStart {
    pub bytes: usize,
    pub tokens: usize,
}

impl Tokenizer {
    /// There is none for a text that might fit, nor for one that is quick to count whole.
    #[doc(hidden)]
    pub fn long_start(&self, text: &str, context: u32) -> Option<LongStart> {
        let bytes = (START_BYTES_PER_POSITION * context as usize).max(LEAST_START_BYTES);
        let tokens = self.encode(text.as_bytes().get(..bytes)?, EncodeOptions::default()).len();
        // The factor covers text that merges a little better in a template, or with what follows it.
        (tokens > 2 * context as usize + CUT_TOKENS).then_some(LongStart { bytes, tokens })
    }
}
