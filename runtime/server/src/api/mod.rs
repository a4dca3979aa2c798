//! OpenAI's JSON: requests become jobs, and the jobs' events become responses.

mod chat;
mod completion;
mod fields;
pub mod info;
mod options;
mod response;
mod tools;

use std::sync::Arc;

pub use self::chat::{apply_template, prepare_chat};
pub use self::completion::prepare_completion;
pub use self::fields::Fields;
pub use self::options::Delivery;
pub use self::response::{Responder, Style};
use crate::schedule::Recipe;

/// A request that has passed every check.
pub struct Prepared {
    /// One for each choice.
    pub prompts: Vec<Arc<[u32]>>,
    pub recipe: Recipe,
    pub delivery: Delivery,
    pub style: Style,
}
