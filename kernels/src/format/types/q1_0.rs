//! A sign for each weight, with one scale for 128.

use super::*;

const SCALE: Field = Field::new("scale", 16, 128, Packed(0));
const SIGNS: Field = Field::new("signs", 1, 1, Packed(2));

pub static FORMAT: Format = Format {
    name: "Q1_0",
    block: 128,
    bytes: 18,
    fields: &[SCALE, SIGNS],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(SIGNS, 1),
        max: 2,
        bias: 1,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
