//! Five bits above a minimum, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const MINIMUM: Field = Field::new("minimum", 16, 32, Packed(2));
const HIGH: Field = Field::new("high", 1, 1, Packed(4));
const LOW: Field = Field::new("low", 4, 1, Placed(8, stacked::<4, 16>));

pub static FORMAT: Format = Format {
    name: "Q5_1",
    block: 32,
    bytes: 24,
    fields: &[SCALE, MINIMUM, HIGH, LOW],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.planes(LOW, HIGH),
        max: 31,
        bias: 0,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: Some(|group, _| group.half(MINIMUM, 0)),
    }),
};
