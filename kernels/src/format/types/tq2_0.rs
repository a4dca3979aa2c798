//! Ternary weights in two bits, with one scale for 256.

use super::*;

const VALUES: Field = Field::new("values", 2, 1, Placed(0, stacked::<2, 32>));
const SCALE: Field = Field::new("scale", 16, 256, Packed(64));

pub static FORMAT: Format = Format {
    name: "TQ2_0",
    block: 256,
    bytes: 66,
    fields: &[VALUES, SCALE],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 3,
        bias: 1,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
