//! The architectures with an indexer, three of which have several residual streams.

use sinter_gguf::TensorType;

use super::families::{WINDOW, array};
use super::{Builder, Shape};

const STREAMS: u32 = 4;
const INDEXER_HEADS: u32 = 12;
const INDEXER_SIZE: u32 = 64;
/// The positions that a token chooses, and those of a pooled block.
const TOP_K: u32 = 40;
const BLOCK: u32 = 4;
const LOW_RANK: u32 = 32;

impl Builder {
    /// Returns whether the architecture is one of these.
    pub(super) fn sparse_layer(&mut self, block: &str, layer: u32) -> bool {
        let is_head = block == format!("blk.{}", self.shape.layers);
        match self.shape.architecture {
            "deepseek32" | "glm-dsa" => self.deepseek32(block, layer, is_head),
            "deepseek4" => self.deepseek4(block, layer, is_head),
            "glm5-next" => self.glm5_next(block, layer, is_head),
            "qwen4exp" => self.qwen4exp(block, layer, is_head),
            _ => return false,
        }
        let top_k = if self.shape.architecture == "deepseek4" { TOP_K / BLOCK } else { TOP_K };
        for (key, count) in [("head_count", INDEXER_HEADS), ("key_length", INDEXER_SIZE), ("top_k", top_k)] {
            self.file.set(&format!("attention.indexer.{key}"), count);
        }
        true
    }

    /// What collapses the streams.
    pub(super) fn sparse_extras(&mut self) {
        match self.shape.architecture {
            "deepseek4" => self.balanced_mixer("output_hc", 1, STREAMS),
            "qwen4exp" => {
                self.file.tensors.retain(|tensor| tensor.spec.name != "output_norm.weight");
                self.gated_mixer("output_hc");
            }
            _ => {}
        }
    }

    /// In GLM, the second layer takes the first one's positions.
    fn deepseek32(&mut self, block: &str, layer: u32, is_head: bool) {
        let (Shape { architecture, width, .. }, latent) =
            (self.shape, self.shape.latent.expect("it is latent"));
        self.latent_attention(block, latent);
        let chooses = architecture == "deepseek32" || layer != 1 || is_head;
        if chooses {
            self.indexer(block, latent.query_rank);
        }
        if architecture == "glm-dsa" && !is_head {
            self.set_of_layer("attention.indexer.types", chooses.into());
        }
        self.norms(block, &["attn_norm", "ffn_norm"], width);
        self.experts_after_dense(block, layer);
    }

    /// Odd layers have attention, and only the first of them chooses.
    fn glm5_next(&mut self, block: &str, layer: u32, is_head: bool) {
        let (width, latent) = (self.shape.width, self.shape.latent.expect("it is latent"));
        if layer % 2 == 1 {
            self.latent_attention(block, latent);
        } else {
            self.kimi_delta_attention(block, false);
            self.file.tensor(&format!("{block}.ssm_a")).spec.dimensions.remove(0);
        }
        if layer == 1 {
            self.indexer(block, latent.query_rank);
            self.pool(&format!("{block}.indexer_compressor"), INDEXER_SIZE, BLOCK);
        }
        if !is_head {
            self.set_of_layer("attention.indexer.types", (layer == 1).into());
            self.balanced_mixers(block);
        }
        self.set_of_layer("attention.head_count_kv", layer % 2);
        self.file.set("attention.indexer.kpool", BLOCK);
        self.file.set("attention.layer_norm_epsilon", 0.1f32);
        self.file.set("kda.gate_lower_bound", -0.5f32);
        self.file.set("swiglu_clamp_exp", 0.8f32);
        self.norms(block, &["attn_norm", "ffn_norm"], width);
        self.experts_after_dense(block, layer);
    }

