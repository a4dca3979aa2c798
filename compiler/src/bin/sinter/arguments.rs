//! The arguments of the commands.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sinter_compiler::{CacheType, Constraints, CpuCodegen, Options, Override, Pooling, TargetSpec, Weights};

use crate::changes::{Adapters, Keys};
use crate::input::{Input, hub_name};

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    pub input: Input,
    /// The plan to write
    #[arg(short, long, value_name = "PLAN", required_unless_present = "dry_run")]
    pub output: Option<PathBuf>,
    /// Plan and report, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// Also write each device's code to this folder
    #[arg(long, value_name = "DIR", conflicts_with = "dry_run")]
    pub emit_code: Option<PathBuf>,
    #[command(flatten)]
    pub choices: Choices,
}

#[derive(Args)]
pub struct Verify {
    pub plan: PathBuf,
    /// The model that the plan was compiled from
    pub model: PathBuf,
    /// (-dev) A local GPU for each of the plan's GPUs
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    pub device: Vec<String>,
    /// Refuse the plan unless an Ed25519 public key in this PEM file signed it; repeatable
    #[arg(long, value_name = "KEY")]
    pub trust: Vec<PathBuf>,
    #[command(flatten)]
    pub adapters: Adapters,
}

#[derive(Args)]
#[command(after_help = "To make a key, and the public key for --trust:\n  \
    openssl genpkey -algorithm ed25519 -out team.key\n  \
    openssl pkey -in team.key -pubout -out team.pub")]
pub struct Sign {
    /// The plan, which keeps its earlier signatures
    pub plan: PathBuf,
    /// An Ed25519 private key, in a PEM file
    #[arg(short, long, value_name = "KEY")]
    pub key: PathBuf,
}

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    pub input: Input,
    /// The text, whose bytes are taken unchanged
    #[arg(short, long, value_name = "FILE")]
    pub file: PathBuf,
    /// Add no BOS or EOS token, even if the model asks for it
    #[arg(long)]
    pub no_bos: bool,
    /// Treat the spelling of a control token as text
    #[arg(long)]
    pub no_parse_special: bool,
}

#[derive(Args)]
#[command(next_help_heading = "What to compile for")]
pub struct Choices {
    /// A device: cpu, cpu:x86-64-v3, cpu:NAME, cuda:sm_90, rocm:gfx906, musa:mp_22 or sim:sm_90, with an
    /// optional budget such as =12GiB. Plain cuda, rocm and musa are this machine's GPUs. A list, as in
    /// cpu:x86-64-v2,x86-64-v4 or cuda:sm_86,sm_89, makes one plan for all [default: this machine's CPU]
    #[arg(long = "target", value_name = "T[=MEMORY]")]
    targets: Vec<TargetSpec>,
    /// Who lowers CPU kernels
    #[arg(long, value_enum, default_value = "auto")]
    cpu_codegen: CodegenName,
    /// Turn a fusion rule off; repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(sinter_compiler::OPTIONAL_RULES))]
    no_fuse: Vec<String>,
    /// Whether the plan holds the weights, or repacks them from the GGUF at each load
    #[arg(long, value_enum, default_value = "embed")]
    weights: WeightsName,
    /// Most tokens per sequence; 0 for the trained context [default: that, or 4096 if smaller]
    #[arg(short = 'c', long = "ctx-size", value_name = "N")]
    context: Option<u32>,
    /// (-np) Most sequences at once
    #[arg(long = "parallel", value_name = "N", default_value_t = Options::default().sequences)]
    sequences: u32,
    /// (-ub) Most tokens per step
    #[arg(long = "ubatch-size", value_name = "N", default_value_t = Options::default().step_tokens)]
    step_tokens: u32,
    /// The tokens of the KV pool that all sequences share [default: -c times -np]
    #[arg(long, value_name = "N")]
    kv_tokens: Option<u32>,
    /// (-ctk) The type of cached keys
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f16")]
    cache_type_k: CacheName,
    /// (-ctv) The type of cached values
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f16")]
    cache_type_v: CacheName,
    /// (-md) A draft model or a drafter's file, in any form that MODEL takes
    #[arg(long, value_name = "MODEL", alias = "spec-draft-model")]
    model_draft: Option<PathBuf>,
    /// (-hfd) The same as -md hf:OWNER/REPO[:QUANT]
    #[arg(long, value_name = "OWNER/REPO[:QUANT]", alias = "spec-draft-hf", value_parser = hub_name)]
    #[arg(conflicts_with = "model_draft")]
    hf_repo_draft: Option<PathBuf>,
    /// Embed texts by mean, cls or last, or rank them by the model's classifier [default: the file's]
    #[arg(long, value_name = "TYPE")]
    pooling: Option<Pooling>,
    /// The same as --pooling rank
    #[arg(long, alias = "rerank", conflicts_with = "pooling", hide = true)]
    reranking: bool,
    /// Refuse a model that would generate text
    #[arg(long, alias = "embedding", hide = true)]
    pub embeddings: bool,
    #[command(flatten)]
    drafts: sinter_flags::Drafts,
    #[command(flatten)]
    unneeded: sinter_flags::Unneeded,
    #[command(flatten)]
    pub images: Images,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    pub adapters: Adapters,
    #[command(flatten)]
    pub keys: Keys,
}

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct Images {
    /// (-mm) An image encoder, as a file or hf:OWNER/REPO[:QUANT] [default: that of MODEL's repository]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Leave the image encoder out
    #[arg(long)]
    pub no_mmproj: bool,
    /// Keep the image encoder on the host
    #[arg(long)]
    no_mmproj_offload: bool,
    /// A smaller image is enlarged to this many tokens, where the model takes any size
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    image_min_tokens: Option<u32>,
    /// A larger image is shrunk to this many tokens [default: the model's, within half of -c]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    image_max_tokens: Option<u32>,
}

