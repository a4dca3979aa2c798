//! Text to token ids and back, with the same ids as llama.cpp.

mod byte_level;
mod character_map;
mod long_start;
mod merge;
mod sentence_piece;
mod special;
mod split;
mod unicode;
mod unigram;
mod vocabulary;
mod word_piece;

use std::ops::Range;

use self::byte_level::ByteLevel;
pub use self::long_start::LongStart;
use self::merge::Merger;
use self::sentence_piece::SentencePiece;
use self::special::{Fragment, SpecialFinder};
use self::split::PreTokenizer;
use self::unigram::Unigram;
pub use self::vocabulary::InfillTokens;
use self::vocabulary::{TokenKind, Vocabulary};
use self::word_piece::WordPiece;
use crate::{SpecialTokens, StringList, TextModel};

/// Turns text into token ids and back.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    specials: SpecialFinder,
    algorithm: Algorithm,
    /// The bytes that each token stands for.
    pieces: StringList,
    adds_bos: bool,
    adds_eos: bool,
    warnings: Vec<String>,
}

/// The default is a raw prompt: both are on.
#[derive(Clone, Copy, Debug)]
pub struct EncodeOptions {
    /// Add BOS and EOS, where the model asks for them.
    pub add_special: bool,
    /// Turn the spelling of a control token into that token. User-defined tokens are always recognized.
    pub parse_special: bool,
}

impl Default for EncodeOptions {
    fn default() -> Self {
        Self { add_special: true, parse_special: true }
    }
}

