//! Restates `tokenizer.json` and its companions as GGUF's `tokenizer.*` keys.

mod pieces;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value;
use sinter_gguf::Metadata;

use super::json::{Json, fetch_text};
use super::{Outcome, Refusal};
use crate::Result;
use crate::repository::Repository;

pub struct TokenizerFiles {
    tokenizer: Json,
    settings: Json,
    generation: Json,
    template: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Deserialize)]
struct AddedToken {
    /// Absent where the id is the key of a map.
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

/// GGUF names a way of splitting text, where `tokenizer.json` spells it out. Each entry is a name
/// and its steps as [`describe_step`] writes them.
const PRE_TOKENIZERS: &[(&str, &[&str])] = &[
    ("gpt-2", &["bytes and words"]),
    ("smollm", &["single digits", "bytes and words"]),
    (
        "llama-bpe",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            "bytes",
        ],
    ),
    (
        "qwen2",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            "bytes",
        ],
    ),
    (
        "tekken",
        &[
            concat!(
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
                r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ),
            "bytes",
        ],
    ),
    (
        "gpt-4o",
        &[
            concat!(
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
                r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ),
            "bytes",
        ],
    ),
];

impl TokenizerFiles {
    pub fn fetch(repository: &Repository) -> Result<Self> {
        let template = "chat_template.jinja";
        Ok(Self {
            tokenizer: Json::fetch(repository, "tokenizer.json")?,
            settings: Json::fetch_optional(repository, "tokenizer_config.json")?,
            generation: Json::fetch_optional(repository, "generation_config.json")?,
            template: repository.has(template).then(|| fetch_text(repository, template)).transpose()?,
        })
    }

