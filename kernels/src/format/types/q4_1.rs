//! Four bits above a minimum, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const MINIMUM: Field = Field::new("minimum", 16, 32, Packed(2));
const VALUES: Field = Field::new("values", 4, 1, Placed(4, stacked::<4, 16>));

pub static FORMAT: Format = Format {
    name: "Q4_1",
    block: 32,
    bytes: 20,
    fields: &[SCALE, MINIMUM, VALUES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 15,
        bias: 0,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: Some(|group, _| group.half(MINIMUM, 0)),
    }),
};
