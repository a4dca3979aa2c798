//! The kernel IR: typed single-assignment values, mutable variables and structured control flow.
//!
//! Every lane of every value is 32 bits wide. Narrower numbers exist in memory, and packed in the
//! lanes of [`Scalar::I32`]. Float operations round exactly as written: a back end neither fuses
//! nor reorders them. Loops run as written too, since generators do their own unrolling.

use crate::Fragments;

/// The code of one block of a launch. All of its arguments are global pointers.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub name: String,
    /// The source file that traced it, for errors.
    pub generator: &'static str,
    pub arguments: u32,
    /// Threads in a block; 1 on a CPU.
    pub threads: u32,
    /// Blocks that must fit on one GPU processor at once, which bounds the registers of a thread.
    pub resident_blocks: u32,
    pub local_bytes: u32,
    /// The type of each [`ValueId`].
    pub values: Vec<Type>,
    /// The type of each variable.
    pub variables: Vec<Type>,
    pub tables: Vec<Vec<u32>>,
    pub body: Vec<Statement>,
}

/// A value is in scope from its definition to the end of the enclosing list of statements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub u32);

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Statement {
    Do {
        op: Op,
        operands: Vec<ValueId>,
        results: Vec<ValueId>,
    },
    If {
        condition: ValueId,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    /// Runs `head`, then `body` and over again while `condition` holds. The body sees the head's
    /// values.
    While {
        head: Vec<Statement>,
        condition: ValueId,
        body: Vec<Statement>,
    },
}

/// A CPU kernel's vectors have its target's lanes. A GPU thread's have 2 or 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub scalar: Scalar,
    pub lanes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    I32,
    F32,
    /// Always a single lane.
    Pointer(Space),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Global,
    /// A GPU block's shared memory, or a CPU thread's private memory.
    Local,
}

/// A number in memory. Integers widen to [`Scalar::I32`] and are stored truncated; floats widen to
/// [`Scalar::F32`] and are stored rounded to nearest even.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    U8,
    I8,
    U16,
    I32,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    Plain,
    /// Constant during the step and read once. The load keeps its place among side effects.
    Streaming,
    /// Written by another block of this launch, and so read past any private cache.
    Coherent,
}

/// Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// On integers: unsigned, and scalar only.
    Div,
    /// Unsigned, and scalar only.
    Rem,
    /// Signed. With a NaN, either operand.
    Min,
    Max,
    /// On integers or booleans.
    And,
    Or,
    Xor,
    /// The count of a shift is a scalar below 32.
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
}

/// Signed on integers, and false with a NaN except for `NotEqual`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compare {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Abs,
    Sqrt,
    /// From a signed integer.
    ToFloat,
    /// To the nearest integer, ties to even. Out of range, any value.
    Round,
    /// Between [`Scalar::I32`] and [`Scalar::F32`].
    Bitcast,
    /// The half float in the low 16 bits, whatever the high ones hold.
    HalfToFloat,
}

