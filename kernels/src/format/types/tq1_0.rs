//! Ternary weights, five to a byte, with one scale for 256. Repacking gives each two bits.

use super::*;

const VALUES: Field = Field::new("values", 2, 1, Computed(trit));
const SCALE: Field = Field::new("scale", 16, 256, Packed(52));

/// A byte is a fraction in base three. Runs of 32, 16 and 4 bytes hold a weight in each digit.
fn trit(block: Ptr, entry: u32) -> Val {
    let (first_entry, first_byte, run) = match entry {
        0..160 => (0, 0, 32),
        160..240 => (160, 32, 16),
        _ => (240, 48, 4),
    };
    let index = entry - first_entry;
    let byte = block.plus(first_byte + index % run).load(U8, 1);
    (((byte * 3_u32.pow(index / run)) & 0xff) * 3) >> 8
}

pub static FORMAT: Format = Format {
    name: "TQ1_0",
    block: 256,
    bytes: 54,
    fields: &[VALUES, SCALE],
    decoder: Decoder::Integers(Integers {
        quads: |group| group.plane(VALUES, 0),
        max: 2,
        bias: 1,
        span: 32,
        scale: Float(|group, _| group.half(SCALE, 0)),
        offset: None,
    }),
};
