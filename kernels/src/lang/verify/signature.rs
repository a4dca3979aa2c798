//! The types that each operation takes and gives.

use std::fmt::{self, Display, Formatter};

use super::{Verdict, require};
use crate::lang::ir::{Binary, CpuOp, GpuOp, Kernel, MatrixOp, Op, Scalar, Space, Type, Unary};

const INT: Type = Type::I32;
const FLOAT: Type = Type::F32;
const GLOBAL: Type = Type { scalar: Scalar::Pointer(Space::Global), lanes: 1 };
const LOCAL: Type = Type { scalar: Scalar::Pointer(Space::Local), lanes: 1 };

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    pub takes: Vec<Type>,
    pub gives: Vec<Type>,
}

fn signature(takes: &[Type], gives: &[Type]) -> Signature {
    Signature { takes: takes.to_vec(), gives: gives.to_vec() }
}

pub(super) fn check(op: &Op, found: &Signature, kernel: &Kernel) -> Verdict {
    let expected = expected(op, found, kernel)?;
    require(*found == expected, || format!("its types are {found}, and must be {expected}"))?;
    let is_pointer_vector = |ty: &Type| matches!(ty.scalar, Scalar::Pointer(_)) && ty.lanes > 1;
    require(!found.gives.iter().any(is_pointer_vector), || "a pointer has a single lane".into())
}

/// An operation that works on several types takes its own from those that were `found`.
fn expected(op: &Op, found: &Signature, kernel: &Kernel) -> Result<Signature, String> {
    use Scalar::{Bool, F32, I32};
    let (first, result) = (found.operand(0), found.gives.first().copied().unwrap_or(INT));
    let ints = INT.with_lanes(first.lanes);
    let pointer = if first == LOCAL { LOCAL } else { GLOBAL };
    let variable = |index: u32| entry(&kernel.variables, index, "variable").copied();
    Ok(match *op {
        Op::Constant(bits) => {
            require(result.scalar != Bool || bits <= 1, || "a boolean is 0 or 1".into())?;
            signature(&[], &[one_of(result, &[I32, F32, Bool])])
        }
        Op::Argument(index) => {
            require(index < kernel.arguments, || format!("the kernel has no argument {index}"))?;
            signature(&[], &[GLOBAL])
        }
        Op::BlockX | Op::BlockY => signature(&[], &[INT]),
        Op::LocalBase => signature(&[], &[LOCAL]),
        Op::Table(index) => entry(&kernel.tables, index, "table").map(|_| signature(&[], &[GLOBAL]))?,
        Op::Get(index) => signature(&[], &[variable(index)?]),
        Op::Set(index) => signature(&[variable(index)?], &[]),

        Op::Unary(op) => unary(op, first),
        Op::Binary(op) => binary(op, first),
        Op::Compare(_) => signature(&[one_of(first, &[I32, F32]); 2], &[Type::BOOL.with_lanes(first.lanes)]),
        Op::Select => {
            let condition = Type::BOOL.with_lanes(if first.lanes == 1 { 1 } else { result.lanes });
            signature(&[condition, result, result], &[result])
        }
        Op::MulAdd => uniform(one_of(first, &[F32, I32]), 3),

        Op::Splat => signature(&[result.with_lanes(1)], &[result]),
        Op::Vector => signature(&vec![result.with_lanes(1); result.lanes as usize], &[result]),
        Op::Lane(lane) => {
            require(lane < first.lanes, || format!("{first} has no lane {lane}"))?;
            signature(&[first], &[first.with_lanes(1)])
        }
        Op::Shuffle(ref picks) => {
            let are_lanes = picks.iter().all(|&pick| u32::from(pick) < 2 * first.lanes);
            require(picks.len() == first.lanes as usize && are_lanes, || {
                format!("its picks do not suit {first}")
            })?;
            uniform(first, 2)
        }

        Op::Offset { .. } => signature(&[pointer, INT], &[pointer]),
        Op::Load { element, .. } => signature(&[pointer], &[Type { scalar: element.scalar(), ..result }]),
        Op::Store { element, .. } => {
            signature(&[pointer, Type { scalar: element.scalar(), ..found.operand(1) }], &[])
        }
        Op::Prefetch { .. } => signature(&[pointer], &[]),

        Op::Lookup(index) => {
            let words = entry(&kernel.tables, index, "table")?.len();
            require(words.is_power_of_two(), || format!("its table has {words} words, not a power of two"))?;
            uniform(ints, 1)
        }
        Op::ByteLookup(_) => uniform(ints, 1),
        Op::Dot4 | Op::SignedDot4 => uniform(ints, 3),

        Op::Cpu(op) => on_cpu(op, ints, pointer, found)?,
        Op::Gpu(op) => on_gpu(op, found)?,
    })
}

fn unary(op: Unary, operand: Type) -> Signature {
    use Scalar::{F32, I32};
    let (from, to) = match op {
        Unary::Abs | Unary::Sqrt => (F32, F32),
        Unary::Bitcast if operand.scalar == F32 => (F32, I32),
        Unary::ToFloat | Unary::HalfToFloat | Unary::Bitcast => (I32, F32),
        Unary::Round => (F32, I32),
    };
    signature(&[Type { scalar: from, ..operand }], &[Type { scalar: to, ..operand }])
}

