//! Two bits, with a 4-bit scale and minimum for every 16.

use super::*;

const SCALES: Field = Field::new("scales", 4, 16, Placed(0, strided::<0, 8>));
const MINIMUMS: Field = Field::new("minimums", 4, 16, Placed(0, strided::<4, 8>));
const VALUES: Field = Field::new("values", 2, 1, Placed(16, stacked::<2, 32>));
const SCALE: Field = Field::new("scale", 16, 256, Packed(80));
const MINIMUM: Field = Field::new("minimum", 16, 256, Packed(82));

pub static FORMAT: Format = Format {
    name: "Q2_K",
    block: 256,
    bytes: 84,
    fields: &[SCALES, MINIMUMS, VALUES, SCALE, MINIMUM],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 3,
        bias: 0,
        span: 16,
        scale: Stepped(Steps {
            unit: |group| group.half(SCALE, 0),
            count: |group, span| group.get(SCALES, span),
            zero: 0,
        }),
        offset: Some(|group, span| -group.half(MINIMUM, 0) * group.float(MINIMUMS, span)),
    }),
};
