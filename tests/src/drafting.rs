//! Targets with drafters. `recorded/drafts.json` holds what llama.cpp drafts for some of them.

use sinter_gguf::TensorType;

use crate::cases::{EXPERTS, LLAMA};
use crate::{File, Latent, Random, Shape, Storage, VOCABULARY, with_tokenizer};

/// Drafts in a round, and tokens in an answer.
pub const DRAFTS: u32 = 3;
pub const ANSWER_TOKENS: u32 = 24;

/// Float weights keep rounding far below the gaps between logits.
pub const DENSE: Shape = Shape {
    storage: Storage::All("F32"),
    vocabulary: VOCABULARY,
    width: 64,
    hidden: 64,
    heads: 2,
    key_heads: 1,
    head_size: 32,
    ..LLAMA
};
pub const SLIDING: Shape = Shape { architecture: "gemma4", layers: 4, ..DENSE };
pub const RECURRENT: Shape = Shape { architecture: "qwen35", ..DENSE };

#[derive(Clone)]
pub struct Pair {
    pub spec_type: &'static str,
    pub target: File,
    pub drafter: Option<File>,
}

impl Pair {
    /// A model of the target's own shapes, with other weights.
    pub fn simple(shape: Shape) -> Self {
        Self::new("draft-simple", shape.file(), Some(shape.seeded_file(9)))
    }

    /// The model's own head, or an assistant.
    pub fn mtp(shape: Shape) -> Self {
        match shape.architecture {
            "gemma4" => Self::new("draft-mtp", shape.file(), Some(shape.assistant())),
            _ => Self::new("draft-mtp", shape.with_mtp_head(false), None),
        }
    }

    pub fn dflash(shape: Shape) -> Self {
        Self::new("draft-dflash", shape.file(), Some(shape.dflash(false)))
    }

    pub fn dflash2(shape: Shape) -> Self {
        Self::new("draft-dflash2", shape.file(), Some(shape.dflash(true)))
    }

    /// Leaves each head only the tokens `a` and `b`, so that any drafter is right about half of the time.
    pub fn with_two_tokens(mut self) -> Self {
        let first = 3 + usize::from(b'a' - b'!');
        for file in [&mut self.target].into_iter().chain(&mut self.drafter) {
            let has_output = file.tensors.iter().any(|tensor| tensor.spec.name == "output.weight");
            let name = if has_output { "output.weight" } else { "token_embd.weight" };
            for head in file.tensors.iter_mut().filter(|tensor| tensor.spec.name == name) {
                assert_eq!(head.spec.ty, TensorType::F32);
                let (width, old) = (head.spec.dimensions[0] as usize, head.floats());
                let row = &old[first * width..][..width];
                head.map(|index, _| match (index / width).wrapping_sub(first) {
                    0 => 8.0 * row[index % width],
                    1 => -8.0 * row[index % width],
                    _ => 0.0,
                });
            }
        }
        self
    }

    fn new(spec_type: &'static str, target: File, drafter: Option<File>) -> Self {
        Self { spec_type, target: with_tokenizer(target), drafter: drafter.map(with_tokenizer) }
    }
}

/// One for each way of drafting with weights.
pub fn recorded() -> Vec<(&'static str, Pair)> {
    let experts = Shape { experts: Some(EXPERTS), ..DENSE };
    let latent = Some(Latent { rank: 64, query_rank: 64, rotated: 32, is_split: true });
    let deepseek = Shape { architecture: "deepseek2", latent, ..experts };
    let heads = [
        Shape { architecture: "bailingmoe3", latent, ..experts },
        Shape { architecture: "cohere2moe", ..experts },
        Shape { architecture: "deepseek32", ..deepseek },
        Shape { architecture: "deepseek4", ..experts },
        Shape { architecture: "glm-dsa", ..deepseek },
        Shape { architecture: "glm4moe", ..experts },
        Shape {
            architecture: "glm5-next",
            latent: latent.map(|latent| Latent { rotated: 0, ..latent }),
            ..experts
        },
        Shape { architecture: "nemotron_h_moe", layers: 3, ..experts },
        Shape { architecture: "qwen3next", ..experts },
        Shape { architecture: "qwen4exp", ..experts },
    ];
    let mut pairs = vec![
        ("simple", Pair::simple(DENSE)),
        ("qwen35", Pair::mtp(RECURRENT)),
        ("qwen35moe-apart", {
            let shape = Shape { architecture: "qwen35moe", ..experts };
            Pair::new("draft-mtp", shape.seeded_file(2), Some(shape.mtp_file()))
        }),
        ("deepseek2", Pair::new("draft-mtp", deepseek.with_mtp_head(true), None)),
        ("gemma4-assistant", Pair::mtp(SLIDING)),
        ("dflash", Pair::dflash(Shape { architecture: "qwen3", ..DENSE })),
        ("dflash2", Pair::dflash2(RECURRENT)),
    ];
    pairs.extend(heads.map(|shape| (shape.architecture, Pair::mtp(shape))));
    pairs
}

/// The answer to it goes on into a second page, and far beyond a window.
pub fn prompt() -> Vec<u32> {
    Random::new(6).tokens(50, VOCABULARY - 3).into_iter().map(|token| token + 3).collect()
}
