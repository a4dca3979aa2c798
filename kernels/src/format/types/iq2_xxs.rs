//! One of 256 patterns and seven signs for every 8 weights, with a 4-bit scale for every 32.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 8, Placed(2, |entry, bit| entry / 4 * 64 + entry % 4 * 8 + bit));
const SIGNS: Field = Field::new("signs", 7, 8, Placed(6, |entry, bit| entry / 4 * 64 + entry % 4 * 7 + bit));
const SCALES: Field = Field::new("scales", 4, 32, Placed(6, strided::<28, 64>));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq2_xxs.txt"));
pub const LEVELS: [u8; 3] = [8, 25, 43];

pub static FORMAT: Format = Format {
    name: "IQ2_XXS",
    block: 256,
    bytes: 66,
    fields: &[SCALE, CODES, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| CODEBOOK.three_levels(group, CODES, None, SIGNS, &LEVELS),
        max: BIAS + 43,
        bias: BIAS,
        span: 32,
        scale: Float(|group, span| group.half(SCALE, 0) * (group.float(SCALES, span) + 0.5) * 0.25),
        offset: None,
    }),
};
