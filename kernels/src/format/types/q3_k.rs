//! Three bits around a middle value, with a 6-bit scale for every 16.

use super::*;

const HIGH: Field = Field::new("high", 1, 1, Placed(0, stacked::<1, 32>));
const LOW: Field = Field::new("low", 2, 1, Placed(32, stacked::<2, 32>));
const SCALES: Field = Field::new(
    "scales",
    6,
    16,
    Placed(96, |entry, bit| match bit {
        0..4 => stacked::<4, 8>(entry, bit),
        _ => 64 + stacked::<2, 4>(entry, bit - 4),
    }),
);
const SCALE: Field = Field::new("scale", 16, 256, Packed(108));

pub static FORMAT: Format = Format {
    name: "Q3_K",
    block: 256,
    bytes: 110,
    fields: &[HIGH, LOW, SCALES, SCALE],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.planes(LOW, HIGH),
        max: 7,
        bias: 4,
        span: 16,
        scale: Stepped(Steps {
            unit: |group| group.half(SCALE, 0),
            count: |group, span| group.get(SCALES, span),
            zero: 32,
        }),
        offset: None,
    }),
};
