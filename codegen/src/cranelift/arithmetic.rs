//! Operations on numbers. Where one instruction does the job, this builds the exact tree from which
//! Cranelift selects it.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, I8, I8X16, I16X8, I32, I32X4, I64};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use sinter_kernels::lang::ir::{Binary, Compare, Unary};

use super::emitter::Emitter;

impl Emitter<'_> {
    pub fn unary(&mut self, op: Unary, x: Value, result: Type) -> Value {
        match op {
            Unary::Abs => self.ins().fabs(x),
            Unary::Sqrt => self.ins().sqrt(x),
            Unary::ToFloat => self.ins().fcvt_from_sint(result, x),
            Unary::Bitcast => self.cast(result, x),
            Unary::HalfToFloat => self.half_to_float(x),
            Unary::Round => self.on_vectors([x], |e, [x]| {
                let whole = e.ins().nearest(x);
                if e.abilities.x86 {
                    e.ins().x86_cvtt2dq(I32X4, whole)
                } else {
                    e.ins().fcvt_to_sint_sat(I32X4, whole)
                }
            }),
        }
    }

    /// Gives nothing for an operation that the type does not have.
    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Option<Value> {
        let ty = self.type_of(a);
        Some(match (op, ty.lane_type() == F32) {
            (Binary::Add, true) => self.ins().fadd(a, b),
            (Binary::Sub, true) => self.ins().fsub(a, b),
            (Binary::Mul, true) => self.ins().fmul(a, b),
            (Binary::Div, true) => self.ins().fdiv(a, b),
            (Binary::Min, true) if !self.abilities.x86 => self.ins().fmin(a, b),
            (Binary::Max, true) if !self.abilities.x86 => self.ins().fmax(a, b),
            (Binary::Min | Binary::Max, true) => {
                let (left, right) = if op == Binary::Min { (a, b) } else { (b, a) };
                let a_wins = self.ins().fcmp(FloatCC::LessThan, left, right);
                self.select(a_wins, a, b)
            }
            (_, true) => return None,
            (Binary::Add, _) => self.ins().iadd(a, b),
            (Binary::Sub, _) => self.ins().isub(a, b),
            (Binary::Mul, _) => self.ins().imul(a, b),
            (Binary::Div | Binary::Rem, _) if ty.is_vector() => return None,
            (Binary::Div | Binary::Rem, _) => {
                // A GPU does not trap on zero, so a kernel may divide by it and discard the result.
                let one = self.int(1);
                let b = self.ins().umax(b, one);
                if op == Binary::Div { self.ins().udiv(a, b) } else { self.ins().urem(a, b) }
            }
            (Binary::Min, _) => self.ins().smin(a, b),
            (Binary::Max, _) => self.ins().smax(a, b),
            (Binary::And, _) => self.ins().band(a, b),
            (Binary::Or, _) => self.ins().bor(a, b),
            (Binary::Xor, _) => self.ins().bxor(a, b),
            (Binary::ShiftLeft, _) => self.ins().ishl(a, b),
            (Binary::ShiftRight, _) => self.ins().ushr(a, b),
            (Binary::ShiftRightSigned, _) => self.ins().sshr(a, b),
        })
    }

    /// A cheaper form of [`Self::binary`] for a constant right operand, if there is one.
    pub fn binary_with_constant(&mut self, op: Binary, a: Value, b: u32) -> Option<Value> {
        let ty = self.type_of(a);
        match op {
            Binary::Mul if ty.lane_type() == I32 && b.is_power_of_two() => {
                Some(self.ins().ishl_imm_u(a, i64::from(b.ilog2())))
            }
            Binary::Div if ty == I32 && b != 0 => Some(self.divide(a, b)),
            Binary::Rem if ty == I32 && b.is_power_of_two() => {
                Some(self.ins().band_imm_u(a, i64::from(b - 1)))
            }
            Binary::Rem if ty == I32 && b != 0 => {
                let quotient = self.divide(a, b);
                let multiple = self.ins().imul_imm_u(quotient, i64::from(b));
                Some(self.ins().isub(a, multiple))
            }
            _ => None,
        }
    }

    /// Divides an unsigned 32-bit scalar by a constant other than zero.
    pub fn divide(&mut self, a: Value, divisor: u32) -> Value {
        if divisor.is_power_of_two() {
            return self.ins().ushr_imm_u(a, i64::from(divisor.ilog2()));
        }
        let wide = self.ins().uextend(I64, a);
        let reciprocal = self.ins().iconst(I64, (u64::MAX / u64::from(divisor) + 1) as i64);
        let quotient = self.ins().umulhi(wide, reciprocal);
        self.ins().ireduce(I32, quotient)
    }

    pub fn compare(&mut self, op: Compare, a: Value, b: Value) -> Value {
        let (on_floats, on_integers) = match op {
            Compare::Equal => (FloatCC::Equal, IntCC::Equal),
            Compare::NotEqual => (FloatCC::NotEqual, IntCC::NotEqual),
            Compare::Less => (FloatCC::LessThan, IntCC::SignedLessThan),
            Compare::LessOrEqual => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
        };
        if self.type_of(a).lane_type() == F32 {
            self.ins().fcmp(on_floats, a, b)
        } else {
            self.ins().icmp(on_integers, a, b)
        }
    }

    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        if !self.type_of(condition).is_vector() {
            return self.ins().select(condition, then, otherwise);
        }
        let mask = self.cast(self.type_of(then), condition);
        self.ins().bitselect(mask, then, otherwise)
    }

    pub fn mul_add(&mut self, a: Value, b: Value, c: Value) -> Value {
        if self.type_of(a).lane_type() != F32 {
            let product = self.ins().imul(a, b);
            self.ins().iadd(product, c)
        } else if self.abilities.fma {
            self.ins().fma(a, b, c)
        } else {
            let product = self.ins().fmul(a, b);
            self.ins().fadd(product, c)
        }
    }

    /// A scalar as it is held in a lane, where a boolean is all ones or all zeros.
    pub fn as_lane(&mut self, scalar: Value) -> Value {
        if self.type_of(scalar) == I8 { self.ins().bmask(I32, scalar) } else { scalar }
    }

    pub fn vector(&mut self, ty: Type, scalars: &[Value]) -> Value {
        let first = self.as_lane(scalars[0]);
        let first = self.ins().scalar_to_vector(ty, first);
        (1..).zip(&scalars[1..]).fold(first, |vector, (index, &scalar)| {
            let lane = self.as_lane(scalar);
            self.ins().insertlane(vector, lane, index as u8)
        })
    }

    pub fn lane(&mut self, vector: Value, index: u32, result: Type) -> Value {
        let lane = self.ins().extractlane(vector, index as u8);
        if result == I8 { self.ins().icmp_imm_u(IntCC::NotEqual, lane, 0) } else { lane }
    }

    /// The vectors have as many lanes in use as the pattern has entries.
    pub fn shuffle(&mut self, a: Value, b: Value, pattern: &[u8]) -> Value {
        let lanes = pattern.len() as u8;
        let bytes = self.shuffle_bytes(a, b, |byte| {
            let pick = pattern[usize::from(byte / 4 % lanes)];
            let from_b = pick >= lanes && a != b;
            16 * u8::from(from_b) + 4 * (pick % lanes) + byte % 4
        });
        self.cast(self.type_of(a), bytes)
    }

    pub fn byte_lookup(&mut self, words: Value, table: [u8; 16]) -> Value {
        self.on_vectors([words], |e, [words]| {
            let (table, indices) = (e.vector_constant(I8X16, table), e.cast(I8X16, words));
            let bytes = if e.abilities.x86 {
                e.ins().x86_pshufb(table, indices)
            } else {
                e.ins().swizzle(table, indices)
            };
            e.cast(I32X4, bytes)
        })
    }

    pub fn permute_bytes(&mut self, a: Value, b: Value, selector: u16) -> Value {
        let both = self.vector(I32X4, &[a, b]);
        let bytes = self.shuffle_bytes(both, both, |byte| (selector >> (byte % 4 * 4) & 7) as u8);
        let words = self.cast(I32X4, bytes);
        self.ins().extractlane(words, 0)
    }

    pub fn dot4(&mut self, sum: Value, unsigned: Value, signed: Value) -> Value {
        self.on_vectors([sum, unsigned, signed], |e, [sum, unsigned, signed]| {
            let products = if e.abilities.x86 && !e.abilities.vnni {
                // `pmaddubsw` would saturate on full bytes, so this takes two `pmaddwd`.
                let [even, odd] =
                    e.even_and_odd_bytes(unsigned, signed).map(|(a, b)| e.add_products_in_pairs(a, b));
                e.ins().iadd(even, odd)
            } else {
                e.add_products_in_fours(unsigned, signed)
            };
            e.ins().iadd(products, sum)
        })
    }

    /// On Arm this tree is `sdot`.
    pub fn signed_dot4(&mut self, sum: Value, a: Value, b: Value) -> Value {
        self.on_vectors([sum, a, b], |e, [sum, a, b]| {
            let [a, b] = [a, b].map(|bytes| e.cast(I8X16, bytes));
            let low = (e.ins().swiden_low(a), e.ins().swiden_low(b));
            let high = (e.ins().swiden_high(a), e.ins().swiden_high(b));
            let [low, high] = [low, high].map(|(a, b)| {
                let products = e.ins().imul(a, b);
                e.add_in_pairs(products)
            });
            let products = e.ins().iadd_pairwise(low, high);
            e.ins().iadd(products, sum)
        })
    }

    pub fn dot_pairs(&mut self, sums: Value, unsigned: Value, signed: Value) -> Value {
        self.on_vectors([sums, unsigned, signed], |e, [sums, unsigned, signed]| {
            let products = if e.abilities.x86 {
                let [unsigned, signed] = [unsigned, signed].map(|bytes| e.cast(I8X16, bytes));
                e.ins().x86_pmaddubsw(signed, unsigned)
            } else {
                let [even, odd] = e.even_and_odd_bytes(unsigned, signed).map(|(a, b)| e.ins().imul(a, b));
                e.ins().iadd(even, odd)
            };
            let sums = e.cast(I16X8, sums);
            let sums = e.ins().iadd(sums, products);
            e.cast(I32X4, sums)
        })
    }

    pub fn apply_signs(&mut self, bytes: Value, signs: Value) -> Value {
        self.on_vectors([bytes, signs], |e, words| {
            let [bytes, signs] = words.map(|word| e.cast(I8X16, word));
            let zero = e.ins().iconst(I8, 0);
            let zero = e.ins().splat(I8X16, zero);
            let negative = e.ins().icmp(IntCC::SignedLessThan, signs, zero);
            let flipped = e.ins().bxor(bytes, negative);
            let result = e.ins().isub(flipped, negative);
            e.cast(I32X4, result)
        })
    }

    pub fn dot_halves(&mut self, a: Value, b: Value) -> Value {
        self.on_vectors([a, b], |e, words| {
            let [a, b] = words.map(|word| e.cast(I16X8, word));
            e.add_products_in_pairs(a, b)
        })
    }

    /// With the addition that follows it, `vpdpbusd` or `usdot`. Each wants its own operand order.
    fn add_products_in_fours(&mut self, unsigned: Value, signed: Value) -> Value {
        let [unsigned, signed] = [unsigned, signed].map(|bytes| self.cast(I8X16, bytes));
        let low = (self.ins().uwiden_low(unsigned), self.ins().swiden_low(signed));
        let high = (self.ins().uwiden_high(unsigned), self.ins().swiden_high(signed));
        let [low, high] = [low, high].map(|(unsigned, signed)| {
            let (a, b) = if self.abilities.x86 { (signed, unsigned) } else { (unsigned, signed) };
            let products = self.ins().imul(a, b);
            self.add_in_pairs(products)
        });
        self.ins().iadd_pairwise(low, high)
    }

    /// `pmaddwd`.
    fn add_products_in_pairs(&mut self, a: Value, b: Value) -> Value {
        let low = (self.ins().swiden_low(a), self.ins().swiden_low(b));
        let high = (self.ins().swiden_high(a), self.ins().swiden_high(b));
        let [low, high] = [low, high].map(|(a, b)| self.ins().imul(a, b));
        self.ins().iadd_pairwise(low, high)
    }

    /// Adds neighbouring signed 16-bit lanes into 32 bits.
    fn add_in_pairs(&mut self, halves: Value) -> Value {
        let (low, high) = (self.ins().swiden_low(halves), self.ins().swiden_high(halves));
        self.ins().iadd_pairwise(low, high)
    }

    /// The even bytes of both operands and then the odd ones, widened in place to 16 bits.
    fn even_and_odd_bytes(&mut self, unsigned: Value, signed: Value) -> [(Value, Value); 2] {
        let [unsigned, signed] = [unsigned, signed].map(|bytes| self.cast(I16X8, bytes));
        let raised = (self.ins().ishl_imm_u(unsigned, 8), self.ins().ishl_imm_u(signed, 8));
        [raised, (unsigned, signed)]
            .map(|(unsigned, signed)| (self.ins().ushr_imm_u(unsigned, 8), self.ins().sshr_imm_u(signed, 8)))
    }
}
