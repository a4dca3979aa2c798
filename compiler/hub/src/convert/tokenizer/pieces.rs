//! The keys of WordPiece and Unigram tokenizers.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use sinter_gguf::Metadata;

use super::{TokenType, TokenizerFiles, steps};
use crate::convert::{Outcome, Refusal};

impl TokenizerFiles {
    /// GGUF marks the pieces that start a word, where `tokenizer.json` marks the others.
    pub(super) fn describe_word_piece(
        &self,
        tokens: &mut [String],
        types: &[TokenType],
        metadata: &mut Metadata,
    ) -> Outcome<()> {
        let file = &self.tokenizer;
        for (stage, known) in [("normalizer", "BertNormalizer"), ("pre_tokenizer", "BertPreTokenizer")] {
            if file.value[stage]["type"] != known {
                return Err(Refusal(format!("its WordPiece tokenizer has no {known}")));
            }
        }
        file.insist("normalizer/clean_text", true)?;
        file.insist("normalizer/handle_chinese_chars", true)?;
        file.insist("model/continuing_subword_prefix", "##")?;
        file.insist("model/max_input_chars_per_word", 100)?;
        let lowercase = file.get("normalizer/lowercase")?.unwrap_or(true);
        metadata.insert("tokenizer.ggml.model", "bert");
        metadata.insert("tokenizer.ggml.normalizer.lowercase", lowercase);
        let strip_accents = file.get("normalizer/strip_accents")?.unwrap_or(lowercase);
        metadata.insert("tokenizer.ggml.normalizer.strip_accents", strip_accents);

        let roles = [("bos", "cls", "[CLS]"), ("seperator", "sep", "[SEP]"), ("unknown", "unk", "[UNK]")];
        for (key, role, usual) in roles {
            let text = self.token_for(role).unwrap_or(usual);
            let id = tokens.iter().position(|token| token == text);
            let id = id.ok_or_else(|| Refusal(format!("its vocabulary lacks {text}")))?;
            metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id as u32);
        }
        for (token, _) in tokens.iter_mut().zip(types).filter(|(_, ty)| **ty == TokenType::Normal) {
            let continuation = token.strip_prefix("##").filter(|rest| !rest.is_empty());
            *token = continuation.map_or_else(|| format!("▁{token}"), str::to_owned);
        }
        Ok(())
    }

    pub(super) fn describe_unigram(&self, tokens: usize, metadata: &mut Metadata) -> Outcome<()> {
        let file = &self.tokenizer;
        file.insist("model/byte_fallback", false)?;
        let (mut collapses, mut trims) = (false, false);
        let normalizers = steps(&file.value["normalizer"], "normalizers");
        for step in normalizers.into_iter().chain(steps(&file.value["pre_tokenizer"], "pretokenizers")) {
            match step["type"].as_str().unwrap_or_default() {
                "Precompiled" => {
                    let bytes = character_map(step)?.into_iter().map(sinter_gguf::Value::U8);
                    metadata.insert(
                        "tokenizer.ggml.precompiled_charsmap",
                        sinter_gguf::Value::Array(bytes.collect()),
                    );
                }
                "Replace" if step["pattern"]["Regex"] == " {2,}" => collapses = true,
                "Strip" | "WhitespaceSplit" => trims = true,
                "Metaspace" => {}
                other => return Err(Refusal(format!("its tokenizer's step {other:?} is not supported"))),
            }
        }
        let mut scores = Vec::from_iter(self.scored_pieces()?.into_iter().map(|(_, score)| score));
        scores.resize(tokens, 0.0);
        metadata.insert("tokenizer.ggml.model", "t5");
        metadata.insert("tokenizer.ggml.scores", scores);
        metadata.insert("tokenizer.ggml.unknown_token_id", file.require::<u32>("model/unk_id")?);
        metadata.insert("tokenizer.ggml.add_space_prefix", self.prepends_space());
        metadata.insert("tokenizer.ggml.remove_extra_whitespaces", collapses || trims);
        metadata.insert("tokenizer.ggml.normalizer.keep_last_space", !trims);
        Ok(())
    }

    pub(super) fn scored_pieces(&self) -> Outcome<Vec<(&str, f32)>> {
        self.tokenizer.require("model/vocab")
    }
}

fn character_map(step: &Value) -> Outcome<Vec<u8>> {
    let decoded = BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
    decoded.map_err(|error| Refusal(format!("its tokenizer's `precompiled_charsmap` is damaged: {error}")))
}
