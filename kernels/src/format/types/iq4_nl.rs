//! Four bits that pick one of 16 uneven levels, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const CODES: Field = Field::new("codes", 4, 1, Placed(2, stacked::<4, 16>));

const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub fn levels(codes: [Val; 8]) -> [Val; 8] {
    codes.map(|quad| quad.byte_lookup(LEVELS.map(|level| 128_u8.wrapping_add_signed(level))))
}

pub static FORMAT: Format = Format {
    name: "IQ4_NL",
    block: 32,
    bytes: 18,
    fields: &[SCALE, CODES],
    decoder: Decoder::Integers(Integers {
        quads: |group| levels(group.plane(CODES, 0)),
        max: 241,
        bias: 128,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
