//! What goes wrong with plans and keys.

use std::io;
use std::path::PathBuf;

/// Why a plan could not be read, written or trusted. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("{path} is a GGUF model, not a plan; compile it first: sinter compile {path} -o model.plan")]
    Gguf { path: PathBuf },
    #[error("{path} is not a Sinter plan")]
    NotAPlan { path: PathBuf },
    #[error("{path} is cut off: it has {actual} bytes and needs {expected}")]
    CutOff { path: PathBuf, actual: u64, expected: u64 },
    #[error("{path} is from a newer release of Sinter: {reason}")]
    Newer { path: PathBuf, reason: String },
    #[error("{path} is damaged: {reason}")]
    Damaged { path: PathBuf, reason: String },
    #[error("{path} has an invalid manifest: {reason}")]
    Invalid { path: PathBuf, reason: String },
    #[error("{path} is not trusted: {reason}")]
    Untrusted { path: PathBuf, reason: String },
    #[error("cannot take a key from {path}: {reason}")]
    Key { path: PathBuf, reason: String },
    #[error("{path} was cut or overwritten while in use; replace a plan with `mv`, not by copying over it")]
    Changed { path: PathBuf },
}

/// Text from a file, made fit for one line of a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().take(200).map(|character| if character.is_control() { ' ' } else { character }).collect()
}
