//! Reports long work on standard error.

use indicatif::{ProgressBar, ProgressStyle};

/// A bar that counts bytes. Where standard error is no terminal, the title is printed once instead.
pub(crate) fn byte_progress(title: String, total: Option<u64>) -> ProgressBar {
    const WORTH_A_LINE: u64 = 16 << 20;
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    if bar.is_hidden() && total.is_none_or(|total| total >= WORTH_A_LINE) {
        note(title.clone());
    }
    bar.with_message(title)
}

/// Unlike `eprintln!`, it does not panic when standard error is closed.
pub(crate) fn note(line: String) {
    use std::io::Write;
    writeln!(std::io::stderr(), "{line}").ok();
}