fn binary(op: Binary, first: Type) -> Signature {
    use Binary::*;
    use Scalar::{Bool, F32, I32};
    match op {
        Add | Sub | Mul | Min | Max => uniform(one_of(first, &[I32, F32]), 2),
        Div if first.scalar == F32 => uniform(first, 2),
        Div | Rem => uniform(INT, 2),
        And | Or | Xor => uniform(one_of(first, &[I32, Bool]), 2),
        ShiftLeft | ShiftRight | ShiftRightSigned => {
            let ints = INT.with_lanes(first.lanes);
            signature(&[ints, INT], &[ints])
        }
    }
}

fn on_cpu(op: CpuOp, ints: Type, pointer: Type, found: &Signature) -> Result<Signature, String> {
    let sixteen = INT.with_lanes(16);
    if let CpuOp::Matrix(MatrixOp::Matmul { tile, .. } | MatrixOp::Store { tile }) = op {
        require(tile < MatrixOp::TILES, || format!("there is no tile {tile}"))?;
    }
    Ok(match op {
        CpuOp::FirstBlock => signature(&[], &[Type::BOOL]),
        CpuOp::AtomicAdd => signature(&[GLOBAL, INT], &[INT]),
        CpuOp::DotPairs => uniform(ints, 3),
        CpuOp::DotOctets => uniform(INT.with_lanes(4), 3),
        CpuOp::DotHalves | CpuOp::ApplySigns => uniform(ints, 2),
        CpuOp::ByteTable | CpuOp::SelectBytes { .. } => uniform(sixteen, 3),
        CpuOp::SpreadBits { .. } => uniform(sixteen, 1),
        CpuOp::Matrix(MatrixOp::Open { .. } | MatrixOp::Close) => signature(&[], &[]),
        CpuOp::Matrix(MatrixOp::Store { .. }) => signature(&[pointer], &[]),
        CpuOp::Matrix(MatrixOp::Matmul { .. }) => {
            signature(&[pointer, if found.operand(1) == LOCAL { LOCAL } else { GLOBAL }], &[])
        }
    })
}

fn on_gpu(op: GpuOp, found: &Signature) -> Result<Signature, String> {
    use GpuOp::*;
    Ok(match op {
        Barrier | Rendezvous { .. } | LaunchDependents | AwaitPrevious => signature(&[], &[]),
        Thread => signature(&[], &[INT]),
        ShuffleXor(_) => uniform(found.operand(0).with_lanes(1), 1),
        Uniform => uniform(INT, 1),
        AtomicAdd => signature(&[GLOBAL, INT], &[INT]),
        Exp2 | Reciprocal => uniform(FLOAT, 1),

        PermuteBytes(_) | HalvesSub => uniform(INT, 2),
        PackHalves => signature(&[FLOAT; 2], &[INT]),
        PickBytes | HalvesMulAdd => uniform(INT, 3),

        CopyStart => signature(&[LOCAL, GLOBAL], &[]),
        CopyCommit | CopyWait(_) => signature(&[], &[]),
        PrefetchRange => signature(&[GLOBAL, INT], &[]),

        LoadTiles { .. } => signature(&[LOCAL], &[INT; 4]),
        Mma => with_sums(&[INT; 6], 4),
        Wgmma { columns, .. } => {
            let fits = (8..=256).contains(&columns) && columns.is_multiple_of(8);
            require(fits, || format!("a wgmma has up to 256 columns in multiples of 8, not {columns}"))?;
            let left: &[Type] = if found.operand(0) == LOCAL { &[LOCAL] } else { &[INT; 4] };
            with_sums(&[left, &[LOCAL]].concat(), columns as usize / 2)
        }
        Wmma(fragments) => with_sums(&vec![INT; 2 * fragments.words() as usize], fragments.sums() as usize),
        WgmmaWait(_) => with_sums(&[], found.takes.len()),
        WgmmaFence | WgmmaCommit | ProxyFence => signature(&[], &[]),
    })
}

/// Takes some operands of one type, and gives that type.
fn uniform(ty: Type, operands: usize) -> Signature {
    signature(&vec![ty; operands], &[ty])
}

/// Takes the factors and then some sums, and gives new sums.
fn with_sums(factors: &[Type], sums: usize) -> Signature {
    let sums = vec![FLOAT; sums];
    signature(&[factors, &sums].concat(), &sums)
}

/// The type if its scalar is allowed, and otherwise the first that is.
fn one_of(ty: Type, allowed: &[Scalar]) -> Type {
    if allowed.contains(&ty.scalar) { ty } else { Type { scalar: allowed[0], ..ty } }
}

fn entry<'a, T>(list: &'a [T], index: u32, what: &str) -> Result<&'a T, String> {
    list.get(index as usize).ok_or_else(|| format!("the kernel has no {what} {index}"))
}

impl Signature {
    /// A missing operand has any type, since the lengths will differ.
    pub fn operand(&self, index: usize) -> Type {
        self.takes.get(index).copied().unwrap_or(INT)
    }
}

impl Display for Signature {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let list = |types: &[Type]| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "({}) -> ({})", list(&self.takes), list(&self.gives))
    }
}
