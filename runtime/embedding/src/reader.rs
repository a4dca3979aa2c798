//! Turns texts, and pairs of a query and a document, into the tokens that a model was trained on.

use std::ops::Range;

use sinter_text::{Codec, EncodeOptions, LongStart, PairFrame};

use crate::{Error, Result};

/// A document must not be able to end its pair or its turn.
const AS_TEXT: EncodeOptions = EncodeOptions { add_special: false, parse_special: false };

/// One input of a model, which fits its context.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Text {
    pub tokens: Vec<u32>,
    /// The tokens from this one on are of the second type.
    pub second: usize,
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub codec: &'a Codec,
    pub vocabulary: u32,
    pub context: u32,
    /// What is too long loses its end, and is not refused.
    pub truncates: bool,
}

impl Text {
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { second: tokens.len(), tokens }
    }
}

impl Reader<'_> {
    /// As in a raw prompt, the spelling of a control token is that token.
    pub fn text(&self, index: usize, text: &str) -> Result<Text> {
        if text.is_empty() {
            return Err(Error::Empty { index });
        }
        self.check_start(index, text)?;
        self.ids(index, self.codec.tokenizer().encode(text, EncodeOptions::default()))
    }

    /// Adds no tokens. A final EOS outlasts truncation, since a model may pool there.
    pub fn ids(&self, index: usize, mut tokens: Vec<u32>) -> Result<Text> {
        let context = self.context as usize;
        if self.truncates && tokens.len() > context {
            let kept = usize::from(tokens.last().copied() == self.codec.tokenizer().eos());
            tokens.drain(context - kept..tokens.len() - kept);
            tokens.shrink_to_fit();
        }
        self.checked(index, Text::new(tokens))
    }

    pub fn pairs(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<Text>> {
        if query.is_empty() {
            return Err(Error::EmptyQuery);
        }
        // The query is part of the first pair.
        self.check_start(0, query)?;
        let tokenizer = self.codec.tokenizer();
        let (query_tokens, frame) = (tokenizer.encode(query, AS_TEXT), tokenizer.pair_frame());
        let pair = |(index, document): (usize, &str)| {
            self.check_start(index, document)?;
            let tokens = [&query_tokens[..], &tokenizer.encode(document, AS_TEXT)];
            let text = match self.codec.rerank_template() {
                Some(template) => self.in_template(template, [query, document], tokens),
                None => self.in_frame(&frame, tokens),
            };
            self.checked(index, text)
        };
        documents.iter().map(AsRef::as_ref).enumerate().map(pair).collect()
    }

    fn in_frame(&self, frame: &PairFrame, mut parts: [&[u32]; 2]) -> Text {
        let (first, last) = (frame.first.as_slice(), frame.last.as_slice());
        if self.truncates {
            let markers = first.len() + frame.between.len() + last.len();
            parts = cut_longest(parts, (self.context as usize).saturating_sub(markers));
        }
        let tokens = [first, parts[0], &frame.between, parts[1], last].concat();
        let typed = if frame.has_types { parts[1].len() + last.len() } else { 0 };
        Text { second: tokens.len() - typed, tokens }
    }

    /// A token may span the edge of a part, so the prompt is always tokenized whole.
    fn in_template(&self, template: &str, texts: [&str; 2], parts: [&[u32]; 2]) -> Text {
        let context = self.context as usize;
        let mut room = parts[0].len() + parts[1].len();
        let mut tokens = match self.truncates && room > context {
            true => None,
            false => Some(self.fill(template, texts)),
        };
        loop {
            room = match tokens {
                Some(tokens) if !self.truncates || tokens.len() <= context || room == 0 => {
                    return Text::new(tokens);
                }
                Some(tokens) => room.saturating_sub(tokens.len() - context),
                None => context,
            };
            let [query, document] =
                cut_longest(parts, room).map(|part| self.codec.tokenizer().decode(part, true));
            tokens = Some(self.fill(template, [&query, &document]));
        }
    }

    fn fill(&self, mut template: &str, [query, document]: [&str; 2]) -> Vec<u32> {
        let (mut prompt, mut given) = (String::new(), Vec::<Range<usize>>::new());
        let fields = [("{query}", query), ("{document}", document)];
        while let Some((at, (field, text))) =
            fields.iter().filter_map(|field| Some((template.find(field.0)?, field))).min()
        {
            prompt += &template[..at];
            given.push(prompt.len()..prompt.len() + text.len());
            prompt += text;
            template = &template[at + field.len()..];
        }
        prompt += template;

        let is_markup =
            |bytes: Range<usize>| given.iter().all(|own| bytes.end <= own.start || own.end <= bytes.start);
        let mut tokens = Vec::new();
        let allows = |bytes, is_control: bool| !is_control || is_markup(bytes);
        self.codec.tokenizer().encode_into(prompt.as_bytes(), allows, &mut tokens);
        tokens
    }

    /// A text that is to be cut is tokenized whole, since its end can decide where its first word splits.
    fn check_start(&self, index: usize, text: &str) -> Result<()> {
        let Self { codec, context, truncates, .. } = *self;
        if !truncates && let Some(LongStart { bytes, tokens }) = codec.tokenizer().long_start(text, context) {
            return Err(Error::StartTooLong { index, bytes, tokens, context });
        }
        Ok(())
    }

    fn checked(&self, index: usize, text: Text) -> Result<Text> {
        let Self { context, vocabulary, .. } = *self;
        if text.tokens.is_empty() {
            Err(Error::Empty { index })
        } else if text.tokens.len() > context as usize {
            Err(Error::TooLong { index, tokens: text.tokens.len(), context })
        } else if let Some(&id) = text.tokens.iter().find(|&&id| id >= vocabulary) {
            Err(Error::Token { index, id, vocabulary })
        } else {
            Ok(text)
        }
    }
}

