//! What generators may know about a target: its capabilities, never its name.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu(Cpu),
    Gpu(Gpu),
}

impl Target {
    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    /// The threads of a block: so many on a GPU, and one on a CPU.
    pub(crate) fn block_threads(&self, on_gpu: u32) -> u32 {
        if self.is_gpu() { on_gpu } else { 1 }
    }

    /// See [`Gpu::has_mma`].
    pub(crate) fn has_mma(&self) -> bool {
        matches!(self, Self::Gpu(gpu) if gpu.has_mma())
    }

    /// See [`Gpu::early_launch`].
    pub(crate) fn has_early_launch(&self) -> bool {
        matches!(self, Self::Gpu(gpu) if gpu.early_launch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    /// 32-bit lanes in a vector register: 4, 8 or 16.
    pub lanes: u32,
    /// Vector registers.
    pub registers: u32,
    pub dot: Dot,
    /// It can look up bytes in tables of 128 that it holds in registers.
    pub byte_tables: bool,
    /// It has [`MatrixOp`](crate::lang::ir::MatrixOp).
    pub matrix_unit: bool,
    /// It has [`CpuOp::DotOctets`](crate::lang::ir::CpuOp::DotOctets).
    pub octets: bool,
    pub memory: Memory,
}

/// What suits a processor's caches and prefetchers. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Memory {
    /// The streams that a core reads fastest side by side.
    pub streams: u32,
    /// The units of weights by which it prefetches each of several streams further than the least.
    pub spare_units: u32,
    /// The decoded weights that a core can read as fast as it multiplies them.
    pub staging_bytes: u32,
}

/// The processor's best dot product of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dot {
    /// Four products into 32 bits.
    Quads,
    /// As `Quads`, with both operands signed.
    SignedQuads,
    /// Two products into 16 bits.
    Pairs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gpu {
    /// Threads that exchange values among themselves. The hardware may run several in lockstep.
    pub subgroup: u32,
    /// The most local memory that a block can have.
    pub local_bytes: u32,
    /// Processors on a typical GPU, each of which runs whole blocks.
    pub processors: u32,
    pub dot: Dot,
    /// Without shuffles, values pass through local memory, and the whole block must take part.
    pub shuffles: bool,
    /// It has [`GpuOp::AtomicAdd`](crate::lang::ir::GpuOp::AtomicAdd) and coherent loads.
    pub atomics: bool,
    /// It has [`GpuOp::Exp2`](crate::lang::ir::GpuOp::Exp2).
    pub exponentials: bool,
    /// It multiplies matrices of half floats, and has the operations on words of those.
    pub tensor_cores: bool,
    /// It has [`GpuOp::Wgmma`](crate::lang::ir::GpuOp::Wgmma).
    pub wgmma: bool,
    /// Its tensor cores have [`GpuOp::Wmma`](crate::lang::ir::GpuOp::Wmma) alone, of which its wgmmas are made.
    pub wmma: Option<Fragments>,
    /// A launch can start before the previous one has ended.
    pub early_launch: bool,
}

impl Gpu {
    /// Whether it has [`GpuOp::Mma`](crate::lang::ir::GpuOp::Mma) and the loads of its tiles.
    pub fn has_mma(self) -> bool {
        self.tensor_cores && self.wmma.is_none()
    }
}

/// How the lanes of a wave hold the matrices of a [`GpuOp::Wmma`](crate::lang::ir::GpuOp::Wmma).
///
/// Every 16 lanes are a *part*. Lane `i` of part `p` has terms of row `i` of both factors, and sums of column `i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fragments {
    /// Two parts, each with all 16 terms. Sum `r` is of row `2r + p`. This is the WMMA of RDNA 3.
    Repeated,
    /// Two parts, each with 8 terms. Sum `r` is of row `8p + r`. This is the WMMA of RDNA 4.
    Halves,
    /// Four parts, each with 4 terms. Sum `r` is of row `4p + r`. This is the MFMA of CDNA.
    Quarters,
}

impl Fragments {
    pub fn lanes(self) -> u32 {
        if self == Self::Quarters { 64 } else { 32 }
    }

    /// A lane's words of each factor.
    pub fn words(self) -> u32 {
        match self {
            Self::Repeated => 8,
            Self::Halves => 4,
            Self::Quarters => 2,
        }
    }

    /// A lane's sums.
    pub fn sums(self) -> u32 {
        16 * 16 / self.lanes()
    }
}
