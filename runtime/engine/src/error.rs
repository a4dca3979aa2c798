use std::io;
use std::path::PathBuf;

use sinter_plan::Pooling;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plan did not load or a step did not run. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The step was refused before it changed anything.
    #[error(transparent)]
    Input(#[from] InputError),
    /// The plan failed a check that [`Options::trust`](crate::Options::trust) asks for.
    #[error(transparent)]
    Plan(#[from] sinter_plan::PlanError),
    #[error("{what} must be from 1 to {most}, not {asked}")]
    Option { what: &'static str, asked: u64, most: u64 },
    /// This machine lacks a processor feature, a driver or a GPU that the plan needs.
    #[error("{0}")]
    Unsupported(String),
    #[error(
        "{device} needs {} MiB of memory and has {} MiB free; {} MiB of the need is KV cache, which a smaller -c, \
         -np or --kv-tokens reduces",
        needed.div_ceil(1 << 20), free >> 20, cache >> 20
    )]
    Memory { device: String, needed: u64, free: u64, cache: u64 },
    #[error("cannot take weights from {path}: {reason}")]
    Weights { path: PathBuf, reason: String },
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    #[error("{device}: {message}")]
    Driver { device: String, message: String },
    #[error(
        "the logits at position {position} are not finite; `sinter verify` names the first kernel that \
         goes wrong"
    )]
    NotFinite { span: usize, position: u32 },
}

/// What is wrong with the inputs of a step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InputError {
    #[error("there are no tokens to run")]
    Empty,
    #[error("a step of {tokens} tokens is over the limit of {most}")]
    StepTokens { tokens: usize, most: u32 },
    #[error("a step of {spans} sequences is over the limit of {most}")]
    Sequences { spans: usize, most: u32 },
    #[error("a sequence of {tokens} tokens is longer than the context of {context}")]
    Context { tokens: u64, context: u32 },
    #[error("token id {id} is outside the vocabulary of {vocabulary}")]
    Token { id: u32, vocabulary: u32 },
    #[error("a span of {tokens} tokens cannot have {outputs} outputs")]
    Outputs { outputs: u32, tokens: usize },
    #[error("a span needs {needed} cache pages and lists {listed}")]
    MissingPages { needed: usize, listed: usize },
    #[error("cache page {page} is outside the cache of {pages} pages")]
    Page { page: u32, pages: usize },
    #[error("cache page {page} is written twice in one step")]
    SharedPage { page: u32 },
    #[error("the cache has {free} free pages, and {needed} more are needed")]
    CacheFull { needed: usize, free: usize },
    #[error(
        "this model has sliding or recurrent state, so each sequence needs its own of the {seats} state slots"
    )]
    Seat { seats: usize },
    #[error("this plan {} and generates no text", if *.0 == Pooling::Rank { "ranks documents" } else { "embeds texts" })]
    NoLogits(Pooling),
    #[error("this plan takes no images; compile its model with --mmproj")]
    NoImages,
    /// A call names an entry point or a port that the plan lacks, or more rows than that holds.
    #[doc(hidden)]
    #[error("{0}")]
    Port(String),
}

impl Error {
    pub(crate) fn system(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action: action.into(), cause }
    }
}
