//! Files that import, and the graphs that they give.

use sinter_gguf::Value;
use sinter_ir::{
    Angles, Cache, CacheFormat, ExpertGroups, Gating, Op, Pairing, Route, RowSlice, Rows, Type, WeightShape,
};

use super::fixture::{ARCHITECTURES, Fixture, Named};
use crate::import::text;

fn angles(graph: &Named) -> Angles {
    let Op::Angles(angles) = graph.op("angles") else { panic!() };
    *angles
}

fn score_scale(graph: &Named) -> f32 {
    let Op::Scores { scale, .. } = graph.op("blk.0.scores") else { panic!() };
    *scale
}

fn slice(period: u32, offset: u32, count: u32) -> Option<RowSlice> {
    Some(RowSlice { period, offset, count })
}

fn cache(heads: u32, head_size: u32, format: CacheFormat) -> Type {
    Type::Cache(Cache { heads, head_size, format, window: None, stride: 1, packed: false })
}

fn with_yarn(fixture: Fixture) -> Fixture {
    fixture
        .key("rope.scaling.type", "yarn")
        .key("rope.scaling.factor", 40.0)
        .key("rope.scaling.original_context_length", 4096)
}

#[track_caller]
fn assert_close(found: f32, expected: f32) {
    assert!((found / expected - 1.0).abs() < 1e-4, "{found} is not {expected}");
}

#[test]
fn every_architecture_ends_in_a_row_of_logits_for_each_output() {
    for architecture in ARCHITECTURES {
        let imported = Fixture::new(architecture).import().unwrap();
        assert_eq!(
            (&*imported.architecture, imported.vocabulary, imported.trained_context),
            (architecture, 8, 128)
        );
        assert_eq!(imported.graph.ty(imported.graph.output.unwrap()), &Type::floats(Rows::Outputs, 8));
        assert_eq!((imported.graph.layer_count(), imported.has_mtp_head), (2, false));
    }
}

#[test]
fn the_embedding_stands_in_for_an_absent_output_matrix() {
    let tied = Fixture::new("llama");
    assert_eq!(tied.graph().inputs("logits")[0], "token_embd.weight");
    assert_eq!(tied.tensor("output.weight", &[64, 8]).graph().inputs("logits")[0], "output.weight");
}

#[test]
fn absent_keys_have_their_usual_defaults() {
    let graph = Fixture::new("llama")
        .without("head_count_kv")
        .tensor("blk.*.attn_k.weight", &[64, 64])
        .tensor("blk.*.attn_v.weight", &[64, 64])
        .graph();
    assert_eq!(graph.ty("blk.0.cache_k"), &cache(2, 32, CacheFormat::F16));
    assert_eq!(angles(&graph), Angles::plain(16, 10_000.0));
}

#[test]
fn counts_may_have_any_integer_type_or_differ_by_layer() {
    let graph = Fixture::new("llama")
        .key("block_count", 2u16)
        .key("embedding_length", 64u64)
        .key("attention.head_count_kv", vec![1, 2])
        .tensor("blk.1.attn_k.weight", &[64, 64])
        .tensor("blk.1.attn_v.weight", &[64, 64])
        .graph();
    assert_eq!(graph.ty("blk.0.cache_v"), &cache(1, 32, CacheFormat::F16));
    assert_eq!(graph.ty("blk.1.cache_v"), &cache(2, 32, CacheFormat::F16));
}

#[test]
fn a_stated_key_length_wins_over_the_width() {
    let graph = Fixture::new("llama")
        .key("attention.key_length", 16)
        .tensor("blk.*.attn_q.weight", &[64, 32])
        .tensor("blk.*.attn_k.weight", &[64, 16])
        .graph();
    assert_eq!((angles(&graph).pairs, score_scale(&graph)), (8, 0.25));
}

#[test]
fn all_layers_share_one_set_of_angles_and_its_divisors() {
    let graph = Fixture::new("llama").tensor("rope_freqs.weight", &[16]).graph();
    assert_eq!(graph.inputs("angles"), ["rope_freqs.weight"]);
    assert_eq!(graph.0.users(graph.id("angles")).len(), 4);
    assert_eq!(graph.0.node(graph.0.producer(graph.id("angles")).unwrap()).layer, None);
}

