//! Shows how far a long job has come.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on standard error that appears only on a terminal, and only when the work turns out long.
pub struct Progress {
    bar: ProgressBar,
    started: Instant,
}

impl Progress {
    /// `count` is the part of indicatif's template that shows the amount.
    pub fn new(what: &str, count: &str) -> Self {
        let style = ProgressStyle::with_template(&format!("{what} {{wide_bar}} {count} {{eta}}"));
        let bar = ProgressBar::no_length().with_style(style.expect("the template is well formed"));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), started: Instant::now() }
    }

    pub fn show(&self, done: u64, total: u64) {
        if self.started.elapsed() > Duration::from_millis(300) {
            self.bar.set_length(total);
            self.bar.set_position(done);
        }
    }
}
