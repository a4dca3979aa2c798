//! The architectures that only embed, and the heads that follow pooling.

use sinter_gguf::TensorType;

use super::{Builder, Shape};
use crate::File;

impl Shape {
    /// A model that embeds or, with `classes`, ranks. It names no pooling and has no tokenizer.
    pub fn embedder_file(&self, context: u32, classes: Option<u32>) -> File {
        let mut builder = self.builder(1);
        match self.architecture {
            "bert" | "nomic-bert" | "modern-bert" | "gemma-embedding" => builder.encoder(context),
            _ => builder.model(),
        }
        builder.file.set("context_length", context);
        classes.into_iter().for_each(|classes| builder.classifier(classes));
        builder.file
    }
}

impl Builder {
    fn encoder(&mut self, context: u32) {
        let Shape { architecture, layers, vocabulary, width, .. } = self.shape;
        self.file.metadata.insert("general.architecture", architecture);
        self.file.set("block_count", layers);
        self.file.set("embedding_length", width);
        self.file.set("feed_forward_length", self.shape.hidden);
        self.file.set("attention.head_count", self.shape.heads);
        self.file.set("attention.causal", false);
        self.matrix("token_embd", &[width, vocabulary]);
        let blocks = (0..layers).map(|layer| format!("blk.{layer}"));
        match architecture {
            "gemma-embedding" => self.embedding_gemma(blocks),
            "modern-bert" => self.modern_bert(blocks),
            _ => self.bert(blocks, context),
        }
    }

    fn bert(&mut self, blocks: impl Iterator<Item = String>, context: u32) {
        let (Shape { width, hidden, .. }, is_nomic) = (self.shape, self.shape.architecture == "nomic-bert");
        self.file.set("attention.layer_norm_epsilon", 1e-12f32);
        self.file.metadata.insert("tokenizer.ggml.token_type_count", 2u32);
        self.tensor("token_types.weight", TensorType::F32, &[width, 2], 0.05);
        self.layer_norm("token_embd_norm");
        if is_nomic {
            self.file.set("rope.freq_base", 1000f32);
        } else {
            self.tensor("position_embd.weight", TensorType::F32, &[width, context], 0.05);
        }
        for block in blocks {
            if is_nomic {
                self.matrix(&format!("{block}.attn_qkv"), &[width, 3 * width]);
                self.matrix(&format!("{block}.attn_output"), &[width, width]);
                self.feed_forward(&block, "", &[]);
            } else {
                for name in ["q", "k", "v", "output"] {
                    self.biased(&format!("{block}.attn_{name}"), width, width);
                }
                self.biased(&format!("{block}.ffn_up"), width, hidden);
                self.biased(&format!("{block}.ffn_down"), hidden, width);
            }
            self.layer_norm(&format!("{block}.attn_output_norm"));
            self.layer_norm(&format!("{block}.layer_output_norm"));
        }
    }

    fn modern_bert(&mut self, blocks: impl Iterator<Item = String>) {
        let Shape { width, hidden, .. } = self.shape;
        self.file.set("attention.layer_norm_epsilon", 1e-5f32);
        self.file.set("attention.sliding_window", 16u32);
        self.file.set("rope.freq_base", 160_000f32);
        self.norm("token_embd_norm", width);
        self.norm("output_norm", width);
        for block in blocks {
            if block != "blk.0" {
                self.norm(&format!("{block}.attn_norm"), width);
            }
            self.matrix(&format!("{block}.attn_qkv"), &[width, 3 * width]);
            self.matrix(&format!("{block}.attn_output"), &[width, width]);
            self.norm(&format!("{block}.ffn_norm"), width);
            self.matrix(&format!("{block}.ffn_up"), &[width, 2 * hidden]);
            self.matrix(&format!("{block}.ffn_down"), &[hidden, width]);
        }
    }

    fn embedding_gemma(&mut self, blocks: impl Iterator<Item = String>) {
        let Shape { width, hidden, head_size, .. } = self.shape;
        self.file.set("attention.layer_norm_rms_epsilon", 1e-6f32);
        self.file.set("attention.sliding_window", 150u32);
        self.file.set("attention.sliding_window_pattern", 2u32);
        self.file.set("rope.freq_base", 1e6f32);
        self.norm("output_norm", width);
        for block in blocks {
            self.attention(&block);
            self.feed_forward(&block, "", &[]);
            for name in ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"] {
                self.norm(&format!("{block}.{name}"), width);
            }
            self.norm(&format!("{block}.attn_q_norm"), head_size);
            self.norm(&format!("{block}.attn_k_norm"), head_size);
        }
        for (stem, columns, rows) in [("dense_2", width, hidden), ("dense_3", hidden, width)] {
            self.file.set(&format!("{stem}_feat_in"), columns);
            self.file.set(&format!("{stem}_feat_out"), rows);
            self.matrix(stem, &[columns, rows]);
        }
    }

    fn classifier(&mut self, classes: u32) {
        let Shape { architecture, width, .. } = self.shape;
        self.file
            .set("classifier.output_labels", Vec::from_iter((0..classes).map(|class| class.to_string())));
        match architecture {
            "bert" => {
                self.biased("cls", width, width);
                self.biased("cls.output", width, classes);
            }
            "modern-bert" => {
                self.matrix("cls", &[width, width]);
                self.norm("cls.norm", width);
                self.biased("cls.output", width, classes);
            }
            _ => self.matrix("cls.output", &[width, classes]),
        }
    }

    pub(super) fn layer_norm(&mut self, stem: &str) {
        self.norm(stem, self.shape.width);
        self.vector(&format!("{stem}.bias"), self.shape.width);
    }

    pub(super) fn biased(&mut self, stem: &str, columns: u32, rows: u32) {
        self.matrix(stem, &[columns, rows]);
        self.vector(&format!("{stem}.bias"), rows);
    }
}
