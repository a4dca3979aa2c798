//! Short convolutions along a sequence, and the block of LFM that is little more than one.

use std::ops::Range;

use sinter_ir::{Op, RowSlice, ValueId, WeightShape};

use super::primitives::{apply_linear, keep_latest, project};
use crate::import::parameter::{Parameter, interleaved};
use crate::import::{Importer, Result};

const MOST_TAPS: u32 = 16;

/// A few taps for each channel.
pub struct Taps {
    all: Parameter,
    count: u32,
}

impl Taps {
    /// `key` has their number.
    pub fn read(model: &mut Importer, key: &str, tensor: &str, channels: &[u32]) -> Result<Self> {
        let count = model.keys.required_count(key, MOST_TAPS)?;
        Ok(Self { all: model.flattened_array(tensor, &[&[count], channels].concat())?, count })
    }

    /// Convolves `x`, whose columns are these channels.
    pub fn apply(
        &self,
        model: &mut Importer,
        name: &str,
        channels: Range<u32>,
        x: ValueId,
    ) -> Result<ValueId> {
        let mut operands = vec![x];
        operands.extend((0..self.count).map(|index| self.tap(model, index, &channels)));
        model.op(name, Op::Convolve, &operands)
    }

    /// Convolves all channels with taps that are `dilation` positions apart.
    pub fn apply_dilated(
        &self,
        model: &mut Importer,
        name: &str,
        channels: u32,
        dilation: u32,
        x: ValueId,
    ) -> Result<ValueId> {
        let latest = keep_latest(model, &format!("{name}.latest"), x, 1, (self.count - 1) * dilation + 1)?;
        let mut sum = None;
        for index in 0..self.count {
            let (tap, lag) = (self.tap(model, index, &(0..channels)), (self.count - 1 - index) * dilation);
            let earlier = model.op(&format!("{name}.input{index}"), Op::CacheRead { lag }, &[latest])?;
            let term = model.mul(&format!("{name}.term{index}"), earlier, tap)?;
            sum = Some(sum.map_or(Ok(term), |sum| model.add(&format!("{name}.sum{index}"), term, sum))?);
        }
        Ok(sum.expect("there is a tap"))
    }

    fn tap(&self, model: &mut Importer, index: u32, channels: &Range<u32>) -> ValueId {
        let slice = RowSlice { period: self.count, offset: channels.start * self.count + index, count: 1 };
        let mut tap = self.all.part(&format!("tap{index}"), slice);
        tap.weight.shape = WeightShape::Vector { length: channels.end - channels.start };
        model.weight(tap)
    }
}

/// A convolution between two gates.
pub fn gated_convolution(model: &mut Importer, x: ValueId) -> Result<ValueId> {
    let width = model.width;
    let joined = model.linear("shortconv.in_proj", 3 * width, width)?;
    let [before, after, inputs] = interleaved([width; 3]);
    let before = apply_linear(model, "shortconv.gate_before", joined.part("before", before), x)?;
    let inputs = apply_linear(model, "shortconv.inputs", joined.part("inputs", inputs), x)?;
    let inputs = model.mul("shortconv.gated_inputs", before, inputs)?;
    let taps = Taps::read(model, "shortconv.l_cache", "shortconv.conv.weight", &[width])?;
    let mixed = taps.apply(model, "shortconv.conv", 0..width, inputs)?;
    let after = apply_linear(model, "shortconv.gate_after", joined.part("after", after), x)?;
    let gated = model.mul("shortconv.gated", mixed, after)?;
    project(model, "shortconv.out_proj", gated, width, width)
}
