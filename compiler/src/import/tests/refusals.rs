//! Files that must not import, and what is said about them.

use sinter_gguf::Value;
use sinter_ir::CacheFormat;

use super::fixture::{ARCHITECTURES, Fixture};
use crate::import::{ImportError, attach};

#[test]
fn names_an_unknown_architecture_and_the_known_ones() {
    Fixture::new("mamba").assert_refused("\"mamba\" is not supported; these are: bailingmoe3, bert, ");
    Fixture::new("llama").without("general").assert_refused("`general.architecture` is missing");
}

#[test]
fn names_any_tensor_that_is_missing_or_misshapen() {
    for fixture in ARCHITECTURES.map(Fixture::new) {
        for name in fixture.tensors.keys() {
            let mut misshapen = fixture.clone();
            misshapen.tensors.get_mut(name).unwrap().dimensions[0] += 1;
            misshapen.assert_refused(&format!("tensor `{name}` has the shape"));
            if !name.ends_with("attn_q.bias") {
                fixture.clone().without(name).assert_refused(&format!("tensor `{name}` is missing"));
            }
        }
    }
}

#[test]
fn names_tensors_that_nothing_uses() {
    let llama = || Fixture::new("llama");
    llama()
        .tensor("blk.0.attn_q_norm.weight", &[32])
        .assert_refused("no use for tensor `blk.0.attn_q_norm.weight`");
    llama().key("block_count", 1).assert_refused("`blk.1.attn_q.weight` and 5 more");
}

#[test]
fn names_a_tensor_of_an_unsupported_type() {
    let llama = || Fixture::new("llama");
    llama()
        .retyped("blk.1.ffn_up.weight", "Q8_1")
        .assert_refused("tensor `blk.1.ffn_up.weight` has type Q8_1");
    llama().retyped("output_norm.weight", "Q8_0").assert_refused("tensor `output_norm.weight` has type Q8_0");
}

#[test]
fn refuses_features_that_would_silently_change_the_results() {
    let llama = || Fixture::new("llama");
    llama().key("rope.scaling.type", "dynamic").assert_refused("\"dynamic\" is not supported");
    llama().key("attention.causal", false).assert_refused("not causal");
    Fixture::new("deepseek2").key("attention.temperature_scale", 0.1).assert_refused("attention temperature");
    Fixture::new("deepseek2").key("expert_gating_func", 5).assert_refused("gating function 5");
}

#[test]
fn explains_numbers_that_do_not_fit_together() {
    let llama = || Fixture::new("llama");
    llama().key("attention.head_count_kv", 3).assert_refused("2 query heads cannot share 3 key heads");
    llama()
        .key("attention.head_count", 0)
        .assert_refused("`llama.attention.head_count` should be an integer from 1");
    llama().key("feed_forward_length", vec![96; 3]).assert_refused("one for each of 2 blocks");
    Fixture::new("qwen3moe").key("expert_used_count", 5).assert_refused("from 1 to 4, but is 5");

    let mut more_tokens = llama();
    more_tokens.metadata.insert("tokenizer.ggml.tokens", vec!["a"; 9]);
    more_tokens
        .assert_refused("`token_embd.weight` has the shape [64, 8], but the metadata calls for [64, 9]");
    let mut narrow_heads = Fixture::new("gpt2").key("attention.head_count", 4);
    narrow_heads.options.cache_v = CacheFormat::Q8_0;
    narrow_heads.assert_refused("a quantized KV cache with heads of 16 numbers");
    assert_eq!(llama().without(".weight").import().unwrap_err(), ImportError::NoTensors);
}

#[test]
fn an_mtp_head_past_the_arrays_of_its_file_is_refused() {
    let target = Fixture::new("llama").import().unwrap();
    let head = Fixture::new("llama")
        .key("attention.head_count", vec![2, 2])
        .tensor("blk.2.nextn.eh_proj.weight", &[128, 64])
        .tensor("blk.2.nextn.enorm.weight", &[64])
        .tensor("blk.2.nextn.hnorm.weight", &[64])
        .tensor("blk.2.attn_norm.weight", &[64]);
    let message = attach(&target, &head.open(), &head.options).unwrap_err().to_string();
    assert!(message.contains("head_count` should be an array that reaches block 2"), "{message}");
}

/// The fixture verifies every graph that does import.
#[test]
fn no_value_of_any_key_panics_or_gives_a_broken_graph() {
    let optional = [
        "nextn_predict_layers",
        "expert_count",
        "expert_group_count",
        "attention.key_length",
        "attention.key_length_mla",
        "attention.value_length",
        "rope.dimension_count",
        "rope.freq_base",
        "rope.scaling.factor",
        "rope.scaling.original_context_length",
    ];
    let integers = [0, 1, 3, 1024, 1 << 20, u32::MAX].map(Value::from);
    let impossible = [Value::I32(-1), Value::F32(f32::NAN), "text".into(), Value::Array(vec![])];
    for architecture in ARCHITECTURES {
        let fixture = Fixture::new(architecture).key("rope.scaling.type", "yarn");
        let present =
            fixture.metadata.iter().filter_map(|(key, _)| key.strip_prefix(&format!("{architecture}.")));
        for key in present.chain(optional) {
            for value in integers.iter().chain(&impossible) {
                let outcome = fixture.clone().key(key, value.clone()).import();
                if ["block_count", "embedding_length"].contains(&key) {
                    assert!(outcome.is_err(), "{architecture}.{key} = {value}");
                }
            }
        }
    }
}
