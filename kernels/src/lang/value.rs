//! Values and their arithmetic.

use std::ops;

use super::ir::{Binary, Compare, CpuOp, Element, Op, Scalar, Type, Unary, ValueId};
use super::trace::{emit, intern_table};

/// A number or a vector of numbers in the kernel being traced.
#[derive(Clone, Copy, Debug)]
pub struct Val {
    pub(super) id: ValueId,
    pub(super) ty: Type,
    /// The bits of every lane, where tracing already knows them.
    pub(super) known: Option<u32>,
}

/// A [`Val`], or a Rust number that becomes a constant.
pub trait Operand: Copy {
    fn val(self) -> Val;
}

impl Operand for Val {
    fn val(self) -> Val {
        self
    }
}

impl Operand for u32 {
    fn val(self) -> Val {
        int(self)
    }
}

impl Operand for f32 {
    fn val(self) -> Val {
        float(self)
    }
}

impl Operand for bool {
    fn val(self) -> Val {
        constant(self.into(), Type::BOOL)
    }
}

pub fn int(value: u32) -> Val {
    constant(value, Type::I32)
}

pub fn float(value: f32) -> Val {
    constant(value.to_bits(), Type::F32)
}

pub fn vector(lanes: &[Val]) -> Val {
    emit(Op::Vector, lanes, lanes[0].ty.with_lanes(lanes.len() as u32))
}

pub fn vector_from_fn(lanes: u32, lane: impl FnMut(u32) -> Val) -> Val {
    vector(&(0..lanes).map(lane).collect::<Vec<_>>())
}

/// Transposes a square of vectors, by swapping ever smaller blocks across its diagonal.
pub fn transposed(mut square: Vec<Val>) -> Vec<Val> {
    let lanes = square.len() as u32;
    for size in (0..lanes.ilog2()).rev().map(|level| 1 << level) {
        for upper in (0..lanes).filter(|row| row & size == 0) {
            let (a, b) = (square[upper as usize], square[(upper + size) as usize]);
            square[upper as usize] =
                a.shuffle_with(b, |lane| if lane & size == 0 { lane } else { lanes + lane - size });
            square[(upper + size) as usize] =
                a.shuffle_with(b, |lane| if lane & size == 0 { lane + size } else { lanes + lane });
        }
    }
    square
}

pub fn block_x() -> Val {
    emit(Op::BlockX, &[], Type::I32)
}

pub fn block_y() -> Val {
    emit(Op::BlockY, &[], Type::I32)
}

/// See [`CpuOp::FirstBlock`].
pub fn first_block() -> Val {
    emit(Op::Cpu(CpuOp::FirstBlock), &[], Type::BOOL)
}

fn constant(bits: u32, ty: Type) -> Val {
    Val { known: Some(bits), ..emit(Op::Constant(bits), &[], ty) }
}

/// Broadcasts scalars to the lanes of the widest value.
fn matched<const N: usize>(values: [Val; N]) -> [Val; N] {
    let lanes = values.iter().map(|value| value.ty.lanes).max().unwrap_or(1);
    assert!(values.iter().all(|value| value.ty.scalar == values[0].ty.scalar), "mixed types in {values:?}");
    values.map(|value| value.splat(lanes))
}

/// An operation whose operands and result have one type.
fn lanewise<const N: usize>(op: Op, operands: [Val; N]) -> Val {
    let operands = matched(operands);
    emit(op, &operands, operands[0].ty)
}

impl Val {
    pub fn lanes(self) -> u32 {
        self.ty.lanes
    }

    /// The element that holds one of its lanes whole.
    pub fn element(self) -> Element {
        if self.ty.scalar == Scalar::F32 { Element::F32 } else { Element::I32 }
    }

    /// Its bits, if tracing knows them.
    pub fn constant(self) -> Option<u32> {
        self.known
    }

    pub fn splat(self, lanes: u32) -> Val {
        if self.ty.lanes == lanes {
            return self;
        }
        assert_eq!(self.ty.lanes, 1, "only a scalar can be broadcast");
        match self.known {
            Some(bits) => constant(bits, self.ty.with_lanes(lanes)),
            None => emit(Op::Splat, &[self], self.ty.with_lanes(lanes)),
        }
    }

    pub fn lane(self, lane: u32) -> Val {
        if self.ty.lanes == 1 { self } else { emit(Op::Lane(lane), &[self], self.ty.with_lanes(1)) }
    }

    /// Lane `i` of the result is lane `pick(i)` of `self` followed by `other`.
    pub fn shuffle_with(self, other: Val, pick: impl Fn(u32) -> u32) -> Val {
        let pattern = (0..self.ty.lanes).map(|lane| pick(lane) as u8).collect();
        emit(Op::Shuffle(pattern), &[self, other], self.ty)
    }

