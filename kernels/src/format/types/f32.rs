//! Single-precision floats.

use super::*;

const BITS: Field = Field::new("bits", 32, 1, Packed(0));

pub static FORMAT: Format = Format {
    name: "F32",
    block: 32,
    bytes: 128,
    fields: &[BITS],
    decoder: Decoder::Floats(|group, index| group.get(BITS, index).bits_to_float()),
};