/// Operations work lane by lane unless they say otherwise. Operands are in parentheses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// These bits in every lane; 0 or 1 for a boolean.
    Constant(u32),
    Argument(u32),
    BlockX,
    BlockY,
    /// The start of local memory: a multiple of 64 on a CPU, and of 1,024 on a GPU.
    LocalBase,
    /// A global pointer to one of [`Kernel::tables`], aligned to 64 bytes.
    Table(u32),
    Get(u32),
    /// `(value)`
    Set(u32),

    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// `(condition, then, otherwise)`: the condition is a scalar or has the others' lanes.
    Select,
    /// `(a, b, c)`: `a * b + c`, rounded once wherever the processor can.
    MulAdd,

    /// `(scalar)`
    Splat,
    /// `(scalar, ...)`
    Vector,
    /// `(vector)`
    Lane(u32),
    /// `(a, b)`: picks lanes from `a` followed by `b`. All three have one type.
    Shuffle(Vec<u8>),

    /// `(pointer, index)`: adds `index * stride` bytes, with a signed index and 64-bit arithmetic.
    Offset {
        stride: i64,
    },
    /// `(pointer)`: consecutive elements. On a GPU their address is a multiple of their total
    /// size; on a CPU it may be anything.
    Load {
        element: Element,
        offset: i32,
        access: Access,
    },
    /// `(pointer, value)`
    Store {
        element: Element,
        offset: i32,
    },
    /// `(pointer)`: a hint, valid for any address on a CPU. A `near` line goes to the first cache
    /// level, and others to the second.
    Prefetch {
        offset: i32,
        near: bool,
    },

    /// `(index)`: an entry of one of [`Kernel::tables`], whose length is a power of two.
    Lookup(u32),
    /// `(word)`: replaces each byte, which is below 16, by that entry.
    ByteLookup([u8; 16]),
    /// `(sum, unsigned, signed)`: adds the four products of bytes.
    Dot4,
    /// `(sum, signed, signed)`. Only for [`Dot::SignedQuads`](crate::Dot::SignedQuads).
    SignedDot4,

    Cpu(CpuOp),
    Gpu(GpuOp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CpuOp {
    /// True in the first block that a thread runs in a launch.
    FirstBlock,
    /// `(global pointer, value)`: gives the earlier integer. Acquires and releases.
    AtomicAdd,
    /// `(sums, unsigned, signed)`: adds two products of bytes to each 16-bit half, which wraps. The two
    /// products' own sum must fit. Only for [`Dot::Pairs`](crate::Dot::Pairs).
    DotPairs,
    /// `(a, b)`: the sum of the two products of signed 16-bit halves.
    DotHalves,
    /// `(bytes, signs)`: negates each byte whose sign is negative. Where that is zero, the byte may become zero.
    /// Only for [`Dot::Pairs`](crate::Dot::Pairs).
    ApplySigns,
    /// `(sums, a, b)`, of four lanes: `a` and `b` are two *octets* of signed bytes each, and lane `2i + j` adds the
    /// dot product of `a`'s octet `i` with `b`'s octet `j`. Only with [`Cpu::octets`](crate::Cpu::octets).
    DotOctets,
    /// `(word, low, high)`: replaces each byte by the byte of `low` followed by `high` that its low
    /// seven bits pick. This and the next two are only for vectors of 16 lanes, with
    /// [`Cpu::byte_tables`](crate::Cpu::byte_tables).
    ByteTable,
    /// `(selector, set, clear)`: each byte from `set` or `clear`, by this bit of the selector's byte.
    SelectBytes {
        bit: u32,
    },
    /// `(word)`: byte `i` is the eight bits from bit `first + i * step`. Bits outside the word are anything.
    SpreadBits {
        first: i32,
        step: u32,
    },
    Matrix(MatrixOp),
}

/// Only with [`Cpu::matrix_unit`](crate::Cpu::matrix_unit). A *tile* is 16 vectors of 16 integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixOp {
    /// Comes before the others. Each sum of a matmul will have `depth` terms, a multiple of 4 up to 64.
    Open { depth: u32 },
    /// `(rows, quads)`: sets a tile's vector `r` to the dot products of row `r` with each lane's quads.
    /// All bytes are signed, and the strides lead from one row, and one vector of quads, to the next.
    Matmul { tile: u32, strides: [u32; 2] },
    /// `(pointer)`: a tile's vectors, back to back.
    Store { tile: u32 },
    /// Lets the unit sleep.
    Close,
}

impl MatrixOp {
    pub const TILES: u32 = 4;
}

