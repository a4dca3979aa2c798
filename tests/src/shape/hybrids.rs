//! The architectures that mix attention with Mamba-2, Kimi Delta Attention or short convolutions. Every
//! second layer has attention.

use sinter_gguf::TensorType;

use super::families::{STATE_SIZE, WINDOW, array};
use super::{Builder, Shape};

const TAPS: u32 = 4;

impl Builder {
    /// Returns whether the architecture is one of these.
    pub(super) fn hybrid_layer(&mut self, block: &str, layer: u32) -> bool {
        let has_attention = match self.shape.architecture {
            "granitehybrid" => self.granite_hybrid(block, layer),
            "nemotron_h" | "nemotron_h_moe" => self.nemotron(block, layer),
            "lfm2" | "lfm2moe" | "lfm3" => self.lfm(block, layer),
            "bailingmoe3" | "kimi-linear" => self.kimi(block, layer),
            _ => return false,
        };
        let key_heads = if self.shape.latent.is_some() { 1 } else { self.shape.key_heads };
        self.set_of_layer("attention.head_count_kv", key_heads * u32::from(has_attention));
        self.norms(block, &["attn_norm"], self.shape.width);
        true
    }

    fn granite_hybrid(&mut self, block: &str, layer: u32) -> bool {
        let has_attention = layer % 2 == 1;
        if has_attention {
            self.attention(block)
        } else {
            self.mamba(block, 1)
        }
        self.norms(block, &["ffn_norm"], self.shape.width);
        // Only the dense models have a rope.
        self.file.set("rope.scaling.finetuned", self.shape.experts.is_none());
        match self.shape.experts {
            Some(_) => self.experts_and_shared(block),
            None => self.feed_forward(block, "", &[]),
        }
        has_attention
    }

    /// A layer is Mamba-2, attention or feed-forward. An MTP block is the last two.
    fn nemotron(&mut self, block: &str, layer: u32) -> bool {
        let Shape { layers, width, hidden, experts, .. } = self.shape;
        let is_head = block == format!("blk.{layers}");
        let (has_attention, feeds_forward) = (layer % 3 == 1, layer % 3 == 2 || is_head);
        self.file.set("attention.layer_norm_epsilon", 1e-5f32);
        self.set_of_layer("feed_forward_length", hidden * u32::from(feeds_forward));
        if has_attention {
            self.attention(block);
        } else if !feeds_forward {
            self.mamba(block, 2);
        }
        if is_head {
            self.norms(block, &["post_attention_norm"], width);
        }
        match experts {
            _ if !feeds_forward => {}
            None => self.feed_forward(block, "", &[]),
            Some(experts) => {
                let latent = width / 2;
                self.file.set("moe_latent_size", latent);
                self.matrix(&format!("{block}.ffn_latent_down"), &[width, latent]);
                self.matrix(&format!("{block}.ffn_latent_up"), &[latent, width]);
                self.sigmoid_experts(block);
                self.shared_expert(block);
                self.file.tensors.retain(|tensor| {
                    !(tensor.spec.name.starts_with(&format!("{block}."))
                        && tensor.spec.name.contains("_exps"))
                });
                self.matrix(&format!("{block}.ffn_up_exps"), &[latent, hidden, experts.count]);
                self.matrix(&format!("{block}.ffn_down_exps"), &[hidden, latent, experts.count]);
            }
        }
        has_attention
    }

    fn mamba(&mut self, block: &str, groups: u32) {
        let Shape { width, heads, head_size, .. } = self.shape;
        let (heads, inner) = (2 * heads, 2 * heads * head_size);
        let channels = inner + 2 * groups * STATE_SIZE;
        let keys = [
            ("conv_kernel", TAPS),
            ("state_size", STATE_SIZE),
            ("group_count", groups),
            ("time_step_rank", heads),
            ("inner_size", inner),
        ];
        keys.into_iter().for_each(|(key, count)| self.file.set(&format!("ssm.{key}"), count));
        self.matrix(&format!("{block}.ssm_in"), &[width, inner + channels + heads]);
        self.tensor(&format!("{block}.ssm_conv1d.weight"), TensorType::F32, &[TAPS, channels], 0.5);
        self.vector(&format!("{block}.ssm_conv1d.bias"), channels);
        self.vector(&format!("{block}.ssm_dt.bias"), heads);
        let mut floats = |name: &str, dimensions: [u32; 2], number: fn(usize, f32) -> f32| {
            self.tensor(&format!("{block}.{name}"), TensorType::F32, &dimensions, 0.1).map(number);
        };
        floats("ssm_a", [1, heads], |head, _| -0.01 * (1 + head * head) as f32);
        floats("ssm_d", [1, heads], |_, x| 3.0 + 10.0 * x);
        floats("ssm_norm.weight", [inner / groups, groups], |_, x| 1.0 + x);
        self.matrix(&format!("{block}.ssm_out"), &[inner, width]);
    }

