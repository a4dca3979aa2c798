//! The weights of one device: where each lies, and the work that puts it there.

mod embed;

use std::collections::HashMap;

use sinter_gguf::{Model, Tensor};
use sinter_ir::Weight;
use sinter_kernels::{Target, Unsupported};

pub use embed::embed;

use crate::kernel_set::KernelSet;
use crate::memory::ALIGNMENT;
use crate::{Error, Result};

/// Kernels may read this far past the last weight.
const END_PADDING: u64 = 4096;

/// Each distinct weight once, in order of first use, so that a step reads the region front to back.
pub struct WeightLayout {
    target: Target,
    placed: Vec<(Weight, Extent)>,
    indexes: HashMap<Weight, usize>,
    end: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub bytes: u64,
}

/// One launch that repacks a range of a tensor into a range of the region.
pub struct Piece<'a> {
    pub kernel: u32,
    pub blocks: u32,
    pub tensor: &'a Tensor,
    pub source: Extent,
    pub destination: Extent,
}

impl WeightLayout {
    pub fn new(target: Target) -> Self {
        Self { target, placed: Vec::new(), indexes: HashMap::new(), end: 0 }
    }

    /// The extent of a weight, which is appended unless an equal one is there.
    pub fn place(&mut self, weight: &Weight) -> Result<Extent, Unsupported> {
        if let Some(extent) = self.extent(weight) {
            return Ok(extent);
        }
        let bytes = sinter_kernels::weight_bytes(weight, &self.target)?;
        let extent = Extent { offset: self.end, bytes };
        self.indexes.insert(weight.clone(), self.placed.len());
        self.placed.push((weight.clone(), extent));
        self.end = extent.end().next_multiple_of(ALIGNMENT);
        Ok(extent)
    }

    pub fn extent(&self, weight: &Weight) -> Option<Extent> {
        self.indexes.get(weight).map(|&index| self.placed[index].1)
    }

    /// Whether both have the same weights in the same places. All CPUs repack a weight alike.
    pub fn matches(&self, other: &Self) -> bool {
        self.placed == other.placed
    }

    /// The size of the region.
    pub fn bytes(&self) -> u64 {
        if self.placed.is_empty() { 0 } else { self.end + END_PADDING }
    }

    /// The launches that fill the region, in order of destination. Their kernels are generated for
    /// `runner` and added to `kernels`.
    pub fn pieces<'a>(
        &self,
        model: &'a Model,
        runner: &Target,
        kernels: &mut KernelSet,
    ) -> Result<Vec<Piece<'a>>> {
        let mut generated = HashMap::new();
        let mut pieces = Vec::new();
        for (weight, extent) in &self.placed {
            let names = &weight.source.tensors;
            let mut filled = 0;
            for piece in
                sinter_kernels::repack(weight, &self.target).map_err(Error::unsupported(&names[0]))?
            {
                let source = Extent { offset: piece.source_offset, bytes: piece.source_bytes };
                let destination = Extent { offset: extent.offset + piece.offset, bytes: piece.bytes };
                let fits = piece.offset >= filled && destination.end() <= extent.end();
                let tensor = names.get(piece.tensor).and_then(|name| model.tensor(name));
                let Some(tensor) = tensor.filter(|tensor| fits && source.end() <= tensor.bytes) else {
                    return Err(Error::Internal(format!("{piece:?} does not fit {}", names[0])));
                };
                filled = piece.offset + piece.bytes;
                let kernel = *generated
                    .entry(piece.kernel)
                    .or_insert_with_key(|key| kernels.insert(key.generate(runner)));
                pieces.push(Piece { kernel, blocks: piece.blocks, tensor, source, destination });
            }
        }
        Ok(pieces)
    }
}

impl Extent {
    pub fn end(self) -> u64 {
        self.offset + self.bytes
    }
}
