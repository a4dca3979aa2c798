//! Byte-level BPE, as in GPT-2: words are spelled in 256 printable stand-ins for bytes, then merged by rank.

use foldhash::HashMap;

use super::merge::{LONGEST_RUN, Merge, Merger};
use super::split::PreTokenizer;
use super::unicode::repair;
use super::vocabulary::Vocabulary;
use crate::StringList;

pub struct ByteLevel {
    pre_tokenizer: &'static PreTokenizer,
    byte_tokens: [Option<u32>; 256],
    merges: HashMap<(u32, u32), Merge>,
}

impl ByteLevel {
    pub fn new(
        vocabulary: &Vocabulary,
        merge_list: &StringList,
        pre_tokenizer: &'static PreTokenizer,
    ) -> Self {
        let merges = ranked_merges(vocabulary, merge_list);
        let byte_tokens =
            STAND_INS.map(|stand_in| vocabulary.find(stand_in.encode_utf8(&mut [0; 4]).as_bytes()));
        Self { pre_tokenizer, byte_tokens, merges }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &[u8], merger: &mut Merger, tokens: &mut Vec<u32>) {
        let mut spelled = String::new();
        self.pre_tokenizer.split(&repair(text), &mut |word| {
            if self.pre_tokenizer.ignores_merges {
                spelled.clear();
                spelled.extend(word.iter().map(|&byte| STAND_INS[usize::from(byte)]));
                if let Some(token) = vocabulary.find(spelled.as_bytes()) {
                    return tokens.push(token);
                }
            }
            for run in word.chunks(LONGEST_RUN) {
                let symbols = merger.run(
                    run.len(),
                    |at| (1, self.byte_tokens[usize::from(run[at])]),
                    |left, right, _| self.merges.get(&(left?, right?)).copied(),
                );
                // Some vocabularies lack a few control bytes. Those are dropped, as their training dropped them.
                tokens.extend(symbols.filter_map(|(_, token)| token));
            }
        });
    }
}

/// What each pair of tokens becomes, from lines that spell the two with a space between.
pub fn ranked_merges(vocabulary: &Vocabulary, merge_list: &StringList) -> HashMap<(u32, u32), Merge> {
    let mut resolved = Vec::with_capacity(merge_list.len());
    let (mut joined, mut last_made) = (Vec::new(), 0);
    for (rank, line) in (0..).zip(merge_list.iter()) {
        let Some(space) = line.iter().skip(1).position(|&byte| byte == b' ') else { continue };
        let (left, right) = (&line[..space + 1], &line[space + 2..]);
        joined.clear();
        joined.extend_from_slice(left);
        joined.extend_from_slice(right);
        // Merges come in the order of the tokens that they make, which spares the lookup that misses the cache.
        let is_made =
            |&token: &u32| (token as usize) < vocabulary.len() && vocabulary.spelling(token) == joined;
        let made = [last_made + 1, last_made].into_iter().find(is_made).or_else(|| vocabulary.find(&joined));
        if let (Some(left), Some(right), Some(token)) = (vocabulary.find(left), vocabulary.find(right), made)
        {
            resolved.push(((left, right), Merge { rank, token }));
            last_made = token;
        }
    }
    // A short loop of its own lets the cache misses overlap. It runs backwards, so that
    // a pair's best rank stays.
    resolved.into_iter().rev().collect()
}

/// Appends the bytes that a token's spelling stands for. Other characters stand for themselves.
pub fn decode(mut spelling: &[u8], bytes: &mut Vec<u8>) {
    while let [first, rest @ ..] = spelling {
        let stood_for = match (first, rest) {
            (0xc2..=0xc5, [second @ 0x80..0xc0, ..]) => {
                STOOD_FOR[usize::from(first & 0x1f) << 6 | usize::from(second & 0x3f)]
            }
            _ => None,
        };
        bytes.push(stood_for.unwrap_or(*first));
        spelling = &rest[usize::from(stood_for.is_some())..];
    }
}

/// Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 on.
const STAND_INS: [char; 256] = {
    let mut stand_ins = ['\0'; 256];
    let (mut byte, mut spare) = (0, 256);
    while byte < 256 {
        let is_printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        stand_ins[byte as usize] = char::from_u32(if is_printable { byte } else { spare }).unwrap();
        spare += !is_printable as u32;
        byte += 1;
    }
    stand_ins
};

const STOOD_FOR: [Option<u8>; 0x180] = {
    let mut bytes = [None; 0x180];
    let mut byte = 0;
    while byte < 256 {
        bytes[STAND_INS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};
