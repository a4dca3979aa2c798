//! One of 1,024 patterns for every 8 weights, a sign for each, and a 4-bit scale for every 16.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 8, Packed(2));
const HIGH: Field = Field::new("high", 2, 8, Packed(66));
const SIGNS: Field = Field::new("signs", 1, 1, Packed(34));
const SCALES: Field = Field::new("scales", 4, 16, Packed(74));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq2_s.txt"));

pub static FORMAT: Format = Format {
    name: "IQ2_S",
    block: 256,
    bytes: 82,
    fields: &[SCALE, CODES, HIGH, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| {
            signed_levels(
                CODEBOOK.digits(group, CODES, Some(HIGH)),
                group.plane(SIGNS, SIGN_BIT),
                &iq2_xxs::LEVELS,
            )
        },
        max: BIAS + 43,
        bias: BIAS,
        span: 16,
        scale: Float(|group, span| group.half(SCALE, 0) * (group.float(SCALES, span) + 0.5) * 0.25),
        offset: None,
    }),
};
