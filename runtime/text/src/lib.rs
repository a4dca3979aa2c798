//! Tokenizers, chat templates and sampling.

mod model;
mod string_list;

pub use model::{CorruptTextModel, SpecialTokens, TextModel};
pub use string_list::StringList;