#[test]
fn a_rope_over_halves_pairs_everything_that_feeds_it() {
    let pairing = |architecture, name: &str| Fixture::new(architecture).graph().weight(name).source.pairing;
    let halves = Some(Pairing { head_size: 32, rotated: 32 });
    assert_eq!(pairing("llama", "blk.0.attn_q.weight"), None);
    assert_eq!(pairing("qwen2", "blk.0.attn_q.weight"), halves);
    assert_eq!(pairing("qwen2", "blk.0.attn_q.bias"), halves);
    assert_eq!(pairing("qwen2", "blk.0.attn_k.weight"), halves);
    assert_eq!(pairing("qwen2", "blk.0.attn_v.weight"), None);
    assert_eq!(pairing("qwen3", "blk.0.attn_k_norm.weight"), halves);
}

#[test]
fn linear_scaling_applies_unless_scaling_is_off() {
    let scaled = Fixture::new("llama").key("rope.scale_linear", 4.0);
    assert_eq!(angles(&scaled.graph()).scale, 0.25);
    assert_eq!(angles(&scaled.key("rope.scaling.type", "none").graph()).scale, 1.0);
}

#[test]
fn yarn_corrects_the_angles_or_with_a_multiplier_the_scores() {
    let correction = 1.368_888;
    let qwen = with_yarn(Fixture::new("qwen2")).graph();
    assert_close(angles(&qwen).magnitude, correction);
    assert_close(score_scale(&qwen), 1.0 / 32f32.sqrt());

    let deepseek = with_yarn(Fixture::new("deepseek2")).key("rope.scaling.yarn_log_multiplier", 0.1).graph();
    let expected = Angles { scale: 0.025, ramp: Some((10.0, 23.0)), ..Angles::plain(32, 10_000.0) };
    assert_eq!(angles(&deepseek), expected);
    assert_close(score_scale(&deepseek), correction * correction / 112f32.sqrt());
}

#[test]
fn a_joined_projection_becomes_three_weights() {
    let graph = Fixture::new("gpt2").graph();
    let keys = graph.weight("blk.1.attn_qkv.weight.k");
    assert_eq!(keys.shape, WeightShape::Matrices { count: 1, rows: 64, columns: 64 });
    assert_eq!((&*keys.source.tensors[0], keys.source.slice), ("blk.1.attn_qkv.weight", slice(192, 64, 64)));
    assert_eq!(graph.weight("blk.1.attn_qkv.bias.v").source.slice, slice(192, 128, 64));
}

#[test]
fn experts_in_separate_tensors_become_one_weight() {
    let mut fixture = Fixture::new("llama").without(".ffn_gate.").without(".ffn_up.").without(".ffn_down.");
    fixture = fixture.experts("*").without("blk.0.ffn_down_exps");
    let names = [0, 1, 2, 3].map(|expert| format!("blk.0.ffn_down.{expert}.weight"));
    fixture = names.iter().fold(fixture, |fixture, name| fixture.tensor(name, &[96, 64]));
    let graph = fixture.graph();
    let separate = graph.weight("blk.0.ffn_down_exps.weight");
    assert_eq!(separate.source.tensors, names);
    assert_eq!(separate.shape, graph.weight("blk.1.ffn_down_exps.weight").shape);
    fixture.retyped(&names[2], "F16").assert_refused("`blk.0.ffn_down.2.weight` is F16");
}

#[test]
fn joined_gate_and_up_experts_are_cut_apart() {
    let fixture = Fixture::new("qwen3moe").without("gate_exps").without("up_exps");
    let graph = fixture.tensor("blk.*.ffn_gate_up_exps.weight", &[64, 192, 4]).graph();
    let up = graph.weight(graph.inputs("blk.0.ffn_up_exps")[0]);
    assert_eq!(
        (up.shape, up.source.slice),
        (WeightShape::Matrices { count: 4, rows: 96, columns: 64 }, slice(192, 96, 96))
    );
}

#[test]
fn both_layouts_of_latent_attention_give_the_same_shapes() {
    let joined = Fixture::new("deepseek2").graph();
    let split = Fixture::new("deepseek2")
        .without("attn_kv_b")
        .key("attention.key_length", 192)
        .key("attention.value_length", 128)
        .key("attention.key_length_mla", 112)
        .key("attention.value_length_mla", 32)
        .tensor("blk.*.attn_k_b.weight", &[48, 128, 2])
        .tensor("blk.*.attn_v_b.weight", &[128, 32, 2])
        .graph();
    let (keys, values) =
        (joined.weight("blk.0.attn_kv_b.weight.k"), joined.weight("blk.0.attn_kv_b.weight.v"));
    assert_eq!((keys.source.slice, keys.source.transposed), (slice(80, 0, 48), true));
    assert_eq!((values.source.slice, values.source.transposed), (slice(80, 48, 32), false));
    assert_eq!(keys.shape, split.weight("blk.0.attn_k_b.weight").shape);
    assert_eq!(values.shape, split.weight("blk.0.attn_v_b.weight").shape);
    assert_eq!(score_scale(&joined), score_scale(&split));
}

