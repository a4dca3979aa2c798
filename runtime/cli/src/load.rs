//! The flags that every command shares, and loading a plan by them.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use sinter_runtime::{
    Engine, Error, InputError, Limits, Numa, Options, PlanFile, Pooling, PublicKey, SpecOptions,
};

use crate::progress::Progress;

/// A plan, and who must have signed it.
#[derive(clap::Args)]
pub struct Source {
    /// The plan, from `sinter compile`
    #[arg(required_unless_present = "model", conflicts_with = "model")]
    plan: Option<PathBuf>,
    /// The plan, in llama.cpp's spelling
    #[arg(short, long, value_name = "PLAN")]
    model: Option<PathBuf>,
    /// Refuse the plan unless an Ed25519 public key in this PEM file signed it; repeatable
    #[arg(long, value_name = "KEY")]
    trust: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct PlanArguments {
    #[command(flatten)]
    source: Source,
    /// Threads for host code [default: what affinity and the CPU quota allow]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    threads: Option<i32>,
    /// The model that a plan with external weights was compiled from [default: its name, beside the plan]
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    /// Most tokens in a sequence, up to the plan's
    #[arg(short, long, value_name = "N", alias = "context")]
    ctx_size: Option<u32>,
    /// Sequences at once, up to the plan's; also -np [default: 1, and the plan's for serve and embed]
    #[arg(long, value_name = "N")]
    parallel: Option<u32>,
    /// Tokens in the KV pool that all sequences share, up to the plan's
    #[arg(long, value_name = "N")]
    kv_tokens: Option<u32>,
    /// Keep the host's weights from being paged out
    #[arg(long)]
    mlock: bool,
    /// Read the host's weights into private memory instead of mapping them
    #[arg(long)]
    no_mmap: bool,
    /// Do not pin the host's weights for GPUs that stream them
    #[arg(long)]
    no_host: bool,
    /// First read the whole plan and compare its hashes, as `check` does
    #[arg(long, alias = "check-tensors")]
    check_weights: bool,
    /// Have simulated GPUs also report races and reads of unwritten memory
    #[arg(long)]
    strict: bool,
    /// Pin threads and place the host's weights on a host with several memory nodes
    #[arg(long, value_enum, value_name = "STRATEGY")]
    numa: Option<NumaName>,
    /// The process's priority: -1 low, 0 normal, 1 medium, 2 high, 3 highest
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..=3))]
    prio: i32,
    /// A local GPU for each of the plan's, such as CUDA1 or CUDA0,CUDA0; also -dev
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    device: Vec<String>,
    /// The host's share, from 0 to 1, of the experts that a GPU may stream and has not cached. Fixing it makes
    /// runs repeatable [default: by the measured speeds]
    #[arg(long, value_name = "X")]
    moe_cache_cpu_share: Option<f64>,
    #[command(flatten)]
    drafts: sinter_flags::Drafts,
    /// For tests: draft in every round that a drafter can, even at a loss
    #[arg(long)]
    spec_always: bool,
    /// For timing only: accept drafts at random, L tokens a round on average. The text is then noise
    #[arg(long, value_name = "L")]
    spec_synth_len: Option<f64>,
    #[command(flatten)]
    unneeded: sinter_flags::Unneeded,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum NumaName {
    /// Use all nodes evenly
    Distribute,
    /// Use only the node that the process starts on
    Isolate,
    /// Use the processors and the memory policy that numactl gave
    Numactl,
}

/// A plan whose weights have not moved yet, so that bad input can be refused quickly.
pub struct Opened {
    pub plan: PlanFile,
    pub limits: Limits,
    pub kv_tokens: u32,
    pub options: Options,
}

impl Source {
    pub fn path(&self) -> &Path {
        self.plan.iter().chain(&self.model).next().expect("clap requires one")
    }

    pub fn trusted_keys(&self) -> Result<Vec<PublicKey>> {
        read_keys(&self.trust)
    }
}

