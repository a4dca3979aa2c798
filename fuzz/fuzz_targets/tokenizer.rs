//! The tokenizers, with sound and damaged vocabularies, and the guard that keeps messages text.

#![no_main]

#[path = "../../runtime/text/tests/text/properties.rs"]
mod properties;
#[path = "../../runtime/text/tests/text/vocabularies.rs"]
mod vocabularies;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| properties::check(bytes));
