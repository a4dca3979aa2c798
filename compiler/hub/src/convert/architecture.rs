//! Reads `config.json` into GGUF's keys, and knows what the two formats call each tensor.

use std::f64::consts::TAU;
use std::num::NonZeroU32;

use sinter_gguf::{Metadata, Value};

use super::bert::Bert;
use super::json::Json;
use super::{Outcome, Refusal, smolvlm};

pub struct Architecture {
    /// As GGUF spells it.
    name: &'static str,
    pub metadata: Metadata,
    pub vocabulary: u32,
    /// The head size, where GGUF wants the two halves of each query and key head interleaved.
    pub interleaved_head: Option<usize>,
    /// The file stores a layer's matrices with their inputs outermost.
    pub transposed_layers: bool,
    /// A stored output matrix only repeats the embedding.
    pub tied_output: bool,
    /// Divisors of the rope's frequencies.
    pub rope_divisors: Option<Vec<f32>>,
    pub bert: Option<Bert>,
}

/// Where a tensor of the checkpoint goes.
pub enum Destination {
    /// The expert's number orders the tensors that share a name.
    Tensor { name: String, expert: Option<u32> },
    /// Each expert's matrix is these two, one above the other.
    Halves([String; 2]),
    /// A buffer that can be computed, such as a causal mask.
    Nowhere,
}

