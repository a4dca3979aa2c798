//! Signed bytes, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const VALUES: Field = Field::new("values", 8, 1, Packed(2));

pub static FORMAT: Format = Format {
    name: "Q8_0",
    block: 32,
    bytes: 34,
    fields: &[SCALE, VALUES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0).map(|quad| quad ^ 0x8080_8080),
        max: 255,
        bias: 128,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
