//! The models and inputs for which `recorded/` holds llama.cpp's logits.

use sinter_gguf::{TensorSpec, TensorType};

use crate::weights::random_data;
use crate::{Experts, File, Latent, Random, Shape, Storage, Tensor, type_names};

/// So many final positions of a case are judged. They cross into a second KV cache page.
pub const ROWS: u32 = 72;

/// The smallest dense model whose rows take every type.
pub const LLAMA: Shape = Shape {
    architecture: "llama",
    storage: Storage::Two("Q4_K", "Q6_K"),
    layers: 2,
    vocabulary: 64,
    width: 256,
    hidden: 512,
    heads: 4,
    key_heads: 2,
    head_size: 64,
    is_tied: false,
    has_rope_factors: false,
    experts: None,
    latent: None,
};

pub struct Case {
    pub name: String,
    pub shape: Shape,
    pub tokens: u32,
    /// The type of cached keys and values.
    pub cache: &'static str,
    alter: fn(&mut File),
}

impl Case {
    fn new(name: &str, shape: Shape) -> Self {
        Self { name: name.to_owned(), shape, tokens: ROWS, cache: "f16", alter: |_| {} }
    }

    pub fn file(&self) -> File {
        let mut file = self.shape.file();
        (self.alter)(&mut file);
        file
    }

    pub fn ids(&self) -> Vec<u32> {
        Random::new(2).tokens(self.tokens, self.shape.vocabulary)
    }
}

pub fn all() -> Vec<Case> {
    let groups = [
        types(),
        architectures(),
        families(),
        relatives(),
        hybrids(),
        sparse_attention(),
        scaled_matrices(),
        mixed_types(),
        far_positions(),
        quantized_caches(),
    ];
    groups.into_iter().flatten().chain([large_scores()]).collect()
}

pub fn named(name: &str) -> Case {
    all().into_iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no case {name}"))
}

pub fn types() -> Vec<Case> {
    let case = |name| Case::new(name, Shape { storage: Storage::All(name), layers: 1, ..LLAMA });
    type_names().into_iter().map(case).collect()
}

pub fn architectures() -> Vec<Case> {
    let qwen3 = Shape { architecture: "qwen3", head_size: 128, key_heads: 1, ..LLAMA };
    let lite = Shape {
        storage: Storage::All("Q8_0"),
        experts: Some(Experts { used: 3, ..EXPERTS }),
        latent: Some(Latent { query_rank: 0, rank: 256, ..LATENT }),
        ..DEEPSEEK
    };
    let kimi = Shape {
        storage: Storage::Two("Q2_K", "Q3_K"),
        experts: Some(Experts { count: 12, is_sigmoid: true, ..EXPERTS }),
        latent: Some(Latent { is_split: true, ..LATENT }),
        ..DEEPSEEK
    };
    vec![
        Case::new("llama", Shape { is_tied: true, has_rope_factors: true, ..LLAMA }),
        Case::new("mixtral", Shape { experts: Some(EXPERTS), hidden: 256, ..LLAMA }),
        Case::new("qwen2", Shape { storage: Storage::Two("Q5_0", "Q8_0"), ..QWEN2 }),
        Case::new("qwen3", qwen3),
        Case::new(
            "qwen3moe",
            Shape { architecture: "qwen3moe", experts: Some(EXPERTS), hidden: 256, ..qwen3 },
        ),
        Case::new("gpt2", Shape { architecture: "gpt2", key_heads: 4, is_tied: true, ..LLAMA }),
        Case::new("deepseek-v3", DEEPSEEK),
        Case::new("deepseek-v2-lite", lite),
        Case::new("kimi-k2", kimi),
    ]
}

