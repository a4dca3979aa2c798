//! Errors that tell bad input from a limit from a bug.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Import(#[from] crate::import::ImportError),
    #[error(transparent)]
    Tokenizer(#[from] sinter_text::TokenizerError),
    #[error(transparent)]
    Codegen(#[from] sinter_codegen::Error),
    #[error(transparent)]
    Plan(#[from] sinter_plan::PlanError),
    #[error(transparent)]
    Runtime(#[from] sinter_runtime::Error),
    #[error(transparent)]
    Reference(#[from] sinter_ir::InterpretError),
    /// Input that is out of range, or that does not suit the model.
    #[error("{0}")]
    Refused(String),
    /// A valid model that this release has no kernel for.
    #[error("cannot compile {subject}: {reason}")]
    Unsupported { subject: String, reason: sinter_kernels::Unsupported },
    /// `details` gives the need, the budget, and the settings that would fit.
    #[error("the model does not fit: {device} lacks {missing_bytes} bytes {details}")]
    OverBudget { device: String, missing_bytes: u64, details: String },
    #[error("cannot map memory for repacking weights: {0}")]
    Memory(std::io::Error),
    /// A bug in Sinter.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn unsupported(
        subject: impl Into<String>,
    ) -> impl FnOnce(sinter_kernels::Unsupported) -> Self {
        |reason| Self::Unsupported { subject: subject.into(), reason }
    }
}
