//! The crate as its callers see it, on small made-up vocabularies.

mod chat;
mod properties;
mod sampler;
mod template_limits;
mod tokenizer;
mod vocabularies;
