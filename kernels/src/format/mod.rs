//! Weight formats, each described once for all targets.
//!
//! A format is a list of bit fields, each with its place in a GGUF block, and a decoder that reads
//! fields by name. Where the fields lie after repacking is the business of [`Layout`].

mod arrival;
mod codebook;
mod file_row;
mod layout;
mod places;
mod repack;
mod types;

pub use arrival::{Arrival, ArrivingMatrix};
pub use file_row::block_decoder;
pub(crate) use layout::{Group, Layout, PANEL_ROWS, Words};
pub use repack::{RepackKernel, RepackPiece, repack, weight_bytes};

use crate::Unsupported;
use crate::lang::{Ptr, Val};
pub(crate) use crate::storage::GROUP;

/// The names of the weight formats, as GGUF spells them.
pub fn format_names() -> Vec<&'static str> {
    types::ALL.iter().map(|format| format.name).collect()
}

pub(crate) struct Format {
    pub name: &'static str,
    /// The weights and the bytes of one block in a file.
    pub block: u32,
    pub bytes: u32,
    pub fields: &'static [Field],
    pub decoder: Decoder,
}

pub(crate) enum Decoder {
    Integers(Integers),
    /// Gives one weight of a group.
    Floats(fn(&Group, u32) -> Val),
}

/// `weight = scale * (integer - bias) + offset`, with a scale and an offset for every `span` weights.
pub(crate) struct Integers {
    /// The group's integers, as four unsigned bytes to a word.
    pub quads: fn(&Group) -> [Val; 8],
    pub max: u32,
    pub bias: u32,
    /// 16 or 32.
    pub span: u32,
    pub scale: Scale,
    /// Takes the index of a span in the group.
    pub offset: Option<fn(&Group, u32) -> Val>,
}

#[derive(Clone, Copy)]
pub(crate) enum Scale {
    /// Takes the index of a span in the group.
    Float(fn(&Group, u32) -> Val),
    Stepped(Steps),
}

/// `scale = unit * (count - zero)`, with a float `unit` for a block of 256 and an integer `count` for each span.
/// The difference fits a signed byte.
#[derive(Clone, Copy)]
pub(crate) struct Steps {
    pub unit: fn(&Group) -> Val,
    pub count: fn(&Group, u32) -> Val,
    pub zero: u32,
}

impl Scale {
    pub fn of(self, group: &Group, span: u32) -> Val {
        match self {
            Self::Float(scale) => scale(group, span),
            Self::Stepped(Steps { unit, count, zero }) => {
                let (unit, count) = (unit(group), count(group, span).to_float());
                unit * if zero == 0 { count } else { count - zero as f32 }
            }
        }
    }
}

/// A block has one entry of `bits` bits for every `per` weights.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub name: &'static str,
    pub bits: u32,
    pub per: u32,
    pub source: Source,
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// The entries follow each other from this byte, low bits first.
    Packed(u32),
    /// From a byte of the block, the place in bits of `(entry, bit)`.
    Placed(u32, fn(u32, u32) -> u32),
    /// Code that works out an entry from the block's bytes.
    Computed(fn(Ptr, u32) -> Val),
}

impl Format {
    pub fn named(name: &str) -> Result<&'static Self, Unsupported> {
        let found =
            types::ALL.iter().copied().chain([&types::i32::FORMAT]).find(|format| format.name == name);
        found.ok_or_else(|| Unsupported(format!("weights of type {name} are not supported")))
    }

    /// The activations that share a scale on a CPU, as in llama.cpp.
    pub fn activation_block(&self) -> u32 {
        if self.block == 256 { 256 } else { GROUP }
    }

    pub fn integers(&self) -> Option<&Integers> {
        match &self.decoder {
            Decoder::Integers(integers) => Some(integers),
            Decoder::Floats(_) => None,
        }
    }

    /// A group's weights, one value each.
    pub fn floats(&self, group: &Group) -> Vec<Val> {
        let integers = match &self.decoder {
            Decoder::Floats(weight) => return (0..GROUP).map(|index| weight(group, index)).collect(),
            Decoder::Integers(integers) => integers,
        };
        let quads = (integers.quads)(group);
        let mut weights = Vec::new();
        for span in 0..GROUP / integers.span {
            let scale = integers.scale.of(group, span);
            let offset = integers.offset.map(|offset| offset(group, span));
            weights.extend((span * integers.span..(span + 1) * integers.span).map(|index| {
                let integer = quads[index as usize / 4].bits(index % 4 * 8, 8) - integers.bias;
                let scaled = integer.to_float() * scale;
                offset.map_or(scaled, |offset| scaled + offset)
            }));
        }
        weights
    }
}

impl Field {
    pub const fn new(name: &'static str, bits: u32, per: u32, source: Source) -> Self {
        Self { name, bits, per, source }
    }

    /// A plane has a few bits of every weight, and is read four weights at a time.
    fn is_plane(&self) -> bool {
        self.per == 1 && self.bits <= 8
    }

    /// Whether one entry serves several groups.
    fn is_shared(&self) -> bool {
        self.per > GROUP
    }
}
