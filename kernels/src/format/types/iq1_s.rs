//! One of 2,048 ternary patterns for every 8 weights. Every 32 have a 3-bit scale and are shifted
//! up or down by an eighth.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new(
    "codes",
    11,
    8,
    Placed(2, |entry, bit| match bit {
        0..8 => 8 * entry + bit,
        _ => 256 + entry / 4 * 16 + entry % 4 * 3 + bit - 8,
    }),
);
const SCALES: Field = Field::new("scales", 3, 32, Placed(34, strided::<12, 16>));
const DOWN: Field = Field::new("down", 1, 32, Placed(34, strided::<15, 16>));

static CODEBOOK: Codebook = Codebook::new(|| parse(include_str!("../codebooks/iq1_s.txt")));

/// Each weight in eighths, plus 9.
pub fn eighths(code: impl Fn(u32) -> Val, down: impl Fn(u32) -> Val) -> [Val; 8] {
    let trits = split(|i| code(i).lookup(&CODEBOOK));
    std::array::from_fn(|quad| (trits[quad] << 3) | ((down(quad as u32 / 2) - 1) & 0x0202_0202))
}

pub static FORMAT: Format = Format {
    name: "IQ1_S",
    block: 256,
    bytes: 50,
    fields: &[SCALE, CODES, SCALES, DOWN],
    decoder: Decoder::Integers(Integers {
        quads: |group| eighths(|i| group.get(CODES, i), |_| group.get(DOWN, 0)),
        max: 18,
        bias: 9,
        span: 32,
        scale: |group, span| group.half(SCALE, 0) * group.float(SCALES, span).mul_add(2.0, 1.0) * 0.125,
        offset: None,
    }),
};
