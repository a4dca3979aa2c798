//! Repositories that hold only safetensors.

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use sinter_gguf::Model;

use crate::mock::Hub;

const QUERIES: &str = "model.layers.0.self_attn.q_proj.weight";

/// A few tensors of a model with two heads of four numbers.
struct Repository {
    config: Value,
    tokenizer: Value,
    settings: Value,
    /// Further files of JSON.
    others: Vec<(&'static str, Value)>,
    tensors: Vec<(&'static str, Vec<usize>, Vec<f32>)>,
}

/// Every number of a row is the row's index plus `start`.
fn numbered(
    name: &'static str,
    rows: usize,
    columns: usize,
    start: f32,
) -> (&'static str, Vec<usize>, Vec<f32>) {
    (name, vec![rows, columns], (0..rows * columns).map(|index| start + (index / columns) as f32).collect())
}

impl Repository {
    fn new(model_type: &str) -> Self {
        let config = json!({
            "model_type": model_type, "vocab_size": 8, "hidden_size": 32, "intermediate_size": 32,
            "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4,
            "max_position_embeddings": 64, "eos_token_id": [5, 3], "tie_word_embeddings": true,
        });
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
            "added_tokens": [
                {"id": 3, "content": "<end>", "special": true},
                {"id": 4, "content": "<think>", "special": false},
                {"id": 5, "content": "<|turn|>", "special": false},
            ],
            "pre_tokenizer": {"type": "ByteLevel"},
        });
        let tensors = vec![
            numbered("model.embed_tokens.weight", 8, 32, 0.0),
            numbered("lm_head.weight", 8, 32, 0.0),
            numbered(QUERIES, 8, 32, 0.0),
            ("model.layers.0.self_attn.q_proj.bias", vec![8], (0..8).map(|index| index as f32).collect()),
            ("model.layers.0.self_attn.rotary_emb.inv_freq", vec![2], vec![1.0, 0.01]),
        ];
        Self {
            config,
            tokenizer,
            settings: json!({"eos_token": {"content": "<end>"}}),
            others: Vec::new(),
            tensors,
        }
    }

    /// With the weights in two shards of bfloat16.
    fn serve(&self) -> Hub {
        let names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
        let mut index = json!({});
        let mut files = Vec::new();
        for (file, tensors) in names.into_iter().zip([&self.tensors[..1], &self.tensors[1..]]) {
            let encode = |numbers: &[f32]| {
                numbers.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect()
            };
            let data: Vec<Vec<u8>> = tensors.iter().map(|tensor| encode(&tensor.2)).collect();
            let views = tensors.iter().zip(&data).map(|((name, shape, _), data)| {
                index["weight_map"][name] = json!(file);
                (*name, TensorView::new(Dtype::BF16, shape.clone(), data).unwrap())
            });
            files.push((file, safetensors::serialize(views, None).unwrap()));
        }
        let texts = [
            ("config.json", &self.config),
            ("tokenizer.json", &self.tokenizer),
            ("tokenizer_config.json", &self.settings),
            ("model.safetensors.index.json", &index),
        ];
        let texts = texts.into_iter().chain(self.others.iter().map(|(name, value)| (*name, value)));
        Hub::new(files.into_iter().chain(texts.map(|(name, value)| (name, value.to_string().into_bytes()))))
    }

    fn convert(&self, suffix: &str) -> Model {
        Model::open(self.serve().resolve(suffix).unwrap()).unwrap()
    }
}

fn numbers(model: &Model, name: &str) -> Vec<f32> {
    let tensor = model.tensor(name).unwrap();
    let data = model.data(tensor);
    match tensor.ty.name {
        "F32" => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        _ => data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
    }
}

fn first_column(model: &Model, name: &str) -> Vec<f32> {
    numbers(model, name).into_iter().step_by(model.tensor(name).unwrap().dimensions[0] as usize).collect()
}

#[test]
fn llama_heads_are_interleaved_and_qwen_heads_are_not() {
    let interleaved = [0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0];
    let unchanged = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    for (model_type, expected) in [("llama", interleaved), ("qwen2", unchanged), ("qwen3", unchanged)] {
        let model = Repository::new(model_type).convert("");
        assert_eq!(first_column(&model, "blk.0.attn_q.weight"), expected);
        assert_eq!(numbers(&model, "blk.0.attn_q.bias"), expected);
        assert_eq!(model.metadata().require(&format!("{model_type}.attention.key_length")), Ok(4));
        let tensors: Vec<_> = model.tensors().iter().map(|tensor| (&*tensor.name, tensor.ty.name)).collect();
        assert_eq!(
            tensors,
            [("blk.0.attn_q.bias", "F32"), ("blk.0.attn_q.weight", "F16"), ("token_embd.weight", "F16")]
        );
    }
}

