//! What the user chooses.

use std::str::FromStr;

use sinter_codegen::CpuCodegen;
use sinter_ir::CacheFormat;
use sinter_plan::{Capacity, Limits, PAGE_POSITIONS, Pooling, SpecType};

use crate::import::{DEFAULT_CONTEXT, ImportOptions};
use crate::{Error, Result};

const MOST_CONTEXT: u32 = 1 << 24;
const MOST_SEQUENCES: u32 = 1024;
const MOST_STEP_TOKENS: u32 = 16384;
const MOST_KV_TOKENS: u32 = 1 << 30;
/// A step that embeds has room for so many texts that those of this length fill it.
const TOKENS_PER_TEXT: u32 = 8;

/// What the targets cannot say about a GPU that was found on this machine.
#[derive(Clone, Debug, PartialEq)]
pub struct FoundGpu {
    pub(crate) name: String,
    pub(crate) is_integrated: bool,
    /// Its budget was measured with a context on it.
    pub(crate) has_free_memory_as_budget: bool,
}

/// The flags of `sinter compile`. Later releases add fields, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// One for each device. With none, the plan is for this machine's CPU.
    pub targets: Vec<TargetSpec>,
    pub cpu_codegen: CpuCodegen,
    /// Those of [`OPTIONAL_RULES`](crate::OPTIONAL_RULES) that are turned off.
    pub no_fuse: Vec<String>,
    pub weights: Weights,
    /// Most tokens in a sequence. Zero stands for the trained context, and `None` for the smaller
    /// of that and 4096.
    pub context: Option<u32>,
    /// Most sequences at once.
    pub sequences: u32,
    /// Most tokens in a step.
    pub step_tokens: u32,
    /// The tokens of the KV pool that all sequences share, which is rounded up to whole pages. `None`
    /// stands for a whole context for each sequence.
    pub kv_tokens: Option<u32>,
    pub cache_k: CacheType,
    pub cache_v: CacheType,
    /// The sources of drafts for speculative decoding, beside the one that a drafter's file implies. `None`
    /// stands for the model's own MTP head and n-grams, where they move nothing off a GPU and fit the budgets.
    pub spec_types: Option<Vec<SpecType>>,
    /// Most drafts in a round. The default suits the drafter and the devices.
    pub max_drafts: Option<u32>,
    /// In place of the file's. With one, a model that would generate text embeds or ranks it instead.
    pub pooling: Option<Pooling>,
    /// The bounds on the tokens of an image, where its projector has a choice. The default is the projector's
    /// own, within half of the context.
    pub image_min_tokens: Option<u32>,
    pub image_max_tokens: Option<u32>,
    pub constraints: Constraints,
    /// Draws progress bars, if standard error is a terminal.
    pub show_progress: bool,
    /// Most rows of logits that a program yields at once. `None` stands for one for each sequence.
    #[doc(hidden)]
    pub max_outputs: Option<u32>,
    /// The targets' GPUs that were found on this machine.
    #[doc(hidden)]
    pub found_gpus: Vec<FoundGpu>,
    /// The names of those whose targets only keep the others' numbers.
    #[doc(hidden)]
    pub unusable_gpus: Vec<String>,
    #[doc(hidden)]
    pub _more: (),
}

/// What placement must respect. It decides the rest. As with [`Options`], start from the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    /// This many of the last layers run on GPUs, where the output counts as one. `None` stands for
    /// as many as fit.
    pub gpu_layers: Option<u32>,
    /// Each GPU's share of those layers.
    pub split: Vec<f64>,
    /// The first that matches a tensor decides its device.
    pub overrides: Vec<Override>,
    /// All KV caches, and so all attention, stay on the host.
    pub cache_on_host: bool,
    /// The routed experts of this many layers, from the first, stay on the host.
    pub host_expert_layers: u32,
    /// An image encoder stays on the host.
    pub projector_on_host: bool,
    /// The names of the GPUs that may be used, if not all.
    pub gpus: Option<Vec<String>>,
    /// Devices by name, each with the bytes a second to assume for its memory. `link` stands for the way
    /// from the host to each GPU.
    pub bandwidths: Vec<(String, f64)>,
    /// Whether large steps stream the host's weights through a GPU. `None` leaves it to the cost model.
    pub op_offload: Option<bool>,
    /// GPU memory for copies of the host's experts, over all GPUs. With `None`, a model that does not fit
    /// its GPUs' budgets gets what makes it fastest.
    pub expert_cache_bytes: Option<u64>,
    #[doc(hidden)]
    pub _more: (),
}