    pub fn describe(&self, config: &Json, vocabulary: u32, metadata: &mut Metadata) -> Outcome<()> {
        let kind = self.kind()?;
        let has_byte_tokens = self.tokenizer.get("model/byte_fallback")?.unwrap_or(false);
        let (mut tokens, types) = self.tokens(vocabulary, has_byte_tokens)?;
        self.describe_special_tokens(config, &tokens, metadata)?;
        match kind {
            "BPE" => self.describe_merges(&tokens, has_byte_tokens, metadata)?,
            "WordPiece" => self.describe_word_piece(&mut tokens, &types, metadata)?,
            _ => self.describe_unigram(tokens.len(), metadata)?,
        }
        self.describe_templates(metadata)?;
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(types.into_iter().map(|ty| ty as i32)));
        Ok(())
    }

    /// Early files name no type.
    fn kind(&self) -> Outcome<&str> {
        let model = &self.tokenizer.value["model"];
        match self.tokenizer.get("model/type")? {
            Some(kind @ ("BPE" | "WordPiece" | "Unigram")) => Ok(kind),
            Some(kind) => {
                Err(Refusal(format!("its tokenizer is of type {kind:?}, not BPE, WordPiece or Unigram")))
            }
            None if model["vocab"].is_array() => Ok("Unigram"),
            None if model["max_input_chars_per_word"].is_number() => Ok("WordPiece"),
            None => Ok("BPE"),
        }
    }

    fn describe_merges(
        &self,
        tokens: &[String],
        has_byte_tokens: bool,
        metadata: &mut Metadata,
    ) -> Outcome<()> {
        let merges: Vec<Merge> = self.tokenizer.require("model/merges")?;
        if has_byte_tokens {
            metadata.insert("tokenizer.ggml.model", "llama");
            metadata.insert("tokenizer.ggml.pre", "default");
            metadata.insert("tokenizer.ggml.scores", scores(tokens, &merges));
            metadata.insert("tokenizer.ggml.add_space_prefix", self.prepends_space());
        } else {
            metadata.insert("tokenizer.ggml.model", "gpt2");
            metadata.insert("tokenizer.ggml.pre", self.pre_tokenizer()?);
            metadata
                .insert("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(|merge| merge.join(" "))));
        }
        Ok(())
    }

    /// One for each row of the embedding, which may have more rows than the tokenizer has tokens.
    fn tokens(&self, vocabulary: u32, has_byte_tokens: bool) -> Outcome<(Vec<String>, Vec<TokenType>)> {
        let mut entries: Vec<_> =
            (0..vocabulary).map(|id| (format!("[PAD{id}]"), TokenType::Unused)).collect();
        let spellings: Vec<(&str, u32)> = match self.kind()? {
            "Unigram" => self.scored_pieces()?.into_iter().map(|(text, _)| text).zip(0..).collect(),
            _ => self.tokenizer.require::<BTreeMap<&str, u32>>("model/vocab")?.into_iter().collect(),
        };
        for (text, id) in spellings {
            let is_byte =
                has_byte_tokens && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let entry = entries.get_mut(id as usize);
            *entry
                .ok_or_else(|| Refusal(format!("token {id} lies past the `vocab_size` of {vocabulary}")))? =
                (text.to_owned(), if is_byte { TokenType::Byte } else { TokenType::Normal });
        }
        let in_settings: BTreeMap<u32, AddedToken> =
            self.settings.get("added_tokens_decoder")?.unwrap_or_default();
        let in_settings = in_settings.into_iter().map(|(id, token)| AddedToken { id, ..token });
        let unknown = self.tokenizer.get::<&str>("model/unk_token")?.filter(|_| has_byte_tokens);
        let added: Vec<AddedToken> = self.tokenizer.get("added_tokens")?.unwrap_or_default();
        for AddedToken { id, content, special } in in_settings.chain(added) {
            // Some repositories forget to mark their turn markers as special.
            let is_marker = [("<|", "|>"), ("<｜", "｜>")]
                .iter()
                .any(|(start, end)| content.starts_with(start) && content.ends_with(end));
            let ty = match special || is_marker {
                _ if unknown == Some(&content) => TokenType::Unknown,
                true => TokenType::Control,
                false => TokenType::UserDefined,
            };
            // An added token without a row, often one for padding, is of no use to the model.
            if let Some(entry) = entries.get_mut(id as usize) {
                *entry = (content, ty);
            }
        }
        Ok(entries.into_iter().unzip())
    }

    fn pre_tokenizer(&self) -> Outcome<&'static str> {
        let normalizers = steps(&self.tokenizer.value["normalizer"], "normalizers");
        // GGUF has no normalizers. Composition leaves nearly all real text as it is.
        if let Some(other) = normalizers.iter().find(|step| step["type"] != "NFC") {
            return Err(Refusal(format!("its tokenizer's {} normalizer is not supported", other["type"])));
        }
        let found = steps(&self.tokenizer.value["pre_tokenizer"], "pretokenizers");
        let found: Vec<&str> = found.into_iter().map(describe_step).collect();
        PRE_TOKENIZERS.iter().find(|(_, known)| *known == found).map(|&(name, _)| name).ok_or_else(|| {
            let names: Vec<&str> = PRE_TOKENIZERS.iter().map(|&(name, _)| name).collect();
            Refusal(format!("its pre-tokenizer is none of those that are known: {}", names.join(", ")))
        })
    }

    fn prepends_space(&self) -> bool {
        let normalizers = steps(&self.tokenizer.value["normalizer"], "normalizers");
        let splitters = steps(&self.tokenizer.value["pre_tokenizer"], "pretokenizers");
        let prepends = |step: &&Value| step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
        normalizers.iter().any(|step| step["type"] == "Prepend")
            || splitters.iter().any(|step| step["type"] == "Metaspace" && prepends(step))
    }

    fn describe_special_tokens(
        &self,
        config: &Json,
        tokens: &[String],
        metadata: &mut Metadata,
    ) -> Outcome<()> {
        // The tokenizer's own choice comes first, then those of the model and of generation.
        let ids = |role: &str| -> Outcome<Vec<u32>> {
            let text = self.token_for(role);
            let mut ids =
                Vec::from_iter(tokens.iter().position(|token| Some(&**token) == text).map(|id| id as u32));
            for file in [config, &self.generation] {
                let stated = match file.get(&format!("{role}_token_id"))? {
                    Some(Ids::One(id)) => vec![id],
                    Some(Ids::Many(ids)) => ids,
                    None => vec![],
                };
                for id in stated.into_iter().filter_map(|id| u32::try_from(id).ok()) {
                    if (id as usize) < tokens.len() && !ids.contains(&id) {
                        ids.push(id);
                    }
                }
            }
            Ok(ids)
        };
        let roles: [(&str, &[&str]); 4] = [
            ("bos", &["bos"]),
            ("eos", &["eos", "eot", "eom"]),
            ("unk", &["unknown"]),
            ("pad", &["padding"]),
        ];
        for (role, keys) in roles {
            for (key, id) in keys.iter().zip(ids(role)?) {
                metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id);
            }
        }

        let processors = steps(&self.tokenizer.value["post_processor"], "processors");
        let frame = processors.iter().find_map(|step| step["single"].as_array());
        for (key, edge) in [
            ("add_bos_token", frame.map(|frame| frame.first())),
            ("add_eos_token", frame.map(|frame| frame.last())),
        ] {
            let framed = edge.map(|piece| piece.is_some_and(|piece| piece["SpecialToken"].is_object()));
            let has_own_frame = processors.iter().any(|step| step["cls"].is_array());
            let adds = framed == Some(true) || has_own_frame || self.settings.get(key)?.unwrap_or(false);
            metadata.insert(format!("tokenizer.ggml.{key}"), adds);
        }
        Ok(())
    }

    /// The text of the token that `tokenizer_config.json` gives a role, such as `bos`.
    fn token_for(&self, role: &str) -> Option<&str> {
        let named = &self.settings.value[format!("{role}_token")];
        named.as_str().or(named["content"].as_str())
    }

    fn describe_templates(&self, metadata: &mut Metadata) -> Outcome<()> {
        let key = "tokenizer.chat_template";
        match self.template.clone().map(Templates::One).or(self.settings.get("chat_template")?) {
            None => {}
            Some(Templates::One(template)) => drop(metadata.insert(key, template)),
            Some(Templates::Named(templates)) => {
                for NamedTemplate { name, template } in templates {
                    let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
                    metadata.insert(
                        if name == "default" { key.to_owned() } else { format!("{key}.{name}") },
                        template,
                    );
                }
            }
        }
        Ok(())
    }
}

