//! The GGUF reader.

#![no_main]

#[path = "../../compiler/gguf/tests/property/mod.rs"]
mod property;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    property::opens_soundly_or_is_refused(&sinter_fuzz::file_with(bytes));
});