    fn lfm(&mut self, block: &str, layer: u32) -> bool {
        let Shape { architecture, layers, width, heads, head_size, experts, .. } = self.shape;
        let (has_attention, is_third) = (layer % 2 == 1, architecture == "lfm3");
        self.file.set("shortconv.l_cache", 3u32);
        if has_attention {
            self.attention(block);
            self.norms(block, &["attn_q_norm", "attn_k_norm"], head_size);
        } else {
            self.matrix(&format!("{block}.shortconv.in_proj"), &[width, 3 * width]);
            self.tensor(&format!("{block}.shortconv.conv.weight"), TensorType::F32, &[3, width], 0.5);
            self.matrix(&format!("{block}.shortconv.out_proj"), &[width, width]);
        }
        if is_third {
            self.file.set("attention.sliding_window", WINDOW);
            self.file.set("attention.sliding_window_pattern", array((0..layers).map(|layer| layer == 1)));
            self.file.set("rope.freq_base_swa", 1e3f32);
            self.norms(block, &["post_attention_norm", "post_ffw_norm"], width);
        }
        if is_third && has_attention {
            self.matrix(&format!("{block}.attn_gate"), &[width, heads]);
        }
        self.norms(block, &["ffn_norm"], width);
        match experts {
            Some(_) => self.experts_after_dense(block, layer),
            None => self.feed_forward(block, "", &[]),
        }
        has_attention
    }

    fn kimi(&mut self, block: &str, layer: u32) -> bool {
        let Shape { architecture, width, heads, latent, .. } = self.shape;
        let (has_attention, is_bounded) = (layer % 2 == 1, architecture == "bailingmoe3");
        if has_attention {
            self.latent_attention(block, latent.expect("its attention is latent"));
        } else {
            self.kimi_delta_attention(block, is_bounded);
        }
        if is_bounded && has_attention {
            self.matrix(&format!("{block}.attn_gate"), &[width, heads]);
        }
        if is_bounded {
            self.file.set("kda.gate_lower_bound", -0.5f32);
            self.file.set("swiglu_clamp_exp", 0.8f32);
            self.file.set("swiglu_clamp_shexp", 1.2f32);
        }
        self.norms(block, &["ffn_norm"], width);
        self.experts_after_dense(block, layer);
        has_attention
    }

    pub(super) fn kimi_delta_attention(&mut self, block: &str, has_full_rank: bool) {
        let Shape { width, heads, .. } = self.shape;
        let inner = heads * STATE_SIZE;
        self.file.set("ssm.conv_kernel", TAPS);
        self.file.set("kda.head_dim", STATE_SIZE);
        for part in ["q", "k", "v"] {
            self.matrix(&format!("{block}.attn_{part}"), &[width, inner]);
            self.tensor(
                &format!("{block}.ssm_conv1d_{part}.weight"),
                TensorType::F32,
                &[TAPS, 1, inner],
                0.5,
            );
        }
        for gate in ["ssm_f", "ssm_g"] {
            self.matrix(
                &format!("{block}.{gate}_a"),
                &[width, if has_full_rank { inner } else { STATE_SIZE }],
            );
            if !has_full_rank {
                self.matrix(&format!("{block}.{gate}_b"), &[STATE_SIZE, inner]);
            }
        }
        self.matrix(&format!("{block}.ssm_beta"), &[width, heads]);
        self.vector(&format!("{block}.ssm_dt.bias"), inner);
        let factor = if has_full_rank { 1.5 } else { -0.05 };
        let factors = self.tensor(&format!("{block}.ssm_a"), TensorType::F32, &[1, heads], 0.1);
        factors.map(|head, _| factor * (1 + head) as f32);
        self.norms(block, &["ssm_norm"], STATE_SIZE);
        self.matrix(&format!("{block}.attn_output"), &[inner, width]);
    }
}
