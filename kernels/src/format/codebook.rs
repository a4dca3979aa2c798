//! The codebooks of the IQ formats, and the signs that go with them.
//!
//! A codebook file lists entries of four or eight digits. A digit is the index of a weight's
//! magnitude among its format's levels. In a word, digit `i` is the low nibble of byte `i` and digit
//! `4 + i` the high one, which leaves the top bit of each nibble for a sign.

use std::sync::LazyLock;

use crate::lang::Val;

pub type Codebook = LazyLock<Vec<u32>>;

/// What decoders add to signed levels.
pub const BIAS: u32 = 64;

pub fn parse(text: &str) -> Vec<u32> {
    let word =
        |entry: &str| (0..).zip(entry.bytes()).map(|(i, digit)| u32::from(digit - b'0') << nibble(i)).sum();
    text.split_whitespace().map(word).collect()
}

/// The sign bits for eight weights, from seven stored ones: the count of negatives is even.
pub fn even_signs(seven: Val) -> Val {
    static SIGNS: Codebook = LazyLock::new(|| {
        let spread = |signs: u32| (0..8).map(|i| (signs >> i & 1) << (nibble(i) + 3)).sum();
        (0..128_u32).map(|seven| spread(seven | (seven.count_ones() & 1) << 7)).collect()
    });
    seven.lookup(&SIGNS)
}

/// Splits four words of eight nibbles into eight words of four.
pub fn split(octet: impl Fn(u32) -> Val) -> [Val; 8] {
    let octets = [0, 1, 2, 3].map(octet);
    std::array::from_fn(|quad| (octets[quad / 2] >> (quad as u32 % 2 * 4)) & 0x0f0f_0f0f)
}

/// Turns bytes of a level's index and a sign bit into biased integers.
pub fn signed_levels(codes: [Val; 8], levels: &[u8]) -> [Val; 8] {
    let table = std::array::from_fn(|code| {
        let level = levels.get(code % 8).copied().unwrap_or(0);
        if code < 8 { BIAS as u8 + level } else { BIAS as u8 - level }
    });
    codes.map(|quad| quad.byte_lookup(table))
}

fn nibble(digit: u32) -> u32 {
    digit % 4 * 8 + digit / 4 * 4
}
