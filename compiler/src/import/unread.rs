//! Warns of keys that may change what a model computes, and that no block has read.

use sinter_gguf::{FromValue, Value};

use super::error::name_some;
use super::hyperparameters::Hyperparameters;

/// Sizes that the tensors' shapes repeat, settings of parts that a model may lack, and keys that converters
/// write but llama.cpp does not follow either.
const NEUTRAL: [&str; 33] = [
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "classifier.activation",
    "classifier.output_labels",
    "classifier.pooling_type",
    "deepstack_mapping",
    "dense_2_feat_in",
    "dense_2_feat_out",
    "dense_3_feat_in",
    "dense_3_feat_out",
    "expert_feed_forward_length",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "full_attention_interval",
    "leading_dense_block_count",
    "mrope_sections",
    "n_deepstack_layers",
    "pooling_type",
    "rope.dimension_count",
    "rope.dimension_sections",
    "rope.freq_base",
    "rope.mrope_interleaved",
    "rope.mrope_section",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "ssm.inner_size",
    "vocab_size",
];

/// Those of encoders for images and sound.
const OTHER_TOWERS: [&str; 3] = ["vision.", "audio.", "mm."];

pub fn warning(keys: Hyperparameters) -> Option<String> {
    let matters = |&(key, value): &(&str, &Value)| {
        let is_elsewhere =
            OTHER_TOWERS.iter().any(|tower| key.starts_with(tower)) || key.ends_with("_token_id");
        !(NEUTRAL.contains(&key) || is_elsewhere || is_off(value))
    };
    let names: Vec<String> = keys
        .unread()
        .filter(matters)
        .map(|(key, _)| keys.full_name(key).escape_debug().to_string())
        .collect();
    (!names.is_empty()).then(|| {
        format!("Sinter does not read the {}, so the results may be wrong", name_some("key", &names))
    })
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_off),
        Value::Bool(on) => !on,
        number => f32::from_value(number) == Some(0.0) || i64::from_value(number) == Some(0),
    }
}
