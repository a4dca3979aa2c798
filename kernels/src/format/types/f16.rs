//! Half-precision floats.

use super::*;

const BITS: Field = Field::new("bits", 16, 1, Packed(0));

pub static FORMAT: Format = Format {
    name: "F16",
    block: 32,
    bytes: 64,
    fields: &[BITS],
    decoder: Decoder::Floats(|group, index| group.half(BITS, index)),
};
