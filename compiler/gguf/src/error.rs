//! Why a file cannot be opened.

use std::io;
use std::path::PathBuf;

use crate::MetadataError;

/// A problem, and the file that has it.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
#[non_exhaustive]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The text says what the file is instead.
    #[error("not a GGUF model: it is {0}")]
    NotAModel(&'static str),
    #[error("this GGUF file is not an adapter")]
    NotAnAdapter,
    #[error("it is no projector (mmproj), whose architecture would be \"clip\"")]
    NotAProjector,
    #[error("this GGUF file is big-endian; only little-endian files can be read")]
    BigEndian,
    #[error("GGUF version {0} is not supported; versions 2 and 3 are")]
    Version(u32),
    #[error("the file is cut off inside its header, after {0} bytes; download it again")]
    CutOffHeader(u64),
    #[error("the file is cut off: it has {actual} of the {needed} bytes it should; download it again")]
    CutOffData { actual: u64, needed: u64 },
    #[error("{what} is {found}, past the limit of {limit}")]
    Limit { what: &'static str, found: u64, limit: u64 },
    #[error("tensor `{tensor}` has the unknown type {id}")]
    UnknownType { tensor: String, id: u32 },
    #[error("tensor `{tensor}` has type {name}, which GGUF has retired; quantize the model again")]
    RetiredType { tensor: String, name: &'static str },
    #[error("shard {number} of {count} is missing")]
    MissingShard { number: u32, count: u32 },
    #[error("the shards do not form one model: {0}")]
    Shards(String),
    #[error("the file is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
}
