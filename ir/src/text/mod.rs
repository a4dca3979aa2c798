//! The text form of a graph.

mod print;

pub use print::Listing;

/// Names, numbers and keywords are all words.
fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_./+-".contains(character)
}
