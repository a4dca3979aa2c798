//! The parts that architectures are made of.
//!
//! A block takes its sizes from the current layer's keys and its weights from that layer's tensors.
//! It honours every bias that the file holds for it.

mod attention;
mod decoder;
mod experts;
mod feed_forward;
mod latent_attention;
mod primitives;
mod rope;

pub use attention::Attention;
pub use decoder::Decoder;
pub use experts::{Experts, expert_count, experts_used};
pub use feed_forward::{dense_feed_forward, gated_feed_forward, gelu_feed_forward, hidden_width};
pub use latent_attention::latent_attention;
pub use primitives::Norm;
pub use rope::RopeLayout;