/// Parsed from `REGEX=DEVICE`. The expression may match anywhere in a tensor's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Override {
    pub pattern: String,
    pub device: String,
}

/// A device, parsed from `NAME` or `NAME=MEMORY`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TargetSpec {
    pub name: String,
    pub budget_bytes: Option<u64>,
}

/// Where a plan's weights live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// In the plan, repacked.
    Embed,
    /// In the GGUF, from which each device repacks them at load.
    External,
    /// Repacked, in files beside the plan, which later plans in that folder use too. The files are known by
    /// their layout alone, so the folder must be for the same models and the same build of the compiler.
    #[doc(hidden)]
    Shared,
}

/// How cached keys or values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    F16,
    Q8_0,
    Q4_0,
}

impl CacheType {
    pub(crate) fn format(self) -> CacheFormat {
        match self {
            Self::F16 => CacheFormat::F16,
            Self::Q8_0 => CacheFormat::Q8_0,
            Self::Q4_0 => CacheFormat::Q4_0,
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            targets: Vec::new(),
            cpu_codegen: CpuCodegen::Auto,
            no_fuse: Vec::new(),
            weights: Weights::Embed,
            context: None,
            sequences: 1,
            step_tokens: 512,
            kv_tokens: None,
            cache_k: CacheType::F16,
            cache_v: CacheType::F16,
            spec_types: None,
            max_drafts: None,
            pooling: None,
            image_min_tokens: None,
            image_max_tokens: None,
            constraints: Constraints::default(),
            show_progress: false,
            max_outputs: None,
            found_gpus: Vec::new(),
            unusable_gpus: Vec::new(),
            _more: (),
        }
    }
}

impl Options {
    pub(crate) fn capacity(&self, trained_context: u32) -> Result<Capacity> {
        let context = match self.context {
            None => trained_context.min(DEFAULT_CONTEXT),
            Some(0) => trained_context,
            Some(context) => context,
        };
        let outputs = self.max_outputs.unwrap_or(self.sequences);
        let ranges = [
            ("the context (-c)", context, MOST_CONTEXT),
            ("the number of sequences (-np)", self.sequences, MOST_SEQUENCES),
            ("the batch size (-ub)", self.step_tokens, MOST_STEP_TOKENS),
            ("the KV pool (--kv-tokens)", self.kv_tokens.unwrap_or(1), MOST_KV_TOKENS),
            ("the limit on outputs", outputs, MOST_STEP_TOKENS),
        ];
        for (what, value, most) in ranges {
            if !(1..=most).contains(&value) {
                return Err(Error::Refused(format!("{what} is {value}, but must be from 1 to {most}")));
            }
        }
        let limits = Limits { context, sequences: self.sequences, step_tokens: self.step_tokens };
        let kv_pages = self.kv_pages(limits)?;
        let step_tokens = self.step_tokens.min(context * self.sequences).min(kv_pages * PAGE_POSITIONS);
        Ok(Capacity { limits: Limits { step_tokens, ..limits }, kv_pages, outputs, ..Capacity::of(limits) })
    }

    pub(crate) fn for_import(&self, model_index: u32) -> ImportOptions {
        let (cache_k, cache_v) = (self.cache_k.format(), self.cache_v.format());
        let (context, pooling) =
            (self.context.unwrap_or(DEFAULT_CONTEXT), self.pooling.filter(|_| model_index == 0));
        ImportOptions { cache_k, cache_v, context, model_index, pooling, images: None }
    }

    /// For a plan that embeds. A step holds whole texts, so it is at least as long as the context.
    pub(crate) fn packed_capacity(&self, trained_context: u32) -> Result<Capacity> {
        let context = Self { kv_tokens: None, ..self.clone() }.capacity(trained_context)?.limits.context;
        if context > MOST_STEP_TOKENS {
            return Err(Error::Refused(format!(
                "the context (-c) is {context}, but a text to embed must fit one step of at most {MOST_STEP_TOKENS}"
            )));
        }
        let step_tokens = self.step_tokens.max(context);
        let sequences = (step_tokens / TOKENS_PER_TEXT).clamp(self.sequences, MOST_SEQUENCES);
        Ok(Capacity::of(Limits { context, sequences, step_tokens }))
    }

