//! The parts that architectures are made of.
//!
//! A block takes its sizes from the current layer's keys and its weights from that layer's tensors.
//! It honours every bias that the file holds for it.

mod attention;
mod compressed_attention;
mod convolution;
mod decoder;
mod delta_net;
mod experts;
mod feed_forward;
mod indexer;
mod latent_attention;
mod mamba;
mod ngrams;
mod pooling;
mod primitives;
mod rope;
mod streams;

pub use attention::{
    Attention, Caches, SlidingRope, has_attention, sliding_window, sliding_window_after_full,
};
pub use compressed_attention::compressed_attention;
pub use convolution::gated_convolution;
pub use decoder::{Decoder, Scales};
pub use delta_net::{DeltaAttention, gated_delta_net};
pub use experts::{Experts, expert_count, expert_width, is_dense_layer};
pub use feed_forward::{
    Gate, dense_feed_forward, gelu_feed_forward, hidden_width, joined_feed_forward, joined_gated_feed_forward,
};
pub use indexer::{Cues, Indexer, compression, ignore_indexer, own_or_shared};
pub use latent_attention::{LatentAttention, latent_attention};
pub use mamba::mamba2;
pub use ngrams::add_ngrams;
pub use pooling::{Head, pooling_of};
pub use primitives::{
    Norm, Weighing, add_bias, apply_scale, attend, keep_latest, multiply, project, scale_layer_output, scaled,
};
pub use rope::{Rope, RopeLayout};
pub use streams::{Mixer, Streams};
