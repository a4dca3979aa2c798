//! Four bits, with a 6-bit scale and minimum for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const MINIMUM: Field = Field::new("minimum", 16, 256, Packed(2));
const SCALES: Field = Field::new("scales", 6, 32, Placed(4, six_bit_pairs::<0>));
const MINIMUMS: Field = Field::new("minimums", 6, 32, Placed(4, six_bit_pairs::<1>));
const VALUES: Field = Field::new("values", 4, 1, Placed(16, stacked::<4, 32>));

pub static FORMAT: Format = Format {
    name: "Q4_K",
    block: 256,
    bytes: 144,
    fields: &[SCALE, MINIMUM, SCALES, MINIMUMS, VALUES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 15,
        bias: 0,
        span: 32,
        scale: Stepped(Steps {
            unit: |group| group.half(SCALE, 0),
            count: |group, span| group.get(SCALES, span),
            zero: 0,
        }),
        offset: Some(|group, span| -group.half(MINIMUM, 0) * group.float(MINIMUMS, span)),
    }),
};
