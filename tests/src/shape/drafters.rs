//! Drafters for a model of some shape.

use sinter_gguf::TensorType;

use super::families::{WINDOW, array};
use super::{Builder, Shape};
use crate::File;

const MASK_TOKEN: u32 = 7;

impl Shape {
    /// The model with an MTP head. With `has_own_ends`, the head shares no embedding, norm or output with it.
    pub fn with_mtp_head(&self, has_own_ends: bool) -> File {
        let Shape { layers, width, vocabulary, .. } = *self;
        let (mut builder, block) = (self.builder(1), format!("blk.{layers}"));
        builder.model();
        // An odd layer has full attention.
        builder.layer(&block, 1);
        builder.matrix(&format!("{block}.nextn.eh_proj"), &[2 * width, width]);
        builder.norms(&block, &["nextn.enorm"], width);
        builder.norms(&block, &["nextn.hnorm"], builder.hidden_gains());
        if has_own_ends {
            builder.matrix(&format!("{block}.nextn.embed_tokens"), &[width, vocabulary]);
            builder.matrix(&format!("{block}.nextn.shared_head_head"), &[width, vocabulary]);
        }
        if has_own_ends || self.architecture == "nemotron_h_moe" {
            builder.norms(&block, &["nextn.shared_head_norm"], width);
        } else if self.architecture == "bailingmoe3" {
            builder.norms(&block, &["layer_output_norm"], width);
        }
        builder.file.set("block_count", layers + 1);
        builder.file.set("nextn_predict_layers", 1u32);
        builder.file
    }

    /// That head in a file of its own.
    pub fn mtp_file(&self) -> File {
        let (mut file, head) = (self.with_mtp_head(false), format!("blk.{}.", self.layers));
        file.tensors
            .retain(|tensor| !tensor.spec.name.starts_with("blk.") || tensor.spec.name.starts_with(&head));
        file
    }

    /// For a gemma4 model: a sliding layer and a full one, at half its width.
    pub fn assistant(&self) -> File {
        let Shape { heads, head_size, vocabulary, width: outer, .. } = *self;
        let width = outer / 2;
        let mut builder = Shape { architecture: "gemma4-assistant", layers: 2, width, ..*self }.drafter();
        builder.file.set("nextn_predict_layers", 2u32);
        builder.file.set("embedding_length_out", outer);
        builder.file.set("attention.sliding_window", WINDOW);
        builder.file.set("attention.sliding_window_pattern", array([true, false]));
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            builder.file.set(key, 2 * head_size);
            builder.file.set(&format!("{key}_swa"), head_size);
        }
        builder.matrix("token_embd", &[width, vocabulary]);
        builder.matrix("nextn.pre_projection", &[2 * outer, width]);
        builder.matrix("nextn.post_projection", &[width, outer]);
        builder.vector("rope_freqs.weight", head_size).map(|pair, _| if pair < 8 { 1.0 } else { 1e30 });
        for (block, size) in [("blk.0", head_size), ("blk.1", 2 * head_size)] {
            builder.norms(block, &["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], width);
            builder.matrix(&format!("{block}.attn_q"), &[width, heads * size]);
            builder.matrix(&format!("{block}.attn_output"), &[heads * size, width]);
            builder.norms(block, &["attn_q_norm"], size);
            builder.norms(block, &["layer_output_scale"], 1);
            builder.feed_forward(block, "", &[]);
        }
        builder.file
    }

    /// A block drafter with a sliding layer and a full one. With a selector, it is a DFlash 2.
    pub fn dflash(&self, has_selector: bool) -> File {
        const TAPS: u32 = 2;
        const GROUP: u32 = 8;
        const RANK: u32 = 32;
        let Shape { width, head_size, vocabulary, .. } = *self;
        let mut builder = Shape { architecture: "dflash", layers: 2, ..*self }.drafter();
        builder.file.metadata.insert("tokenizer.ggml.mask_token_id", MASK_TOKEN);
        builder.file.set("target_layers", array([0i32, 1]));
        builder.file.set("block_size", 8u32);
        builder.file.set("attention.sliding_window", WINDOW);
        builder.file.set("attention.sliding_window_pattern", array([true, false]));
        builder.matrix("fc", &[2 * width, width]);
        builder.norm("enc.output_norm", width);
        for block in ["blk.0", "blk.1"] {
            builder.attention(block);
            builder.feed_forward(block, "", &[]);
            builder.norms(block, &["attn_norm", "ffn_norm"], width);
            builder.norms(block, &["attn_q_norm", "attn_k_norm"], head_size);
            for stem in ["attn", "ffn"].into_iter().filter(|_| has_selector) {
                builder.tensor(&format!("{block}.{stem}_conv_base"), TensorType::F32, &[width, TAPS, 2], 0.7);
                builder.matrix(&format!("{block}.{stem}_conv_proj"), &[width, 2 * TAPS * width / GROUP]);
            }
        }
        if has_selector {
            let keys = [
                ("conv_kernel_size", TAPS),
                ("conv_group_size", GROUP),
                ("selector_rank", RANK),
                ("selector_top_k", 4),
            ];
            keys.into_iter().for_each(|(key, value)| builder.file.set(key, value));
            builder.matrix("selector_hidden", &[width, RANK]);
            for name in ["selector_predecessor.weight", "selector_successor.weight"] {
                builder.tensor(name, TensorType::F32, &[RANK, vocabulary], 0.3);
            }
        }
        builder.file
    }

    /// The keys and the last norm, which every drafter has.
    fn drafter(&self) -> Builder {
        let mut builder = self.builder(5);
        builder.file.metadata.insert("general.architecture", self.architecture);
        let counts = [
            ("block_count", self.layers),
            ("context_length", 4096),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.key_heads),
        ];
        counts.into_iter().for_each(|(key, value)| builder.file.set(key, value));
        builder.file.set("attention.layer_norm_rms_epsilon", 1e-5f32);
        builder.file.set("rope.freq_base", 5e5f32);
        builder.norm("output_norm", self.width);
        builder
    }
}
