use std::path::{Path, PathBuf};

use sinter_plan::{Capacity, Device, DeviceKind, Limits, PAGE_POSITIONS, PlanError, PlanFile, PublicKey};

use crate::{Error, MAX_THREADS, Numa, Result, SpecOptions, default_threads};

/// Choices made when a plan is loaded. Only `host_expert_share` changes the logits, by rounding.
///
/// Later releases add fields, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Threads that run host code, the caller included. The default is [`default_threads`].
    pub threads: Option<u32>,
    /// The GGUF, or any shard of it, for a plan with external weights. The default is the name
    /// recorded in the plan, in the plan's folder.
    pub gguf: Option<PathBuf>,
    /// Most tokens in a sequence, up to the plan's.
    pub context: Option<u32>,
    /// Most sequences at once, up to the plan's.
    pub sequences: Option<u32>,
    /// Tokens in the KV pool that all sequences share, up to the plan's. It is rounded up to whole pages.
    pub kv_tokens: Option<u32>,
    /// Read the host's weights into private memory instead of mapping the plan.
    pub copy_weights: bool,
    /// Keep the host's weights from being paged out.
    pub lock_weights: bool,
    /// Do not pin the host's weights for GPUs that stream them. Their drivers then stage each copy.
    pub unpinned_weights: bool,
    /// Have simulated GPUs also report races and reads of unwritten memory. Slower.
    pub strict_simulation: bool,
    /// How threads and the host's weights are arranged over memory nodes. It also pins the thread
    /// that loads the plan.
    pub numa: Option<Numa>,
    /// The local GPU, such as `CUDA1`, that runs each of the plan's GPUs in turn. Several may name the same.
    /// If it is empty, each runs on the local GPU of its own name.
    pub cards: Vec<String>,
    /// If there are any, one of them must have signed the plan. Embedded weights are then never
    /// mapped: they are read into private or device memory, and hashed on their way there.
    pub trust: Vec<PublicKey>,
    /// How text generation uses the plan's drafters.
    pub speculation: SpecOptions,
    /// The share, from 0 to 1, that the host computes of the experts which a GPU may stream and has not cached.
    /// By default it follows measured speeds, so that two runs may round differently.
    pub host_expert_share: Option<f64>,
    #[doc(hidden)]
    pub _more: (),
}

impl Options {
    /// Opens a plan, and refuses one that [`trust`](Self::trust) rules out before its vocabulary or
    /// chat template can be used. [`Engine::load`](crate::Engine::load) checks again.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<PlanFile, PlanError> {
        let plan = PlanFile::open(path)?;
        if !self.trust.is_empty() {
            plan.check_signature(&self.trust)?;
        }
        Ok(plan)
    }

    /// The limits that a plan with these limits has under these options.
    pub fn limits(&self, plan: Limits) -> Result<Limits> {
        Ok(Limits {
            context: at_most("this plan's context (-c)", self.context, plan.context)?,
            sequences: at_most("this plan's number of sequences (-np)", self.sequences, plan.sequences)?,
            ..plan
        })
    }

    /// The capacity that a plan has under these options.
    #[doc(hidden)]
    pub fn capacity(&self, plan: &PlanFile) -> Result<Capacity> {
        let compiled = plan.manifest().capacity();
        if plan.pooling().is_some() {
            // Its texts take no slots and no pages, so only the context can be lowered.
            let limits = Self { context: self.context, ..Self::default() }.limits(compiled.limits)?;
            return Ok(Capacity { limits, ..compiled });
        }
        let kv_tokens = at_most("this plan's KV pool (--kv-tokens)", self.kv_tokens, compiled.kv_tokens())?;
        let lowered = Capacity { kv_pages: kv_tokens.div_ceil(PAGE_POSITIONS), ..compiled };
        Ok(lowered.within(self.limits(compiled.limits)?))
    }

    /// `processors` is the number that the threads are pinned to, if they are.
    pub(crate) fn thread_count(&self, processors: Option<u32>) -> Result<u32> {
        let default = || Some(default_threads().min(processors.unwrap_or(MAX_THREADS)));
        at_most("the number of threads", self.threads.or_else(default), MAX_THREADS)
    }

    /// The kind of the plan's device at `index`, with the ordinal that [`cards`](Self::cards) gives it.
    pub(crate) fn device_kind(&self, devices: &[Device], index: usize) -> Result<DeviceKind> {
        let (Device { name, kind, .. }, gpus) = (&devices[index], &devices[1..]);
        let mut kind = kind.clone();
        if self.cards.is_empty() {
            return Ok(kind);
        }
        if self.cards.len() != gpus.len() {
            let names: Vec<&str> = gpus.iter().map(|gpu| &*gpu.name).collect();
            return Err(Error::Unsupported(format!(
                "--device must name one GPU for each of {}",
                names.join(", ")
            )));
        }
        if let DeviceKind::Cuda { ordinal, .. }
        | DeviceKind::Rocm { ordinal, .. }
        | DeviceKind::Musa { ordinal, .. } = &mut kind
        {
            let (local, vendor) =
                (&self.cards[index - 1], name.trim_end_matches(|c: char| c.is_ascii_digit()));
            *ordinal =
                local.strip_prefix(vendor).and_then(|number| number.parse().ok()).ok_or_else(|| {
                    Error::Unsupported(format!(
                        "--device gives `{local}` for {name}, which needs a GPU such as {vendor}0"
                    ))
                })?;
        }
        Ok(kind)
    }
}

fn at_most(what: &'static str, asked: Option<u32>, most: u32) -> Result<u32> {
    match asked.unwrap_or(most) {
        asked if (1..=most).contains(&asked) => Ok(asked),
        asked => Err(Error::Option { what, asked: asked.into(), most: most.into() }),
    }
}
