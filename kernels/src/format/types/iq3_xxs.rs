//! One of 256 patterns for every 4 weights, seven signs for every 8, and a 4-bit scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 4, Packed(2));
const SIGNS: Field = Field::new("signs", 7, 8, Placed(66, |entry, bit| entry / 4 * 32 + entry % 4 * 7 + bit));
const SCALES: Field = Field::new("scales", 4, 32, Placed(66, strided::<28, 32>));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq3_xxs.txt"));

pub static FORMAT: Format = Format {
    name: "IQ3_XXS",
    block: 256,
    bytes: 98,
    fields: &[SCALE, CODES, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| {
            signed_levels(
                CODEBOOK.digits(group, CODES, None),
                even_signs(group, SIGNS),
                &[4, 12, 20, 28, 36, 44, 52, 62],
            )
        },
        max: BIAS + 62,
        bias: BIAS,
        span: 32,
        scale: Float(|group, span| group.half(SCALE, 0) * (group.float(SCALES, span) + 0.5) * 0.5),
        offset: None,
    }),
};
