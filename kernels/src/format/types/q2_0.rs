//! Weights from -1 to 2 in two bits, with one scale for 64.

use super::*;

/// A GPU's unit spans two blocks, so each group gets a copy of its block's scale.
const SCALE: Field = Field::new("scale", 16, 32, Placed(0, strided::<0, 0>));
const VALUES: Field = Field::new("values", 2, 1, Packed(2));

pub static FORMAT: Format = Format {
    name: "Q2_0",
    block: 64,
    bytes: 18,
    fields: &[SCALE, VALUES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 3,
        bias: 1,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
