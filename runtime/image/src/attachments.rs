//! Carries images through a chat template. A word stands in for each until the template has run.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use sinter_text::{Draft, Tokenizer};

use crate::{Error, Image, Placements, Preparer};

/// How llama.cpp spells an image in a prompt's text.
pub const MEDIA_MARKER: &str = "<__media__>";

/// The images of one prompt.
#[derive(Clone)]
pub struct Attachments {
    preparer: Option<Arc<Preparer>>,
    context: u32,
    /// No request has it.
    word: String,
    images: Vec<Arc<Image>>,
}

impl Default for Attachments {
    fn default() -> Self {
        Self::new(None, 0)
    }
}

impl Attachments {
    /// Without a preparer, it refuses every image.
    pub fn new(preparer: Option<Arc<Preparer>>, context: u32) -> Self {
        let word =
            format!("x{:016x}{:016x}x", RandomState::new().hash_one(0), RandomState::new().hash_one(1));
        Self { preparer, context, word, images: Vec::new() }
    }

    /// Returns the text that stands in for the image in this file.
    pub fn attach(&mut self, file: &[u8]) -> Result<String, Error> {
        let (earlier, context) = (self.images.iter().map(|image| image.rows()).sum::<usize>(), self.context);
        let admit = |rows: usize| match earlier + rows {
            tokens if tokens >= context as usize => Err(Error::Context { tokens, context }),
            _ => Ok(()),
        };
        self.images.push(self.preparer.as_ref().ok_or(Error::NoEncoder)?.prepare(file, admit)?);
        Ok(format!("{0}{1}{0}", self.word, self.images.len() - 1))
    }

    pub fn images(&self) -> &[Arc<Image>] {
        &self.images
    }

    /// The tokens of a prompt, the places of its images, and its text with a [`MEDIA_MARKER`] for each.
    pub fn encode(&self, draft: &Draft, tokenizer: &Tokenizer) -> (Vec<u32>, Placements, String) {
        let (mut tokens, mut placements, mut text) = (Vec::new(), Placements::default(), String::new());
        let flush = |pending: &mut Draft, tokens: &mut Vec<u32>| match std::mem::take(pending) {
            start if tokens.is_empty() => *tokens = start.encode(tokenizer).tokens,
            later => later.encode_into(tokenizer, tokens),
        };
        let mut pending = Draft::default();
        for (index, part) in draft.split(&self.word).enumerate() {
            let own = part.text();
            let Some(image) =
                own.parse().ok().filter(|_| index % 2 == 1).and_then(|at: usize| self.images.get(at))
            else {
                pending.append(&part);
                text += &own;
                continue;
            };
            // SmolVLM's template, which never sees that this is an image, would leave out the space before one.
            if image.closing == "<fake_token_around_image>" && text.ends_with("User: ") {
                pending.cut_at(" ");
                text.pop();
            }
            for (index, piece) in image.pieces.iter().enumerate() {
                pending.push_markup(&piece.opening);
                flush(&mut pending, &mut tokens);
                placements.append(image, index, &mut tokens);
            }
            pending.push_markup(&image.closing);
            text += MEDIA_MARKER;
        }
        flush(&mut pending, &mut tokens);
        (tokens, placements, text)
    }
}
