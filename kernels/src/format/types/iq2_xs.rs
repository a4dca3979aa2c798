//! One of 512 patterns and seven signs for every 8 weights, with a 4-bit scale for every 16.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 8, Placed(2, strided::<0, 16>));
const HIGH: Field = Field::new("high", 1, 8, Placed(2, strided::<8, 16>));
const SIGNS: Field = Field::new("signs", 7, 8, Placed(2, strided::<9, 16>));
const SCALES: Field = Field::new("scales", 4, 16, Packed(66));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq2_xs.txt"));

pub static FORMAT: Format = Format {
    name: "IQ2_XS",
    block: 256,
    bytes: 74,
    fields: &[SCALE, CODES, HIGH, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| CODEBOOK.three_levels(group, CODES, Some(HIGH), SIGNS, &iq2_xxs::LEVELS),
        max: BIAS + 43,
        bias: BIAS,
        span: 16,
        scale: Float(|group, span| group.half(SCALE, 0) * (group.float(SCALES, span) + 0.5) * 0.25),
        offset: None,
    }),
};
