//! SentencePiece's Unigram model, as XLM-RoBERTa has it: each word is cut where its pieces' scores add up best.

use super::character_map::CharacterMap;
use super::vocabulary::{TokenKind, Vocabulary};
use crate::TextModel;

const SPACE: char = '▁';
/// A character that no token spells scores this much below the rarest token.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    character_map: CharacterMap,
    spaces: Spaces,
    adds_space_prefix: bool,
    scores: Vec<f32>,
    unknown_score: f64,
    longest_piece: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Spaces {
    Kept,
    /// A run of them counts as one.
    Collapsed,
    /// The same for all white space, and none stays at either end.
    Trimmed,
}

/// The best way found so far to cut a word up to some byte.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    /// Where its last piece starts, and that piece's token unless it is unknown.
    start: usize,
    token: Option<u32>,
}

impl Unigram {
    /// There is none if the character map is damaged.
    pub fn new(vocabulary: &Vocabulary, model: &TextModel) -> Option<Self> {
        let mut scores = model.scores.clone();
        scores.resize(vocabulary.len(), 0.0);
        let used = scores.iter().zip(&vocabulary.kinds).filter(|(_, kind)| **kind == TokenKind::Normal);
        let lowest = used.fold(0.0, |lowest, (&score, _)| score.min(lowest));
        Some(Self {
            character_map: CharacterMap::parse(&model.character_map)?,
            spaces: match (model.normalizer.remove_extra_whitespaces, model.normalizer.keep_last_space) {
                (Some(true), Some(true)) => Spaces::Collapsed,
                (Some(true), _) => Spaces::Trimmed,
                _ => Spaces::Kept,
            },
            adds_space_prefix: model.add_space_prefix.unwrap_or(false),
            unknown_score: f64::from(lowest) - UNKNOWN_PENALTY,
            scores,
            longest_piece: vocabulary.longest_spelling(),
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let (spelled, mut paths) = (self.spell(&self.character_map.apply(text)), Vec::new());
        let ends = spelled.match_indices(SPACE).map(|(start, _)| start).chain([spelled.len()]);
        let mut start = 0;
        for end in ends {
            self.cut(vocabulary, &spelled[start..end], &mut paths, tokens);
            start = end;
        }
    }

    /// Writes spaces as the tokens do.
    fn spell(&self, text: &str) -> String {
        let mut spelled = String::with_capacity(text.len() + SPACE.len_utf8());
        let mut push = |word: &str, follows_space: bool| {
            spelled.extend((follows_space && !word.starts_with(SPACE)).then_some(SPACE));
            spelled += word;
        };
        if self.spaces == Spaces::Trimmed {
            let words = text.split_whitespace().enumerate();
            words.for_each(|(index, word)| push(word, index > 0 || self.adds_space_prefix));
        } else if !text.is_empty() {
            let mut characters: Vec<char> = text.chars().collect();
            characters.dedup_by(|next, last| self.spaces == Spaces::Collapsed && [*next, *last] == [' '; 2]);
            let marked = characters.into_iter().map(|each| if each == ' ' { SPACE } else { each });
            push(&String::from_iter(marked), self.adds_space_prefix);
        }
        spelled
    }

    /// The Viterbi search. `paths` is only memory to reuse.
    fn cut(&self, vocabulary: &Vocabulary, word: &str, paths: &mut Vec<Path>, tokens: &mut Vec<u32>) {
        paths.clear();
        paths.resize(word.len() + 1, Path { score: 0.0, start: usize::MAX, token: None });
        for (start, first) in word.char_indices() {
            let before = paths[start].score;
            let ends = word[start..].char_indices().map(|(at, each)| start + at + each.len_utf8());
            for end in ends.take_while(|end| end - start <= self.longest_piece.max(first.len_utf8())) {
                let token = vocabulary.find_named(&word[start..end]);
                let token = token.filter(|&token| vocabulary.kinds[token as usize] == TokenKind::Normal);
                let score = match token {
                    Some(token) => before + f64::from(self.scores[token as usize]),
                    None if end - start == first.len_utf8() => before + self.unknown_score,
                    None => continue,
                };
                if paths[end].start == usize::MAX || score > paths[end].score {
                    paths[end] = Path { score, start, token };
                }
            }
        }

        let (first_token, mut end, mut precedes_unknown) = (tokens.len(), word.len(), false);
        while end > 0 {
            let Path { start, token, .. } = paths[end];
            // A run of unknown characters is one token.
            tokens.extend(token.or(vocabulary.unknown.filter(|_| !precedes_unknown)));
            (end, precedes_unknown) = (start, token.is_none());
        }
        tokens[first_token..].reverse();
    }
}
