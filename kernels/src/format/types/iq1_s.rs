//! One of 2,048 ternary patterns for every 8 weights. Every 32 have a 3-bit scale and are shifted
//! up or down by an eighth.

use super::*;

const SCALE: Field = Field::new("scale", 16, 256, Packed(0));
const CODES: Field = Field::new("codes", 8, 8, Packed(2));
const HIGH: Field = Field::new("high", 3, 8, Placed(34, |entry, bit| entry / 4 * 16 + entry % 4 * 3 + bit));
const SCALES: Field = Field::new("scales", 3, 32, Placed(34, strided::<12, 16>));
const DOWN: Field = Field::new("down", 1, 32, Placed(34, strided::<15, 16>));

static CODEBOOK: Codebook = Codebook::new(include_str!("../codebooks/iq1_s.txt"));

/// Each weight in eighths, plus 9.
pub fn eighths(group: &Group, (codes, high): (Field, Field), down: Field) -> [Val; 8] {
    let trits = CODEBOOK.digits(group, codes, Some(high));
    let up = |quad: usize| (group.get(down, 4 * quad as u32 / down.per) - 1) & 0x0202_0202;
    std::array::from_fn(|quad| (trits[quad] << 3) | up(quad))
}

pub static FORMAT: Format = Format {
    name: "IQ1_S",
    block: 256,
    bytes: 50,
    fields: &[SCALE, CODES, HIGH, SCALES, DOWN],
    decoder: Decoder::Integers(Integers {
        quads: |group| eighths(group, (CODES, HIGH), DOWN),
        max: 18,
        bias: 9,
        span: 32,
        scale: Float(|group, span| {
            group.half(SCALE, 0) * group.float(SCALES, span).mul_add(2.0, 1.0) * 0.125
        }),
        offset: None,
    }),
};