/// Takes tokens from the end of the longer part, until both together have `room` at most.
fn cut_longest([first, second]: [&[u32]; 2], room: usize) -> [&[u32]; 2] {
    let half = if first.len() > second.len() { room.div_ceil(2) } else { room / 2 };
    let kept = first.len().min(half.max(room.saturating_sub(second.len())));
    [&first[..kept], &second[..second.len().min(room - kept)]]
}

#[cfg(test)]
mod tests {
    use sinter_text::{SpecialTokens, TextModel};

    use super::*;

    #[test]
    fn a_huge_text_is_refused_by_its_start_unless_it_fits_or_is_to_be_cut() {
        let model = TextModel {
            kind: "bert".into(),
            tokens: ["?", "<a>", "<z>", "▁a"].into_iter().collect(),
            special: SpecialTokens { unknown: Some(0), bos: Some(1), eos: Some(2), ..Default::default() },
            ..Default::default()
        };
        let codec = Codec::load(Some(&model.to_bytes())).unwrap();
        let reader = Reader { codec: &codec, vocabulary: 4, context: 5, truncates: false };
        let huge = "a   ".repeat(300_000);
        let index_of = |error| match error {
            Error::StartTooLong { index, bytes: 1_048_576, tokens: 262_146, context: 5 } => index,
            other => panic!("{other}"),
        };
        assert_eq!(index_of(reader.text(7, &huge).unwrap_err()), 7);
        assert_eq!(index_of(reader.pairs(&huge, &["a"]).unwrap_err()), 0);
        assert_eq!(index_of(reader.pairs("a", &["a", &huge]).unwrap_err()), 1);

        assert_eq!(reader.text(0, &(" ".repeat(1 << 20) + "a")).unwrap().tokens, [1, 3, 2]);
        assert_eq!(Reader { truncates: true, ..reader }.text(0, &huge).unwrap().tokens, [1, 3, 3, 3, 2]);
    }

    #[test]
    fn the_longer_part_of_a_pair_is_cut_first() {
        let cut =
            |first, second, room| cut_longest([&[0; 20][..first], &[0; 20][..second]], room).map(<[_]>::len);
        assert_eq!(cut(3, 4, 9), [3, 4]);
        assert_eq!(cut(3, 20, 9), [3, 6]);
        assert_eq!(cut(20, 3, 9), [6, 3]);
        assert_eq!(cut(10, 20, 9), [4, 5]);
        assert_eq!(cut(20, 10, 9), [5, 4]);
        assert_eq!(cut(20, 10, 0), [0, 0]);
    }
}
