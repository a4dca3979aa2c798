//! Four bits around a middle value, with a scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 32, Packed(0));
const VALUES: Field = Field::new("values", 4, 1, Placed(2, stacked::<4, 16>));

pub static FORMAT: Format = Format {
    name: "Q4_0",
    block: 32,
    bytes: 18,
    fields: &[SCALE, VALUES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 15,
        bias: 8,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
