//! One of 1,024 patterns for every 8 weights, a sign for each, and a 4-bit scale for every 16.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new(
    "codes",
    10,
    8,
    Placed(2, |entry, bit| match bit {
        0..8 => 8 * entry + bit,
        _ => 512 + 2 * entry + bit - 8,
    }),
);
const SIGNS: Field = Field::new("signs", 1, 1, Packed(34));
const SCALES: Field = Field::new("scales", 4, 16, Packed(74));

static CODEBOOK: Codebook = Codebook::new(|| parse(include_str!("../codebooks/iq2_s.txt")));

pub static FORMAT: Format = Format {
    name: "IQ2_S",
    block: 256,
    bytes: 82,
    fields: &[SCALE, CODES, SIGNS, SCALES],
    decoder: Decoder::Integers(Integers {
        quads: |group| {
            let (codes, signs) = (split(|i| group.get(CODES, i).lookup(&CODEBOOK)), group.plane(SIGNS, 3));
            signed_levels(std::array::from_fn(|quad| codes[quad] | signs[quad]), &iq2_xxs::LEVELS)
        },
        max: BIAS + 43,
        bias: BIAS,
        span: 16,
        scale: |group, span| group.half(SCALE, 0) * (group.float(SCALES, span) + 0.5) * 0.25,
        offset: None,
    }),
};