/// All operands and results are scalars. A *tile* is 8 by 8 half floats spread over 32 threads:
/// thread `4g + t` has the word with columns `2t` and `2t + 1` of row `g`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GpuOp {
    /// The thread's index in its block.
    Thread,
    /// Waits for the whole block, and orders its memory accesses.
    Barrier,
    /// As [`Self::Barrier`], but whole subgroups may reach it by different statements. Only with
    /// MMAs. `threads` are the block's.
    Rendezvous { threads: u32 },
    /// `(value)`: the value of the thread whose index differs by this mask. The whole subgroup
    /// takes part.
    ShuffleXor(u32),
    /// `(integer)`: gives it back. The whole subgroup takes part, with the same value, which can then
    /// stay in a register that its threads share. Only with tensor cores. Where they work on waves of
    /// 64 lanes, so does this.
    Uniform,
    /// `(global pointer, value)`: gives the earlier integer. Acquires and releases device-wide.
    AtomicAdd,
    /// `(x)`: two to that power, within a few units in the last place; zero for minus infinity.
    Exp2,
    /// `(x)`: one over it, within a few units in the last place.
    Reciprocal,

    /// `(a, b)`: byte `i` is byte number `selector >> 4i & 7` of `a` followed by `b`.
    PermuteBytes(u16),
    /// `(a, b, selector)`: the same with a computed selector, whose four low nibbles are below 8.
    PickBytes,
    /// `(low, high)`: two floats as a word of half floats, clamped to the finite range.
    PackHalves,
    /// `(a, b)`: `a - b` on words of two half floats.
    HalvesSub,
    /// `(a, b, c)`: `a * b + c` on words of two half floats.
    HalvesMulAdd,

    /// `(local pointer, global pointer)`: starts copying 16 aligned bytes.
    CopyStart,
    /// Closes a group of this thread's copies.
    CopyCommit,
    /// Waits until at most this many of this thread's groups are unfinished.
    CopyWait(u32),
    /// `(global pointer, bytes)`: a hint to bring a range, in multiples of 16, to the shared cache.
    PrefetchRange,

    /// `(local pointer)`: four tiles. Thread `8i + r` points at the 16 bytes of row `r` of tile `i`.
    LoadTiles { transposed: bool },
    /// `(a0..a3, b0, b1, c0..c3)`: gives `c + a * transpose(b)`, by 32 threads together.
    ///
    /// `a` is 16 by 16, as the tiles top left, bottom left, top right and bottom right. `b` is 8 by
    /// 16, as the left and right tiles. `c` is 16 by 8 floats: thread `4g + t` has columns `2t` and
    /// `2t + 1` of row `g`, then of row `g + 8`.
    Mma,
    /// `(a0..a3, local pointer, c...)`: starts `columns / 8` MMAs with one `a`, in four
    /// subgroups together, and gives the new `c`, which only these operations may touch until
    /// [`Self::WgmmaWait`] has passed them on.
    ///
    /// `b` is 16 half floats from each of `columns` rows of 128 bytes. The rows start at a multiple
    /// of 1,024, and the 16-byte piece `p` of row `r` lies in place `p ^ (r % 8)`. The pointer is
    /// the start of the rows plus 0, 32, 64 or 96, for the pieces that it would name unswizzled.
    ///
    /// If `transposed`, `b` has a row for each of its 16 terms instead. Each 64 columns are 16 such
    /// swizzled rows of 128 bytes, and the next 64 follow. The pointer is a multiple of 1,024.
    ///
    /// One local pointer may stand for `a0..a3`. It names all 64 rows of `a`, laid out as a `b` that
    /// is not transposed.
    ///
    /// A loop that leaves a group unfinished must start at least two in its body, each with its own
    /// `a`: the assembler otherwise reuses the registers of the one in flight.
    Wgmma { columns: u32, transposed: bool },
    /// Comes between writing registers and the wgmmas that read them.
    WgmmaFence,
    /// Closes a group of wgmmas.
    WgmmaCommit,
    /// `(c...)`: waits until at most this many groups are unfinished, and gives its operands back.
    WgmmaWait(u32),
    /// PTX's fence of the async proxy. It comes between a thread's writes to local memory and the barrier
    /// before wgmmas read them.
    ProxyFence,
    /// `(a..., b..., c...)`: gives `c + a * transpose(b)`, with all three 16 by 16, by a whole wave.
    /// Generators write wgmmas, and `lang/wmma/` turns them into these.
    Wmma(Fragments),

    /// Lets the next launch start. That one then runs as far as its [`Self::AwaitPrevious`].
    LaunchDependents,
    /// Waits until the previous launch has ended and its writes are visible.
    AwaitPrevious,
}

impl Type {
    pub const BOOL: Self = Self { scalar: Scalar::Bool, lanes: 1 };
    pub const I32: Self = Self { scalar: Scalar::I32, lanes: 1 };
    pub const F32: Self = Self { scalar: Scalar::F32, lanes: 1 };

    pub fn pointer(space: Space) -> Self {
        Self { scalar: Scalar::Pointer(space), lanes: 1 }
    }

    pub fn with_lanes(self, lanes: u32) -> Self {
        Self { lanes, ..self }
    }
}

impl Compare {
    pub fn holds<T: Ord>(self, a: T, b: T) -> bool {
        match self {
            Self::Equal => a == b,
            Self::NotEqual => a != b,
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
        }
    }
}

impl Element {
    pub fn bytes(self) -> u32 {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::F16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    pub fn scalar(self) -> Scalar {
        match self {
            Self::F16 | Self::F32 => Scalar::F32,
            _ => Scalar::I32,
        }
    }
}

impl Kernel {
    /// Whether any statement, at any depth, has an operation that passes the test.
    pub fn uses(&self, test: impl Fn(&Op) -> bool) -> bool {
        fn search(statements: &[Statement], test: &dyn Fn(&Op) -> bool) -> bool {
            statements.iter().any(|statement| match statement {
                Statement::Do { op, .. } => test(op),
                Statement::If { then: a, otherwise: b, .. } | Statement::While { head: a, body: b, .. } => {
                    search(a, test) || search(b, test)
                }
            })
        }
        search(&self.body, &test)
    }

    /// Whether it may be launched before the previous launch has ended.
    pub fn starts_early(&self) -> bool {
        self.uses(|op| *op == Op::Gpu(GpuOp::AwaitPrevious))
    }
}
