//! What a model file says about text, and the form in which plans store it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::StringList;

/// A vocabulary and its chat templates, as the model file states them.
///
/// Nothing is defaulted or checked here: an absent key is `None` or empty, and `Tokenizer::new` judges the
/// whole. Each field names the key under `tokenizer.ggml.` that it comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct TextModel {
    /// `model`: "gpt2" for byte-level BPE, "llama" for SentencePiece, "bert" for WordPiece, "t5" for Unigram.
    pub kind: String,
    /// `pre`
    pub pre_tokenizer: Option<String>,
    /// `general.name`. Phi-3's special tokens swallow the white space after them, and no other key says so.
    pub model_name: Option<String>,
    /// `tokens`
    #[serde(skip)]
    pub tokens: StringList,
    /// `token_type`: 1 normal, 2 unknown, 3 control, 4 user-defined, 5 unused, 6 byte.
    #[serde(skip)]
    pub token_types: Vec<i32>,
    /// `scores`
    #[serde(skip)]
    pub scores: Vec<f32>,
    /// `merges`: two tokens with a space between them, best first.
    #[serde(skip)]
    pub merges: StringList,
    pub special: SpecialTokens,
    /// `add_bos_token`
    pub add_bos: Option<bool>,
    /// `add_eos_token`
    pub add_eos: Option<bool>,
    /// `add_space_prefix`
    pub add_space_prefix: Option<bool>,
    /// `tokenizer.chat_template`
    pub chat_template: Option<String>,
    /// `tokenizer.chat_template.NAME` by name, such as "tool_use".
    pub named_chat_templates: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "ModelSampling::is_empty")]
    pub sampling: ModelSampling,
    #[serde(skip_serializing_if = "Normalizer::is_empty")]
    pub normalizer: Normalizer,
    /// `precompiled_charsmap`
    #[serde(skip)]
    pub character_map: Vec<u8>,
}

/// What is done to a text before WordPiece or Unigram cuts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct Normalizer {
    /// `normalizer.lowercase`
    pub lowercase: Option<bool>,
    /// `normalizer.strip_accents`
    pub strip_accents: Option<bool>,
    /// `remove_extra_whitespaces`
    pub remove_extra_whitespaces: Option<bool>,
    /// `normalizer.keep_last_space`, which only Sinter's converter writes.
    pub keep_last_space: Option<bool>,
}