    /// The layers have no compression, short blocks and long ones in turn. The first routes by a table.
    fn deepseek4(&mut self, block: &str, layer: u32, is_head: bool) {
        const GROUPS: u32 = 2;
        let Shape { width, heads, head_size: size, .. } = self.shape;
        let stride = if is_head { 0 } else { [0, BLOCK, 128][layer as usize % 3] };
        self.set_of_layer("attention.compress_ratios", stride);
        let counts = [
            ("attention.head_count_kv", 1),
            ("attention.key_length", size),
            ("attention.value_length", size),
            ("attention.q_lora_rank", LOW_RANK),
            ("attention.sliding_window", WINDOW),
            ("attention.output_group_count", GROUPS),
            ("attention.output_lora_rank", LOW_RANK),
            ("rope.dimension_count", size / 2),
            ("hash_layer_count", 1),
        ];
        counts.into_iter().for_each(|(key, count)| self.file.set(key, count));
        self.file.set("attention.compress_rope_freq_base", 2e3f32);
        self.file.set("swiglu_clamp_exp", 0.8f32);
        self.file.set("swiglu_clamp_shexp", 1.2f32);
        self.yarn();

        let matrices = [
            ("attn_q_a", width, LOW_RANK),
            ("attn_q_b", LOW_RANK, heads * size),
            ("attn_kv", width, size),
            ("attn_output_a", heads / GROUPS * size, GROUPS * LOW_RANK),
            ("attn_output_b", GROUPS * LOW_RANK, width),
        ];
        matrices
            .into_iter()
            .for_each(|(stem, from, to)| self.matrix(&format!("{block}.{stem}"), &[from, to]));
        self.norms(block, &["attn_q_a_norm"], LOW_RANK);
        self.norms(block, &["attn_kv_a_norm"], size);
        self.vector(&format!("{block}.attn_sinks.weight"), heads).map(|_, x| 2.0 + 10.0 * x);
        if stride > 0 {
            self.compressor(&format!("{block}.attn_compressor"), size, stride);
        }
        if stride == BLOCK {
            self.indexer_queries(block, LOW_RANK);
            self.compressor(&format!("{block}.indexer_compressor"), INDEXER_SIZE, stride);
        }
        self.norms(block, &["attn_norm", "ffn_norm"], width);
        self.balanced_mixers(block);
        self.sigmoid_experts(block);
        self.shared_expert(block);
        self.file.set("expert_gating_func", 4u32);
        if layer == 0 {
            self.route_by_table(block);
        }
    }

    fn route_by_table(&mut self, block: &str) {
        let (vocabulary, experts) = (self.shape.vocabulary, self.shape.experts.expect("it has experts"));
        self.file.tensors.retain(|tensor| tensor.spec.name != format!("{block}.exp_probs_b.bias"));
        let name = format!("{block}.ffn_gate_tid2eid.weight");
        let table = self.tensor(&name, TensorType::F32, &[experts.used, vocabulary], 1.0);
        let listed =
            |token: u32| (0..experts.used).map(move |rank| (token * token / 3 + rank) % experts.count);
        table.spec.ty = TensorType::from_name("I32").expect("a known type");
        table.data = (0..vocabulary).flat_map(listed).flat_map(u32::to_le_bytes).collect();
    }

    /// The first layer has the n-grams. Attention's mixer has two of its matrices in one.
    fn qwen4exp(&mut self, block: &str, layer: u32, is_head: bool) {
        let Shape { width, head_size, .. } = self.shape;
        self.qwen35(block, layer % 2 == 1);
        self.file.tensors.retain(|tensor| tensor.spec.name != format!("{block}.post_attention_norm.weight"));
        if layer % 2 == 1 {
            self.norms(block, &["attn_q_norm", "attn_k_norm"], head_size);
            self.matrix(&format!("{block}.indexer.q_proj"), &[width, INDEXER_HEADS * INDEXER_SIZE]);
            self.matrix(&format!("{block}.indexer.k_proj"), &[width, INDEXER_SIZE]);
            self.norms(block, &["indexer.q_norm", "indexer.k_norm"], INDEXER_SIZE);
        }
        self.set_of_layer("attention.compress_ratios", BLOCK * (layer % 2));
        self.file.set("hyper_connection.count", STREAMS);
        self.file.set("hyper_connection.low_rank", LOW_RANK);
        self.gated_mixer(&format!("{block}.hc_attn"));
        self.file.tensors.retain(|tensor| tensor.spec.name != format!("{block}.hc_attn_down.weight"));
        self.matrix(&format!("{block}.hc_attn_down_inject"), &[STREAMS * width, LOW_RANK + STREAMS]);
        self.gated_mixer(&format!("{block}.hc_ffn"));
        self.matrix(&format!("{block}.hc_ffn_inject"), &[STREAMS * width, STREAMS]);
        if layer == 0 {
            self.ngrams(block);
        }
        if is_head {
            self.gated_mixer(&format!("{block}.nextn.hc_head"));
        }
    }

