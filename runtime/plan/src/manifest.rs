//! The manifest: every decision of the compiler that the runtime acts on.
//!
//! Released plans must load for ever, so no field is ever renamed, removed or given a new meaning.
//! A new one has a default that means what its absence meant, and is written only where it differs.
//! A reader refuses a field that it does not know, except in the parts that only describe.

use serde::{Deserialize, Serialize};

use crate::offload::Offload;
use crate::{
    Capacity, Command, Embedding, EntryPoint, Limits, PAGE_POSITIONS, Program, Speculation, StepLayout,
    Vision,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The name and version of the compiler.
    pub producer: String,
    pub model: Model,
    pub limits: Limits,
    /// See [`Capacity`].
    pub kv_pages: u32,
    pub max_outputs: u32,
    pub step: StepLayout,
    /// The host comes first.
    pub devices: Vec<Device>,
    /// The first is [`LOGITS`](crate::LOGITS), or with `embedding` it is [`EMBED`](crate::EMBED).
    pub entry_points: Vec<EntryPoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Embedding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vision: Option<Vision>,
    /// Present when the weights stay in the GGUF.
    pub external: Option<ExternalWeights>,
    /// The vocabulary and chat template.
    pub text: Option<Blob>,
    /// The graphs and the compile report, which the runtime does not read.
    pub inspection: Option<Blob>,
}

impl Manifest {
    pub fn capacity(&self) -> Capacity {
        let drafts = self.speculation.map_or(0, |speculation| speculation.max_drafts);
        Capacity {
            limits: self.limits,
            kv_pages: self.kv_pages,
            outputs: self.max_outputs,
            drafts,
            has_axes: self.step.axes.is_some(),
        }
    }

    /// The size of [`Region::Step`](crate::Region::Step), which an image encoder lays out in its own way.
    pub fn step_words(&self) -> u32 {
        self.vision.iter().map(|vision| vision.step.words).fold(self.step.words, u32::max)
    }

    /// The weights that lie in other files.
    pub fn shared_weights(&self) -> impl Iterator<Item = &Blob> {
        self.devices.iter().flat_map(|device| &device.weights).filter(|blob| blob.file.is_some())
    }

    /// Those of every entry point.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.entry_points.iter().flat_map(|entry_point| &entry_point.programs)
    }

    /// Those of every program.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.programs().flat_map(Program::commands)
    }
}

/// A range of the plan file, with the BLAKE3 hash of its bytes in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blob {
    pub offset: u64,
    pub bytes: u64,
    pub hash: String,
    /// Present for weights that plans share: the range is then of this file, in the plan's folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// It only describes, but for `vocabulary`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub architecture: String,
    pub vocabulary: u32,
    pub trained_context: u32,
    /// Bytes of weights that a single-token step reads.
    pub bytes_read_per_token: u64,
    /// Multiplications and additions with weights for each token of a prefill step.
    pub operations_per_token: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    /// `CPU`, `CUDA0` and so on.
    pub name: String,
    /// As `--target` spells it.
    pub target: String,
    pub kind: DeviceKind,
    /// Host code for a CPU or a simulated GPU; otherwise a module for the driver.
    pub code: Option<Blob>,
    pub kernels: Vec<Kernel>,
    pub weights_bytes: u64,
    /// The contents of [`Region::Weights`](crate::Region::Weights), unless the weights are external.
    pub weights: Option<Blob>,
    pub scratch_bytes: u64,
    pub counters_bytes: u64,
    pub caches: Vec<Cache>,
    #[serde(default)]
    pub self_test: Option<SelfTest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offload: Option<Offload>,
}

/// One block of a kernel that must turn `input`, at its first argument, into `expected` at its
/// second. On a CPU it uses no local memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SelfTest {
    pub kernel: u32,
    pub input: Vec<u32>,
    pub expected: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum DeviceKind {
    Cpu(HostCode),
    /// `capability` is 90 for sm_90. With `exact`, the code runs on that capability alone.
    Cuda {
        ordinal: u32,
        capability: u32,
        exact: bool,
    },
    /// `architecture` is a target id, such as `gfx906` or `gfx906:sramecc+:xnack-`.
    Rocm {
        ordinal: u32,
        architecture: String,
    },
    /// `capability` is 22 for mp_22. The code is the SDK's ELF file, or LLVM IR for the SDK to finish.
    Musa {
        ordinal: u32,
        capability: u32,
    },
    Simulated {
        host: HostCode,
        subgroup: u32,
    },
}

