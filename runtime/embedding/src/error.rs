/// Each message is complete by itself. An `index` counts the texts or documents of one call from zero.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there are no texts")]
    NoTexts,
    #[error("the query is empty")]
    EmptyQuery,
    #[error("the text at index {index} is empty")]
    Empty { index: usize },
    #[error("the text at index {index} has {tokens} tokens, and the context holds {context}")]
    TooLong { index: usize, tokens: usize, context: u32 },
    /// Takes the place of `TooLong` for a text of a megabyte or more that its start shows to be too long.
    #[error(
        "the first {bytes} bytes of the text at index {index} have {tokens} tokens, and the context holds {context}"
    )]
    StartTooLong { index: usize, bytes: usize, tokens: usize, context: u32 },
    #[error("the text at index {index} has the token id {id}, outside the vocabulary of {vocabulary}")]
    Token { index: usize, id: u32, vocabulary: u32 },
    #[error(
        "the result for the text at index {index} is not finite; `sinter verify` names the kernel at fault"
    )]
    NotFinite { index: usize },
    #[error("dimensions must be from 1 to this model's {most}, not {asked}")]
    Dimensions { asked: usize, most: usize },
    #[error("this plan generates text; to embed with its model, compile that with --pooling")]
    Generates,
    #[error("this plan ranks documents, and gives no vectors")]
    Ranks,
    #[error("this plan embeds texts, and has no classifier to rank them")]
    Embeds,
    #[error(transparent)]
    Plan(#[from] sinter_runtime::PlanError),
    #[error(transparent)]
    Engine(#[from] sinter_runtime::Error),
    #[error(transparent)]
    Codec(#[from] sinter_text::CodecError),
}