/// The keys in all the files of `--trust`.
pub fn read_keys(files: &[PathBuf]) -> Result<Vec<PublicKey>> {
    Ok(files.iter().map(PublicKey::read).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Compares every hash of a plan.
pub fn read_whole(plan: &PlanFile) -> Result<()> {
    let bar = Progress::new("checking", "{bytes}/{total_bytes}");
    Ok(plan.check_with_progress(&|done, total| bar.show(done, total))?)
}

/// A limit of the plan is no limit of the model.
fn advise_compiling(error: Error) -> anyhow::Error {
    match error {
        Error::Option { asked, most, .. } if asked > most => {
            anyhow!("{error}; for more, recompile with `sinter compile`")
        }
        error => error.into(),
    }
}

impl PlanArguments {
    /// For a command that needs logits.
    pub fn open(&self) -> Result<Opened> {
        let opened = self.open_with(self.path(), self.parallel.or(Some(1)))?;
        match opened.plan.pooling() {
            Some(Pooling::Rank) => {
                bail!("{}; `serve` gives it /v1/rerank", InputError::NoLogits(Pooling::Rank))
            }
            Some(pooling) => bail!("{}; use `sinter-run embed` or `serve`", InputError::NoLogits(pooling)),
            None => Ok(opened),
        }
    }

    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// As [`open`](Self::open), but for any plan, and `-np` defaults to the plan's.
    pub fn open_for_every_sequence(&self, path: &Path) -> Result<Opened> {
        self.open_with(path, self.parallel)
    }

    fn open_with(&self, path: &Path, sequences: Option<u32>) -> Result<Opened> {
        let niceness = [5, 0, -5, -10, -20][(self.prio + 1) as usize];
        if niceness != 0
            && let Err(error) = sinter_runtime::set_niceness(niceness)
        {
            crate::note(format!("warning: cannot take priority {}: {error}", self.prio));
        }
        // As in llama.cpp, these values ask for the default.
        let options = Options {
            threads: self.threads.filter(|&threads| threads > 0).map(i32::cast_unsigned),
            context: self.ctx_size.filter(|&context| context > 0),
            sequences,
            kv_tokens: self.kv_tokens,
            gguf: self.gguf.clone(),
            copy_weights: self.no_mmap,
            lock_weights: self.mlock,
            unpinned_weights: self.no_host,
            strict_simulation: self.strict,
            numa: self.numa.map(|name| match name {
                NumaName::Distribute => Numa::Distribute,
                NumaName::Isolate => Numa::Isolate,
                NumaName::Numactl => Numa::Numactl,
            }),
            host_expert_share: self.moe_cache_cpu_share,
            cards: self.device.clone(),
            trust: self.source.trusted_keys()?,
            speculation: SpecOptions {
                types: self.drafts.types(),
                max_drafts: self.drafts.spec_draft_n_max,
                always: self.spec_always,
                synthetic_length: self.spec_synth_len,
                ..SpecOptions::default()
            },
            ..Options::default()
        };
        let plan = options.open(path)?;
        let plan = options.for_local_gpus(&plan)?.unwrap_or(plan);
        if self.gguf.is_some() && !plan.has_external_weights() {
            crate::note("warning: --gguf is not used, since this plan holds its weights");
        }
        if plan.manifest().devices.len() == 1 && self.device.iter().any(|gpu| gpu != "none") {
            crate::note("warning: --device is not used, since this plan was compiled for no GPU");
        }
        if !options.trust.is_empty() && plan.has_external_weights() {
            crate::note(
                "warning: the weights are external, so the signature covers only the header of their GGUF",
            );
        }
        options.speculation.resolve(plan.manifest())?;
        if self.spec_synth_len.is_some() {
            crate::note(
                "WARNING: --spec-synth-len accepts drafts at random. THE TEXT IS NOISE; use it only for timing",
            );
        }
        if self.check_weights {
            read_whole(&plan)?;
        }
        let capacity = options.capacity(&plan).map_err(advise_compiling)?;
        Ok(Opened { limits: capacity.limits, kv_tokens: capacity.kv_tokens(), plan, options })
    }
}

impl Opened {
    /// The context, or the KV pool where that is smaller.
    pub fn longest_sequence(&self) -> u32 {
        self.limits.context.min(self.kv_tokens)
    }

    pub fn load(&self) -> Result<Engine> {
        let bar = Progress::new("loading weights", "{bytes}/{total_bytes}");
        let engine =
            Engine::load_with_progress(&self.plan, &self.options, &|done, total| bar.show(done, total))?;
        drop(bar);
        engine.warnings().iter().for_each(|warning| crate::note(format!("warning: {warning}")));
        Ok(engine)
    }
}
