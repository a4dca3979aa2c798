//! The supported architectures. Each is a file with a `build` function, and a line in the list below.

use sinter_ir::ValueId;

use super::{ImportError, Importer, Result};

/// Builds the whole graph, and returns its logits.
type Build = fn(&mut Importer) -> Result<ValueId>;

/// The values of `general.architecture`, and the module that they select.
macro_rules! register {
    ($($($name:literal)|+ => $module:ident,)*) => {
        $(mod $module;)*
        const ARCHITECTURES: &[(&str, Build)] = &[$($(($name, $module::build),)+)*];
    };
}

register! {
    "bailingmoe3" => bailingmoe3,
    "bert" | "nomic-bert" => bert,
    "cohere2" => cohere2,
    "cohere2moe" => cohere2moe,
    "deepseek2" => deepseek2,
    "deepseek32" => deepseek32,
    "deepseek4" => deepseek4,
    "gemma-embedding" => gemma_embedding,
    "gemma2" => gemma2,
    "gemma3" => gemma3,
    "gemma4" => gemma4,
    "glm-dsa" => glm_dsa,
    "glm4" => glm4,
    "glm4moe" => glm4moe,
    "glm5-next" => glm5_next,
    "gpt-oss" => gpt_oss,
    "gpt2" => gpt2,
    "granite" | "granitehybrid" | "granitemoe" => granite,
    "kimi-linear" => kimi_linear,
    "laguna" => laguna,
    "lfm2" | "lfm2moe" => lfm2,
    "lfm3" => lfm3,
    "llama" => llama,
    "minimax-m2" => minimax_m2,
    "mistral3" => mistral3,
    "modern-bert" => modern_bert,
    "muse-glimmer" => muse_glimmer,
    "nemotron_h" | "nemotron_h_moe" => nemotron_h,
    "olmo2" => olmo2,
    "phi3" => phi3,
    "qwen2" | "qwen2vl" => qwen2,
    "qwen2moe" => qwen2moe,
    "qwen3" | "qwen3vl" => qwen3,
    "qwen35" => qwen35,
    "qwen35moe" => qwen35moe,
    "qwen3moe" | "qwen3vlmoe" => qwen3moe,
    "qwen3next" => qwen3next,
    "qwen4exp" => qwen4exp,
    "seed_oss" => seed_oss,
    "smollm3" => smollm3,
}

pub use gemma3::ATTENTION as GEMMA_ATTENTION;

pub fn find(name: &str) -> Result<Build> {
    let found = ARCHITECTURES.iter().find(|(known, _)| *known == name);
    found.map(|&(_, build)| build).ok_or_else(|| ImportError::UnknownArchitecture {
        name: name.chars().take(80).collect(),
        supported: ARCHITECTURES.iter().map(|&(known, _)| known).collect(),
    })
}
