//! Images in prompts.
//!
//! ```text
//! file -> Preparer -> Image -> Attachments -> tokens and Placements -> Encoder -> rows on the device
//!         decodes and          puts it into   any thread               the engine's thread
//!         resizes              a prompt
//! ```
//!
//! An image is one or more [`Piece`]s. A piece's tokens have ids that are a hash of its pixels, so whatever compares
//! tokens also compares images. This crate is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod attachments;
mod decode;
mod encoder;
mod error;
mod formats;
mod patches;
mod piece;
mod pixels;
mod placements;
mod preparer;
mod sizing;
#[cfg(test)]
mod tests;

pub use attachments::{Attachments, MEDIA_MARKER};
pub use encoder::Encoder;
pub use error::Error;
pub use piece::{Image, Piece};
pub use placements::{Placements, Room};
pub use preparer::Preparer;
