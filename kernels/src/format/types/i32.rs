//! Small integers, which only a vector may hold. They become floats, as all vectors do.

use super::*;

const BITS: Field = Field::new("bits", 32, 1, Packed(0));

pub static FORMAT: Format = Format {
    name: "I32",
    block: 32,
    bytes: 128,
    fields: &[BITS],
    decoder: Decoder::Floats(|group, index| group.get(BITS, index).to_float()),
};
