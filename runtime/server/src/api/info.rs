//! The routes that need no engine, in llama-server's shapes.

use serde_json::{Value, json};
use sinter_text::EncodeOptions;

use super::writer::{list_text, unix_seconds};
use super::{Fields, sampling};
use crate::error::{ApiError, ApiResult};
use crate::shared::Shared;

pub fn model(shared: &Shared) -> Value {
    let multimodal = shared.model.preparer.as_ref().map(|_| "multimodal");
    json!({
        "id": shared.model.name,
        "aliases": shared.model.names().cloned().collect::<Value>(),
        "object": "model",
        "created": unix_seconds(shared.loaded_at),
        "owned_by": "sinter",
        "capabilities": Vec::from_iter([shared.model.ability().name()].into_iter().chain(multimodal)),
        "meta": {"n_ctx": shared.model.limits.context, "n_vocab": shared.model.vocabulary},
    })
}

pub fn properties(shared: &Shared) -> Value {
    let (model, config) = (&shared.model, &shared.config);
    let spelling = |token: Option<u32>| token.map(|token| model.tokenizer().decode(&[token], true));
    let mut properties = json!({
        "model_alias": model.name,
        // Clients of llama-server show this as the model's name.
        "model_path": model.name,
        "endpoint_slots": config.shows_slots,
        "total_slots": model.slots(),
        "default_generation_settings": {
            "n_ctx": model.limits.context,
            "params": sampling::describe(&sampling::defaults(shared), config.max_tokens),
        },
        "chat_template": model.codec.template().ok().map(|template| template.source(false)),
        "bos_token": spelling(model.tokenizer().bos()),
        "eos_token": spelling(model.tokenizer().eos()),
        "modalities": {"vision": model.preparer.is_some(), "audio": false},
        "limits": {
            "kv_tokens": shared.engine.get().filter(|_| model.output.is_none()).map(|engine| engine.bounds.capacity.kv_tokens()),
            "max_body_bytes": config.max_body_bytes,
            "max_queue": config.max_queue,
            "idle_seconds": config.idle_timeout.as_secs_f64(),
        },
        "build_info": concat!("sinter ", env!("CARGO_PKG_VERSION")),
    });
    model.dialect.describe().into_iter().for_each(|(name, value)| properties[name] = value);
    properties
}

pub fn tokenize(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    const MOST_PIECES: usize = 1 << 17;
    let tokenizer = shared.model.tokenizer();
    let options = EncodeOptions {
        add_special: fields.or("add_special", false)?,
        parse_special: fields.or("parse_special", true)?,
    };
    let tokens = tokenizer.encode(fields.required::<String>("content")?, options);
    if !fields.or("with_pieces", false)? {
        // Written directly, since there can be millions.
        return Ok(format!("{{\"tokens\":{tokens:?}}}"));
    }
    if tokens.len() > MOST_PIECES {
        let message = format!("with_pieces takes at most {MOST_PIECES} tokens, not {}", tokens.len());
        return Err(ApiError::invalid("with_pieces", message));
    }
    let describe = |token| {
        let bytes = tokenizer.piece(token);
        json!({"id": token, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
    };
    Ok(format!("{{\"tokens\":{}}}", list_text(tokens.into_iter().map(describe))))
}

pub fn detokenize(mut fields: Fields, shared: &Shared) -> ApiResult<String> {
    let tokenizer = shared.model.tokenizer();
    let tokens: Vec<u32> = fields.required("tokens")?;
    let vocabulary = shared.model.vocabulary.max(tokenizer.vocabulary_size() as u32);
    if let Some(token) = tokens.iter().find(|&&token| token >= vocabulary) {
        let message = format!("token id {token} is outside the vocabulary of {vocabulary}");
        return Err(ApiError::invalid("tokens", message));
    }
    Ok(json!({"content": tokenizer.decode(&tokens, true)}).to_string())
}