impl Normalizer {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What the file says about sampling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct ModelSampling {
    /// The finite numbers under `general.sampling.`, by the rest of their keys.
    pub numbers: BTreeMap<String, f32>,
    /// `general.sampling.sequence`: names of samplers, separated by semicolons.
    pub sequence: Option<String>,
    /// `tokenizer.ggml.suppress_tokens`
    pub suppressed: Vec<u32>,
}

impl ModelSampling {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The `NAME_token_id` keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct SpecialTokens {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub eot: Option<u32>,
    pub eom: Option<u32>,
    pub unknown: Option<u32>,
    pub padding: Option<u32>,
    /// `seperator_token_id`, as the format spells it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<u32>,
    pub fim_pre: Option<u32>,
    pub fim_suf: Option<u32>,
    pub fim_mid: Option<u32>,
    pub fim_pad: Option<u32>,
    pub fim_rep: Option<u32>,
    pub fim_sep: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("the stored vocabulary is damaged: {0}")]
pub struct CorruptTextModel(String);

// The stored form is a run of sections: a tag, a length and a payload, the first two as LEB128. Readers skip
// tags that they do not know, and the small fields are JSON, so that both can grow. Tags are never reused.
const SETTINGS: u64 = 1;
const TOKENS: u64 = 2;
const TOKEN_TYPES: u64 = 3;
const SCORES: u64 = 4;
const MERGES: u64 = 5;
const CHARACTER_MAP: u64 = 6;
/// An empty last section, so that a cut between two sections is noticed.
const END: u64 = 0;

impl TextModel {
    /// The stored form. Equal models give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let settings = serde_json::to_vec(self).expect("plain fields always serialize");
        let mut token_types = Vec::new();
        self.token_types.iter().for_each(|&code| write_number(&mut token_types, u64::from(code as u32)));
        let sections = [
            (SETTINGS, settings),
            (TOKENS, write_strings(&self.tokens)),
            (TOKEN_TYPES, token_types),
            (SCORES, self.scores.iter().flat_map(|score| score.to_le_bytes()).collect()),
            (MERGES, write_strings(&self.merges)),
            (CHARACTER_MAP, self.character_map.clone()),
            (END, Vec::new()),
        ];
        let mut bytes = Vec::new();
        for (tag, payload) in
            sections.into_iter().filter(|(tag, payload)| *tag != CHARACTER_MAP || !payload.is_empty())
        {
            write_number(&mut bytes, tag);
            write_counted(&mut bytes, &payload);
        }
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self, CorruptTextModel> {
        let mut sections = BTreeMap::new();
        while !sections.contains_key(&END) {
            sections.insert(read_number(&mut bytes)?, read_counted(&mut bytes)?);
        }
        let section = |tag| sections.get(&tag).copied().unwrap_or_default();

        let mut model: Self =
            serde_json::from_slice(section(SETTINGS)).map_err(|error| CorruptTextModel(error.to_string()))?;
        model.tokens = read_strings(section(TOKENS))?;
        model.merges = read_strings(section(MERGES))?;
        model.character_map = section(CHARACTER_MAP).to_vec();
        model.scores = section(SCORES).as_chunks().0.iter().map(|&score| f32::from_le_bytes(score)).collect();
        let mut token_types = section(TOKEN_TYPES);
        while !token_types.is_empty() {
            model.token_types.push(read_number(&mut token_types)? as i32);
        }
        Ok(model)
    }
}

fn write_number(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn write_counted(bytes: &mut Vec<u8>, payload: &[u8]) {
    write_number(bytes, payload.len() as u64);
    bytes.extend_from_slice(payload);
}

fn write_strings(strings: &StringList) -> Vec<u8> {
    let mut bytes = Vec::new();
    strings.iter().for_each(|entry| write_counted(&mut bytes, entry));
    bytes
}

fn read_number(bytes: &mut &[u8]) -> Result<u64, CorruptTextModel> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first().ok_or_else(cut_off)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(CorruptTextModel("a number is too long".into()))
}

fn read_counted<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], CorruptTextModel> {
    let length = usize::try_from(read_number(bytes)?).map_err(|_| cut_off())?;
    bytes.split_off(..length).ok_or_else(cut_off)
}

fn read_strings(mut bytes: &[u8]) -> Result<StringList, CorruptTextModel> {
    let mut strings = StringList::default();
    while !bytes.is_empty() {
        strings.push(read_counted(&mut bytes)?);
    }
    Ok(strings)
}

fn cut_off() -> CorruptTextModel {
    CorruptTextModel("it ends too early".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> TextModel {
        TextModel {
            kind: "gpt2".into(),
            pre_tokenizer: Some("qwen2".into()),
            tokens: [&b"a"[..], b"", b"\xff", &[b'x'; 300]].into_iter().collect(),
            token_types: vec![1, 3, -1, 6],
            scores: vec![0.0, -1.5, f32::NEG_INFINITY, 1e9],
            merges: ["a a"].into_iter().collect(),
            special: SpecialTokens { eos: Some(1), ..Default::default() },
            add_bos: Some(false),
            character_map: vec![1, 2, 3],
            named_chat_templates: [("tool_use".into(), "{{ tools }}".into())].into(),
            ..Default::default()
        }
    }

    #[test]
    fn survives_storage() {
        assert_eq!(TextModel::from_bytes(&example().to_bytes()).unwrap(), example());
    }

    #[test]
    fn every_truncation_is_an_error() {
        let bytes = example().to_bytes();
        for length in 0..bytes.len() {
            assert!(TextModel::from_bytes(&bytes[..length]).is_err(), "cut at {length}");
        }
    }

    /// Plans keep these bytes for good, so they are written out here and not produced by `to_bytes`.
    #[test]
    fn reads_the_first_format_and_skips_later_additions() {
        let bytes = b"\x01\x1a{\"kind\":\"llama\",\"later\":1}\x63\x03new\x02\x05\x01a\x02bc\x03\x02\x01\x03\
                      \x04\x04\x00\x00\x80\x3f\x05\x04\x03a b\x00\x00";
        let expected = TextModel {
            kind: "llama".into(),
            tokens: ["a", "bc"].into_iter().collect(),
            token_types: vec![1, 3],
            scores: vec![1.0],
            merges: ["a b"].into_iter().collect(),
            ..Default::default()
        };
        assert_eq!(TextModel::from_bytes(bytes).unwrap(), expected);
    }
}
