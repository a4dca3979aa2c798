//! The vocabulary and chat templates of a model.

use sinter_gguf::{FromValue, Metadata, Model};
use sinter_text::{ModelSampling, Normalizer, SpecialTokens, StringList, TextModel};

use super::Result;

/// What the `tokenizer.*` keys say. There is nothing for a model that only takes token ids.
pub fn text(model: &Model) -> Result<Option<TextModel>> {
    let metadata = model.metadata();
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let kind = match metadata.get::<&str>(&key("model"))? {
        None | Some("none" | "no_vocab") => return Ok(None),
        // As Ollama's files have it.
        Some("llama") if metadata.get(&key("pre"))? == Some("gemma4") => "gemma4".to_owned(),
        Some(kind) => kind.to_owned(),
    };
    let token = |name: &str| -> Result<Option<u32>> {
        // Some converters write -1, signed or not, for a token that the model lacks.
        let name = key(&format!("{name}_token_id"));
        match metadata.get::<i64>(&name)? {
            Some(-1 | 0xffff_ffff) => Ok(None),
            _ => Ok(metadata.get(&name)?),
        }
    };
    let named_chat_templates = metadata
        .iter()
        .filter_map(|(key, _)| Some((key, key.strip_prefix("tokenizer.chat_template.")?)))
        .map(|(key, name)| Ok((name.to_owned(), metadata.require(key)?)))
        .collect::<Result<_>>()?;
    Ok(Some(TextModel {
        kind,
        pre_tokenizer: metadata.get(&key("pre"))?,
        model_name: metadata.get("general.name")?,
        tokens: StringList::from_iter(metadata.require::<Vec<&[u8]>>(&key("tokens"))?),
        token_types: metadata.get(&key("token_type"))?.unwrap_or_default(),
        scores: metadata.get(&key("scores"))?.unwrap_or_default(),
        merges: StringList::from_iter(metadata.get::<Vec<&[u8]>>(&key("merges"))?.unwrap_or_default()),
        special: SpecialTokens {
            bos: token("bos")?.or(token("cls")?),
            eos: token("eos")?,
            eot: token("eot")?,
            eom: token("eom")?,
            unknown: token("unknown")?,
            padding: token("padding")?,
            separator: token("seperator")?,
            // Older files have the second names.
            fim_pre: token("fim_pre")?.or(token("prefix")?),
            fim_suf: token("fim_suf")?.or(token("suffix")?),
            fim_mid: token("fim_mid")?.or(token("middle")?),
            fim_pad: token("fim_pad")?,
            fim_rep: token("fim_rep")?,
            fim_sep: token("fim_sep")?,
        },
        add_bos: metadata.get(&key("add_bos_token"))?,
        add_eos: metadata.get(&key("add_eos_token"))?,
        add_space_prefix: metadata.get(&key("add_space_prefix"))?,
        chat_template: metadata.get("tokenizer.chat_template")?,
        named_chat_templates,
        sampling: sampling(metadata)?,
        normalizer: Normalizer {
            lowercase: metadata.get(&key("normalizer.lowercase"))?,
            strip_accents: metadata.get(&key("normalizer.strip_accents"))?,
            remove_extra_whitespaces: metadata.get(&key("remove_extra_whitespaces"))?,
            keep_last_space: metadata.get(&key("normalizer.keep_last_space"))?,
        },
        character_map: bytes(metadata, &key("precompiled_charsmap"))?,
    }))
}

/// Writers differ on whether they are signed.
fn bytes(metadata: &Metadata, key: &str) -> Result<Vec<u8>> {
    Ok(metadata.get::<Vec<i64>>(key)?.into_iter().flatten().map(|byte| byte as u8).collect())
}

fn sampling(metadata: &Metadata) -> Result<ModelSampling> {
    let numbers = metadata.iter().filter_map(|(key, value)| {
        let number = f32::from_value(value).filter(|number| number.is_finite())?;
        Some((key.strip_prefix("general.sampling.")?.to_owned(), number))
    });
    let suppressed: Vec<i64> = metadata.get("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
    Ok(ModelSampling {
        numbers: numbers.collect(),
        sequence: metadata.get("general.sampling.sequence")?,
        suppressed: suppressed.into_iter().filter_map(|token| token.try_into().ok()).collect(),
    })
}