#[test]
fn experts_are_stacked_in_the_order_of_their_numbers() {
    let mut repository = Repository::new("qwen3_moe");
    for expert in 0..11 {
        let name = format!("model.layers.0.mlp.experts.{expert}.up_proj.weight").leak();
        repository.tensors.push(numbered(name, 1, 32, expert as f32));
    }
    let model = repository.convert("");
    assert_eq!(model.tensor("blk.0.ffn_up_exps.weight").unwrap().dimensions, [32, 1, 11]);
    assert!(first_column(&model, "blk.0.ffn_up_exps.weight").into_iter().eq((0..11u8).map(f32::from)));
    repository.tensors.retain(|tensor| !tensor.0.contains("experts.4."));
    repository.serve().assert_refuses("", "an expert of `blk.0.ffn_up_exps.weight` is missing");
}

#[test]
fn granite_keeps_its_factors_and_its_experts_part_into_gates_and_ups() {
    let mut repository = Repository::new("granitemoe");
    repository.config["residual_multiplier"] = json!(0.25);
    let (name, _, rows) = numbered("model.layers.0.block_sparse_moe.input_linear.weight", 8, 32, 0.0);
    repository.tensors.push((name, vec![2, 4, 32], rows));
    let model = repository.convert("");
    assert_eq!(model.metadata().require("granitemoe.residual_scale"), Ok(0.25f32));
    assert_eq!(model.tensor("blk.0.ffn_up_exps.weight").unwrap().dimensions, [32, 2, 2]);
    assert_eq!(first_column(&model, "blk.0.ffn_gate_exps.weight"), [0.0, 1.0, 4.0, 5.0]);
    assert_eq!(first_column(&model, "blk.0.ffn_up_exps.weight"), [2.0, 3.0, 6.0, 7.0]);
}

#[test]
fn gpt2_matrices_are_transposed() {
    let mut repository = Repository::new("gpt2");
    repository.config = json!({"model_type": "gpt2", "vocab_size": 8, "n_embd": 2, "n_layer": 1, "n_head": 1, "n_positions": 4});
    repository.tensors = vec![numbered("wte.weight", 8, 2, 0.0), numbered("h.0.mlp.c_fc.weight", 2, 3, 1.0)];
    let model = repository.convert("");
    assert_eq!(model.tensor("blk.0.ffn_up.weight").unwrap().dimensions, [2, 3]);
    assert_eq!(numbers(&model, "blk.0.ffn_up.weight"), [1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
}

#[test]
fn q8_0_scales_each_block_and_spares_rows_that_are_not_whole_blocks() {
    let mut repository = Repository::new("qwen2");
    repository.tensors[0].2[..3].copy_from_slice(&[-254.0, 100.0, 3.0]);
    repository.tensors.push(numbered("model.layers.0.self_attn.o_proj.weight", 32, 8, 0.0));
    let model = repository.convert(":q8_0");
    let block = model.data(model.tensor("token_embd.weight").unwrap());
    assert_eq!(block[..6], [0x00, 0x40, -127i8 as u8, 50, 2, 0]);
    assert_eq!(model.tensor("blk.0.attn_output.weight").unwrap().ty.name, "F16");
}

#[test]
fn llama3_scaling_becomes_rope_divisors() {
    let mut repository = Repository::new("llama");
    repository.tensors.truncate(2);
    repository.config["head_dim"] = json!(64);
    repository.config["rope_theta"] = json!(500_000.0);
    repository.config["rope_scaling"] = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    let divisors = numbers(&repository.convert(""), "rope_freqs.weight");
    assert_eq!((&divisors[..15], &divisors[18..]), (&[1.0; 15][..], &[32.0; 14][..]));
    for (found, expected) in divisors[15..].iter().zip([1.6513, 3.2923, 9.6667]) {
        assert!((found - expected).abs() < 1e-3, "{divisors:?}");
    }
}

#[test]
fn carries_over_a_byte_level_tokenizer() {
    let mut repository = Repository::new("llama");
    repository.tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "use_regex": true},
    ]});
    repository.tokenizer["post_processor"] =
        json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]});
    repository.settings["chat_template"] =
        json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    let model = repository.convert("");
    let keys = model.metadata();
    let tokens = vec!["a", "b", "ab", "<end>", "<think>", "<|turn|>", "[PAD6]", "[PAD7]"];
    assert_eq!(keys.require("tokenizer.ggml.tokens"), Ok(tokens));
    assert_eq!(keys.require("tokenizer.ggml.token_type"), Ok(vec![1, 1, 1, 3, 4, 3, 5, 5]));
    assert_eq!(keys.require("tokenizer.ggml.merges"), Ok(vec!["a b"]));
    assert_eq!(keys.require("tokenizer.ggml.pre"), Ok("smollm"));
    assert_eq!(keys.require("tokenizer.ggml.eos_token_id"), Ok(3));
    assert_eq!(keys.require("tokenizer.ggml.eot_token_id"), Ok(5));
    assert_eq!(keys.require("tokenizer.ggml.add_bos_token"), Ok(true));
    assert_eq!(keys.require("tokenizer.ggml.add_eos_token"), Ok(false));
    assert_eq!(keys.require("tokenizer.chat_template"), Ok("plain"));
    assert_eq!(keys.require("tokenizer.chat_template.tool_use"), Ok("tools"));
}

