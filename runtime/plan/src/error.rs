use std::io;
use std::path::PathBuf;

use crate::FORMAT_VERSION;

/// Why a plan could not be read or written. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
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
    #[error(
        "{path} is from a newer release of Sinter: it has plan format {version}, and this release reads \
         format {FORMAT_VERSION}"
    )]
    Newer { path: PathBuf, version: u32 },
    #[error("{path} is damaged: the hash of {part} does not match")]
    Damaged { path: PathBuf, part: String },
    #[error("{path} has an invalid manifest: {reason}")]
    Invalid { path: PathBuf, reason: String },
}
