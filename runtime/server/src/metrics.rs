//! Counts of the server's work, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const BUCKET_SECONDS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Default)]
pub struct Counts {
    pub responses: BTreeMap<u16, u64>,
    pub slots: u32,
    pub running: usize,
    pub waiting: usize,
    pub cancelled: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub steps: u64,
    pub step_time: Duration,
    pub pages: usize,
    pub held_pages: usize,
    pub idle_pages: usize,
    pub first_token: Histogram,
}

#[derive(Default)]
pub struct Histogram {
    at_most: [u64; BUCKET_SECONDS.len()],
    count: u64,
    seconds: f64,
}

impl Metrics {
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Histogram {
    pub fn record(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        for (count, bound) in self.at_most.iter_mut().zip(BUCKET_SECONDS) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.seconds += seconds;
    }
}

impl Display for Counts {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let values: [(&str, &str, &dyn Display); 12] = [
            ("slots", "Sequences that can run at once", &self.slots),
            ("sequences_running", "Sequences that have a slot", &self.running),
            ("sequences_waiting", "Sequences in the queue", &self.waiting),
            ("sequences_cancelled_total", "Sequences whose client left", &self.cancelled),
            ("prompt_tokens_total", "Prompt tokens that were computed", &self.prompt_tokens),
            ("cached_tokens_total", "Prompt tokens that were found in the cache", &self.cached_tokens),
            ("generated_tokens_total", "Tokens that were sampled", &self.generated_tokens),
            ("steps_total", "Steps of the engine", &self.steps),
            ("step_seconds_total", "Time in steps, sampling included", &self.step_time.as_secs_f64()),
            ("cache_pages", "Pages in the cache", &self.pages),
            ("cache_pages_held", "Pages of running sequences", &self.held_pages),
            ("cache_pages_idle", "Pages kept for reuse", &self.idle_pages),
        ];
        for (name, help, value) in values {
            heading(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(f, "sinter_{name} {value}")?;
        }

        heading(f, "responses_total", "counter", "HTTP responses, by status")?;
        for (status, count) in &self.responses {
            writeln!(f, "sinter_responses_total{{status=\"{status}\"}} {count}")?;
        }

        let (name, Histogram { at_most, count, seconds }) = ("first_token_seconds", &self.first_token);
        heading(f, name, "histogram", "Time from joining the queue to the first token")?;
        for (bound, count) in BUCKET_SECONDS.iter().zip(at_most) {
            writeln!(f, "sinter_{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        writeln!(f, "sinter_{name}_bucket{{le=\"+Inf\"}} {count}")?;
        writeln!(f, "sinter_{name}_sum {seconds}\nsinter_{name}_count {count}")
    }
}

fn heading(f: &mut Formatter, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP sinter_{name} {help}.\n# TYPE sinter_{name} {kind}")
}