/// `model_type`, and the architecture that runs it.
const MODEL_TYPES: &[(&str, &str)] = &[
    ("bert", "bert"),
    ("gpt2", "gpt2"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("llama", "llama"),
    ("mistral", "llama"),
    ("mixtral", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_moe", "qwen3moe"),
    ("roberta", "bert"),
    ("xlm-roberta", "bert"),
];

const MODEL_TENSORS: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
];

const LAYER_TENSORS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

const EXPERT_TENSORS: &[(&str, &str)] = &[
    ("gate_proj", "ffn_gate_exps"),
    ("up_proj", "ffn_up_exps"),
    ("down_proj", "ffn_down_exps"),
    ("w1", "ffn_gate_exps"),
    ("w3", "ffn_up_exps"),
    ("w2", "ffn_down_exps"),
];

const GRANITE_FACTORS: &[(&str, &str)] = &[
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("logits_scaling", "logit_scale"),
    ("residual_multiplier", "residual_scale"),
];

const BUFFERS: &[&str] = &[".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];
const PROJECTOR: &str = "clip";
const MOST_TOKENS: u32 = 1 << 22;
const LARGEST_HEAD: u32 = 4096;

impl Architecture {
    pub fn read(config: &Json) -> Outcome<Self> {
        let model_type: &str = config.require("model_type")?;
        let Some(name) = lookup(MODEL_TYPES, model_type) else {
            let known: Vec<&str> = MODEL_TYPES.iter().map(|&(known, _)| known).collect();
            let known = known.join(", ");
            return Err(Refusal(format!(
                "the model type {model_type:?} is not supported; these are: {known}"
            )));
        };
        if !config.value["quantization_config"].is_null() {
            return Err(Refusal(
                "its weights are already quantized; name the original or a GGUF of it".into(),
            ));
        }
        let mut architecture =
            Self::named(name, at_most("vocab_size", config.count("vocab_size")?, MOST_TOKENS)?);
        architecture.tied_output = config.get("tie_word_embeddings")?.unwrap_or(name == "gpt2");
        match name {
            "bert" => architecture.bert = Some(Bert::read(&mut architecture, config)?),
            "gpt2" => architecture.read_gpt2(config)?,
            _ => architecture.read_rotary(config)?,
        }
        Ok(architecture)
    }

    pub fn of_projector() -> Self {
        let mut projector = Self::named(PROJECTOR, 0);
        projector.metadata.insert("general.type", "mmproj");
        projector
    }

    fn named(name: &'static str, vocabulary: u32) -> Self {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", name);
        let transposed_layers = name == "gpt2";
        Self {
            name,
            metadata,
            vocabulary,
            interleaved_head: None,
            transposed_layers,
            tied_output: false,
            rope_divisors: None,
            bert: None,
        }
    }

    pub fn is_projector(&self) -> bool {
        self.name == PROJECTOR
    }

    /// There is none for a tensor that no supported model has.
    pub fn destination(&self, tensor: &str) -> Option<Destination> {
        if let Some(bert) = self.bert {
            return bert.destination(tensor);
        } else if self.is_projector() {
            return smolvlm::destination(tensor);
        }
        if smolvlm::in_projector(tensor).is_some() || BUFFERS.iter().any(|buffer| tensor.ends_with(buffer)) {
            return Some(Destination::Nowhere);
        }
        let path = tensor
            .trim_start_matches("model.")
            .trim_start_matches("transformer.")
            .trim_start_matches("text_model.");
        let (path, role) = path.rsplit_once('.')?;
        let numbered = |path, prefixes: [&str; 2]| -> Option<(u32, &str)> {
            let (number, rest) =
                prefixes.iter().find_map(|prefix| str::strip_prefix(path, prefix))?.split_once('.')?;
            Some((number.parse().ok()?, rest))
        };
        let Some((layer, path)) = numbered(path, ["layers.", "h."]) else {
            return Some(Destination::Tensor {
                name: format!("{}.{role}", lookup(MODEL_TENSORS, path)?),
                expert: None,
            });
        };
        if path == "block_sparse_moe.input_linear" {
            let name = |stem| format!("blk.{layer}.ffn_{stem}_exps.{role}");
            return Some(Destination::Halves(["gate", "up"].map(name)));
        }
        let (stem, expert) = match numbered(path, ["mlp.experts.", "block_sparse_moe.experts."]) {
            Some((expert, path)) => (lookup(EXPERT_TENSORS, path)?, Some(expert)),
            None => (lookup(LAYER_TENSORS, path)?, None),
        };
        Some(Destination::Tensor { name: format!("blk.{layer}.{stem}.{role}"), expert })
    }

    fn read_gpt2(&mut self, config: &Json) -> Outcome<()> {
        config.insist("activation_function", "gelu_new")?;
        config.insist("scale_attn_weights", true)?;
        config.insist("scale_attn_by_inverse_layer_idx", false)?;
        let width = config.count("n_embd")?;
        self.set("block_count", config.count("n_layer")?);
        self.set("context_length", config.count("n_positions")?);
        self.set("embedding_length", width);
        self.set("feed_forward_length", config.get("n_inner")?.unwrap_or(width.saturating_mul(4)));
        self.set("attention.head_count", config.count("n_head")?);
        self.set("attention.layer_norm_epsilon", config.get::<f32>("layer_norm_epsilon")?.unwrap_or(1e-5));
        Ok(())
    }

    /// Llama and the models that follow its configuration.
    fn read_rotary(&mut self, config: &Json) -> Outcome<()> {
        config.insist("hidden_act", "silu")?;
        config.insist("partial_rotary_factor", 1.0)?;
        let (width, heads) = (config.count("hidden_size")?, config.count("num_attention_heads")?);
        let head_size = at_most("head_dim", config.get("head_dim")?.unwrap_or(width / heads), LARGEST_HEAD)?;
        self.set("block_count", config.count("num_hidden_layers")?);
        self.set("context_length", context_length(config, self.name)?);
        self.set("embedding_length", width);
        self.set("feed_forward_length", config.count("intermediate_size")?);
        self.set("attention.head_count", heads);
        self.set("attention.head_count_kv", config.get("num_key_value_heads")?.unwrap_or(heads));
        self.set("attention.key_length", head_size);
        self.set("attention.value_length", head_size);
        self.set("attention.layer_norm_rms_epsilon", config.get::<f32>("rms_norm_eps")?.unwrap_or(1e-6));
        self.set("rope.dimension_count", head_size);
        self.interleaved_head = (!self.name.starts_with("qwen")).then_some(head_size as usize);
        for (setting, key) in GRANITE_FACTORS.iter().filter(|_| self.name.starts_with("granite")) {
            self.set(key, config.get::<f32>(setting)?.unwrap_or(1.0));
        }
        if let Some(experts) = config.get::<u32>("num_local_experts")?.or(config.get("num_experts")?) {
            config.insist("norm_topk_prob", true)?;
            self.set("expert_count", experts);
            self.set("expert_used_count", config.count("num_experts_per_tok")?);
            if let Some(hidden) = config.get::<u32>("moe_intermediate_size")? {
                self.set("expert_feed_forward_length", hidden);
            }
        }
        self.read_rope(config, head_size)
    }

    fn read_rope(&mut self, config: &Json, head_size: u32) -> Outcome<()> {
        let section =
            if config.value["rope_parameters"].is_object() { "rope_parameters" } else { "rope_scaling" };
        let key = |name: &str| format!("{section}/{name}");
        let base = config.get::<f64>(&key("rope_theta"))?.or(config.get("rope_theta")?).unwrap_or(10_000.0);
        self.set("rope.freq_base", base as f32);
        let original_context = key("original_max_position_embeddings");
        match config.get(&key("rope_type"))?.or(config.get(&key("type"))?).unwrap_or("default") {
            "default" => {}
            kind @ ("linear" | "yarn") => {
                config.insist(&key("beta_fast"), 32.0)?;
                config.insist(&key("beta_slow"), 1.0)?;
                if let Some(name) = ["attention_factor", "mscale_all_dim"]
                    .iter()
                    .find(|name| !config.value[section][name].is_null())
                {
                    return Err(Refusal(format!("`{}` is not supported", key(name))));
                }
                self.set("rope.scaling.type", kind);
                self.set("rope.scaling.factor", config.require::<f32>(&key("factor"))?);
                if let Some(original) = config.get::<u32>(&original_context)? {
                    self.set("rope.scaling.original_context_length", original);
                }
            }
            "llama3" => {
                let number = |name: &str| config.require::<f64>(&key(name));
                let turns = (number("low_freq_factor")?, number("high_freq_factor")?);
                let context = config.require(&original_context)?;
                self.rope_divisors =
                    Some(llama3_divisors(head_size / 2, base, number("factor")?, turns, context));
            }
            other => return Err(Refusal(format!("rope scaling of type {other:?} is not supported"))),
        }
        Ok(())
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.name), value);
    }
}

