//! The crate as its callers see it, on small made-up vocabularies.

mod chat;
mod pieces;
mod properties;
mod sampler;
mod sampler_chain;
mod template_limits;
mod tokenizer;
mod vocabularies;
