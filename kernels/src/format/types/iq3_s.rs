//! One of 512 patterns for every 4 weights, a sign for each, and a 4-bit scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 4, Packed(2));
const HIGH: Field = Field::new("high", 1, 4, Packed(66));
const SIGNS: Field = Field::new("signs", 1, 1, Packed(74));
const SCALES: Field = Field::new("scales", 4, 32, Packed(106));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq3_s.txt"));

pub static FORMAT: Format = Format {
    name: "IQ3_S",
    block: 256,
    bytes: 110,
    fields: &[SCALE, CODES, HIGH, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| {
            signed_levels(
                CODEBOOK.digits(group, CODES, Some(HIGH)),
                group.plane(SIGNS, SIGN_BIT),
                &[1, 3, 5, 7, 9, 11, 13, 15],
            )
        },
        max: BIAS + 15,
        bias: BIAS,
        span: 32,
        scale: Float(|group, span| group.half(SCALE, 0) * group.float(SCALES, span).mul_add(2.0, 1.0)),
        offset: None,
    }),
};