impl Merge {
    fn join(&self, separator: &str) -> String {
        match self {
            Self::Joined(both) => both.replacen(' ', separator, 1),
            Self::Pair(left, right) => format!("{left}{separator}{right}"),
        }
    }
}

/// SentencePiece merges the pair whose result scores highest, so an earlier merge is a higher score.
fn scores(tokens: &[String], merges: &[Merge]) -> Vec<f32> {
    let ranks: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, merge)| (merge.join(""), rank)).collect();
    tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32)).collect()
}

/// A stage of the tokenizer is nothing, one step, or a sequence of steps under `list`.
fn steps<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    match stage[list].as_array() {
        Some(sequence) => sequence.iter().collect(),
        None if stage.is_null() => vec![],
        None => vec![stage],
    }
}

fn describe_step(step: &Value) -> &str {
    let keeps_matches =
        step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true;
    match step["type"].as_str() {
        Some("ByteLevel") if step["add_prefix_space"] == true => "bytes after a space",
        Some("ByteLevel") if step["use_regex"] == false => "bytes",
        Some("ByteLevel") => "bytes and words",
        Some("Digits") if step["individual_digits"] == true => "single digits",
        Some("Split") if keeps_matches => step["pattern"]["Regex"].as_str().unwrap_or_default(),
        _ => "",
    }
}