/// Models with layers of several kinds. Their tokens go around the ring of a sliding KV cache.
pub fn families() -> Vec<Case> {
    let (dense, sparse) = (SMALL, SPARSE);
    let shapes = [
        ("phi3", Shape { architecture: "phi3", ..dense }),
        ("gemma2", Shape { architecture: "gemma2", is_tied: true, ..dense }),
        ("gemma3", Shape { architecture: "gemma3", ..dense }),
        ("gemma4", Shape { architecture: "gemma4", layers: 4, ..dense }),
        ("gemma4-experts", Shape { architecture: "gemma4", ..sparse }),
        ("gpt-oss", Shape { architecture: "gpt-oss", storage: Storage::All("MXFP4"), ..sparse }),
        ("qwen35", Shape { architecture: "qwen35", layers: 3, ..dense }),
        ("qwen35moe", Shape { architecture: "qwen35moe", ..sparse }),
    ];
    shapes.map(|(name, shape)| Case { tokens: 150, ..Case::new(name, shape) }).into()
}

/// Models that vary Llama's layer.
pub fn relatives() -> Vec<Case> {
    let dense =
        ["cohere2", "glm4", "granite", "mistral3", "muse-glimmer", "olmo2", "qwen2vl", "qwen3vl", "seed_oss"];
    let sparse = ["cohere2moe", "glm4moe", "granitemoe", "laguna", "minimax-m2", "qwen2moe", "qwen3vlmoe"];
    let others = [
        ("mistral3-experts", Shape { architecture: "mistral3", ..SPARSE }),
        ("heads-of-100", Shape { heads: 8, key_heads: 8, head_size: 100, ..SMALL }),
        ("heads-of-120", Shape { architecture: "qwen2", width: 480, key_heads: 4, head_size: 120, ..SMALL }),
        ("smollm3", Shape { architecture: "smollm3", layers: 4, ..SMALL }),
    ];
    let named = |like: Shape| {
        move |architecture| (architecture, Shape { architecture, is_tied: architecture == "cohere2", ..like })
    };
    let shapes = dense.map(named(SMALL)).into_iter().chain(sparse.map(named(SPARSE))).chain(others);
    shapes.map(|(name, shape)| Case { tokens: 150, ..Case::new(name, shape) }).collect()
}

/// Models with Mamba-2, short convolutions, or relatives of Qwen 3.5's delta rule.
pub fn hybrids() -> Vec<Case> {
    let latent = Latent { rank: 128, query_rank: 0, is_split: true, ..LATENT };
    let kimi = Shape { architecture: "kimi-linear", heads: 2, latent: Some(latent), ..SPARSE };
    let ling =
        Shape { architecture: "bailingmoe3", latent: Some(Latent { query_rank: 64, ..latent }), ..kimi };
    let shapes = [
        ("qwen3next", Shape { architecture: "qwen3next", ..SPARSE }),
        // Every expert is used, so that a GPU's rounding can flip no choice.
        ("kimi-linear", Shape { experts: Some(Experts { count: 2, ..EXPERTS }), ..kimi }),
        ("bailingmoe3", ling),
        ("granitehybrid", Shape { architecture: "granitehybrid", ..SMALL }),
        ("granitehybrid-experts", Shape { architecture: "granitehybrid", ..SPARSE }),
        ("nemotron_h", Shape { architecture: "nemotron_h", layers: 3, ..SMALL }),
        ("nemotron_h_moe", Shape { architecture: "nemotron_h_moe", layers: 3, ..SPARSE }),
        ("lfm2", Shape { architecture: "lfm2", is_tied: true, ..SMALL }),
        ("lfm2moe", Shape { architecture: "lfm2moe", ..SPARSE }),
        ("lfm3", Shape { architecture: "lfm3", layers: 4, has_rope_factors: true, ..SMALL }),
    ];
    shapes.map(|(name, shape)| Case { tokens: 150, ..Case::new(name, shape) }).into()
}

