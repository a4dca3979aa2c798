//! Four-bit floats, with an unsigned eight-bit float for every 16. A model scales each matrix once more.

use super::*;

const SCALES: Field = Field::new("scales", 8, 16, Packed(0));
const CODES: Field = Field::new("codes", 4, 1, Placed(4, stacked::<4, 8>));

/// It is no number, and counts as zero.
const UNUSED_SCALE: u32 = 0x7f;

pub static FORMAT: Format = Format {
    name: "NVFP4",
    block: 64,
    bytes: 36,
    fields: &[SCALES, CODES],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(CODES, 0).map(|quad| quad.byte_lookup(mxfp4::LEVELS)),
        max: 24,
        bias: 12,
        span: 16,
        scale: Float(|group, span| {
            let bits = group.get(SCALES, span);
            bits.equals(UNUSED_SCALE).select(0.0, f8_e4m3::decode(bits & 0x7f) * 0.5)
        }),
        offset: None,
    }),
};
