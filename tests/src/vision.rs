//! Models with an image encoder, whose results under llama.cpp's libmtmd are recorded.

use zune_core::bit_depth::BitDepth;
use zune_core::colorspace::ColorSpace;
use zune_core::options::EncoderOptions;
use zune_png::PngEncoder;

use crate::cases::LLAMA;
use crate::{File, Random, Shape, Storage, VOCABULARY, checksum, talking};

/// A square, a wide and a tiny image.
pub const SIZES: [[u32; 2]; 3] = [[50, 50], [150, 41], [3, 2]];
/// The ids before an image, and those after it, whose logits are recorded.
pub const BEFORE: [u32; 3] = [70, 71, 72];
pub const AFTER: [u32; 8] = [9, 80, 21, 4, 66, 90, 13, 75];

/// They take the places of the capital letters.
const MARKERS: [&str; 15] = [
    "\n",
    "\n\n",
    "<fake_token_around_image>",
    "<global-img>",
    "<row_1_col_1>",
    "<row_1_col_2>",
    "<row_2_col_1>",
    "<row_2_col_2>",
    "<start_of_image>",
    "<end_of_image>",
    "<|image>",
    "<image|>",
    "[IMG_END]",
    "<|vision_start|>",
    "<|vision_end|>",
];

/// Each with the architecture of its model, and the type of its projector.
pub const CASES: [Case; 8] = [
    Case::new("smolvlm", "llama", "idefics3"),
    Case::new("gemma3", "gemma3", "gemma3"),
    Case::new("gemma4", "gemma4", "gemma4v"),
    Case::new("mistral3", "mistral3", "pixtral"),
    Case::new("mistral3-by-edge", "mistral3", "pixtral"),
    Case::new("qwen2.5-vl", "qwen2vl", "qwen2.5vl_merger"),
    Case::new("qwen3-vl", "qwen3vl", "qwen3vl_merger"),
    Case::new("qwen3.5", "qwen35", "qwen3vl_merger"),
];

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    shape: Shape,
    kind: &'static str,
}

pub fn named(name: &str) -> Case {
    CASES.into_iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no case {name}"))
}

/// A PNG file of gradients under noise.
pub fn picture(size: [u32; 2], seed: u64) -> Vec<u8> {
    let options = EncoderOptions::new(size[0] as usize, size[1] as usize, ColorSpace::RGB, BitDepth::Eight);
    let mut file = Vec::new();
    PngEncoder::new(&pixels(size, seed), options).encode(&mut file).unwrap();
    file
}

fn pixels([width, height]: [u32; 2], seed: u64) -> Vec<u8> {
    let (mut random, places) = (Random::new(seed), (0..width * height).map(|at| (at % width, at / width)));
    let levels = places.flat_map(|(x, y)| [160 * x / width, 160 * y / height, (x + 2 * y) % 9 * 20]);
    levels.map(|level| (level + random.between(0, 95)) as u8).collect()
}

impl Case {
    const fn new(name: &'static str, architecture: &'static str, kind: &'static str) -> Self {
        let (storage, vocabulary) = (Storage::All("F16"), VOCABULARY);
        let shape = Shape {
            architecture,
            storage,
            vocabulary,
            width: 128,
            hidden: 128,
            heads: 2,
            key_heads: 1,
            ..LLAMA
        };
        Self { name, shape, kind }
    }

    pub fn model(&self) -> File {
        let mut file = talking(Shape { layers: if self.name == "gemma4" { 4 } else { 2 }, ..self.shape });
        let mut tokens: Vec<String> = file.metadata.require("tokenizer.ggml.tokens").unwrap();
        let mut types: Vec<i32> = file.metadata.require("tokenizer.ggml.token_type").unwrap();
        for (id, marker) in (tokens.iter().position(|token| token == "A").unwrap()..).zip(MARKERS) {
            (tokens[id], types[id]) = (marker.into(), 4);
        }
        file.metadata.insert("tokenizer.ggml.tokens", tokens);
        file.metadata.insert("tokenizer.ggml.token_type", types);
        if self.name == "qwen3-vl" {
            file.set("n_deepstack_layers", 1u32);
        }
        file
    }

    pub fn projector(&self) -> File {
        let mut file = self.shape.projector_file(self.kind);
        if self.name == "mistral3-by-edge" {
            file.set("vision.preproc_image_size", 40u32);
        }
        file
    }

    /// The least and the most tokens of an image, where its projector has a choice.
    pub fn tokens(&self) -> Option<[u32; 2]> {
        match self.name {
            "smolvlm" | "gemma3" | "mistral3-by-edge" => None,
            "qwen2.5-vl" => Some([30, 60]),
            _ => Some([4, 30]),
        }
    }

    /// Of all that a recording depends on.
    pub fn checksum(&self) -> u64 {
        let pictures = SIZES.into_iter().flat_map(|size| pixels(size, 1));
        let bytes = self.model().bytes().into_iter().chain(self.projector().bytes()).chain(pictures);
        checksum(bytes.map(u32::from).chain(self.tokens().unwrap_or_default()).chain(BEFORE).chain(AFTER))
    }
}
