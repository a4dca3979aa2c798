//! OpenAI's JSON: requests become jobs, and the jobs' events become responses.

mod chat;
mod completion;
mod delta;
mod fields;
mod history;
pub mod info;
mod options;
mod response;
mod tools;

use std::sync::Arc;

pub use self::chat::{apply_template, prepare_chat};
pub use self::completion::prepare_completion;
pub use self::fields::Fields;
pub use self::options::Delivery;
pub use self::response::{Document, Responder, Style};
use crate::grammar::Constraint;
use crate::schedule::Recipe;

/// A request that has passed every check.
pub struct Prepared {
    /// One for each choice.
    pub prompts: Vec<Arc<[u32]>>,
    pub recipe: Recipe,
    pub delivery: Delivery,
    pub style: Style,
}

impl Prepared {
    /// About what the request holds until it is answered.
    pub fn bytes(&self) -> usize {
        let distinct = self.prompts.chunk_by(Arc::ptr_eq).map(|same| size_of_val(&*same[0]));
        let echoes = match &self.style {
            Style::Text { echoes } => {
                echoes.iter().map(String::len).sum::<usize>() * self.prompts.len() / echoes.len()
            }
            Style::Chat { .. } => 0,
        };
        distinct.sum::<usize>()
            + echoes
            + size_of_val(&*self.recipe.sampling.logit_bias)
            + self.recipe.constraint.as_ref().map_or(0, Constraint::bytes)
    }
}
