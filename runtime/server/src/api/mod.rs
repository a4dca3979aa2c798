//! The wire protocols. Each reads its JSON into [`Work`] for the generation core, and has a
//! [`Writer`](writer::Writer) that turns what comes back into its own replies.

mod chat;
mod choices;
mod completion;
mod conversation;
mod cutoff;
mod delta;
mod fields;
mod images;
pub mod info;
pub mod llama;
pub mod messages;
mod options;
pub mod pooled;
mod prompts;
mod responder;
pub mod responses;
mod sampling;
mod timings;
mod tools;
mod transcript;
mod work;
mod writer;

pub use self::chat::{apply_template, count_chat_tokens, prepare_chat};
pub use self::completion::prepare_completion;
pub use self::fields::Fields;
pub use self::responder::Responder;
pub use self::work::{Prepared, Rules, Work};
pub use self::writer::unix_seconds;
