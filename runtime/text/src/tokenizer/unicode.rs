//! The character classes that pre-tokenizers are written in.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

pub const LETTER: u8 = 1;
pub const NUMBER: u8 = 1 << 1;
pub const MARK: u8 = 1 << 2;
pub const PUNCTUATION: u8 = 1 << 3;
pub const SYMBOL: u8 = 1 << 4;
pub const SPACE: u8 = 1 << 5;
/// The ideographs that Kimi K2 keeps apart from other letters.
pub const HAN: u8 = 1 << 6;
/// The letters with case that DeepSeek LLM lists.
pub const CASED: u8 = 1 << 7;

#[derive(Clone, Copy)]
pub struct Character {
    pub code: u32,
    /// Bytes in UTF-8.
    pub length: usize,
    classes: u8,
}

impl Character {
    /// The first character of text that went through `repair`.
    #[inline]
    pub fn first(text: &[u8]) -> Option<Self> {
        let lead = *text.first()?;
        let length = sequence_length(lead);
        let code = if length == 1 {
            u32::from(lead)
        } else {
            let high_bits = u32::from(lead) & (0x7f >> length);
            text[1..length].iter().fold(high_bits, |code, &byte| code << 6 | u32::from(byte & 0x3f))
        };
        Some(Self { code, length, classes: CLASSES[code as usize] })
    }

    /// Whether it is in any of these classes.
    #[inline]
    pub fn is(self, classes: u8) -> bool {
        self.classes & classes != 0
    }

    #[inline]
    pub fn is_one_of(self, ascii: &[u8]) -> bool {
        self.length == 1 && ascii.contains(&(self.code as u8))
    }

    #[inline]
    pub fn is_ascii_and(self, test: fn(&u8) -> bool) -> bool {
        self.length == 1 && test(&(self.code as u8))
    }
}

/// How many bytes a sequence with this first byte claims to have.
#[inline]
pub fn sequence_length(lead: u8) -> usize {
    match lead {
        ..0xc0 => 1,
        0xc0..0xe0 => 2,
        0xe0..0xf0 => 3,
        0xf0.. => 4,
    }
}

/// Replaces each byte that is not UTF-8 with U+FFFD. Encoded surrogates stay, as they do in llama.cpp.
pub fn repair(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut repaired = Vec::new();
    while let Err(error) = str::from_utf8(text) {
        let (valid, rest) = text.split_at(error.valid_up_to());
        let (replacement, consumed) = match rest {
            [0xed, 0xa0..0xc0, 0x80..0xc0, ..] => (&rest[..3], 3),
            _ => ("\u{fffd}".as_bytes(), 1),
        };
        repaired.extend_from_slice(valid);
        repaired.extend_from_slice(replacement);
        text = &rest[consumed..];
    }
    if repaired.is_empty() {
        return Cow::Borrowed(text);
    }
    repaired.extend_from_slice(text);
    Cow::Owned(repaired)
}

/// The classes of each code point. Pages of unassigned planes are never touched.
static CLASSES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    // Characters newer than llama.cpp's tables have no category there. Pinning the age also keeps ids from
    // changing when the tables of `regex_syntax` grow.
    let category = |name| format!(r"\p{{{name}}}&&\p{{Age:15.1}}");
    let sets = [
        (LETTER, category("L")),
        (NUMBER, category("N")),
        (MARK, category("M")),
        (PUNCTUATION, category("P")),
        (SYMBOL, category("S")),
        (SPACE, r"\t-\r\x85\p{Z}".into()),
        (HAN, HAN_SET.into()),
        (CASED, CASED_SET.into()),
    ];
    class_table(sets)
});

/// For each code point, the bits of the sets that have it. A set is the inside of a character class.
pub fn class_table(sets: impl IntoIterator<Item = (u8, String)>) -> Vec<u8> {
    let mut classes = vec![0; char::MAX as usize + 1];
    for (class, set) in sets {
        let parsed = regex_syntax::parse(&format!("[{set}]")).map(|hir| hir.into_kind());
        let Ok(HirKind::Class(Class::Unicode(ranges))) = parsed else {
            unreachable!("[{set}] is a character class");
        };
        for range in ranges.iter() {
            classes[range.start() as usize..=range.end() as usize].iter_mut().for_each(|all| *all |= class);
        }
    }
    classes
}

const HAN_SET: &str = "\u{3400}-\u{4dbf}\u{4e00}-\u{9fff}\u{f900}-\u{faff}\u{20000}-\u{2a6df}\
    \u{2a700}-\u{2ebef}\u{2f800}-\u{2fa1f}";

const CASED_SET: &str = "\
    A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}\
    \u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\
    \u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\
    \u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\
    \u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\
    \u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\
    \u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\
    \u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\
    \u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\
    \u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\
    \u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\
    \u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\
    \u{118a0}-\u{118df}\u{1e900}-\u{1e943}";