    fn kv_pages(&self, limits: Limits) -> Result<u32> {
        let Limits { context, sequences, .. } = limits;
        let all_contexts = Capacity::of(limits).kv_pages;
        // Each sequence has a page table for a whole context, whatever the pool.
        if all_contexts.checked_mul(PAGE_POSITIONS).is_none() {
            return Err(Error::Refused(format!(
                "{sequences} sequences of {context} tokens are more than page tables can hold; lower -c or -np"
            )));
        }
        match self.kv_tokens {
            Some(tokens) => Ok(tokens.div_ceil(PAGE_POSITIONS).min(all_contexts)),
            None if context * sequences <= MOST_KV_TOKENS => Ok(all_contexts),
            None => Err(Error::Refused(format!(
                "{sequences} sequences of {context} tokens are more than the {MOST_KV_TOKENS} that a KV cache \
                 can hold; give them a smaller pool with --kv-tokens"
            ))),
        }
    }
}

impl FromStr for TargetSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, memory)) = text.split_once('=') else {
            return Ok(Self { name: text.to_owned(), budget_bytes: None });
        };
        let bytes = parse_bytes(memory).ok_or_else(|| {
            Error::Refused(format!("`{memory}` is not an amount of memory, such as 32394MiB or 12GiB"))
        })?;
        Ok(Self { name: name.to_owned(), budget_bytes: Some(bytes) })
    }
}

impl FromStr for Override {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (pattern, device) = text
            .rsplit_once('=')
            .ok_or_else(|| Error::Refused("expected REGEX=DEVICE, such as exps=CPU".into()))?;
        Ok(Self { pattern: pattern.to_owned(), device: device.to_owned() })
    }
}

/// Reads an amount such as `12GiB`.
#[doc(hidden)]
pub fn parse_bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    let power = ["B", "KiB", "MiB", "GiB", "TiB"].iter().position(|name| name.eq_ignore_ascii_case(unit))?;
    let bytes = number.parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (1.0..u64::MAX as f64).contains(&bytes).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_need_a_binary_unit() {
        let budget = |text: &str| text.parse::<TargetSpec>().map(|spec| spec.budget_bytes).map_err(drop);
        assert_eq!(budget("cuda:sm_90"), Ok(None));
        assert_eq!(budget("cuda:sm_90=32394MiB"), Ok(Some(32394 << 20)));
        assert_eq!(budget("cpu=1.5GiB"), Ok(Some(3 << 29)));
        for bad in ["", "12", "GiB", "12GB", "-1GiB", "0MiB", "1.2.3GiB", "99999999999TiB", "1é"] {
            assert!(budget(&format!("cpu={bad}")).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_context_defaults_to_4096_at_most_and_zero_means_trained() {
        let context =
            |context, trained| Options { context, ..Options::default() }.capacity(trained).unwrap().limits;
        assert_eq!(context(None, 131072).context, 4096);
        assert_eq!(context(Some(0), 131072).context, 131072);
        assert_eq!(context(None, 100), Limits { context: 100, sequences: 1, step_tokens: 100 });
    }

    #[test]
    fn limits_out_of_range_are_refused_by_name() {
        let refusal = |options: Options| options.capacity(4096).unwrap_err().to_string();
        assert!(refusal(Options { sequences: 0, ..Options::default() }).contains("-np"));
        assert!(refusal(Options { step_tokens: u32::MAX, ..Options::default() }).contains("-ub"));
        assert!(refusal(Options { context: Some(u32::MAX), ..Options::default() }).contains("-c"));
        let huge = Options { context: Some(1 << 24), sequences: 1024, ..Options::default() };
        assert!(refusal(Options { kv_tokens: Some(64), ..huge.clone() }).contains("lower -c or -np"));
        assert!(refusal(Options { sequences: 128, ..huge }).contains("--kv-tokens"));
        for kv_tokens in [0, MOST_KV_TOKENS + 1].map(Some) {
            assert!(refusal(Options { kv_tokens, ..Options::default() }).contains("--kv-tokens"));
        }
    }

    #[test]
    fn the_pool_is_whole_pages_and_no_more_than_all_contexts() {
        let capacity = |kv_tokens| {
            Options { context: Some(1000), sequences: 3, kv_tokens, ..Options::default() }
                .capacity(4096)
                .unwrap()
        };
        let pages =
            [None, Some(1), Some(64), Some(65), Some(1 << 20)].map(|tokens| capacity(tokens).kv_pages);
        assert_eq!(pages, [48, 1, 1, 2, 48]);
        assert_eq!(capacity(Some(65)).limits, Limits { context: 1000, sequences: 3, step_tokens: 128 });

        let long = Options { context: Some(1 << 24), sequences: 128, ..Options::default() };
        assert_eq!(Options { kv_tokens: Some(1 << 24), ..long }.capacity(4096).unwrap().kv_tokens(), 1 << 24);
    }
}
