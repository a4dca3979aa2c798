//! Tokenizers, chat templates and sampling.
//!
//! A request passes through the parts in this order:
//!
//! 1. [`ChatTemplate::render`] turns messages into a prompt, or [`Tokenizer::encode`] takes a raw one.
//! 2. [`Sampler::sample`] picks each next token, until [`Tokenizer::is_end_of_generation`].
//! 3. [`Decoder::push`] turns tokens into text, and [`StopMatcher::push`] cuts it at a stop string.
//!
//! [`Tokenizer`] and [`ChatTemplate`] are built once from a [`TextModel`] and shared between threads. The
//! others hold the state of one sequence and borrow nothing.

mod chat;
mod decoder;
mod model;
mod prompt_file;
mod sampler;
mod stop;
mod string_list;
mod tokenizer;

pub use chat::{ChatError, ChatPrompt, ChatRequest, ChatTemplate};
pub use decoder::Decoder;
pub use model::{CorruptTextModel, SpecialTokens, TextModel};
pub use prompt_file::{PromptFileError, read_prompt_file};
pub use sampler::{Logprobs, Sampler, SamplerError, SamplerSettings, TokenLogprob};
pub use stop::StopMatcher;
pub use string_list::StringList;
pub use tokenizer::{EncodeOptions, Tokenizer, TokenizerError};
