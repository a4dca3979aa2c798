//! Models that embed or rank, whose results under llama.cpp are recorded.

use crate::cases::LLAMA;
use crate::{File, Random, Shape, Storage, checksum};

pub const CONTEXT: u32 = 256;
pub const CLS: u32 = 2;
pub const SEP: u32 = 3;

const CONTROL_TOKENS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
const VOCABULARY: u32 = 125;
/// Around the edges of a page and of a tile of queries.
const LENGTHS: [u32; 8] = [7, 64, 1, 200, 65, 2, 129, 30];

const BERT: Shape = Shape {
    architecture: "bert",
    storage: Storage::All("F16"),
    vocabulary: VOCABULARY,
    width: 128,
    hidden: 256,
    key_heads: 4,
    head_size: 32,
    is_tied: true,
    ..LLAMA
};

pub struct Case {
    pub name: &'static str,
    shape: Shape,
    /// GGUF's `pooling_type`.
    pooling: u32,
    classes: Option<u32>,
}

pub fn all() -> Vec<Case> {
    let wide_heads =
        |architecture, key_heads| Shape { architecture, heads: 2, key_heads, head_size: 64, ..BERT };
    let modern = Shape { layers: 3, ..wide_heads("modern-bert", 2) };
    let embedder = |name, shape, pooling| Case { name, shape, pooling, classes: None };
    let ranker = |name, shape, classes| Case { name, shape, pooling: 4, classes: Some(classes) };
    vec![
        embedder("bert", BERT, 1),
        embedder("bert-cls", Shape { storage: Storage::All("Q8_0"), ..BERT }, 2),
        ranker("bert-rank", BERT, 1),
        embedder("nomic-bert", Shape { architecture: "nomic-bert", ..BERT }, 1),
        embedder("modern-bert", modern, 2),
        ranker("modern-bert-rank", modern, 1),
        embedder("gemma-embedding", wide_heads("gemma-embedding", 1), 1),
        embedder("qwen3-embedding", wide_heads("qwen3", 1), 3),
        ranker("qwen3-rank", wide_heads("qwen3", 1), 2),
    ]
}

pub fn named(name: &str) -> Case {
    all().into_iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no case {name}"))
}

pub fn texts() -> Vec<Vec<u32>> {
    let mut random = Random::new(5);
    LENGTHS.iter().map(|&length| random.tokens(length, VOCABULARY)).collect()
}

impl Case {
    /// Its tokenizer is WordPiece, in which each visible ASCII character is one token.
    pub fn file(&self) -> File {
        let mut file = self.shape.embedder_file(CONTEXT, self.classes);
        file.set("pooling_type", self.pooling);
        let starts = ('!'..='~').map(|character| format!("▁{character}"));
        let pieces = starts.chain(('a'..='z').map(String::from));
        let tokens = Vec::from_iter(CONTROL_TOKENS.map(String::from).into_iter().chain(pieces));
        let types = (0..tokens.len()).map(|token| if token < CONTROL_TOKENS.len() { 3 } else { 1i32 });
        file.metadata.insert("tokenizer.ggml.model", "bert");
        file.metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(types));
        file.metadata.insert("tokenizer.ggml.tokens", tokens);
        for (role, token) in [("unknown", 1), ("bos", CLS), ("seperator", SEP), ("mask", 4)] {
            file.metadata.insert(format!("tokenizer.ggml.{role}_token_id"), token);
        }
        if self.name == "qwen3-rank" {
            file.metadata.insert("tokenizer.chat_template.rerank", "[CLS]q: {query}[SEP]d: {document}[SEP]?");
        }
        file
    }

    /// Of all that a recording depends on.
    pub fn checksum(&self) -> u64 {
        checksum(self.file().bytes().into_iter().map(u32::from).chain(texts().concat()))
    }
}
