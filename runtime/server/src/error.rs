//! Failures of the server, and failures of one request.

use std::io;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use sinter_chat::Subject;
use sinter_runtime::Limits;

/// Why a server did not start, or had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("an API key must be one or more visible ASCII characters, with no spaces")]
    ApiKey,
    #[error("two plans have the name {0}; rename a file, or give each its own --alias")]
    SameName(String),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("cannot start the server's threads: {0}")]
    Threads(io::Error),
    #[error("the model was given {model:?}, and the engine has {engine:?}")]
    Limits { model: Limits, engine: Limits },
    #[error(
        "serving can take {} MiB more of the host's memory, and {cause}; a smaller -c, -np, --kv-tokens, \
         --ctx-checkpoints or --max-queue needs less",
        needed.div_ceil(1 << 20)
    )]
    Memory { needed: u64, cause: String },
    #[error(transparent)]
    Engine(#[from] sinter_runtime::Error),
}

/// A refusal or a failure, in the shape that OpenAI's clients expect.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault.
    pub param: Option<&'static str>,
    pub code: Option<&'static str>,
    pub overflow: Option<Overflow>,
}

/// A prompt that leaves no room for an answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overflow {
    pub tokens: usize,
    /// For the prompt and the answer together.
    pub room: u32,
}

pub(crate) type ApiResult<T> = Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        // A message may quote the request, which can be megabytes long.
        const LONGEST_MESSAGE: usize = 1000;
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        Self { status, message, param: None, code: None, overflow: None }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn invalid(param: &'static str, message: impl ToString) -> Self {
        Self { param: Some(param), ..Self::bad_request(message) }
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            501 => "not_supported_error",
            503 => "unavailable_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let mut error =
            json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        if let Some(Overflow { tokens, room }) = self.overflow {
            (error["n_prompt_tokens"], error["n_ctx"]) = (tokens.into(), room.into());
        }
        json!({"error": error})
    }

    pub fn respond_with(&self, body: &Value) -> Response {
        let advice = match self.status.as_u16() {
            401 => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            429 | 503 => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    }
}

impl From<sinter_chat::Error> for ApiError {
    fn from(error: sinter_chat::Error) -> Self {
        let param = error.subject.map(|subject| match subject {
            Subject::Messages => "messages",
            Subject::Tools => "tools",
            Subject::ToolChoice => "tool_choice",
            Subject::Schema => "response_format",
        });
        Self { param, ..Self::bad_request(error) }
    }
}

impl From<sinter_generation::Error> for ApiError {
    fn from(error: sinter_generation::Error) -> Self {
        use sinter_generation::Error::{Context, Engine, Grammar, Image, NotFinite, Pool, Prompt, Sampler};
        match error {
            Context { tokens, context: room } | Pool { tokens, pool: room } => {
                // Clients of llama-server know by the first words that they must shorten the conversation.
                let refusal =
                    Self::bad_request(format!("the request exceeds the available context size: {error}"));
                Self {
                    overflow: Some(Overflow { tokens, room }),
                    ..refusal.with_code("context_length_exceeded")
                }
            }
            Image { .. } | Prompt(_) | Sampler(_) | Grammar(_) => Self::bad_request(error),
            NotFinite { .. } | Engine(_) => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    /// The response carries the error, so that it can be written again in another protocol's shape.
    fn into_response(self) -> Response {
        let mut response = self.respond_with(&self.to_json());
        response.extensions_mut().insert(self);
        response
    }
}
