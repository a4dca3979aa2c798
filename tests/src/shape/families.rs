//! The architectures whose layers differ from Llama's. Every second layer has full attention, and
//! the others a window or a recurrence.

use sinter_gguf::{TensorType, Value};

use super::{Builder, Shape};

pub(super) const WINDOW: u32 = 20;
const LAYER_INPUT: u32 = 32;
pub(super) const STATE_SIZE: u32 = 128;

impl Builder {
    /// Returns whether the architecture is one of these.
    pub(super) fn family_layer(&mut self, block: &str, layer: u32) -> bool {
        let is_full = layer % 2 == 1;
        match self.shape.architecture {
            "phi3" => self.phi3(block),
            "gemma2" | "gemma3" => self.gemma(block),
            "gemma4" => self.gemma4(block, is_full),
            "gpt-oss" => self.gpt_oss(block),
            "qwen35" | "qwen35moe" | "qwen3next" => self.qwen35(block, is_full),
            _ => return false,
        }
        self.norm(&format!("{block}.attn_norm"), self.shape.width);
        true
    }

    /// The keys and tensors that they have once.
    pub(super) fn family_extras(&mut self) {
        let Shape { architecture, head_size, .. } = self.shape;
        if architecture.starts_with("gemma") {
            self.file.set("attention.sliding_window", WINDOW);
            self.file.set("attention.sliding_window_pattern", 2u32);
            self.file.set("final_logit_softcapping", 5f32);
        }
        match architecture {
            "phi3" => {
                self.file.set("rope.dimension_count", head_size / 4 * 3);
                self.file.set("rope.scaling.original_context_length", 64u32);
                self.file.set("rope.scaling.attn_factor", 1.2f32);
                self.vector("rope_factors_long.weight", head_size / 8 * 3).map(|pair, _| 1.0 + pair as f32);
                self.vector("rope_factors_short.weight", head_size / 8 * 3).map(|_, _| 1.0);
            }
            "gemma2" => {
                self.file.set("attn_logit_softcapping", 2f32);
                self.file.set("rope.freq_base_swa", 1e3f32);
            }
            "gemma3" => {
                self.file.set("rope.scaling.factor", 8f32);
                self.file.set("rope.scaling.attn_factor", 1.1f32);
            }
            "gemma4" => self.gemma4_extras(),
            "gpt-oss" => {
                self.file.set("attention.sliding_window", WINDOW);
                self.file.set("rope.scaling.type", "yarn");
                self.file.set("rope.scaling.factor", 32f32);
                self.file.set("rope.scaling.original_context_length", 4096u32);
            }
            "qwen3next" => {
                self.file.set("rope.dimension_count", head_size / 4);
                self.file.set("full_attention_interval", 2u32);
            }
            "qwen35" | "qwen35moe" | "qwen4exp" => {
                let quarter = head_size as i32 / 16;
                self.file.set("rope.dimension_count", head_size / 2);
                self.file.set("rope.dimension_sections", array([2 * quarter, quarter, quarter, 0]));
                self.file.set("full_attention_interval", 2u32);
            }
            _ => {}
        }
    }

    fn phi3(&mut self, block: &str) {
        let Shape { width, hidden, heads, key_heads, head_size, .. } = self.shape;
        self.file.set("attention.head_count_kv", key_heads);
        self.matrix(&format!("{block}.attn_qkv"), &[width, (heads + 2 * key_heads) * head_size]);
        self.matrix(&format!("{block}.attn_output"), &[width, width]);
        self.norm(&format!("{block}.ffn_norm"), width);
        self.matrix(&format!("{block}.ffn_up"), &[width, 2 * hidden]);
        self.matrix(&format!("{block}.ffn_down"), &[hidden, width]);
    }

    fn gemma(&mut self, block: &str) {
        self.attention(block);
        self.feed_forward(block, "", &[]);
        self.norms(block, &["post_attention_norm", "ffn_norm", "post_ffw_norm"], self.shape.width);
        if self.shape.architecture != "gemma2" {
            self.norms(block, &["attn_q_norm", "attn_k_norm"], self.shape.head_size);
        }
    }

