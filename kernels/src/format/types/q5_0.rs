//! Five bits around a middle value, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const HIGH: Field = Field::new("high", 1, 1, Packed(2));
const LOW: Field = Field::new("low", 4, 1, Placed(6, stacked::<4, 16>));

pub static FORMAT: Format = Format {
    name: "Q5_0",
    block: 32,
    bytes: 22,
    fields: &[SCALE, HIGH, LOW],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.planes(LOW, HIGH),
        max: 31,
        bias: 16,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
