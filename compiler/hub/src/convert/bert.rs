//! The settings and the tensors of BERT, RoBERTa and XLM-RoBERTa.

use super::architecture::{Architecture, Destination, lookup};
use super::json::Json;
use super::{Outcome, Refusal};

const MODEL_TENSORS: &[(&str, &str)] = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("pooler.dense", "cls"),
    ("classifier", "cls.output"),
    ("classifier.dense", "cls"),
    ("classifier.out_proj", "cls.output"),
];

const LAYER_TENSORS: &[(&str, &str)] = &[
    ("attention.self.query", "attn_q"),
    ("attention.self.key", "attn_k"),
    ("attention.self.value", "attn_v"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
];

/// Buffers, and the heads that only served in pretraining.
const UNUSED: [&str; 4] = ["embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head."];

/// What the conversion of a BERT's tensors depends on.
#[derive(Clone, Copy)]
pub struct Bert {
    /// RoBERTa counts positions from the one after its padding token's id.
    pub first_position: usize,
    pub classifies: bool,
    has_pooler: bool,
}

impl Bert {
    pub fn read(architecture: &mut Architecture, config: &Json) -> Outcome<Self> {
        config.insist("hidden_act", "gelu")?;
        config.insist("position_embedding_type", "absolute")?;
        config.insist("is_decoder", false)?;
        let is_bert = config.require::<&str>("model_type")? == "bert";
        let first_position =
            if is_bert { 0 } else { config.get::<u32>("pad_token_id")?.unwrap_or(1).saturating_add(1) };
        let context = config.count("max_position_embeddings")?.saturating_sub(first_position);
        if context == 0 {
            return Err(Refusal("`pad_token_id` leaves no positions".into()));
        }
        architecture.set("block_count", config.count("num_hidden_layers")?);
        architecture.set("context_length", context);
        architecture.set("embedding_length", config.count("hidden_size")?);
        architecture.set("feed_forward_length", config.count("intermediate_size")?);
        architecture.set("attention.head_count", config.count("num_attention_heads")?);
        architecture
            .set("attention.layer_norm_epsilon", config.get::<f32>("layer_norm_eps")?.unwrap_or(1e-12));
        architecture.set("attention.causal", false);
        let types = config.get::<u32>("type_vocab_size")?.unwrap_or(2);
        architecture.metadata.insert("tokenizer.ggml.token_type_count", types);

        let class = config.get::<&str>("architectures/0")?.unwrap_or_default();
        if class.ends_with("ForTokenClassification") || class.ends_with("ForQuestionAnswering") {
            return Err(Refusal(format!("{class} labels single tokens, and only whole texts can be scored")));
        }
        let classifies = class.ends_with("ForSequenceClassification");
        if classifies {
            let labels = config.value["id2label"].as_object().into_iter().flat_map(|labels| labels.values());
            let labels = Vec::from_iter(labels.filter_map(|label| label.as_str()));
            // transformers leaves out its default of two.
            let labels = if labels.is_empty() { vec!["LABEL_0", "LABEL_1"] } else { labels };
            architecture.set("classifier.output_labels", labels);
        }
        Ok(Self { first_position: first_position as usize, classifies, has_pooler: classifies && is_bert })
    }

    pub fn destination(self, tensor: &str) -> Option<Destination> {
        let path = tensor.trim_start_matches("bert.").trim_start_matches("roberta.");
        if UNUSED.iter().any(|start| path.starts_with(start))
            || path.starts_with("pooler.") && !self.has_pooler
        {
            return Some(Destination::Nowhere);
        }
        let (path, role) = path.rsplit_once('.')?;
        let role = lookup(&[("gamma", "weight"), ("beta", "bias")], role).unwrap_or(role);
        let stem = match path.strip_prefix("encoder.layer.").and_then(|rest| rest.split_once('.')) {
            Some((layer, path)) => {
                format!("blk.{}.{}", layer.parse::<u32>().ok()?, lookup(LAYER_TENSORS, path)?)
            }
            None => lookup(MODEL_TENSORS, path)?.to_owned(),
        };
        Some(Destination::Tensor { name: format!("{stem}.{role}"), expert: None })
    }
}
