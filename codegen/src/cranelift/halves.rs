//! Exact conversions of half floats, which Cranelift has no instructions for. Neither computes with
//! a subnormal float unless it is given one, since that is very slow on some processors.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32X4, I32X4};
use cranelift_codegen::ir::{InstBuilder, Value};

use super::emitter::Emitter;

const SIGN: u32 = 1 << 31;
const SMALLEST_NORMAL_HALF: f32 = 1.0 / 16384.0;

impl Emitter<'_> {
    /// Converts the low 16 bits of each lane.
    pub fn half_to_float(&mut self, halves: Value) -> Value {
        self.on_vectors([halves], |e, [halves]| {
            // Exponent 31 lands on 255, which keeps infinities and NaNs; the product removes the excess.
            let shifted = e.ins().ishl_imm_u(halves, 13);
            let mask = e.repeated(I32X4, 0x0fff_e000);
            let magnitude = e.ins().band(shifted, mask);
            let excess = e.repeated(I32X4, 224 << 23);
            let too_large = e.ins().bor(magnitude, excess);
            let too_large = e.cast(F32X4, too_large);
            let scale = e.repeated(F32X4, 15 << 23);
            let normal = e.ins().fmul(too_large, scale);

            // This is the value of a subnormal, and no less than `normal` otherwise.
            let doubled = e.ins().fadd(normal, normal);
            let hidden_bit = e.repeated(F32X4, SMALLEST_NORMAL_HALF.to_bits());
            let subnormal = e.ins().fsub(doubled, hidden_bit);
            let [normal, subnormal] = [normal, subnormal].map(|value| e.cast(I32X4, value));
            let magnitude = e.ins().smin(normal, subnormal);

            let high = e.ins().ishl_imm_u(halves, 16);
            let sign = e.repeated(I32X4, SIGN);
            let sign = e.ins().band(high, sign);
            let bits = e.ins().bor(magnitude, sign);
            e.cast(F32X4, bits)
        })
    }

    /// Rounds to nearest even, into the low 16 bits of each lane.
    pub fn float_to_half(&mut self, floats: Value) -> Value {
        self.on_vectors([floats], |e, [floats]| {
            let bits = e.cast(I32X4, floats);
            let mask = e.repeated(I32X4, !SIGN);
            let magnitude = e.ins().band(bits, mask);
            let overflow = e.repeated(I32X4, 65536f32.to_bits());
            let bounded = e.ins().smin(magnitude, overflow);

            // Adding 2^13 times the half's power of two makes the processor round, and leaves the
            // half's significand, hidden bit and carry included, in the low bits of the sum.
            let smallest = e.repeated(I32X4, SMALLEST_NORMAL_HALF.to_bits());
            let power = e.ins().smax(bounded, smallest);
            let infinity = e.repeated(I32X4, f32::INFINITY.to_bits());
            let power = e.ins().band(power, infinity);
            let thirteen = e.repeated(I32X4, 13 << 23);
            let rounder = e.ins().iadd(power, thirteen);
            let [a, b] = [bounded, rounder].map(|value| e.cast(F32X4, value));
            let sum = e.ins().fadd(a, b);
            let sum = e.cast(I32X4, sum);
            let significand = e.ins().isub(sum, rounder);
            let exponent = e.ins().isub(power, smallest);
            let exponent = e.ins().ushr_imm_u(exponent, 13);
            let half = e.ins().iadd(exponent, significand);

            // A NaN has become infinity by now, and needs only a bit in its significand.
            let is_nan = e.ins().icmp(IntCC::SignedGreaterThan, magnitude, infinity);
            let quiet = e.ins().ushr_imm_u(is_nan, 22);
            let half = e.ins().bor(half, quiet);
            let sign = e.ins().bxor(bits, magnitude);
            let sign = e.ins().ushr_imm_u(sign, 16);
            e.ins().bor(half, sign)
        })
    }
}