    fn ngrams(&mut self, block: &str) {
        const SIZE: u32 = 32;
        let width = self.shape.width;
        let counts = &[97u64, 101, 2111, 103][..(width / SIZE) as usize];
        let firsts = (0..counts.len()).map(|head| counts[..head].iter().sum::<u64>());
        self.file.set("ple.layers", array([0u32]));
        self.file
            .set("ple.layer_multipliers", array([0x9e37_79b9_7f4a_7c15u64, 0x1234_5678_9abd, 0xbf58_476d]));
        self.file.set("ple.head_offsets", array(firsts));
        self.file.set("ple.head_vocab_sizes", array(counts.iter().copied()));
        for (key, count) in [
            ("ngram_size", 3u32),
            ("heads_per_ngram", width / SIZE / 2),
            ("conv_kernel", 4),
            ("eos_token_id", 5),
        ] {
            self.file.set(&format!("ple.{key}"), count);
        }
        self.file.set("embedding_length_per_layer_input", SIZE);
        self.matrix("per_layer_token_embd", &[SIZE, 2420]);
        self.matrix(&format!("{block}.ple_key"), &[width, STREAMS * width]);
        self.matrix(&format!("{block}.ple_value"), &[width, width]);
        self.norms(block, &["ple_norm_key", "ple_norm_query", "ple_norm_conv"], STREAMS * width);
        self.tensor(&format!("{block}.ple_conv1d.weight"), TensorType::F32, &[4, STREAMS * width], 0.1);
    }

    /// The width of the hidden states that an MTP head normalizes.
    pub(super) fn hidden_gains(&self) -> u32 {
        self.shape.width * if self.shape.architecture == "qwen4exp" { STREAMS } else { 1 }
    }

    fn indexer(&mut self, block: &str, query_rank: u32) {
        self.indexer_queries(block, query_rank);
        self.matrix(&format!("{block}.indexer.attn_k"), &[self.shape.width, INDEXER_SIZE]);
        self.norms(block, &["indexer.k_norm"], INDEXER_SIZE);
        self.vector(&format!("{block}.indexer.k_norm.bias"), INDEXER_SIZE);
    }

    fn indexer_queries(&mut self, block: &str, query_rank: u32) {
        self.matrix(&format!("{block}.indexer.attn_q_b"), &[query_rank, INDEXER_HEADS * INDEXER_SIZE]);
        self.matrix(&format!("{block}.indexer.proj"), &[self.shape.width, INDEXER_HEADS]);
    }

    fn compressor(&mut self, stem: &str, size: u32, stride: u32) {
        let columns = if stride == BLOCK { 2 * size } else { size };
        self.matrix(&format!("{stem}_kv"), &[self.shape.width, columns]);
        self.pool(stem, columns, stride);
        self.norm(&format!("{stem}_norm"), size);
    }

    fn pool(&mut self, stem: &str, columns: u32, stride: u32) {
        self.matrix(&format!("{stem}_gate"), &[self.shape.width, columns]);
        self.tensor(&format!("{stem}_ape.weight"), TensorType::F32, &[columns, stride], 1.0);
    }

    fn balanced_mixers(&mut self, block: &str) {
        self.file.set("hyper_connection.count", STREAMS);
        self.file.set("hyper_connection.sinkhorn_iterations", 3u32);
        self.file.set("hyper_connection.epsilon", 0.01f32);
        for part in ["attn", "ffn"] {
            self.balanced_mixer(&format!("{block}.hc_{part}"), 3, STREAMS * (2 + STREAMS));
        }
    }

    fn balanced_mixer(&mut self, stem: &str, parts: u32, logits: u32) {
        self.matrix(&format!("{stem}_fn"), &[STREAMS * self.shape.width, logits]);
        self.vector(&format!("{stem}_base.weight"), logits).map(|_, x| 5.0 * x);
        self.vector(&format!("{stem}_scale.weight"), parts).map(|part, _| 0.6 + 0.5 * part as f32);
    }

    fn gated_mixer(&mut self, stem: &str) {
        let wide = STREAMS * self.shape.width;
        self.norm(&format!("{stem}_norm"), wide);
        self.matrix(&format!("{stem}_down"), &[wide, LOW_RANK]);
        self.matrix(&format!("{stem}_up"), &[LOW_RANK, wide]);
    }
}
