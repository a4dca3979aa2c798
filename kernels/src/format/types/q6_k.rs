//! Six bits around a middle value, with a signed 8-bit scale for every 16.

use super::*;

const LOW: Field = Field::new("low", 4, 1, Placed(0, stacked::<4, 64>));
const HIGH: Field = Field::new("high", 2, 1, Placed(128, stacked::<2, 32>));
const SCALES: Field = Field::new("scales", 8, 16, Packed(192));
const SCALE: Field = Field::new("scale", 16, 256, Packed(208));

pub static FORMAT: Format = Format {
    name: "Q6_K",
    block: 256,
    bytes: 210,
    fields: &[LOW, HIGH, SCALES, SCALE],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.planes(LOW, HIGH),
        max: 63,
        bias: 32,
        span: 16,
        scale: Stepped(Steps {
            unit: |group| group.half(SCALE, 0),
            count: |group, span| group.get(SCALES, span).signed(8),
            zero: 0,
        }),
        offset: None,
    }),
};