/// Full attention equals a sliding window for as long as the context fits that window.
fn context_length(config: &Json, architecture: &str) -> Outcome<u32> {
    let slides = config.get("use_sliding_window")?.unwrap_or(architecture == "llama");
    let window = config.get::<NonZeroU32>("sliding_window")?.filter(|_| slides);
    Ok(config.count("max_position_embeddings")?.min(window.map_or(u32::MAX, u32::from)))
}

/// Pairs that turn fewer than `few` times over the original context are slowed by the whole factor,
/// those that turn more than `many` times not at all, and the frequencies between are blended.
fn llama3_divisors(pairs: u32, base: f64, factor: f64, (few, many): (f64, f64), context: f64) -> Vec<f32> {
    let divisor = |pair: u32| {
        let turns = context * base.powf(-f64::from(pair) / f64::from(pairs)) / TAU;
        let kept = ((turns - few) / (many - few).max(f64::EPSILON)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    (0..pairs).map(divisor).collect()
}

pub fn lookup(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|&&(known, _)| known == name).map(|&(_, translation)| translation)
}

fn at_most(key: &str, value: u32, limit: u32) -> Outcome<u32> {
    if (1..=limit).contains(&value) {
        return Ok(value);
    }
    Err(Refusal(format!("`{key}` is {value}, outside 1 to {limit}")))
}
