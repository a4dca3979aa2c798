//! Primitives made of plain instructions, for targets that have nothing better.

use inkwell::IntPredicate::{NE, SGE, SGT, SLT};
use inkwell::values::InstructionOpcode::{
    AShr, Add, And, FAdd, FMul, LShr, Mul, Or, SIToFP, Shl, Sub, Trunc, ZExt,
};

use super::builder::{Builder, Lane, Value};
use super::primitives::{Load, Table};

const FLOAT_INFINITY: u32 = 0x7f80_0000;
const HALF_INFINITY: u32 = 0x7c00;
/// A float's significand has this many more bits than a half's.
const EXTRA_BITS: u32 = 13;
/// The difference between the two exponent biases, in a float's exponent field.
const REBIAS: u32 = (127 - 15) << 23;

pub fn load<'c>(b: &Builder<'c>, load: Load<'c>) -> Value<'c> {
    b.load(load.ty, b.plus(load.base, load.offset), load.alignment)
}

pub fn lookup<'c>(b: &Builder<'c>, table: Table<'_, 'c>, index: Value<'c>) -> Value<'c> {
    let index = b.immediate(And, index, table.words.len() as u32 - 1);
    b.per_lane([index], |[index]| b.load(b.ty(Lane::Word, 1), b.offset(table.address, index, 4), 4))
}

/// From 16-bit integers. No step makes a subnormal float, on which processors are slow.
pub fn half_to_float<'c>(b: &Builder<'c>, halves: Value<'c>) -> Value<'c> {
    let halves = b.cast(ZExt, halves, Lane::Word);
    let constant = |bits| b.word_like(halves, bits);
    let magnitude = b.immediate(And, halves, 0x7fff);
    let shifted = b.immediate(Shl, magnitude, EXTRA_BITS);

    let normal = b.immediate(Add, shifted, REBIAS);
    let special = b.immediate(Or, shifted, FLOAT_INFINITY);
    let least_half = b.view(constant(2f32.powi(-24).to_bits()), Lane::Float);
    let subnormal = b.view(b.binary(FMul, b.cast(SIToFP, magnitude, Lane::Float), least_half), Lane::Word);

    let bits = b.select(b.compare_integers(SGE, magnitude, constant(HALF_INFINITY)), special, normal);
    let bits = b.select(b.compare_integers(SLT, magnitude, constant(0x400)), subnormal, bits);
    let sign = b.immediate(Shl, b.immediate(And, halves, 0x8000), 16);
    b.view(b.binary(Or, bits, sign), Lane::Float)
}

/// To 16-bit integers, rounded to nearest even.
pub fn float_to_half<'c>(b: &Builder<'c>, floats: Value<'c>) -> Value<'c> {
    let bits = b.view(floats, Lane::Word);
    let constant = |bits| b.word_like(floats, bits);
    let magnitude = b.immediate(And, bits, 0x7fff_ffff);

    // Just under half a unit, plus one if the kept part is odd, carries exactly when it should.
    let odd = b.immediate(And, b.immediate(LShr, magnitude, EXTRA_BITS), 1);
    let rounded = b.binary(Add, b.immediate(Add, magnitude, 0xfff_u32.wrapping_sub(REBIAS)), odd);
    let normal = b.immediate(LShr, rounded, EXTRA_BITS);
    let normal = b.lanewise_intrinsic("llvm.smin", &[normal, constant(HALF_INFINITY)]);
    // The last place of 0.5 is worth the least subnormal half, so the addition does the rounding.
    let anchor = constant(0.5f32.to_bits());
    let anchored = b.binary(FAdd, b.view(magnitude, Lane::Float), b.view(anchor, Lane::Float));
    let subnormal = b.binary(Sub, b.view(anchored, Lane::Word), anchor);

    let is_subnormal = b.compare_integers(SLT, magnitude, constant(2f32.powi(-14).to_bits()));
    let is_nan = b.compare_integers(SGT, magnitude, constant(FLOAT_INFINITY));
    let halves = b.select(is_nan, constant(0x7e00), b.select(is_subnormal, subnormal, normal));
    let sign = b.immediate(And, b.immediate(LShr, bits, 16), 0x8000);
    b.cast(Trunc, b.binary(Or, halves, sign), Lane::Short)
}

pub fn dot4<'c>(b: &Builder<'c>, sum: Value<'c>, unsigned: Value<'c>, signed: Value<'c>) -> Value<'c> {
    let product = |index| b.binary(Mul, unsigned_byte(b, unsigned, index), signed_byte(b, signed, index));
    (0..4).fold(sum, |sum, index| b.binary(Add, product(index), sum))
}

pub fn signed_dot4<'c>(b: &Builder<'c>, sum: Value<'c>, x: Value<'c>, y: Value<'c>) -> Value<'c> {
    let product = |index| b.binary(Mul, signed_byte(b, x, index), signed_byte(b, y, index));
    (0..4).fold(sum, |sum, index| b.binary(Add, product(index), sum))
}

/// Selects a quarter of the table for each byte, and shifts the entry out of it.
pub fn byte_lookup<'c>(b: &Builder<'c>, table: [u32; 4], word: Value<'c>) -> Value<'c> {
    let quarter = |index: usize| b.word_like(word, table[index]);
    (0..4).fold(b.word_like(word, 0), |result, index| {
        let code = unsigned_byte(b, word, index);
        let has = |bit| b.compare_integers(NE, b.immediate(And, code, bit), b.word_like(word, 0));
        let [low, high] = [0, 2].map(|first| b.select(has(4), quarter(first + 1), quarter(first)));
        let entry =
            b.binary(LShr, b.select(has(8), high, low), b.immediate(Shl, b.immediate(And, code, 3), 3));
        b.binary(Or, result, b.immediate(Shl, b.immediate(And, entry, 0xff), 8 * index))
    })
}

fn unsigned_byte<'c>(b: &Builder<'c>, word: Value<'c>, index: u32) -> Value<'c> {
    b.immediate(And, b.immediate(LShr, word, 8 * index), 0xff)
}

fn signed_byte<'c>(b: &Builder<'c>, word: Value<'c>, index: u32) -> Value<'c> {
    b.immediate(AShr, b.immediate(Shl, word, 24 - 8 * index), 24)
}
