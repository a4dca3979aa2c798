//! The levels of IQ4_NL, with a 6-bit scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const SCALES: Field = Field::new(
    "scales",
    6,
    32,
    Placed(2, |entry, bit| match bit {
        0..4 => 16 + 4 * entry + bit,
        _ => 2 * entry + bit - 4,
    }),
);
const CODES: Field = Field::new("codes", 4, 1, Placed(8, stacked::<4, 16>));

pub static FORMAT: Format = Format {
    name: "IQ4_XS",
    block: 256,
    bytes: 136,
    fields: &[SCALE, SCALES, CODES],
    decoder: Decoder::Integers(Integers {
        quads: |group| iq4_nl::levels(group.plane(CODES, 0)),
        max: 241,
        bias: 128,
        span: 32,
        scale: Float(|group, span| group.half(SCALE, 0) * (group.float(SCALES, span) - 32.0)),
        offset: None,
    }),
};
