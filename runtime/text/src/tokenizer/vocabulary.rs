//! Tokens by id and by spelling, and the part that each plays.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::{SpecialTokens, StringList, TextModel};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Normal,
    /// Markup. Its spelling is looked for in text only on request, and it is hidden in output.
    Control,
    /// Its spelling is always looked for in text, ahead of all merging.
    UserDefined,
    /// One byte, spelled as `<0x0A>`.
    Byte,
    /// Stands for no text.
    Unused,
}

pub struct Vocabulary {
    spellings: StringList,
    by_spelling: HashTable<u32>,
    hasher: RandomState,
    pub kinds: Vec<TokenKind>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    /// Sorted.
    pub end_of_generation: Vec<u32>,
    /// User-defined tokens that build turns, so that a message must not spell them either.
    shown_markup: Vec<u32>,
    pub infill: Option<InfillTokens>,
}

/// The markup of a fill-in-the-middle prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InfillTokens {
    pub prefix: u32,
    pub suffix: u32,
    pub middle: u32,
    pub repository: Option<u32>,
    pub file_separator: Option<u32>,
}

impl Vocabulary {
    /// `defaults` gives the ids that hold where the model has none in range.
    pub fn new(model: &TextModel, defaults: SpecialTokens) -> Self {
        let spellings = model.tokens.clone();
        let hasher = RandomState::default();
        let hash_of = |&token: &u32| hasher.hash_one(&spellings[token as usize]);
        let mut by_spelling = HashTable::with_capacity(spellings.len());
        for (token, spelling) in (0..).zip(spellings.iter()) {
            let is_same = |&other: &u32| &spellings[other as usize] == spelling;
            by_spelling.entry(hash_of(&token), is_same, hash_of).insert(token);
        }
        let kinds = (0..spellings.len()).map(|token| match model.token_types.get(token) {
            None | Some(1) => TokenKind::Normal,
            Some(2 | 3) => TokenKind::Control,
            Some(4) => TokenKind::UserDefined,
            Some(6) => TokenKind::Byte,
            Some(_) => TokenKind::Unused,
        });
        let count = spellings.len();
        let in_range = |token: Option<u32>| token.filter(|&token| (token as usize) < count);
        let stated = model.special;
        let mut vocabulary = Self {
            kinds: kinds.collect(),
            bos: in_range(stated.bos).or(in_range(defaults.bos)),
            eos: in_range(stated.eos).or(in_range(defaults.eos)),
            unknown: in_range(stated.unknown).or(in_range(defaults.unknown)),
            end_of_generation: Vec::new(),
            shown_markup: Vec::new(),
            infill: None,
            spellings,
            by_spelling,
            hasher,
        };
        vocabulary.recognize_markup(
            [stated.eot, stated.eom].map(in_range),
            [stated.fim_pad, stated.fim_rep, stated.fim_sep].map(in_range),
        );
        let find = |stated, spellings: &[&str]| {
            in_range(stated).or_else(|| spellings.iter().find_map(|spelling| vocabulary.find_named(spelling)))
        };
        let parts = [(stated.fim_pre, 0), (stated.fim_suf, 1), (stated.fim_mid, 2)];
        if let [Some(prefix), Some(suffix), Some(middle)] =
            parts.map(|(id, part)| find(id, INFILL_PARTS[part]))
        {
            let repository = find(stated.fim_rep, INFILL_ENDS[1]);
            let file_separator = find(stated.fim_sep, INFILL_ENDS[2]);
            vocabulary.infill = Some(InfillTokens { prefix, suffix, middle, repository, file_separator });
        }
        vocabulary
    }

    pub fn len(&self) -> usize {
        self.spellings.len()
    }

    #[inline]
    pub fn find(&self, spelling: &[u8]) -> Option<u32> {
        self.by_spelling
            .find(self.hasher.hash_one(spelling), |&token| self.spelling(token) == spelling)
            .copied()
    }

    #[inline]
    pub fn spelling(&self, token: u32) -> &[u8] {
        &self.spellings[token as usize]
    }

    pub fn spellings(&self) -> impl Iterator<Item = &[u8]> {
        self.spellings.iter()
    }

    /// In bytes.
    pub fn longest_spelling(&self) -> usize {
        self.spellings().map(<[u8]>::len).max().unwrap_or(0)
    }

    pub fn find_named(&self, spelling: &str) -> Option<u32> {
        self.find(spelling.as_bytes())
    }

    /// Whether only a template may write this token into a chat.
    pub fn is_guarded(&self, token: u32) -> bool {
        self.kinds[token as usize] == TokenKind::Control || self.shown_markup.contains(&token)
    }

    /// Many files leave their end tokens unnamed or mistyped, so llama.cpp also knows them by spelling.
    fn recognize_markup(&mut self, turn_ends: [Option<u32>; 2], infill_ends: [Option<u32>; 3]) {
        let mut ends: Vec<u32> = turn_ends.into_iter().chain([self.eos]).flatten().collect();
        for spelling in END_OF_GENERATION {
            ends.extend(self.retype(spelling, TokenKind::Control));
        }
        for (stated, spellings) in infill_ends.into_iter().zip(INFILL_ENDS) {
            ends.extend(stated.or_else(|| self.make_first_control(spellings)));
        }
        for spellings in INFILL_PARTS {
            self.make_first_control(spellings);
        }

        // The Harmony format shows its markup, and there `<|end|>` closes a message but not the turn.
        for spelling in ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"] {
            let token = self.retype(spelling, TokenKind::UserDefined);
            self.shown_markup.extend(token);
        }
        let has_any =
            |spellings: &[&str]| spellings.iter().any(|spelling| self.find_named(spelling).is_some());
        let is_harmony = has_any(&["<|call|>", "<|calls|>"]) && has_any(&["<|return|>", "<|flush|>"]);
        let has_html_strikeout = has_any(&["<|tool_response>", "<|plamo:eos|>", "<rfl:parameter name=\""]);
        for (applies, spelling, kind) in
            [(is_harmony, "<|end|>", TokenKind::UserDefined), (has_html_strikeout, "</s>", TokenKind::Normal)]
        {
            if applies && let Some(token) = self.retype(spelling, kind) {
                ends.retain(|&end| end != token);
                self.shown_markup.extend((kind == TokenKind::UserDefined).then_some(token));
            }
        }

        ends.sort_unstable();
        ends.dedup();
        self.end_of_generation = ends;
    }

    fn make_first_control(&mut self, spellings: &[&str]) -> Option<u32> {
        spellings.iter().find_map(|spelling| self.retype(spelling, TokenKind::Control))
    }

    fn retype(&mut self, spelling: &str, kind: TokenKind) -> Option<u32> {
        let token = self.find_named(spelling)?;
        self.kinds[token as usize] = kind;
        Some(token)
    }
}

#[rustfmt::skip]
const END_OF_GENERATION: &[&str] = &[
    "</s>", "<EOT>", "_<EOT>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|call|>",
    "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot|>", "<|eot_id|>",
    "<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
    "[EOS]", "[EOT]", "[e~[",
];

/// Padding, repository name and file separator: each ends a fill-in-the-middle answer.
const INFILL_ENDS: [&[&str]; 3] = [
    &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
    &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
    &["<|file_sep|>", "<|plamo:file_separator|>"],
];

#[rustfmt::skip]
const INFILL_PARTS: [&[&str]; 3] = [
    &["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>",
      "<|prefix|>"],
    &["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>",
      "<|suffix|>"],
    &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>",
      "<|middle|>"],
];
