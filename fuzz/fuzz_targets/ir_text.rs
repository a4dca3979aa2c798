//! The parser of the IR's text form.

#![no_main]

#[path = "../../ir/tests/property/mod.rs"]
mod property;

libfuzzer_sys::fuzz_target!(|text: &str| {
    property::prints_back_or_is_refused(text);
});
