//! Tokenizers, chat templates and sampling.
//!
//! A request passes through the parts in this order:
//!
//! 1. [`ChatTemplate::render`] turns messages into a prompt, or [`Tokenizer::encode`] takes a raw one.
//! 2. [`Sampler::sample`] picks each next token, until [`Tokenizer::is_end_of_generation`].
//! 3. [`Decoder::push`] turns tokens into text, and [`StopMatcher::push`] cuts it at a stop string.
//!
//! [`Codec::load`] builds the [`Tokenizer`] and the [`ChatTemplate`] of a plan, which threads can share. The
//! others hold the state of one sequence and borrow nothing.
//!
//! Items that this reference hides serve Sinter's other crates, and may change in any release.

mod chat;
mod codec;
mod decoder;
mod model;
mod sampler;
mod stop;
mod string_list;
mod surrogates;
mod text_file;
mod tokenizer;

pub use chat::{ChatError, ChatPrompt, ChatRequest, ChatTemplate, UNSETTLED_TOKENS};
#[doc(hidden)]
pub use chat::{Draft, ProtocolTokens};
pub use codec::{Codec, CodecError};
pub use decoder::Decoder;
pub use model::{CorruptTextModel, ModelSampling, Normalizer, SpecialTokens, TextModel};
#[doc(hidden)]
pub use sampler::{Edit, SamplerState, Workspace};
pub use sampler::{Logprobs, Sampler, SamplerError, SamplerSettings, SamplerStage, TokenLogprob};
pub use stop::StopMatcher;
pub use string_list::StringList;
#[doc(hidden)]
pub use surrogates::mend_surrogates;
pub use text_file::{TextFileError, decode_text, read_text_file};
pub use tokenizer::{EncodeOptions, Tokenizer, TokenizerError};
#[doc(hidden)]
pub use tokenizer::{InfillTokens, LongStart, PairFrame};
