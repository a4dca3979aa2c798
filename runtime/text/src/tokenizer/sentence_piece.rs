//! SentencePiece BPE: characters are merged by the score of the token they make, and the rest become bytes.
//! A vocabulary may rank its merges in a list instead.

use foldhash::HashMap;

use super::byte_level::ranked_merges;
use super::merge::{LONGEST_RUN, Merge, Merger};
use super::unicode::{repair, sequence_length};
use super::vocabulary::Vocabulary;
use crate::StringList;

pub struct SentencePiece {
    adds_space_prefix: bool,
    order: Order,
    byte_tokens: [Option<u32>; 256],
    /// Whether two bytes are neighbours in any token. No merge crosses the other pairs, so text is cut there
    /// into short runs, which take the place of words.
    joinable: Vec<[bool; 256]>,
}

enum Order {
    /// For each token, a number that is lower where the score is higher.
    Scores(Vec<u32>),
    /// No merge then crosses the end of a line, and a run of line breaks that is a token needs none.
    Listed(HashMap<(u32, u32), Merge>),
}

impl SentencePiece {
    pub fn new(vocabulary: &Vocabulary, scores: &[f32], adds_space_prefix: bool) -> Self {
        let ranks = (0..vocabulary.len()).map(|token| rank(scores.get(token).copied().unwrap_or(0.0)));
        Self::ordered(vocabulary, Order::Scores(ranks.collect()), adds_space_prefix)
    }

    pub fn with_merge_list(vocabulary: &Vocabulary, merge_list: &StringList) -> Self {
        let mut this = Self::ordered(vocabulary, Order::Listed(ranked_merges(vocabulary, merge_list)), false);
        let line_break = usize::from(b'\n');
        for byte in 0..256 {
            this.joinable[byte][line_break] = byte == line_break;
            this.joinable[line_break][byte] = byte == line_break;
        }
        this
    }

    fn ordered(vocabulary: &Vocabulary, order: Order, adds_space_prefix: bool) -> Self {
        let mut joinable = vec![[false; 256]; 256];
        for pair in vocabulary.spellings().flat_map(|spelling| spelling.windows(2)) {
            joinable[usize::from(pair[0])][usize::from(pair[1])] = true;
        }
        let byte_tokens = std::array::from_fn(|byte| {
            let named = vocabulary.find(format!("<0x{byte:02X}>").as_bytes());
            named.or_else(|| vocabulary.find(&[byte as u8])).or(vocabulary.unknown)
        });
        Self { adds_space_prefix, order, byte_tokens, joinable }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &[u8], merger: &mut Merger, tokens: &mut Vec<u32>) {
        let repaired = matches!(self.order, Order::Listed(_)).then(|| repair(text));
        let text = repaired.as_deref().unwrap_or(text);
        let mut spelled = Vec::with_capacity(text.len() + SPACE.len());
        for &byte in self.adds_space_prefix.then_some(&b' ').into_iter().chain(text) {
            match byte {
                b' ' => spelled.extend_from_slice(SPACE),
                _ => spelled.push(byte),
            }
        }

        let mut rest = &spelled[..];
        while !rest.is_empty() {
            let run;
            (run, rest) = rest.split_at(self.run_length(rest));
            if let (Order::Listed(_), [b'\n', ..]) = (&self.order, run)
                && let Some(token) = vocabulary.find(run)
            {
                tokens.push(token);
                continue;
            }
            let symbols = merger.run(
                run.len(),
                |at| {
                    let length = character_length(&run[at..]);
                    (length, vocabulary.find(&run[at..at + length]))
                },
                |left, right, both| match &self.order {
                    Order::Scores(ranks) => {
                        vocabulary.find(&run[both]).map(|token| Merge { rank: ranks[token as usize], token })
                    }
                    Order::Listed(merges) => merges.get(&(left?, right?)).copied(),
                },
            );
            for (bytes, token) in symbols {
                match token {
                    Some(token) => tokens.push(token),
                    None => tokens
                        .extend(run[bytes].iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)])),
                }
            }
        }
    }

    fn run_length(&self, text: &[u8]) -> usize {
        let mut end = character_length(text);
        while end < text.len().min(LONGEST_RUN)
            && self.joinable[usize::from(text[end - 1])][usize::from(text[end])]
        {
            end += character_length(&text[end..]);
        }
        end
    }
}

/// Appends the bytes that a token's spelling stands for.
pub fn decode(mut spelling: &[u8], bytes: &mut Vec<u8>) {
    while let [first, rest @ ..] = spelling {
        let after_space = spelling.strip_prefix(SPACE);
        bytes.push(if after_space.is_some() { b' ' } else { *first });
        spelling = after_space.unwrap_or(rest);
    }
}

const SPACE: &[u8] = "\u{2581}".as_bytes();

/// A first byte is believed even where the bytes after it are not UTF-8, as in llama.cpp.
fn character_length(text: &[u8]) -> usize {
    sequence_length(text[0]).min(text.len())
}

fn rank(score: f32) -> u32 {
    // Adding zero makes the two zeros one.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) }
}