#[test]
fn a_tokenizer_with_byte_tokens_becomes_sentencepiece() {
    let mut repository = Repository::new("mistral");
    repository.config["vocab_size"] = json!(5);
    repository.config["sliding_window"] = json!(16);
    repository.tokenizer = json!({
        "model": {"byte_fallback": true, "vocab": {"<0x0A>": 0, "a": 1, "b": 2, "ab": 3, "ba": 4}, "merges": ["b a", "a b"]},
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
    });
    let model = repository.convert("");
    let keys = model.metadata();
    assert_eq!(keys.require("tokenizer.ggml.model"), Ok("llama"));
    assert_eq!(keys.require("tokenizer.ggml.token_type"), Ok(vec![6, 1, 1, 1, 1]));
    assert_eq!(keys.require("tokenizer.ggml.scores"), Ok(vec![-2.0, -2.0, -2.0, -1.0, 0.0]));
    assert_eq!(keys.require("tokenizer.ggml.add_space_prefix"), Ok(true));
    assert_eq!(keys.require("llama.context_length"), Ok(16));
}

#[test]
fn refuses_from_the_small_files_before_downloading_weights() {
    let cases = [
        ("model_type", json!("t5"), "the model type \"t5\" is not supported"),
        ("hidden_act", json!("relu"), "`hidden_act` is \"relu\""),
        ("num_attention_heads", json!(0), "`num_attention_heads` in config.json is unusable"),
        ("vocab_size", json!(4_000_000_000u32), "`vocab_size` is 4000000000"),
        ("vocab_size", json!(2), "token 2 lies past"),
        ("rope_scaling", json!({"type": "longrope"}), "\"longrope\" is not supported"),
        ("quantization_config", json!({"bits": 4}), "already quantized"),
    ];
    for (key, value, cause) in cases {
        let mut repository = Repository::new("llama");
        repository.config[key] = value;
        let hub = repository.serve();
        hub.assert_refuses("", cause);
        assert!(hub.state().transfers.iter().all(|(file, _)| !file.ends_with(".safetensors")));
    }
    let mut repository = Repository::new("llama");
    repository.serve().assert_refuses(":Q4_K_M", "convert to F16 or Q8_0, not Q4_K_M");
    repository.tokenizer["pre_tokenizer"] = json!({"type": "Whitespace"});
    repository.serve().assert_refuses("", "its pre-tokenizer is none of those that are known");
}

#[test]
fn a_failed_conversion_leaves_nothing_behind() {
    let mut repository = Repository::new("llama");
    repository.tensors[0].2[200] = 1e6;
    let hub = repository.serve();
    hub.assert_refuses("", "tensor `token_embd.weight` has a number that F16 cannot hold");
    let folder = hub.settings.cache.join("models--owner--model/sinter-1/c0ffee");
    assert_eq!(folder.read_dir().unwrap().count(), 0);

    repository.tensors.push(numbered("model.visual.weight", 1, 1, 0.0));
    repository.serve().assert_refuses("", "tensor \"model.visual.weight\" has no place");
}

#[test]
fn a_conversion_is_kept_and_can_be_made_offline() {
    let mut hub = Repository::new("llama").serve();
    let path = hub.resolve("").unwrap();
    std::fs::write(&path, "marked").unwrap();
    hub.settings.offline = true;
    assert_eq!(std::fs::read_to_string(hub.resolve("").unwrap()).unwrap(), "marked");
    assert!(Model::open(hub.resolve(":Q8_0").unwrap()).is_ok());
}

