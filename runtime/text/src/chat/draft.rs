//! What a template wrote, before it becomes tokens.

use std::ops::Range;

use super::ChatPrompt;
use super::guard::{self, GuardedText, ProtocolTokens};
use crate::Tokenizer;

/// A rendered conversation that still tells the template's markup from the text of messages.
#[doc(hidden)]
#[derive(Default)]
pub struct Draft(pub(super) String);

impl Draft {
    pub fn text(&self) -> String {
        GuardedText::from_marked(&self.0).text
    }

    /// `markup` may hold control tokens.
    pub fn push_markup(&mut self, markup: &str) {
        self.0 += markup;
    }

    /// As for the text of a message, nothing in `text` becomes markup.
    pub fn push_text(&mut self, tokenizer: &Tokenizer, protocol: &ProtocolTokens, text: &str) {
        self.0 += &guard::mark(tokenizer, &protocol.all, text);
    }

    /// Drops the last `word` and all that follows it. Says whether there was one.
    pub fn cut_at(&mut self, word: &str) -> bool {
        self.0.rfind(word).map(|at| self.0.truncate(at)).is_some()
    }

    /// Puts `parts[n]` wherever `word`, the number `n` and `word` again stand.
    pub fn fill(&mut self, word: &str, parts: &[Self]) {
        let pieces = self.0.split(word).enumerate().map(|(index, piece)| {
            let part = piece.parse().ok().filter(|_| index % 2 == 1).and_then(|at: usize| parts.get(at));
            part.map_or(piece, |part| &part.0)
        });
        self.0 = pieces.collect();
    }

    /// The parts between each `word` and the next.
    pub fn split(&self, word: &str) -> impl Iterator<Item = Self> {
        self.0.split(word).map(|part| Self(part.into()))
    }

    pub fn append(&mut self, other: &Self) {
        self.0 += &other.0;
    }

    /// For a part that does not start its prompt.
    pub fn encode_into(&self, tokenizer: &Tokenizer, tokens: &mut Vec<u32>) {
        let guarded = GuardedText::from_marked(&self.0);
        tokenizer.encode_into(guarded.text.as_bytes(), |bytes, _| guarded.is_markup(bytes), tokens);
    }

    pub fn encode(&self, tokenizer: &Tokenizer) -> ChatPrompt {
        let guarded = GuardedText::from_marked(&self.0);
        let text = guarded.text.as_bytes();
        // The template's BOS is taken off as text, since a file may not type it as a control token.
        let bos = tokenizer.bos().map_or(&[][..], |bos| tokenizer.piece(bos));
        let start = if text.starts_with(bos) && guarded.is_markup(0..bos.len()) { bos.len() } else { 0 };
        let mut tokens = Vec::from_iter(tokenizer.bos().filter(|_| start > 0 || tokenizer.adds_bos()));
        let is_markup = |bytes: Range<usize>, _| guarded.is_markup(start + bytes.start..start + bytes.end);
        tokenizer.encode_into(&text[start..], is_markup, &mut tokens);
        ChatPrompt { tokens, text: guarded.text }
    }
}