#[derive(Args)]
#[command(next_help_heading = "Placement")]
struct Placement {
    /// (-ngl) Layers on GPUs, counted from the output: a number, all or auto
    #[arg(long, alias = "n-gpu-layers", value_name = "N", default_value = "auto")]
    #[arg(allow_negative_numbers = true, value_parser = parse_gpu_layers)]
    gpu_layers: GpuLayers,
    /// (-ts) Each GPU's share of the layers, such as 3,1
    #[arg(long, value_name = "A,B,..", value_parser = parse_split)]
    tensor_split: Option<Shares>,
    /// (-ot) Put the tensors whose names match on a device; repeat it, or separate by commas
    #[arg(long, value_name = "REGEX=DEVICE", value_parser = parse_overrides)]
    override_tensor: Vec<Overrides>,
    /// (-nkvo) Keep the KV cache, and so attention, on the host
    #[arg(long)]
    no_kv_offload: bool,
    /// (-cmoe) Keep all routed experts on the host
    #[arg(long)]
    cpu_moe: bool,
    /// (-ncmoe) Keep the routed experts of the first N layers on the host
    #[arg(long, value_name = "N", default_value_t = 0)]
    n_cpu_moe: u32,
    /// GPU memory for copies of the host's experts; 0 for none [default: the best, if the model does not fit]
    #[arg(long, value_name = "N")]
    moe_cache_mib: Option<u32>,
    /// Large steps stream the host's weights through a GPU [default: where that is faster]
    #[arg(long, overrides_with = "no_op_offload")]
    op_offload: bool,
    /// Large steps leave the host's weights to the host
    #[arg(long)]
    no_op_offload: bool,
    /// (-dev) Use only these of the targets' GPUs, or none
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    device: Option<Vec<String>>,
    /// The memory bandwidth to assume for a device, such as CPU=200, or for the way to each GPU, as link=25
    #[arg(long, value_name = "DEVICE=GB/s", value_parser = parse_bandwidth)]
    bandwidth: Vec<(String, f64)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CodegenName {
    Auto,
    Cranelift,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightsName {
    Embed,
    External,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheName {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

/// An alias, so that clap does not take the option for an absent flag.
type GpuLayers = Option<u32>;

/// Aliases, so that clap does not take one value for many.
type Shares = Vec<f64>;
type Overrides = Vec<Override>;

impl Choices {
    pub fn drafter(&self) -> Option<&PathBuf> {
        self.model_draft.as_ref().or(self.hf_repo_draft.as_ref())
    }

    /// Whether no flag asks for anything that a finished plan has already fixed.
    pub fn are_default(&self) -> bool {
        self.options() == Options::default()
            && self.drafter().is_none()
            && self.images.mmproj.is_none()
            && self.adapters == Adapters::default()
            && self.keys == Keys::default()
    }

    pub fn options(&self) -> Options {
        Options {
            targets: self.targets.clone(),
            cpu_codegen: match self.cpu_codegen {
                CodegenName::Auto => CpuCodegen::Auto,
                CodegenName::Cranelift => CpuCodegen::Cranelift,
            },
            no_fuse: self.no_fuse.clone(),
            weights: match self.weights {
                WeightsName::Embed => Weights::Embed,
                WeightsName::External => Weights::External,
            },
            context: self.context,
            sequences: self.sequences,
            step_tokens: self.step_tokens,
            kv_tokens: self.kv_tokens,
            cache_k: self.cache_type_k.into(),
            cache_v: self.cache_type_v.into(),
            spec_types: self.drafts.types(),
            max_drafts: self.drafts.spec_draft_n_max,
            pooling: self.pooling.or(self.reranking.then_some(Pooling::Rank)),
            image_min_tokens: self.images.image_min_tokens,
            image_max_tokens: self.images.image_max_tokens,
            constraints: Constraints {
                projector_on_host: self.images.no_mmproj_offload,
                ..self.placement.constraints()
            },
            ..Options::default()
        }
    }
}

impl Placement {
    fn constraints(&self) -> Constraints {
        let named = |names: &Vec<String>| names.iter().filter(|name| *name != "none").cloned().collect();
        Constraints {
            gpu_layers: self.gpu_layers,
            split: self.tensor_split.clone().unwrap_or_default(),
            overrides: self.override_tensor.concat(),
            cache_on_host: self.no_kv_offload,
            host_expert_layers: if self.cpu_moe { u32::MAX } else { self.n_cpu_moe },
            gpus: self.device.as_ref().map(named),
            bandwidths: self.bandwidth.clone(),
            op_offload: (self.op_offload || self.no_op_offload).then_some(self.op_offload),
            expert_cache_bytes: self.moe_cache_mib.map(|mebibytes| u64::from(mebibytes) << 20),
            ..Constraints::default()
        }
    }
}

impl From<CacheName> for CacheType {
    fn from(name: CacheName) -> Self {
        match name {
            CacheName::F16 => Self::F16,
            CacheName::Q8_0 => Self::Q8_0,
            CacheName::Q4_0 => Self::Q4_0,
        }
    }
}

fn parse_gpu_layers(text: &str) -> Result<GpuLayers, &'static str> {
    match text {
        "auto" | "-1" => Ok(None),
        "all" => Ok(Some(u32::MAX)),
        _ => text.parse().map(Some).map_err(|_| "expected a number, all or auto"),
    }
}

fn parse_split(text: &str) -> Result<Shares, &'static str> {
    text.split([',', '/']).map(|share| share.parse().map_err(|_| "expected numbers, such as 3,1")).collect()
}

/// A comma before the `=` belongs to the expression, as in `{1,2}`.
fn parse_overrides(text: &str) -> sinter_compiler::Result<Overrides> {
    let (mut overrides, mut rest) = (Vec::new(), text);
    while let Some(end) = rest.find('=').and_then(|equals| Some(equals + rest[equals..].find(',')?)) {
        overrides.push(rest[..end].parse()?);
        rest = &rest[end + 1..];
    }
    overrides.push(rest.parse()?);
    Ok(overrides)
}

fn parse_bandwidth(text: &str) -> Result<(String, f64), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, rate)| Some((name, rate.parse::<f64>().ok()?)));
    parsed
        .map(|(name, rate)| (name.to_owned(), rate * 1e9))
        .ok_or("expected a device and a number, such as CPU=200")
}
