use sinter_runtime::InputError;
use sinter_text::SamplerError;

/// Why one request was refused or did not finish. Each message is complete by itself.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the prompt has {tokens} tokens, and the context holds {context} for prompt and answer")]
    Context { tokens: usize, context: u32 },
    #[error(
        "the prompt has {tokens} tokens, and the whole KV pool (--kv-tokens) holds {pool} for prompt and answer"
    )]
    Pool { tokens: usize, pool: u32 },
    #[error("an image of {tokens} tokens must fit one step, which has room for {room}; raise -ub")]
    Image { tokens: usize, room: u32 },
    #[error(transparent)]
    Prompt(#[from] InputError),
    #[error(transparent)]
    Sampler(#[from] SamplerError),
    #[error("{0}")]
    Grammar(String),
    #[error("{}", sinter_runtime::Error::NotFinite { span: 0, position: *position })]
    NotFinite { position: u32 },
    /// The engine failed or went away, for all requests alike.
    #[error("{0}")]
    Engine(String),
}