#[test]
fn the_latent_is_cached_once_in_the_finer_format() {
    let mut fixture = Fixture::new("deepseek2");
    (fixture.options.cache_k, fixture.options.cache_v) = (CacheFormat::Q4_0, CacheFormat::Q8_0);
    let graph = fixture.graph();
    assert_eq!(graph.ty("blk.0.cache_latent"), &cache(1, 128, CacheFormat::Q8_0));
    assert_eq!(graph.ty("blk.0.cache_k"), &cache(1, 64, CacheFormat::Q4_0));
    assert_eq!(graph.inputs("blk.0.scores")[1], graph.inputs("blk.0.attention")[1]);
}

#[test]
fn latent_attention_needs_no_query_rank() {
    let fixture = Fixture::new("deepseek2").without("q_lora_rank").without("attn_q_");
    let graph = fixture.tensor("blk.*.attn_q.weight", &[64, 224]).graph();
    assert_eq!(graph.inputs("blk.0.attn_q.rope"), ["blk.0.attn_q.weight.rope", "blk.0.attn_norm"]);
    assert_eq!(graph.weight("blk.0.attn_q.weight.rope").source.slice, slice(112, 48, 64));
}

#[test]
fn routing_follows_the_keys() {
    let plain = Route {
        used: 2,
        gating: Gating::Softmax,
        groups: None,
        normalize: false,
        scale: 1.0,
        by_token: false,
    };
    assert_eq!(Fixture::new("deepseek2").graph().op("blk.1.routing"), &Op::Route(plain));
    assert_eq!(
        Fixture::new("qwen3moe").graph().op("blk.1.routing"),
        &Op::Route(Route { normalize: true, ..plain })
    );

    let graph = Fixture::new("deepseek2")
        .key("expert_gating_func", 2)
        .key("expert_weights_norm", true)
        .key("expert_weights_scale", 2.5)
        .key("expert_group_count", 2)
        .key("expert_group_used_count", 1)
        .tensor("blk.1.exp_probs_b.bias", &[4])
        .graph();
    let groups = Some(ExpertGroups { count: 2, used: 1 });
    let expected =
        Route { used: 2, gating: Gating::Sigmoid, groups, normalize: true, scale: 2.5, by_token: false };
    assert_eq!(graph.op("blk.1.routing"), &Op::Route(expected));
    assert_eq!(graph.inputs("blk.1.routing")[1], "blk.1.exp_probs_b.bias");
}

#[test]
fn a_predictor_block_is_no_layer_whether_or_not_it_is_present() {
    let absent = Fixture::new("deepseek2").key("block_count", 3).key("nextn_predict_layers", 1);
    assert_eq!(absent.graph().0.layer_count(), 2);
    let present = absent.tensor("blk.2.nextn.eh_proj.weight", &[128, 64]).import().unwrap();
    assert_eq!((present.graph.layer_count(), present.has_mtp_head), (2, true));
}

#[test]
fn the_text_model_keeps_raw_bytes_and_named_templates() {
    let mut fixture = Fixture::new("llama");
    assert_eq!(text(&fixture.open()), Ok(None));
    fixture.tensors.clear();
    fixture.metadata.insert("tokenizer.ggml.model", "gpt2");
    fixture.metadata.insert("tokenizer.ggml.tokens", vec!["a".into(), Value::String(vec![0xff])]);
    fixture.metadata.insert("tokenizer.ggml.eos_token_id", 1u64);
    fixture.metadata.insert("tokenizer.ggml.padding_token_id", -1);
    fixture.metadata.insert("tokenizer.chat_template.tool_use", "tools");
    let text = text(&fixture.open()).unwrap().unwrap();
    assert_eq!(&text.tokens[1], b"\xff");
    assert_eq!((text.special.eos, text.special.padding), (Some(1), None));
    assert_eq!((text.chat_template, &*text.named_chat_templates["tool_use"]), (None, "tools"));
}
