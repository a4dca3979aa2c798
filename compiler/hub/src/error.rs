//! Why a name does not lead to a file.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0:?} is not a model name of the form hf:OWNER/REPO[:QUANT]")]
    Name(String),
    #[error("there is no folder for the hub's cache: set HF_HOME or HOME")]
    NoCacheFolder,
    #[error("{repository} was not found on the hub; if it is private or gated, set HF_TOKEN")]
    NotFound { repository: String },
    #[error("the hub denies access to {what} (HTTP {status}); accept its terms there, and set HF_TOKEN")]
    Denied { what: String, status: u16 },
    #[error("the hub rejects the token; renew HF_TOKEN or the stored token, or remove it for a public model")]
    BadToken,
    /// Trying again may help.
    #[error("cannot download {what}: {reason}")]
    Network { what: String, reason: String },
    #[error("the hub's answer for {what} is unusable: {reason}")]
    Answer { what: String, reason: String },
    #[error("{what} is not in the cache, and {why_offline}")]
    NotCached { what: String, why_offline: String },
    /// The repository has no such model, or more than one.
    #[error("{repository}: {reason}")]
    Choice { repository: String, reason: String },
    #[error("cannot convert {repository}: {reason}")]
    Convert { repository: String, reason: String },
    #[error("{}: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self + '_ {
        |error| Self::File { path: path.to_owned(), error }
    }
}
