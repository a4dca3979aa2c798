//! Five bits, with a 6-bit scale and minimum for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const MINIMUM: Field = Field::new("minimum", 16, 256, Packed(2));
const SCALES: Field = Field::new("scales", 6, 32, Placed(4, six_bit_pairs::<0>));
const MINIMUMS: Field = Field::new("minimums", 6, 32, Placed(4, six_bit_pairs::<1>));
const HIGH: Field = Field::new("high", 1, 1, Placed(16, stacked::<1, 32>));
const LOW: Field = Field::new("low", 4, 1, Placed(48, stacked::<4, 32>));

pub static FORMAT: Format = Format {
    name: "Q5_K",
    block: 256,
    bytes: 176,
    fields: &[SCALE, MINIMUM, SCALES, MINIMUMS, HIGH, LOW],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.planes(LOW, HIGH),
        max: 31,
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