/// What host code needs from the processor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostCode {
    /// As `std::env::consts::ARCH` spells it.
    pub architecture: String,
    /// As `is_x86_feature_detected!` spells them.
    pub features: Vec<String>,
    /// The maker of the processors that it is tuned for, if any. Others run it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuned_for: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kernel {
    /// Unique in its device, and the symbol in a driver's module.
    pub name: String,
    /// The offset of its entry point in host code.
    pub entry: u64,
    /// Threads in a block; 1 on a CPU.
    pub threads: u32,
    /// Shared memory of a GPU block, or private memory of a CPU thread.
    pub local_bytes: u32,
    /// It may start before the previous launch has ended, and waits for that itself.
    pub starts_early: bool,
    /// Only profiles read it.
    #[serde(default)]
    pub work: crate::Work,
}

/// Memory that outlives a step: a KV cache, recurrent state, or the buffer of a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    pub name: String,
    pub page_bytes: u64,
    #[serde(default)]
    pub retention: Retention,
    /// Only drafts depend on it, so any contents give the same answer, and no checkpoint keeps it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_drafts: bool,
}

/// Which positions of a sequence a cache keeps, and so whose its pages are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Retention {
    /// Every position, in the pages that a span lists. All such caches use the same page numbers.
    #[default]
    All,
    /// The latest positions, of which a token reads `window`. Each *state slot* has a ring of `pages`,
    /// in which a position overwrites the one a whole ring before it.
    Ring { window: u32, pages: u32 },
    /// One page for each state slot, which sums up all positions so far. Position zero starts it afresh.
    Summary,
    /// One page in all, which belongs to no sequence. It carries a port from one call to the next.
    Buffer,
}

impl Cache {
    /// Its size at this capacity, which may be lower than the plan's.
    pub fn bytes(&self, capacity: Capacity) -> u64 {
        self.page_bytes.saturating_mul(self.retention.pages(capacity))
    }

    /// The size of a copy of what one sequence needs of its state slot.
    pub fn checkpoint_bytes(&self) -> u64 {
        let pages = match self.retention {
            _ if self.only_drafts => 0,
            Retention::All | Retention::Buffer => 0,
            Retention::Ring { window, pages } => pages.min(window.div_ceil(PAGE_POSITIONS) + 1),
            Retention::Summary => 1,
        };
        self.page_bytes.saturating_mul(pages.into())
    }
}

impl Retention {
    /// For rows of which a token reads the last `window`, or all. A ring has room for a window and
    /// a step, and is used where that is less than the context.
    pub fn of_rows(window: Option<u32>, limits: Limits) -> Self {
        let ring = window.map(|window| {
            let positions = window.saturating_sub(1).saturating_add(limits.step_tokens);
            Self::Ring { window, pages: positions.div_ceil(PAGE_POSITIONS) }
        });
        let context_pages = limits.context.div_ceil(PAGE_POSITIONS);
        let saves = |ring: &Self| matches!(*ring, Self::Ring { pages, .. } if pages < context_pages);
        ring.filter(saves).unwrap_or(Self::All)
    }

    /// The pages of all sequences together.
    pub fn pages(self, capacity: Capacity) -> u64 {
        let sequences = u64::from(capacity.limits.sequences);
        match self {
            Self::All => capacity.kv_pages.into(),
            Self::Ring { pages, .. } => u64::from(pages) * sequences,
            Self::Summary => sequences,
            Self::Buffer => 1,
        }
    }
}

/// How to fill each device's [`Region::Weights`](crate::Region::Weights) from a GGUF.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExternalWeights {
    /// The GGUF's shards, in order.
    pub files: Vec<ExternalFile>,
    pub steps: Vec<LoadStep>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExternalFile {
    /// The file's name at compile time, without its folder.
    pub name: String,
    pub header_bytes: u64,
    /// The BLAKE3 hash of the first `header_bytes`, in hexadecimal.
    pub header_hash: String,
}

/// Runs `blocks` by 1 blocks of a kernel with two arguments: a range of a file, and the place of
/// its repacked form in the weights. On a GPU the range is first copied to a multiple of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoadStep {
    pub device: u32,
    pub kernel: u32,
    pub blocks: u32,
    pub file: u32,
    pub source_offset: u64,
    pub source_bytes: u64,
    pub weights_offset: u64,
}