/// Models with an indexer. Every expert is used, so that only the choice of positions can flip.
pub fn sparse_attention() -> Vec<Case> {
    let latent = Latent { rank: 128, query_rank: 64, rotated: 32, is_split: true };
    let experts = Some(Experts { count: 2, ..EXPERTS });
    let small = Shape { width: 128, heads: 2, key_heads: 1, experts, ..SPARSE };
    let deepseek = Shape { architecture: "deepseek32", latent: Some(latent), ..small };
    let unturned = Some(Latent { rotated: 0, ..latent });
    let shapes = [
        (deepseek, 150),
        (Shape { architecture: "glm-dsa", layers: 3, ..deepseek }, 150),
        (Shape { architecture: "glm5-next", layers: 4, latent: unturned, ..small }, 150),
        (Shape { architecture: "qwen4exp", ..small }, 150),
        // Its longest blocks have 128 positions.
        (Shape { architecture: "deepseek4", layers: 3, head_size: 128, ..small }, 290),
    ];
    shapes.map(|(shape, tokens)| Case { tokens, ..Case::new(shape.architecture, shape) }).into()
}

/// Narrow floats as they are published: with a scale for each matrix, and those for inputs and the KV cache.
pub fn scaled_matrices() -> Vec<Case> {
    let sparse =
        Shape { storage: Storage::All("NVFP4"), experts: Some(Experts { count: 2, ..EXPERTS }), ..SPARSE };
    let shapes = [
        ("scaled-llama", Shape { storage: Storage::Two("NVFP4", "F8_E4M3"), layers: 1, ..SMALL }),
        ("scaled-qwen35moe", Shape { architecture: "qwen35moe", ..sparse }),
        ("scaled-nemotron_h_moe", Shape { architecture: "nemotron_h_moe", layers: 3, ..sparse }),
    ];
    shapes.map(|(name, shape)| Case { alter: add_scales, ..Case::new(name, shape) }).into()
}

fn add_scales(file: &mut File) {
    let is_scaled = |spec: &TensorSpec| {
        spec.ty != TensorType::F32 && !spec.name.starts_with("token_embd") && !spec.name.contains("latent")
    };
    let matrices: Vec<_> = file.tensors.iter().map(|tensor| tensor.spec.clone()).filter(is_scaled).collect();
    for (index, TensorSpec { name, dimensions, .. }) in (0..).zip(matrices) {
        let (stem, count) = (name.trim_end_matches("weight"), dimensions.get(2).copied().unwrap_or(1));
        let of_cache = [("attn_k.", "k_scale"), ("attn_v.", "v_scale")]
            .map(|(end, own)| stem.ends_with(end).then_some(own));
        for suffix in ["scale", "input_scale"].into_iter().chain(of_cache.into_iter().flatten()) {
            let scales = (index..index + count).map(|turn| [0.6f32, 1.3, 0.8][turn as usize % 3]);
            let spec =
                TensorSpec { name: format!("{stem}{suffix}"), ty: TensorType::F32, dimensions: vec![count] };
            file.tensors.push(Tensor { spec, data: scales.flat_map(f32::to_le_bytes).collect() });
        }
    }
}

/// All types in one model. Every expert is used, so that no choice can flip in so many layers.
pub fn mixed_types() -> Vec<Case> {
    let experts = Some(Experts { count: 2, ..EXPERTS });
    let sparse = Shape { storage: Storage::CycleExperts, layers: 10, hidden: 256, experts, ..LLAMA };
    vec![
        Case::new("mixed", Shape { storage: Storage::Cycle, layers: 4, ..LLAMA }),
        Case::new("mixed-experts", sparse),
    ]
}

/// Float weights keep rounding far below the effect of a wrong angle.
pub fn far_positions() -> Vec<Case> {
    let small = Shape { storage: Storage::All("F16"), layers: 1, width: 128, hidden: 64, heads: 2, ..LLAMA };
    let latent = Some(Latent { rank: 64, query_rank: 64, is_split: true, ..LATENT });
    let yarn =
        Shape { architecture: "deepseek2", layers: 2, heads: 1, latent, experts: Some(EXPERTS), ..small };
    let factors = Shape { has_rope_factors: true, key_heads: 1, ..small };
    [("far-rope-factors", factors), ("far-yarn", yarn)]
        .map(|(name, shape)| Case { tokens: 5000 + ROWS, ..Case::new(name, shape) })
        .into()
}

