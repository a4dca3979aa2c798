//! The keys and tensors of each architecture, filled with well-scaled random weights.

mod drafters;
mod encoders;
mod families;
mod hybrids;
mod projectors;
mod relatives;
mod sparse;

use std::collections::HashMap;

use sinter_gguf::{TensorSpec, TensorType};

use crate::weights::random_data;
use crate::{File, Random, Tensor, type_names};

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub architecture: &'static str,
    pub storage: Storage,
    pub layers: u32,
    pub vocabulary: u32,
    pub width: u32,
    /// The inner width of a feed-forward block, and of an expert.
    pub hidden: u32,
    pub heads: u32,
    pub key_heads: u32,
    pub head_size: u32,
    pub is_tied: bool,
    pub has_rope_factors: bool,
    pub experts: Option<Experts>,
    /// Present for architectures with latent attention, whose first layer is dense.
    pub latent: Option<Latent>,
}

/// The types of the matrices. One whose rows are not whole blocks is stored as Q8_0.
#[derive(Clone, Copy, Debug)]
pub enum Storage {
    All(&'static str),
    /// The first type, but the second for values, down projections and the output, as in Q4_K_M.
    Two(&'static str, &'static str),
    /// Each matrix takes the next of all types.
    Cycle,
    /// The experts' matrices do, and the others are Q8_0.
    CycleExperts,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: u32,
    pub used: u32,
    /// Half of them are used.
    pub groups: u32,
    /// With a selection bias, normalization and a scale, as in DeepSeek V3.
    pub is_sigmoid: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Latent {
    pub rank: u32,
    /// Zero for none.
    pub query_rank: u32,
    pub rotated: u32,
    /// `attn_k_b` and `attn_v_b` in place of `attn_kv_b`.
    pub is_split: bool,
}

impl Shape {
    pub fn file(&self) -> File {
        self.seeded_file(1)
    }

    pub fn seeded_file(&self, seed: u64) -> File {
        let mut builder = self.builder(seed);
        builder.model();
        builder.file
    }

    fn builder(&self, seed: u64) -> Builder {
        Builder {
            shape: *self,
            file: File::default(),
            random: Random::new(seed),
            turn: 0,
            of_layers: HashMap::new(),
        }
    }
}

struct Builder {
    shape: Shape,
    file: File,
    random: Random,
    /// How many matrices have taken their type from the cycle.
    turn: usize,
    /// The keys that have a value for each layer.
    of_layers: HashMap<&'static str, Vec<u32>>,
}

impl Builder {
    fn model(&mut self) {
        let Shape { architecture, layers, vocabulary, width, .. } = self.shape;
        let context = if self.is_gpt2() { 200 } else { 163_840 };
        self.file.metadata.insert("general.architecture", architecture);
        self.file.metadata.insert("general.name", "test");
        self.file.metadata.insert("tokenizer.ggml.model", "none");
        self.file.set("vocab_size", vocabulary);
        self.file.set("block_count", layers);
        self.file.set("context_length", context);
        self.file.set("embedding_length", width);
        self.file.set("feed_forward_length", self.shape.hidden);
        self.file.set("attention.head_count", self.shape.heads);
        self.matrix("token_embd", &[width, vocabulary]);
        if self.is_gpt2() {
            self.file.set("attention.layer_norm_epsilon", 1e-5f32);
            self.tensor("position_embd.weight", TensorType::F32, &[width, context], 0.05);
        } else {
            self.file.set("attention.layer_norm_rms_epsilon", 1e-5f32);
            self.file.set("rope.freq_base", if self.shape.latent.is_some() { 1e4f32 } else { 5e5 });
        }
        if self.shape.has_rope_factors {
            let pairs = self.shape.head_size / 2;
            let stretch = |pair: usize, _| (1.0 + 3.5 * (pair as f32 - pairs as f32 / 2.0)).clamp(1.0, 8.0);
            self.vector("rope_freqs.weight", pairs).map(stretch);
        }
        (0..layers).for_each(|layer| self.layer(&format!("blk.{layer}"), layer));
        self.norm(if architecture.starts_with("lfm2") { "token_embd_norm" } else { "output_norm" }, width);
        self.family_extras();
        self.relative_extras();
        self.sparse_extras();
        if !self.shape.is_tied {
            self.matrix("output", &[width, vocabulary]);
        }
    }

    fn layer(&mut self, block: &str, layer: u32) {
        if self.family_layer(block, layer)
            || self.relative_layer(block, layer)
            || self.hybrid_layer(block, layer)
            || self.sparse_layer(block, layer)
        {
            return;
        }
        self.norm(&format!("{block}.attn_norm"), self.shape.width);
        match self.shape.latent {
            Some(latent) => self.latent_attention(block, latent),
            None => self.attention(block),
        }
        self.norm(&format!("{block}.ffn_norm"), self.shape.width);
        match self.shape.experts.filter(|_| layer > 0 || self.shape.latent.is_none()) {
            Some(experts) => self.experts(block, experts),
            None => self.feed_forward(block, "", &[]),
        }
    }

    fn attention(&mut self, block: &str) {
        let Shape { architecture, width, heads, key_heads, head_size, .. } = self.shape;
        self.file.set("attention.head_count_kv", key_heads);
        if heads * head_size != width {
            self.file.set("attention.key_length", head_size);
            self.file.set("attention.value_length", head_size);
        }
        let projections = match self.is_gpt2() {
            true => vec![("qkv", heads + 2 * key_heads)],
            false => vec![("q", heads), ("k", key_heads), ("v", key_heads)],
        };
        for (name, heads) in projections {
            let name = format!("{block}.attn_{name}");
            self.linear(&name, &[width, heads * head_size]);
            if architecture.starts_with("qwen2") || matches!(architecture, "glm4" | "glm4moe" | "seed_oss") {
                self.vector(&format!("{name}.bias"), heads * head_size);
            }
        }
        if architecture.starts_with("qwen3") {
            self.norm(&format!("{block}.attn_q_norm"), head_size);
            self.norm(&format!("{block}.attn_k_norm"), head_size);
        }
        self.linear(&format!("{block}.attn_output"), &[heads * head_size, width]);
    }

    fn latent_attention(&mut self, block: &str, latent: Latent) {
        let Shape { width, heads, head_size, .. } = self.shape;
        let Latent { rank, query_rank, rotated, is_split } = latent;
        self.latent_keys(latent);
        let queries = heads * (head_size + rotated);
        if query_rank == 0 {
            self.matrix(&format!("{block}.attn_q"), &[width, queries]);
        } else {
            self.matrix(&format!("{block}.attn_q_a"), &[width, query_rank]);
            self.norm(&format!("{block}.attn_q_a_norm"), query_rank);
            self.matrix(&format!("{block}.attn_q_b"), &[query_rank, queries]);
        }
        self.matrix(&format!("{block}.attn_kv_a_mqa"), &[width, rank + rotated]);
        self.norm(&format!("{block}.attn_kv_a_norm"), rank);
        if is_split {
            self.matrix(&format!("{block}.attn_k_b"), &[head_size, rank, heads]);
            self.matrix(&format!("{block}.attn_v_b"), &[rank, head_size, heads]);
        } else {
            self.matrix(&format!("{block}.attn_kv_b"), &[rank, 2 * heads * head_size]);
        }
        self.matrix(&format!("{block}.attn_output"), &[heads * head_size, width]);
    }

    fn latent_keys(&mut self, Latent { rank, query_rank, rotated, is_split }: Latent) {
        let (Shape { architecture, heads, head_size, .. }, file) = (self.shape, &mut self.file);
        let (cached_heads, cached_size) = if is_split { (1, rank) } else { (heads, head_size) };
        file.set("attention.head_count_kv", cached_heads);
        file.set("attention.key_length", cached_size + rotated);
        file.set("attention.value_length", cached_size);
        if is_split {
            file.set("attention.key_length_mla", head_size + rotated);
            file.set("attention.value_length_mla", head_size);
        }
        file.set("attention.q_lora_rank", query_rank);
        file.set("attention.kv_lora_rank", rank);
        file.set("rope.dimension_count", rotated);
        if architecture.starts_with("deepseek") {
            self.yarn();
        }
    }

    fn yarn(&mut self) {
        let file = &mut self.file;
        file.set("rope.scaling.type", "yarn");
        file.set("rope.scaling.factor", 40f32);
        file.set("rope.scaling.original_context_length", 4096u32);
        file.set("rope.scaling.yarn_log_multiplier", 0.1f32);
    }

    fn feed_forward(&mut self, block: &str, suffix: &str, experts: &[u32]) {
        let Shape { width, hidden, .. } = self.shape;
        let (widening, narrowing) =
            ([&[width, hidden], experts].concat(), [&[hidden, width], experts].concat());
        if !self.is_gpt2() && !self.shape.architecture.starts_with("nemotron") {
            self.linear(&format!("{block}.ffn_gate{suffix}"), &widening);
        }
        self.linear(&format!("{block}.ffn_up{suffix}"), &widening);
        self.linear(&format!("{block}.ffn_down{suffix}"), &narrowing);
    }

    fn routed_experts(&mut self, block: &str, Experts { count, used, .. }: Experts) {
        let Shape { width, hidden, .. } = self.shape;
        self.file.set("expert_count", count);
        self.file.set("expert_used_count", used);
        self.file.set("expert_feed_forward_length", hidden);
        let deviation = (width as f32).sqrt().recip();
        self.tensor(&format!("{block}.ffn_gate_inp.weight"), TensorType::F32, &[width, count], deviation);
        self.feed_forward(block, "_exps", &[count]);
    }

    fn experts(&mut self, block: &str, experts: Experts) {
        let Experts { count, groups, is_sigmoid, .. } = experts;
        self.routed_experts(block, experts);
        if self.shape.latent.is_none() {
            return;
        }
        self.feed_forward(block, "_shexp", &[]);
        self.file.set("leading_dense_block_count", 1u32);
        self.file.set("expert_shared_count", 1u32);
        self.file.set("expert_gating_func", 1 + u32::from(is_sigmoid));
        self.file.set("expert_weights_norm", is_sigmoid);
        self.file.set("expert_weights_scale", if is_sigmoid { 2.5f32 } else { 1.0 });
        if groups > 1 {
            self.file.set("expert_group_count", groups);
            self.file.set("expert_group_used_count", groups / 2);
        }
        if is_sigmoid {
            self.vector(&format!("{block}.exp_probs_b.bias"), count);
        }
    }

    /// Adds the next layer's value to a key.
    fn set_of_layer(&mut self, key: &'static str, value: u32) {
        let values = self.of_layers.entry(key).or_default();
        values.push(value);
        self.file.set(key, families::array(values.iter().copied()));
    }

    fn norm(&mut self, stem: &str, length: u32) {
        self.vector(&format!("{stem}.weight"), length).map(|_, value| 1.0 + value);
        if self.is_gpt2() {
            self.vector(&format!("{stem}.bias"), length);
        }
    }

    fn linear(&mut self, stem: &str, dimensions: &[u32]) {
        self.matrix(stem, dimensions);
        if self.is_gpt2() {
            self.vector(&format!("{stem}.bias"), dimensions[1]);
        }
    }

    fn matrix(&mut self, stem: &str, dimensions: &[u32]) {
        // Layers add small updates to the residual stream, as in a trained model.
        let unit = (dimensions[0] as f32).sqrt().recip();
        let deviation = match stem {
            "token_embd" => 0.1,
            "output" => 1.5 * unit,
            // Rounding flips rows at the edge of an indexer's choice, which in a trained model weigh little.
            _ if stem.contains("attn_output")
                && matches!(self.shape.architecture, "deepseek32" | "glm-dsa" | "glm5-next") =>
            {
                0.04 * unit
            }
            _ if stem.contains("ffn_down") || stem.contains("attn_output") => 0.3 * unit,
            _ => unit,
        };
        let ty = TensorType::from_name(self.type_name(stem)).expect("a known type");
        let ty = if dimensions[0].is_multiple_of(ty.block_elements) { ty } else { TensorType::Q8_0 };
        self.tensor(&format!("{stem}.weight"), ty, dimensions, deviation);
    }

    fn type_name(&mut self, stem: &str) -> &'static str {
        let is_wide = stem == "output" || stem.ends_with("attn_v") || stem.contains("ffn_down");
        match self.shape.storage {
            Storage::Two(_, wide) if is_wide => wide,
            Storage::All(name) | Storage::Two(name, _) => name,
            Storage::CycleExperts if !stem.ends_with("_exps") => "Q8_0",
            Storage::Cycle | Storage::CycleExperts => {
                self.turn += 1;
                type_names().into_iter().cycle().nth(self.turn - 1).expect("a cycle has no end")
            }
        }
    }

    fn vector(&mut self, name: &str, length: u32) -> &mut Tensor {
        self.tensor(name, TensorType::F32, &[length], 0.1)
    }

    /// The length of a row comes first.
    fn tensor(&mut self, name: &str, ty: TensorType, dimensions: &[u32], deviation: f32) -> &mut Tensor {
        let dimensions: Vec<u64> = dimensions.iter().map(|&length| length.into()).collect();
        let data = random_data(&mut self.random, ty, dimensions.iter().product(), deviation);
        self.file.tensors.push(Tensor { spec: TensorSpec { name: name.to_owned(), ty, dimensions }, data });
        self.file.tensor(name)
    }

    fn is_gpt2(&self) -> bool {
        self.shape.architecture == "gpt2"
    }
}