    /// With experts, full layers take their keys as values. Without, each layer has an input of its own.
    fn gemma4(&mut self, block: &str, is_full: bool) {
        let Shape { width, head_size, experts, .. } = self.shape;
        self.shape.head_size *= 1 + u32::from(is_full);
        self.gemma(block);
        let scale = (self.shape.head_size as f32).sqrt().recip();
        self.file.tensor(&format!("{block}.attn_k_norm.weight")).map(|_, gain| gain * scale);
        self.shape.head_size = head_size;
        self.norm(&format!("{block}.layer_output_scale"), 1);
        let Some(experts) = experts else {
            self.matrix(&format!("{block}.inp_gate"), &[width, LAYER_INPUT]);
            self.matrix(&format!("{block}.proj"), &[LAYER_INPUT, width]);
            return self.norm(&format!("{block}.post_norm"), width);
        };
        self.file.tensors.retain(|tensor| !is_full || tensor.spec.name != format!("{block}.attn_v.weight"));
        self.experts(block, experts);
        self.norms(block, &["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], width);
        self.vector(&format!("{block}.ffn_gate_inp.scale"), width)
            .map(|_, x| (1.0 + x) * (width as f32).sqrt());
        self.vector(&format!("{block}.ffn_down_exps.scale"), experts.count).map(|_, x| 1.0 + 3.0 * x);
    }

    fn gemma4_extras(&mut self) {
        let Shape { layers, width, vocabulary, head_size, experts, .. } = self.shape;
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.file.set(key, 2 * head_size);
            self.file.set(&format!("{key}_swa"), head_size);
        }
        self.file.set("attention.sliding_window_pattern", array((0..layers).map(|layer| layer % 2 == 0)));
        self.vector("rope_freqs.weight", head_size).map(|pair, _| if pair < 8 { 1.0 } else { 1e30 });
        self.file.set("embedding_length_per_layer_input", if experts.is_some() { 0 } else { LAYER_INPUT });
        if experts.is_none() {
            self.file.set("attention.shared_kv_layers", layers - 2);
            self.matrix("per_layer_token_embd", &[layers * LAYER_INPUT, vocabulary]);
            self.matrix("per_layer_model_proj", &[width, layers * LAYER_INPUT]);
            self.norm("per_layer_proj_norm", LAYER_INPUT);
        }
    }

    fn gpt_oss(&mut self, block: &str) {
        let first = self.file.tensors.len();
        self.attention(block);
        self.experts(block, self.shape.experts.expect("gpt-oss has experts"));
        let matrices: Vec<_> = self.file.tensors[first..].iter().map(|tensor| tensor.spec.clone()).collect();
        for matrix in matrices {
            let rows: Vec<u32> = matrix.dimensions[1..].iter().map(|&length| length as u32).collect();
            // Some of an expert's inner numbers reach the limits of its activation.
            let is_inner = matrix.name.contains("gate_exps") || matrix.name.contains("up_exps");
            let name = matrix.name.replace(".weight", ".bias");
            let bias = self.tensor(&name, TensorType::F32, &rows, 0.1);
            bias.map(|index, x| if is_inner && index % 16 == 0 { 80.0 * x } else { x });
        }
        self.vector(&format!("{block}.attn_sinks.weight"), self.shape.heads).map(|_, x| 2.0 + 10.0 * x);
        self.norm(&format!("{block}.post_attention_norm"), self.shape.width);
    }

    pub(super) fn qwen35(&mut self, block: &str, is_full: bool) {
        let Shape { width, heads, head_size, experts, .. } = self.shape;
        if is_full {
            self.attention(block);
            self.file.tensors.retain(|tensor| tensor.spec.name != format!("{block}.attn_q.weight"));
            self.matrix(&format!("{block}.attn_q"), &[width, 2 * heads * head_size]);
        } else {
            self.delta_net(block);
        }
        self.norm(&format!("{block}.post_attention_norm"), width);
        match experts {
            Some(_) => self.experts_and_gated_shared(block),
            None => self.feed_forward(block, "", &[]),
        }
    }

    fn delta_net(&mut self, block: &str) {
        let Shape { width, heads, key_heads, .. } = self.shape;
        let (inner, channels) = (heads * STATE_SIZE, (heads + 2 * key_heads) * STATE_SIZE);
        self.file.set("ssm.conv_kernel", 4u32);
        self.file.set("ssm.state_size", STATE_SIZE);
        self.file.set("ssm.group_count", key_heads);
        self.file.set("ssm.time_step_rank", heads);
        self.file.set("ssm.inner_size", inner);
        let gates = match self.shape.architecture {
            "qwen3next" => vec![("ssm_ba", 2 * heads)],
            _ => vec![("ssm_alpha", heads), ("ssm_beta", heads)],
        };
        for (stem, rows) in [("attn_qkv", channels), ("attn_gate", inner)].into_iter().chain(gates) {
            self.matrix(&format!("{block}.{stem}"), &[width, rows]);
        }
        self.tensor(&format!("{block}.ssm_conv1d.weight"), TensorType::F32, &[4, channels], 0.5);
        self.vector(&format!("{block}.ssm_dt.bias"), heads);
        self.vector(&format!("{block}.ssm_a"), heads).map(|head, _| -0.01 * (1 + head * head) as f32);
        self.norm(&format!("{block}.ssm_norm"), STATE_SIZE);
        self.matrix(&format!("{block}.ssm_out"), &[inner, width]);
    }

    pub(super) fn norms(&mut self, block: &str, stems: &[&str], length: u32) {
        stems.iter().for_each(|stem| self.norm(&format!("{block}.{stem}"), length));
    }
}

pub(super) fn array(items: impl IntoIterator<Item = impl Into<Value>>) -> Value {
    Value::Array(items.into_iter().map(Into::into).collect())
}