/// Float weights leave the KV cache as the only source of error.
pub fn quantized_caches() -> Vec<Case> {
    let shape = Shape { storage: Storage::All("F16"), ..LLAMA };
    ["q8_0", "q4_0"].map(|cache| Case { cache, ..Case::new(&format!("cache-{cache}"), shape) }).into()
}

/// Every dot product of a key and a query is near 384 x 384, over twice the largest float16.
pub fn large_scores() -> Case {
    const SHAPE: Shape = Shape { storage: Storage::All("F32"), layers: 1, ..QWEN2 };
    let alter = |file: &mut File| {
        let is_last_of_head = |row: usize| (row + 1).is_multiple_of(SHAPE.head_size as usize);
        // The last number of a head then never turns, so a float16 KV cache holds it exactly.
        file.set("rope.freq_base", 1e30f32);
        for name in ["blk.0.attn_q.bias", "blk.0.attn_k.bias"] {
            file.tensor(name).map(|row, bias| if is_last_of_head(row) { 384.0 } else { bias });
        }
        let keys = file.tensor("blk.0.attn_k.weight");
        keys.map(|index, weight| if is_last_of_head(index / SHAPE.width as usize) { 0.0 } else { weight });
    };
    Case { alter, ..Case::new("large-scores", SHAPE) }
}

/// The rows of a [`transparent`] model's table that tests read. They hold nearly every entry of the
/// largest codebook.
pub const TABLE_ROWS: u32 = 256;

/// A model whose logits are exactly the decoded row of its embedding table.
///
/// The layer adds zero, the norm's epsilon drowns the mean square so that its gain undoes it, and the
/// output matrix is the identity.
pub fn transparent(type_name: &str) -> File {
    const SIZE: u32 = 512;
    let small = Shape { layers: 1, hidden: 32, heads: 1, key_heads: 1, head_size: 32, ..LLAMA };
    let mut file = Shape { storage: Storage::All("F32"), width: SIZE, vocabulary: SIZE, ..small }.file();
    let table = file.tensor("token_embd.weight");
    table.spec.ty = TensorType::from_name(type_name).expect("a known type");
    table.data = random_data(&mut Random::new(3), table.spec.ty, (SIZE * SIZE).into(), 0.1);
    file.tensor("blk.0.attn_output.weight").map(|_, _| 0.0);
    file.tensor("blk.0.ffn_down.weight").map(|_, _| 0.0);
    file.set("attention.layer_norm_rms_epsilon", (1u64 << 40) as f32);
    file.tensor("output_norm.weight").map(|_, _| (1 << 20) as f32);
    file.tensor("output.weight").map(|index, _| f32::from(index.is_multiple_of(SIZE as usize + 1)));
    file
}

pub const EXPERTS: Experts = Experts { count: 8, used: 2, groups: 1, is_sigmoid: false };
const SMALL: Shape = Shape { storage: Storage::All("Q8_0"), hidden: 256, ..LLAMA };
const SPARSE: Shape = Shape { experts: Some(EXPERTS), hidden: 64, ..SMALL };
const LATENT: Latent = Latent { rank: 512, query_rank: 256, rotated: 64, is_split: false };
const QWEN2: Shape = Shape { architecture: "qwen2", width: 448, heads: 7, key_heads: 1, ..LLAMA };
const DEEPSEEK: Shape = Shape {
    architecture: "deepseek2",
    hidden: 256,
    heads: 2,
    head_size: 128,
    experts: Some(Experts { count: 16, used: 4, groups: 4, is_sigmoid: true }),
    latent: Some(LATENT),
    ..LLAMA
};