/// The tokens around two texts that a model reads as one.
#[doc(hidden)]
pub struct PairFrame {
    pub first: Option<u32>,
    pub between: Vec<u32>,
    pub last: Option<u32>,
    /// The tokens after `between` are of the second type.
    pub has_types: bool,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TokenizerError {
    #[error("the model has no vocabulary")]
    NoVocabulary,
    #[error(
        "unsupported tokenizer {0:?}; supported: \"gpt2\" (byte-level BPE), \"llama\" (SentencePiece), \"gemma4\", \
         \"bert\" (WordPiece) and \"t5\" (Unigram)"
    )]
    UnknownKind(String),
    #[error("unsupported pre-tokenizer {:?}; supported: {} and their aliases", .0, PreTokenizer::known_names())]
    UnknownPreTokenizer(String),
    #[error("the vocabulary is BPE but has no merges")]
    NoMerges,
    #[error("the vocabulary has {tokens} tokens but only {found} {what}")]
    TooFew { what: &'static str, found: usize, tokens: usize },
    #[error("the vocabulary asks for {0} token to be added but names none")]
    MissingSpecial(&'static str),
    #[error("the vocabulary's normalizer (tokenizer.ggml.precompiled_charsmap) is damaged")]
    CharacterMap,
}

impl Tokenizer {
    #[doc(hidden)]
    pub fn new(model: &TextModel) -> Result<Self, TokenizerError> {
        let mut warnings = check_model(model)?;
        let (vocabulary, algorithm, adds_bos_by_default) = match model.kind.as_str() {
            "gpt2" => {
                let pre_tokenizer = choose_pre_tokenizer(model, &mut warnings)?;
                let defaults = SpecialTokens { bos: Some(11), eos: Some(11), ..Default::default() };
                let vocabulary = Vocabulary::new(model, defaults);
                let algorithm = ByteLevel::new(&vocabulary, &model.merges, pre_tokenizer);
                (vocabulary, Algorithm::ByteLevel(Box::new(algorithm)), pre_tokenizer.adds_bos)
            }
            "llama" => {
                let defaults =
                    SpecialTokens { unknown: Some(0), bos: Some(1), eos: Some(2), ..Default::default() };
                let vocabulary = Vocabulary::new(model, defaults);
                let algorithm =
                    SentencePiece::new(&vocabulary, &model.scores, model.add_space_prefix.unwrap_or(true));
                (vocabulary, Algorithm::SentencePiece(Box::new(algorithm)), true)
            }
            "gemma4" if model.merges.is_empty() => return Err(TokenizerError::NoMerges),
            "gemma4" => {
                let vocabulary = Vocabulary::new(model, SpecialTokens::default());
                let algorithm = SentencePiece::with_merge_list(&vocabulary, &model.merges);
                (vocabulary, Algorithm::SentencePiece(Box::new(algorithm)), true)
            }
            "bert" => {
                let defaults = SpecialTokens {
                    unknown: Some(100),
                    bos: Some(101),
                    eos: Some(102),
                    ..Default::default()
                };
                let mut vocabulary = Vocabulary::new(model, defaults);
                let separator = model.special.separator.filter(|&token| (token as usize) < vocabulary.len());
                vocabulary.eos = separator.or(vocabulary.eos);
                let algorithm = WordPiece::new(&vocabulary, model.normalizer);
                (vocabulary, Algorithm::WordPiece(algorithm), true)
            }
            "t5" => {
                let defaults = SpecialTokens { unknown: Some(2), eos: Some(1), ..Default::default() };
                let vocabulary = Vocabulary::new(model, defaults);
                let algorithm = Unigram::new(&vocabulary, model).ok_or(TokenizerError::CharacterMap)?;
                (vocabulary, Algorithm::Unigram(algorithm), false)
            }
            other => return Err(TokenizerError::UnknownKind(other.into())),
        };

        // Early files with this tokenizer wrongly say that it adds none.
        let adds_bos =
            model.add_bos.unwrap_or(adds_bos_by_default) || matches!(&*model.kind, "gemma4" | "bert");
        let adds_eos = model.add_eos.unwrap_or(model.kind == "t5") || model.kind == "bert";
        for (is_added, token, name) in
            [(adds_bos, vocabulary.bos, "a BOS"), (adds_eos, vocabulary.eos, "an EOS")]
        {
            if is_added && token.is_none() {
                return Err(TokenizerError::MissingSpecial(name));
            }
        }
        let specials = SpecialFinder::new(&vocabulary, model.model_name.as_deref().unwrap_or_default());
        let pieces = decode_pieces(&vocabulary, &algorithm);
        Ok(Self { vocabulary, specials, algorithm, pieces, adds_bos, adds_eos, warnings })
    }

    /// Faults in the model file that the user should hear of once.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Takes any bytes, UTF-8 or not.
    pub fn encode(&self, text: impl AsRef<[u8]>, options: EncodeOptions) -> Vec<u32> {
        let mut tokens = Vec::new();
        tokens.extend(self.bos().filter(|_| options.add_special && self.adds_bos));
        self.encode_into(text.as_ref(), |_, is_control| options.parse_special || !is_control, &mut tokens);
        tokens.extend(self.eos().filter(|_| options.add_special && self.adds_eos));
        tokens
    }

    /// The text of these tokens, with U+FFFD for bytes that are not UTF-8. A `Decoder` streams the same text.
    pub fn decode(&self, tokens: &[u32], show_control: bool) -> String {
        let shown = tokens.iter().filter(|&&token| show_control || !self.is_control(token));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.piece(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes of one token; for a control token, its spelling. Ids past the vocabulary have none, since
    /// some models pad their output layer.
    pub fn piece(&self, token: u32) -> &[u8] {
        self.pieces.get(token as usize).unwrap_or_default()
    }

    /// The token with this spelling in the model file, such as `<|im_end|>`.
    pub fn find_token(&self, spelling: &str) -> Option<u32> {
        self.vocabulary.find_named(spelling)
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.len()
    }

    pub fn bos(&self) -> Option<u32> {
        self.vocabulary.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.vocabulary.eos
    }

    /// Whether a prompt should start with BOS.
    #[doc(hidden)]
    pub fn adds_bos(&self) -> bool {
        self.adds_bos
    }

    #[doc(hidden)]
    pub fn pair_frame(&self) -> PairFrame {
        let last = self.eos().filter(|_| self.adds_eos);
        // RoBERTa and its relatives close the first text, and open the second with the same token.
        let separators = if self.eos() == self.find_token("</s>") { 2 } else { 1 };
        PairFrame {
            first: self.bos().filter(|_| self.adds_bos),
            between: last.into_iter().cycle().take(separators).collect(),
            last,
            has_types: matches!(self.algorithm, Algorithm::WordPiece(_)),
        }
    }

    /// Absent where the model cannot fill in the middle.
    #[doc(hidden)]
    pub fn infill_tokens(&self) -> Option<InfillTokens> {
        self.vocabulary.infill
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.vocabulary.kinds.get(token as usize) == Some(&TokenKind::Control)
    }

    #[doc(hidden)]
    pub fn is_user_defined(&self, token: u32) -> bool {
        self.vocabulary.kinds.get(token as usize) == Some(&TokenKind::UserDefined)
    }

    pub fn is_end_of_generation(&self, token: u32) -> bool {
        self.end_of_generation().contains(&token)
    }

    /// Every token that ends an answer, in ascending order.
    pub fn end_of_generation(&self) -> &[u32] {
        &self.vocabulary.end_of_generation
    }

    /// Appends the tokens of `text`. `allows` says whether these bytes may become a special token, given
    /// whether that is a control token.
    #[doc(hidden)]
    pub fn encode_into(
        &self,
        text: &[u8],
        allows: impl Fn(Range<usize>, bool) -> bool,
        tokens: &mut Vec<u32>,
    ) {
        let (vocabulary, mut merger) = (&self.vocabulary, Merger::default());
        let allows = |bytes, kind| allows(bytes, kind == TokenKind::Control);
        self.specials.split(vocabulary, text, allows, |fragment| match (fragment, &self.algorithm) {
            (Fragment::Token(token), _) => tokens.push(token),
            (Fragment::Text(bytes), Algorithm::ByteLevel(algorithm)) => {
                algorithm.encode(vocabulary, &text[bytes], &mut merger, tokens);
            }
            (Fragment::Text(bytes), Algorithm::WordPiece(algorithm)) => {
                algorithm.encode(vocabulary, &String::from_utf8_lossy(&text[bytes]), tokens);
            }
            (Fragment::Text(bytes), Algorithm::Unigram(algorithm)) => {
                algorithm.encode(vocabulary, &String::from_utf8_lossy(&text[bytes]), tokens);
            }
            (Fragment::Text(bytes), Algorithm::SentencePiece(algorithm)) => {
                algorithm.encode(vocabulary, &text[bytes], &mut merger, tokens);
            }
        });
    }

    pub(crate) fn starts_with_control(&self, text: &str) -> bool {
        self.specials.starts_with_control(&self.vocabulary, text.as_bytes())
    }

    pub(crate) fn is_start_of_control(&self, text: &str) -> bool {
        self.specials.is_start_of_control(&self.vocabulary, text.as_bytes())
    }
}

enum Algorithm {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(Box<SentencePiece>),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

/// Refuses what no tokenizer can use, and returns warnings about the rest.
fn check_model(model: &TextModel) -> Result<Vec<String>, TokenizerError> {
    let tokens = model.tokens.len();
    if tokens == 0 {
        return Err(TokenizerError::NoVocabulary);
    }
    for (what, found) in [("token types", model.token_types.len()), ("scores", model.scores.len())] {
        if (1..tokens).contains(&found) {
            return Err(TokenizerError::TooFew { what, found, tokens });
        }
    }
    let SpecialTokens { bos, eos, eot, eom, .. } = model.special;
    let stated = [("BOS", bos), ("EOS", eos), ("end-of-turn", eot), ("end-of-message", eom)];
    let warnings = stated.into_iter().filter_map(|(name, token)| {
        let token = token.filter(|&token| token as usize >= tokens)?;
        Some(format!("the {name} token {token} is outside the vocabulary of {tokens} tokens and is ignored"))
    });
    Ok(warnings.collect())
}

fn choose_pre_tokenizer(
    model: &TextModel,
    warnings: &mut Vec<String>,
) -> Result<&'static PreTokenizer, TokenizerError> {
    let name = model.pre_tokenizer.as_deref().filter(|name| !name.is_empty()).unwrap_or_else(|| {
        warnings.push(
            "the model does not name its pre-tokenizer (tokenizer.ggml.pre), so \"default\" is used and answers \
             may suffer; convert the model again to fix this"
                .into(),
        );
        "default"
    });
    let pre_tokenizer =
        PreTokenizer::named(name).ok_or_else(|| TokenizerError::UnknownPreTokenizer(name.into()))?;
    // llama.cpp loads Kimi K2 files without merges, so such files exist.
    if model.merges.is_empty() && name != "kimi-k2" {
        return Err(TokenizerError::NoMerges);
    }
    Ok(pre_tokenizer)
}

fn decode_pieces(vocabulary: &Vocabulary, algorithm: &Algorithm) -> StringList {
    let (mut pieces, mut piece) = (StringList::default(), Vec::new());
    for (spelling, kind) in vocabulary.spellings().zip(&vocabulary.kinds) {
        piece.clear();
        match (kind, algorithm) {
            (TokenKind::Normal, Algorithm::ByteLevel(_)) => byte_level::decode(spelling, &mut piece),
            (TokenKind::Normal, _) => sentence_piece::decode(spelling, &mut piece),
            (TokenKind::Control | TokenKind::UserDefined, _) => piece.extend_from_slice(spelling),
            (TokenKind::Byte, _) => piece.extend(named_byte(spelling)),
            (TokenKind::Unused, _) => {}
        }
        pieces.push(&piece);
    }
    pieces
}

fn named_byte(spelling: &[u8]) -> Option<u8> {
    let digits = str::from_utf8(spelling).ok()?.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