    pub fn shuffle(self, pick: impl Fn(u32) -> u32) -> Val {
        self.shuffle_with(self, pick)
    }

    /// Combines all lanes into a scalar, in a fixed order.
    pub fn reduce(self, combine: impl Fn(Val, Val) -> Val) -> Val {
        let distances = (0..self.ty.lanes.ilog2()).rev().map(|level| 1 << level);
        distances.fold(self, |value, distance| combine(value, value.shuffle(|lane| lane ^ distance))).lane(0)
    }

    pub fn min(self, other: impl Operand) -> Val {
        self.binary(Binary::Min, other.val())
    }

    pub fn max(self, other: impl Operand) -> Val {
        self.binary(Binary::Max, other.val())
    }

    pub fn shift_right_signed(self, count: u32) -> Val {
        self.binary(Binary::ShiftRightSigned, int(count))
    }

    pub fn div_ceil(self, divisor: u32) -> Val {
        (self + (divisor - 1)) / divisor
    }

    /// The unsigned field of `count` bits that starts at bit `first`.
    pub fn bits(self, first: u32, count: u32) -> Val {
        if first + count == 32 { self >> first } else { (self >> first) & ((1 << count) - 1) }
    }

    /// Extends the sign of the low `bits` bits.
    pub fn signed(self, bits: u32) -> Val {
        (self << (32 - bits)).shift_right_signed(32 - bits)
    }

    pub fn mul_add(self, factor: impl Operand, addend: impl Operand) -> Val {
        lanewise(Op::MulAdd, [self, factor.val(), addend.val()])
    }

    pub fn abs(self) -> Val {
        self.unary(Unary::Abs, Scalar::F32, Scalar::F32)
    }

    pub fn sqrt(self) -> Val {
        self.unary(Unary::Sqrt, Scalar::F32, Scalar::F32)
    }

    pub fn to_float(self) -> Val {
        self.unary(Unary::ToFloat, Scalar::I32, Scalar::F32)
    }

    pub fn round(self) -> Val {
        self.unary(Unary::Round, Scalar::F32, Scalar::I32)
    }

    pub fn to_bits(self) -> Val {
        self.unary(Unary::Bitcast, Scalar::F32, Scalar::I32)
    }

    pub fn bits_to_float(self) -> Val {
        self.unary(Unary::Bitcast, Scalar::I32, Scalar::F32)
    }

    pub fn half_to_float(self) -> Val {
        self.unary(Unary::HalfToFloat, Scalar::I32, Scalar::F32)
    }

    pub fn equals(self, other: impl Operand) -> Val {
        self.compare(Compare::Equal, other.val())
    }

    pub fn differs(self, other: impl Operand) -> Val {
        self.compare(Compare::NotEqual, other.val())
    }

    pub fn lt(self, other: impl Operand) -> Val {
        self.compare(Compare::Less, other.val())
    }

    pub fn le(self, other: impl Operand) -> Val {
        self.compare(Compare::LessOrEqual, other.val())
    }

    pub fn gt(self, other: impl Operand) -> Val {
        other.val().lt(self)
    }

    pub fn ge(self, other: impl Operand) -> Val {
        other.val().le(self)
    }

    pub fn select(self, then: impl Operand, otherwise: impl Operand) -> Val {
        let [then, otherwise] = matched([then.val(), otherwise.val()]);
        let lanes = self.ty.lanes.max(then.ty.lanes);
        let [then, otherwise] = [then.splat(lanes), otherwise.splat(lanes)];
        match self.known {
            Some(0) => otherwise,
            Some(_) => then,
            None => emit(Op::Select, &[self, then, otherwise], then.ty),
        }
    }

    /// See [`Op::Lookup`].
    pub fn lookup(self, table: &[u32]) -> Val {
        assert!(table.len().is_power_of_two());
        emit(Op::Lookup(intern_table(table)), &[self], self.ty)
    }

    /// See [`Op::ByteLookup`].
    pub fn byte_lookup(self, table: [u8; 16]) -> Val {
        emit(Op::ByteLookup(table), &[self], self.ty)
    }

    /// See [`Op::Dot4`].
    pub fn dot4(self, unsigned: Val, signed: Val) -> Val {
        lanewise(Op::Dot4, [self, unsigned, signed])
    }

    /// See [`Op::SignedDot4`].
    pub fn signed_dot4(self, a: Val, b: Val) -> Val {
        lanewise(Op::SignedDot4, [self, a, b])
    }

