//! The upper halves of single-precision floats.

use super::*;

const BITS: Field = Field::new("bits", 16, 1, Packed(0));

pub static FORMAT: Format = Format {
    name: "BF16",
    block: 32,
    bytes: 64,
    fields: &[BITS],
    decoder: Decoder::Floats(|group, index| (group.get(BITS, index) << 16).bits_to_float()),
};
