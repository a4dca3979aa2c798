//! The syntax of `hf:OWNER/REPO[:QUANT]`.

use crate::{Error, Result};

/// What sets a hub name apart from a path.
pub const PREFIX: &str = "hf:";

pub(crate) struct ModelName {
    /// `OWNER/REPO`, safe in a path and in a URL.
    pub repository: String,
    pub quant: Option<String>,
}

impl ModelName {
    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let rest = text.strip_prefix(PREFIX)?;
            let (repository, quant) =
                rest.split_once(':').map_or((rest, None), |(left, right)| (left, Some(right)));
            let (owner, name) = repository.split_once('/')?;
            (is_identifier(owner) && is_identifier(name) && quant != Some(""))
                .then(|| Self { repository: repository.to_owned(), quant: quant.map(str::to_owned) })
        };
        parse().ok_or_else(|| Error::Name(text.to_owned()))
    }
}

/// The hub forbids `--`, which stands for the slash in the names of cache folders.
fn is_identifier(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && part.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
        && !part.starts_with('.')
        && !part.contains("--")
}
