//! Counts of the server's work, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sinter_generation::{Counts, Histogram};

/// Counts of responses, by status.
#[derive(Default)]
pub struct Responses(Mutex<BTreeMap<u16, u64>>);

pub struct Metrics<'a> {
    pub responses: &'a Responses,
    /// By the model's name.
    pub plans: Vec<(&'a str, Counts)>,
}

/// A name, its help, and the way to its value. Those that end in `_total` are counters.
type Series = (&'static str, &'static str, fn(&Counts) -> f64);

const SERIES: &[Series] = &[
    ("slots", "Sequences that can run at once", |it| it.slots.into()),
    ("sequences_running", "Sequences that have a slot and their pages", |it| it.running as f64),
    ("sequences_waiting", "Sequences that wait for either", |it| it.waiting as f64),
    ("sequences_cancelled_total", "Sequences whose client left", |it| it.cancelled as f64),
    ("preemptions_total", "Times that a sequence gave up its pages", |it| it.preemptions as f64),
    ("prompt_tokens_total", "Prompt tokens that were computed", |it| it.prompt_tokens as f64),
    ("cached_tokens_total", "Prompt tokens that were found in the KV cache", |it| it.cached_tokens as f64),
    ("encoded_images_total", "Images or their tiles that were encoded", |it| it.encoded_images as f64),
    ("generated_tokens_total", "Tokens that were sampled", |it| it.generated_tokens as f64),
    ("gpu_sampled_tokens_total", "Tokens that were sampled on a GPU", |it| it.device_tokens as f64),
    ("draft_tokens_total", "Drafts that were verified", |it| it.drafts as f64),
    ("draft_tokens_accepted_total", "Drafts that became tokens", |it| it.accepted_drafts as f64),
    ("expert_cache_hits_total", "Experts of a step that a GPU had cached", |it| it.offload.hits as f64),
    ("expert_uploads_total", "Experts that went to a GPU for one step", |it| it.offload.uploads as f64),
    ("experts_on_host_total", "Experts that the host computed beside those", |it| it.offload.on_host as f64),
    ("expert_cache_hit_rate", "The share of hits in those three", |it| it.offload.hit_rate().unwrap_or(0.0)),
    ("link_bytes_total", "Bytes of weights that went to GPUs in steps", |it| it.offload.link_bytes as f64),
    ("steps_total", "Steps of the engine", |it| it.steps as f64),
    ("step_seconds_total", "Time in steps, sampling included", |it| it.step_time.as_secs_f64()),
    ("cache_pages", "Pages in the KV pool", |it| it.pages as f64),
    ("cache_pages_held", "Pages of running sequences", |it| it.held_pages as f64),
    ("cache_pages_idle", "Pages kept for reuse", |it| it.idle_pages as f64),
];

/// Dashboards and autoscalers that were set up for llama-server ask for these series by its names.
const ALIASES: [(&str, &str); 8] = [
    ("sequences_running", "llamacpp:requests_processing"),
    ("sequences_waiting", "llamacpp:requests_deferred"),
    ("prompt_tokens_total", "llamacpp:prompt_tokens_total"),
    ("cached_tokens_total", "llamacpp:prompt_tokens_cached_total"),
    ("generated_tokens_total", "llamacpp:tokens_predicted_total"),
    ("draft_tokens_total", "llamacpp:spec_decode_num_draft_tokens_total"),
    ("draft_tokens_accepted_total", "llamacpp:spec_decode_num_accepted_tokens_total"),
    ("steps_total", "llamacpp:n_decode_total"),
];

impl Responses {
    pub fn count(&self, status: u16) {
        *self.lock().entry(status).or_default() += 1;
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u16, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Display for Metrics<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (name, help, value) in SERIES {
            let aliases = ALIASES.iter().filter(|(own, _)| own == name).map(|(_, alias)| alias.to_string());
            for name in aliases.chain([format!("sinter_{name}")]) {
                heading(f, &name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
                for (model, counts) in &self.plans {
                    writeln!(f, "{name}{} {}", self.labels(model, None), value(counts))?;
                }
            }
        }

        heading(f, "sinter_responses_total", "counter", "HTTP responses, by status")?;
        for (status, count) in self.responses.lock().iter() {
            writeln!(f, "sinter_responses_total{{status=\"{status}\"}} {count}")?;
        }

        let name = "sinter_first_token_seconds";
        heading(f, name, "histogram", "Time from joining the queue to the first token")?;
        for (model, Counts { first_token: Histogram { at_most, count, seconds }, .. }) in &self.plans {
            let bounds = Histogram::BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
            for (bound, count) in bounds.zip(at_most.iter().chain([count])) {
                writeln!(f, "{name}_bucket{} {count}", self.labels(model, Some(&bound)))?;
            }
            let labels = self.labels(model, None);
            writeln!(f, "{name}_sum{labels} {seconds}\n{name}_count{labels} {count}")?;
        }
        Ok(())
    }
}

impl Metrics<'_> {
    /// A single plan's series do not name it.
    fn labels(&self, model: &str, bound: Option<&str>) -> String {
        let model = model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let model = (self.plans.len() > 1).then(|| format!("model=\"{model}\""));
        let labels: Vec<String> =
            model.into_iter().chain(bound.map(|bound| format!("le=\"{bound}\""))).collect();
        if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) }
    }
}

fn heading(f: &mut Formatter, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP {name} {help}.\n# TYPE {name} {kind}")
}
