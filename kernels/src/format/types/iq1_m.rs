//! The patterns of IQ1_S, with a shift for every 8 weights and a 3-bit scale for every 16.

use super::*;

const CODES: Field = Field::new("codes", 8, 8, Packed(0));
const HIGH: Field = Field::new("high", 3, 8, Placed(32, strided::<0, 4>));
const DOWN: Field = Field::new("down", 1, 8, Placed(32, strided::<3, 4>));
const SCALES: Field =
    Field::new("scales", 3, 16, Placed(48, |entry, bit| entry / 4 * 16 + entry % 4 * 3 + bit));
const SCALE: Field = Field::new("scale", 16, 256, Placed(48, |_, bit| bit / 4 * 16 + 12 + bit % 4));

pub static FORMAT: Format = Format {
    name: "IQ1_M",
    block: 256,
    bytes: 56,
    fields: &[CODES, HIGH, DOWN, SCALES, SCALE],
    decoder: Decoder::Integers(Integers {
        quads: |group| iq1_s::eighths(group, (CODES, HIGH), DOWN),
        max: 18,
        bias: 9,
        span: 16,
        scale: Float(|group, span| {
            group.half(SCALE, 0) * group.float(SCALES, span).mul_add(2.0, 1.0) * 0.125
        }),
        offset: None,
    }),
};
