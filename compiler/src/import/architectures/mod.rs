//! The supported architectures. Each is a file with a `build` function, and a line in the list below.

use sinter_ir::ValueId;

use super::{ImportError, Importer, Result};

/// Builds the whole graph, and returns its logits.
type Build = fn(&mut Importer) -> Result<ValueId>;

/// Each name is that of a module, and the value of `general.architecture` that selects it.
macro_rules! register {
    ($($name:ident,)*) => {
        $(mod $name;)*
        const ARCHITECTURES: &[(&str, Build)] = &[$((stringify!($name), $name::build)),*];
    };
}

register! {
    deepseek2,
    gpt2,
    llama,
    qwen2,
    qwen3,
    qwen3moe,
}

pub fn find(name: &str) -> Result<Build> {
    let found = ARCHITECTURES.iter().find(|(known, _)| *known == name);
    found.map(|&(_, build)| build).ok_or_else(|| ImportError::UnknownArchitecture {
        name: name.chars().take(80).collect(),
        supported: ARCHITECTURES.iter().map(|&(known, _)| known).collect(),
    })
}
