//! Image encoders, as llama.cpp's projector files have them.

use sinter_gguf::TensorType;

use super::families::array;
use super::{Builder, Shape, Storage};
use crate::File;

/// Like those of published encoders, the sizes of a head and of a feed-forward block suit no kernel.
const WIDTH: u32 = 96;
const HEADS: u32 = 4;
const HIDDEN: u32 = 100;
const LAYERS: u32 = 2;

/// The states of a cell of two by two patches.
const JOINED: u32 = 4 * WIDTH;

/// A window of Qwen 2.5 has 112 pixels, and so four cells along it.
fn patch(kind: &str) -> u32 {
    if kind == "qwen2.5vl_merger" { 14 } else { 4 }
}

impl Shape {
    /// A projector of this `clip.projector_type` for a model of this shape.
    pub fn projector_file(&self, kind: &str) -> File {
        let mut builder =
            Shape { architecture: "clip", width: WIDTH, storage: Storage::All("F16"), ..*self }.builder(2);
        builder.vision_keys(kind, self.width);
        (0..LAYERS).for_each(|layer| builder.vision_layer(kind, &format!("v.blk.{layer}")));
        builder.patch_kernel(kind, "v.patch_embd.weight");
        match kind {
            "idefics3" | "gemma3" => builder.siglip(kind, self.width),
            "gemma4v" => builder.gemma4_vision(self.width),
            "pixtral" => builder.pixtral(self.width),
            _ => builder.qwen_vision(kind, self.width, self.architecture == "qwen3vl"),
        }
        builder.file
    }
}

impl Builder {
    fn vision_keys(&mut self, kind: &str, rows: u32) {
        let file = &mut self.file;
        file.metadata.insert("general.architecture", "clip");
        file.set("projector_type", kind);
        file.set("has_vision_encoder", true);
        file.set(if matches!(kind, "pixtral" | "qwen2.5vl_merger") { "use_silu" } else { "use_gelu" }, true);
        for (key, count) in [
            ("embedding_length", WIDTH),
            ("feed_forward_length", HIDDEN),
            ("block_count", LAYERS),
            ("attention.head_count", HEADS),
            ("patch_size", patch(kind)),
            ("image_size", 24),
            ("projection_dim", rows),
        ] {
            file.set(&format!("vision.{key}"), count);
        }
        file.set("vision.attention.layer_norm_epsilon", 1e-6f32);
        file.set("vision.image_mean", vec![0.48f32, 0.45, 0.4]);
        file.set("vision.image_std", vec![0.5f32, 0.6, 0.7]);
    }

    fn vision_layer(&mut self, kind: &str, block: &str) {
        let is_centered = matches!(kind, "idefics3" | "gemma3" | "qwen3vl_merger");
        let mut matrices =
            vec![("attn_out", WIDTH, WIDTH), ("ffn_up", WIDTH, HIDDEN), ("ffn_down", HIDDEN, WIDTH)];
        matrices.extend((!is_centered).then_some(("ffn_gate", WIDTH, HIDDEN)));
        match kind {
            "qwen3vl_merger" => matrices.push(("attn_qkv", WIDTH, 3 * WIDTH)),
            _ => matrices.extend(["attn_q", "attn_k", "attn_v"].map(|name| (name, WIDTH, WIDTH))),
        }
        for (name, columns, rows) in matrices {
            match kind {
                "gemma4v" | "pixtral" => self.matrix(&format!("{block}.{name}"), &[columns, rows]),
                _ => self.biased(&format!("{block}.{name}"), columns, rows),
            }
        }
        for stem in ["ln1", "ln2"].map(|name| format!("{block}.{name}")) {
            if is_centered { self.layer_norm(&stem) } else { self.norm(&stem, WIDTH) }
        }
    }

    fn patch_kernel(&mut self, kind: &str, name: &str) {
        let side = patch(kind);
        self.tensor(name, TensorType::F32, &[side, side, 3, WIDTH], 0.8 / side as f32);
    }

    fn position_table(&mut self, rows: &[u32]) {
        self.tensor("v.position_embd.weight", TensorType::F32, &[&[WIDTH], rows].concat(), 0.3);
    }

    fn siglip(&mut self, kind: &str, rows: u32) {
        // Gemma's rows fill more than a page.
        let side = if kind == "gemma3" { 72 } else { 16 };
        self.file.set("vision.image_size", side);
        self.file.set("vision.projector.scale_factor", 2u32);
        self.vector("v.patch_embd.bias", WIDTH);
        self.position_table(&[(side / patch(kind)).pow(2)]);
        self.layer_norm("v.post_ln");
        if kind == "gemma3" {
            self.norm("mm.soft_emb_norm", WIDTH);
            self.matrix("mm.input_projection", &[rows, WIDTH]);
        } else {
            self.file.set("vision.preproc_image_size", 2 * side);
            self.matrix("mm.model.fc", &[JOINED, rows]);
        }
    }

    fn gemma4_vision(&mut self, rows: u32) {
        self.position_table(&[64, 2]);
        for block in (0..LAYERS).map(|layer| format!("v.blk.{layer}")) {
            self.norm(&format!("{block}.attn_post_norm"), WIDTH);
            self.norm(&format!("{block}.ffn_post_norm"), WIDTH);
            for stem in ["attn_q_norm", "attn_k_norm"] {
                self.vector(&format!("{block}.{stem}.weight"), WIDTH / HEADS).map(|_, value| 0.6 + value);
            }
            for (name, bound) in
                [("attn_q.input_min", -1.0), ("attn_q.input_max", 1.5), ("ffn_up.output_max", 1.0)]
            {
                self.vector(&format!("{block}.{name}"), 1).map(|_, _| bound);
            }
        }
        self.vector("v.std_bias", WIDTH).map(|_, value| 30.0 * value);
        self.vector("v.std_scale", WIDTH).map(|_, value| 1.0 + value);
        self.matrix("mm.input_projection", &[WIDTH, rows]);
    }

    fn pixtral(&mut self, rows: u32) {
        self.file.set("vision.spatial_merge_size", 2u32);
        self.norm("v.pre_ln", WIDTH);
        self.norm("mm.input_norm", WIDTH);
        self.matrix("mm.patch_merger", &[JOINED, WIDTH]);
        self.matrix("mm.1", &[WIDTH, rows]);
        self.matrix("mm.2", &[rows, rows]);
        self.vector("v.token_embd.img_break", rows);
    }

    fn qwen_vision(&mut self, kind: &str, rows: u32, has_deepstack: bool) {
        self.patch_kernel(kind, "v.patch_embd.weight.1");
        self.biased("mm.0", JOINED, JOINED);
        self.biased("mm.2", JOINED, rows);
        if kind == "qwen2.5vl_merger" {
            self.file.set("vision.n_wa_pattern", 2u32);

            return self.norm("v.post_ln", WIDTH);
        }
        self.file.set("vision.spatial_merge_size", 2u32);
        self.vector("v.patch_embd.bias", WIDTH);
        self.position_table(&[36]);
        self.layer_norm("v.post_ln");
        if has_deepstack {
            self.file.set("vision.is_deepstack_layers", array([true, false]));
            self.norm("v.deepstack.0.norm", JOINED);
            self.vector("v.deepstack.0.norm.bias", JOINED);
            self.biased("v.deepstack.0.fc1", JOINED, JOINED);
            self.biased("v.deepstack.0.fc2", JOINED, rows);
        }
    }
}
