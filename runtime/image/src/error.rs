/// Why an image was refused. Each message is complete by itself.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{}", sinter_runtime::InputError::NoImages)]
    NoEncoder,
    #[error("the image is no PNG, JPEG, WebP or GIF")]
    Format,
    #[error("the image is damaged: {0}")]
    Damaged(String),
    #[error("the image has {width} x {height} pixels, past the limit of {limit}")]
    TooLarge { width: u32, height: u32, limit: String },
    #[error(
        "the images need {tokens} tokens, and the context holds {context}; see -c and --image-max-tokens"
    )]
    Context { tokens: usize, context: u32 },
    #[error("the memory for the images of open requests is full; try again, or send fewer")]
    MemoryFull,
}

impl Error {
    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string().trim().replace('\n', " "))
    }
}
