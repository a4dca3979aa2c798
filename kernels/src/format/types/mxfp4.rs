//! Four-bit floats, with a power of two for every 32.

use super::*;

const EXPONENT: Field = Field::new("exponent", 8, 32, Packed(0));
const CODES: Field = Field::new("codes", 4, 1, Placed(1, stacked::<4, 16>));

/// Twice each code's value, plus 12.
pub const LEVELS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

pub static FORMAT: Format = Format {
    name: "MXFP4",
    block: 32,
    bytes: 17,
    fields: &[EXPONENT, CODES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(CODES, 0).map(|quad| quad.byte_lookup(LEVELS)),
        max: 24,
        bias: 12,
        span: 32,
        scale: Float(|group, _| (group.get(EXPONENT, 0) << 23).max(1 << 22).bits_to_float() * 0.5),
        offset: None,
    }),
};
