//! WordPiece, as BERT has it: words are cut at spaces and punctuation, and then into the longest known pieces.
//!
//! A file spells a piece that starts a word with `▁` before it, and any other as it is.

use std::sync::LazyLock;

use unicode_normalization::UnicodeNormalization;

use super::unicode::class_table;
use super::vocabulary::Vocabulary;
use crate::Normalizer;

const WORD_START: char = '▁';
/// A longer word is unknown.
const MOST_WORD_CHARACTERS: usize = 100;

const DROPPED: u8 = 1;
/// Punctuation and ideographs.
const STANDS_ALONE: u8 = 1 << 1;
const ACCENT: u8 = 1 << 2;

/// The models were trained with the tables of Unicode 8, in which later characters have no category, and seven
/// have another than today.
static CLASSES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let ideographs = "\u{3400}-\u{4dbf}\u{4e00}-\u{9fff}\u{f900}-\u{faff}\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\
                      \u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}";
    class_table([
        (DROPPED, r"[\p{Cc}\p{Cf}\p{Co}\x{fffd}]&&\p{Age:8.0}--\t\n\r".into()),
        (STANDS_ALONE, format!(r"[\p{{P}}&&\p{{Age:8.0}}][:punct:]\x{{166d}}\x{{111c9}}{ideographs}")),
        (ACCENT, r"[\p{Mn}\x{1734}\x{1171e}]&&\p{Age:8.0}--\x{1885}\x{1886}\x{a9bd}\x{111c9}".into()),
    ])
});

pub struct WordPiece {
    lowercases: bool,
    strips_accents: bool,
    longest_piece: usize,
}

impl WordPiece {
    pub fn new(vocabulary: &Vocabulary, normalizer: Normalizer) -> Self {
        let lowercases = normalizer.lowercase.unwrap_or(true);
        let strips_accents = normalizer.strip_accents.unwrap_or(lowercases);
        Self { lowercases, strips_accents, longest_piece: vocabulary.longest_spelling() }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let (classes, mut word) = (&**CLASSES, String::from(WORD_START));
        let is = |character: char, class: u8| classes[character as usize] & class != 0;
        let mut take = |character: char| {
            if character.is_whitespace() || is(character, STANDS_ALONE) {
                self.finish_word(vocabulary, &mut word, tokens);
            }
            match character {
                _ if character.is_whitespace() => {}
                _ if self.lowercases => word.extend(character.to_lowercase()),
                _ => word.push(character),
            }
            if is(character, STANDS_ALONE) {
                self.finish_word(vocabulary, &mut word, tokens);
            }
        };
        let kept = text.chars().chain([' ']).filter(|&character| !is(character, DROPPED));
        if self.strips_accents && !text.is_ascii() {
            kept.nfd().filter(|&character| !is(character, ACCENT)).for_each(&mut take);
        } else {
            kept.for_each(&mut take);
        }
    }

    /// Appends the word's tokens, and leaves only the mark of the next word's start.
    fn finish_word(&self, vocabulary: &Vocabulary, word: &mut String, tokens: &mut Vec<u32>) {
        let before = tokens.len();
        let is_too_long = word.chars().nth(1 + MOST_WORD_CHARACTERS).is_some();
        if word.len() > WORD_START.len_utf8() && (is_too_long || self.cut(vocabulary, word, tokens).is_none())
        {
            tokens.truncate(before);
            tokens.extend(vocabulary.unknown);
        }
        word.truncate(WORD_START.len_utf8());
    }

    fn cut(&self, vocabulary: &Vocabulary, word: &str, tokens: &mut Vec<u32>) -> Option<()> {
        let mut rest = word;
        while !rest.is_empty() {
            let mark = WORD_START.len_utf8();
            let lengths = match (rest.len() == word.len(), rest.starts_with(WORD_START)) {
                (true, _) => mark + 1..=self.longest_piece,
                // The text's own `▁` must not pass for the start of a word.
                (false, true) => mark..=mark,
                (false, false) => 1..=self.longest_piece,
            };
            let lengths = *lengths.start()..=rest.len().min(*lengths.end());
            let (length, token) = lengths
                .rev()
                .find_map(|length| Some((length, vocabulary.find_named(rest.get(..length)?)?)))?;
            tokens.push(token);
            rest = &rest[length..];
        }
        Some(())
    }
}