fn encoder(model_type: &str) -> Repository {
    let mut repository = Repository::new(model_type);
    repository.tokenizer = json!({
        "model": {"type": "WordPiece", "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "##b": 4}},
        "added_tokens": (0..).zip(["[UNK]", "[CLS]", "[SEP]"])
            .map(|(id, content)| json!({"id": id, "content": content, "special": true})).collect::<Value>(),
        "normalizer": {"type": "BertNormalizer", "lowercase": false},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    });
    repository.tensors = vec![
        numbered("embeddings.word_embeddings.weight", 8, 32, 0.0),
        numbered("embeddings.position_embeddings.weight", 64, 32, 0.0),
        numbered("pooler.dense.weight", 32, 32, 0.0),
    ];
    repository
}

#[test]
fn a_bert_keeps_its_pooler_only_as_a_classifier() {
    let mut repository = encoder("bert");
    repository.others = vec![("1_Pooling/config.json", json!({"pooling_mode_cls_token": true}))];
    let model = repository.convert("");
    let tokens: Vec<&str> = model.metadata().require("tokenizer.ggml.tokens").unwrap();
    assert_eq!(tokens[..5], ["[UNK]", "[CLS]", "[SEP]", "▁a", "b"]);
    assert_eq!(model.metadata().require("tokenizer.ggml.normalizer.strip_accents"), Ok(false));
    assert_eq!(model.metadata().require("bert.pooling_type"), Ok(2u32));
    assert!(model.tensor("cls.weight").is_none());

    repository.config["architectures"] = json!(["BertForSequenceClassification"]);
    let model = repository.convert("");
    assert_eq!(model.metadata().require("bert.pooling_type"), Ok(4u32));
    assert!(model.tensor("cls.weight").is_some());
}

#[test]
fn xlm_roberta_loses_the_positions_of_its_padding_and_keeps_its_scores() {
    let mut repository = encoder("xlm-roberta");
    repository.tokenizer = json!({
        "model": {"unk_id": 0, "vocab": [["<unk>", 0.0], ["▁a", -2.5]]},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="},
        "pre_tokenizer": {"type": "Metaspace"},
    });
    let model = repository.convert("");
    assert_eq!(model.metadata().require("bert.context_length"), Ok(62u32));
    assert_eq!(first_column(&model, "position_embd.weight"), Vec::from_iter((2..64).map(|row| row as f32)));
    assert_eq!(model.metadata().require::<Vec<f32>>("tokenizer.ggml.scores").unwrap()[..2], [0.0, -2.5]);
    assert_eq!(model.metadata().require("tokenizer.ggml.precompiled_charsmap"), Ok(vec![0u32; 4]));
}

#[test]
fn modules_that_would_change_the_vectors_are_refused() {
    let mut repository = encoder("bert");
    repository.others = vec![("1_Pooling/config.json", json!({"pooling_mode_max_tokens": true}))];
    repository.serve().assert_refuses("", "pooling_mode_max_tokens");
    repository.others = vec![("modules.json", json!([{"type": "sentence_transformers.models.Dense"}]))];
    repository.serve().assert_refuses("", "its module \"Dense\" is not supported");
}

#[test]
fn smolvlm_becomes_a_llama_and_a_projector() {
    let mut repository = Repository::new("llama");
    let projector = |hub: &Hub| sinter_hub::resolve_projector_with("hf:owner/model", &hub.settings).unwrap();
    assert_eq!(projector(&repository.serve()), None);

    repository.config =
        json!({"model_type": "idefics3", "text_config": repository.config, "scale_factor": 4});
    let processor =
        json!({"size": {"longest_edge": 448}, "image_mean": vec![0.5; 3], "image_std": vec![0.5; 3]});
    repository.others = vec![("preprocessor_config.json", processor)];
    repository.tensors = vec![
        numbered("model.text_model.embed_tokens.weight", 8, 32, 0.0),
        numbered("model.vision_model.encoder.layers.3.mlp.fc1.weight", 2, 32, 7.0),
        (
            "model.vision_model.embeddings.patch_embedding.weight",
            vec![1, 3, 2, 2],
            (0..12).map(|at| at as f32).collect(),
        ),
    ];
    let names = |model: &Model| Vec::from_iter(model.tensors().iter().map(|tensor| tensor.name.clone()));
    assert_eq!(names(&repository.convert("")), ["token_embd.weight"]);
    let model = Model::open_projector(projector(&repository.serve()).unwrap()).unwrap();
    assert_eq!(names(&model), ["v.blk.3.ffn_up.weight", "v.patch_embd.weight"]);
    assert_eq!(numbers(&model, "v.patch_embd.weight"), repository.tensors[2].2);
    assert_eq!(model.metadata().require("clip.vision.preproc_image_size"), Ok(448u32));
}