    /// See [`CpuOp::DotPairs`].
    pub fn dot_pairs(self, unsigned: Val, signed: Val) -> Val {
        lanewise(Op::Cpu(CpuOp::DotPairs), [self, unsigned, signed])
    }

    /// See [`CpuOp::DotOctets`].
    pub fn dot_octets(self, a: Val, b: Val) -> Val {
        lanewise(Op::Cpu(CpuOp::DotOctets), [self, a, b])
    }

    /// See [`CpuOp::DotHalves`].
    pub fn dot_halves(self, other: Val) -> Val {
        lanewise(Op::Cpu(CpuOp::DotHalves), [self, other])
    }

    /// The sum of the two signed halves.
    pub fn add_halves(self) -> Val {
        self.dot_halves(int(0x1_0001))
    }

    /// See [`CpuOp::ApplySigns`].
    pub fn apply_signs(self, signs: Val) -> Val {
        lanewise(Op::Cpu(CpuOp::ApplySigns), [self, signs])
    }

    /// See [`CpuOp::ByteTable`].
    pub fn byte_table(self, table: &[u8]) -> Val {
        assert_eq!(table.len(), 128);
        let words: Vec<Val> =
            table.as_chunks().0.iter().map(|&bytes| int(u32::from_le_bytes(bytes))).collect();
        emit(Op::Cpu(CpuOp::ByteTable), &[self, vector(&words[..16]), vector(&words[16..])], self.ty)
    }

    /// See [`CpuOp::SelectBytes`].
    pub fn select_bytes(self, bit: u32, set: Val, clear: Val) -> Val {
        emit(Op::Cpu(CpuOp::SelectBytes { bit }), &[self, set, clear], self.ty)
    }

    /// See [`CpuOp::SpreadBits`].
    pub fn spread_bits(self, first: i32, step: u32) -> Val {
        emit(Op::Cpu(CpuOp::SpreadBits { first, step }), &[self], self.ty)
    }

    fn unary(self, op: Unary, from: Scalar, to: Scalar) -> Val {
        assert_eq!(self.ty.scalar, from, "the operand of {op:?}");
        emit(Op::Unary(op), &[self], Type { scalar: to, ..self.ty })
    }

    fn compare(self, op: Compare, other: Val) -> Val {
        let [a, b] = matched([self, other]);
        let ty = Type::BOOL.with_lanes(a.ty.lanes);
        if let (Scalar::I32, Some(a), Some(b)) = (a.ty.scalar, a.known, b.known) {
            return constant(op.holds(a.cast_signed(), b.cast_signed()).into(), ty);
        }
        emit(Op::Compare(op), &[a, b], ty)
    }

    fn binary(self, op: Binary, other: Val) -> Val {
        let is_shift = matches!(op, Binary::ShiftLeft | Binary::ShiftRight | Binary::ShiftRightSigned);
        let [a, b] = if is_shift { [self, other] } else { matched([self, other]) };
        simplified(op, a, b).unwrap_or_else(|| emit(Op::Binary(op), &[a, b], a.ty))
    }
}

/// Folds the integer identities that general generators produce for particular shapes.
fn simplified(op: Binary, a: Val, b: Val) -> Option<Val> {
    use Binary::*;
    if a.ty.scalar == Scalar::F32 {
        return None;
    }
    Some(match (op, a.known, b.known) {
        (Add, Some(x), Some(y)) => constant(x.wrapping_add(y), a.ty),
        (Mul, Some(x), Some(y)) => constant(x.wrapping_mul(y), a.ty),
        (Div, Some(x), Some(y)) => constant(x / y, a.ty),
        (Rem, Some(x), Some(y)) => constant(x % y, a.ty),
        (Add | Sub | Or | Xor | ShiftLeft | ShiftRight | ShiftRightSigned, _, Some(0)) => a,
        (Mul | Div, _, Some(1)) => a,
        (Add | Or | Xor, Some(0), _) => b,
        (Rem, _, Some(1)) | (Mul, _, Some(0)) => constant(0, a.ty),
        (And, _, Some(1)) if a.ty.scalar == Scalar::Bool => a,
        (And, Some(1), _) if a.ty.scalar == Scalar::Bool => b,
        _ => return None,
    })
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident,)*) => {$(
        impl<T: Operand> ops::$name<T> for Val {
            type Output = Val;

            fn $method(self, other: T) -> Val {
                self.binary(Binary::$op, other.val())
            }
        }
    )*};
}

operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
    Shl shl ShiftLeft,
    Shr shr ShiftRight,
}

impl ops::Neg for Val {
    type Output = Val;

    fn neg(self) -> Val {
        if self.ty.scalar == Scalar::F32 { self * -1.0 } else { int(0) - self }
    }
}
