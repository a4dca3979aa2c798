//! Hyper-connections: several residual streams side by side in a row. Each token sets how a block reads them, and
//! how its result is added to them.

use sinter_ir::{Blend, Op, RowSlice, StreamFactors, Unary, ValueId, WeightShape};

use super::primitives::{Norm, apply_linear, project};
use crate::import::hyperparameters::limits;
use crate::import::parameter::interleaved;
use crate::import::{Importer, Result};

const MOST_STREAMS: u32 = 8;
/// A matrix has a multiple of this many columns.
const COLUMNS: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Streams {
    pub count: u32,
    pub mixer: Mixer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Manifold-constrained (mHC): the streams also flow into each other.
    Balanced,
    /// The same, but the output is their mean, and an MTP block has only one.
    BalancedThenMean,
    /// A block reads the mean of the normalized streams, each number under a gate of low rank.
    Gated,
}

impl Streams {
    pub fn read(model: &Importer, mixer: Mixer) -> Result<Self> {
        let count = model.keys.required_count("hyper_connection.count", MOST_STREAMS)?;
        // It only repeats the width of all streams.
        model.keys.value("embedding_length_out");
        Ok(Self { count, mixer })
    }

    /// Every stream starts as `x`.
    pub fn repeat(self, model: &mut Importer, name: &str, x: ValueId) -> Result<ValueId> {
        model.op(name, Op::Blend(Blend { inputs: 1, outputs: self.count, first: 0 }), &[x])
    }

    pub fn mean(self, model: &mut Importer, name: &str, streams: ValueId) -> Result<ValueId> {
        let sum = model.op(&format!("{name}.sum"), self.gather(), &[streams])?;
        model.unary(name, Unary::Scale((self.count as f32).recip()), sum)
    }

    /// Normalizes each stream, with gains of its own.
    pub fn normalize(self, model: &mut Importer, stem: &str, streams: ValueId) -> Result<ValueId> {
        let (name, width) = (format!("{stem}.weight"), model.width);
        let rows = if model.rows_of(&name)? == 1 { 1 } else { self.count };
        let gain = model.flattened(&name, rows, self.count / rows * width)?;
        Norm::Rms.apply_with_gain(model, stem, streams, width, gain)
    }

    /// Adds a block, whose mixer's tensors start with `stem`.
    pub fn add(
        self,
        model: &mut Importer,
        stem: &str,
        streams: ValueId,
        block: impl FnOnce(&mut Importer, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let count = self.count;
        let (x, factors) = self.read_for(model, stem, streams, true)?;
        let (update, factors) = (block(model, x)?, factors.expect("they were asked for"));
        let is_gated = self.mixer == Mixer::Gated;
        let spread = Blend { inputs: 1, outputs: count, first: if is_gated { 0 } else { count } };
        let updates = model.op(&format!("{stem}.updates"), Op::Blend(spread), &[update, factors])?;
        let flow = Op::Blend(Blend { inputs: count, outputs: count, first: 2 * count });
        let kept =
            if is_gated { streams } else { model.op(&format!("{stem}.kept"), flow, &[streams, factors])? };
        model.add(&format!("{stem}.streams"), updates, kept)
    }

    /// The one stream that the output follows from.
    pub fn collapse(self, model: &mut Importer, stem: &str, streams: ValueId) -> Result<ValueId> {
        match self.mixer {
            Mixer::BalancedThenMean => self.mean(model, stem, streams),
            _ => Ok(self.read_for(model, stem, streams, false)?.0),
        }
    }

    /// A block's input, and if it `writes`, the factors for that.
    fn read_for(
        self,
        model: &mut Importer,
        stem: &str,
        streams: ValueId,
        writes: bool,
    ) -> Result<(ValueId, Option<ValueId>)> {
        if self.mixer == Mixer::Gated {
            return self.read_gated(model, stem, streams, writes);
        }
        let (keys, count, wide) = (model.keys, self.count, self.count * model.width);
        let settings = StreamFactors {
            streams: count,
            iterations: keys.required_count("hyper_connection.sinkhorn_iterations", 1000)?,
            epsilon: keys.required("hyper_connection.epsilon", keys.number("hyper_connection.epsilon")?)?,
        };
        let (parts, columns) = if writes { (3, count * (2 + count)) } else { (1, count) };
        let unit = Norm::Rms.apply_without_gain(model, &format!("{stem}.unit"), streams, wide)?;
        let logits = project(model, &format!("{stem}_fn"), unit, wide, columns)?;
        let scales = model.vector(&format!("{stem}_scale.weight"), parts)?;
        let biases = model.vector(&format!("{stem}_base.weight"), columns)?;
        let operands = [logits, model.weight(scales), model.weight(biases)];
        let factors = model.op(&format!("{stem}.factors"), Op::StreamFactors(settings), &operands)?;
        Ok((model.op(stem, self.gather(), &[streams, factors])?, writes.then_some(factors)))
    }

    fn read_gated(
        self,
        model: &mut Importer,
        stem: &str,
        streams: ValueId,
        writes: bool,
    ) -> Result<(ValueId, Option<ValueId>)> {
        let (count, wide) = (self.count, self.count * model.width);
        let rank = model.keys.required_count("hyper_connection.low_rank", limits::WIDTH)?;
        let name = |part: &str| format!("{stem}_{part}");
        let (to_narrow, to_factors) = if model.has(&name("down_inject.weight")) {
            let joined = model.linear(&name("down_inject"), rank + count, wide)?;
            let [narrow_rows, factor_rows] = interleaved([rank, count]);
            (joined.part("down", narrow_rows), Some(joined.part("inject", factor_rows)))
        } else {
            let to_narrow = model.linear(&name("down"), rank, wide)?;
            (to_narrow, writes.then(|| model.linear(&name("inject"), count, wide)).transpose()?)
        };
        let normalized = self.normalize(model, &name("norm"), streams)?;
        let activated = |model: &mut Importer, part: &str, linear, activation| {
            let product = apply_linear(model, &name(part), linear, normalized)?;
            let mean =
                model.unary(&name(&format!("{part}.mean")), Unary::Scale((count as f32).recip()), product)?;
            model.unary(&name(&format!("{part}.activated")), activation, mean)
        };
        let narrow = activated(model, "down", to_narrow, Unary::Silu)?;
        let factors = to_factors.filter(|_| writes).map(|linear| {
            let halves = activated(model, "inject", linear, Unary::Sigmoid)?;
            model.unary(&name("inject.factors"), Unary::Scale(2.0), halves)
        });
        let factors = factors.transpose()?;
        let gates = widen(model, &name("up"), narrow, rank, wide)?;
        let gates = model.unary(&name("up.gates"), Unary::Sigmoid, gates)?;
        let gated = model.mul(&name("gated"), normalized, gates)?;
        Ok((self.mean(model, stem, gated)?, factors))
    }

    fn gather(self) -> Op {
        Op::Blend(Blend { inputs: self.count, outputs: 1, first: 0 })
    }
}

/// As [`project`]. A matrix that is too narrow for a matmul is taken column by column.
fn widen(model: &mut Importer, stem: &str, x: ValueId, columns: u32, rows: u32) -> Result<ValueId> {
    if columns >= COLUMNS {
        return project(model, stem, x, columns, rows);
    }
    let (matrix, mut sum) = (model.flattened(&format!("{stem}.weight"), rows, columns)?, None);
    for first in 0..columns {
        let mut column =
            matrix.part(&first.to_string(), RowSlice { period: columns, offset: first, count: 1 });
        column.weight.shape = WeightShape::Vector { length: rows };
        let column = model.weight(column);
        let factor =
            model.op(&format!("{stem}.factor{first}"), Op::Spread { first, count: 1, times: rows }, &[x])?;
        let term = model.mul(&format!("{stem}.term{first}"), factor, column)?;
        sum = Some(sum.map_or(Ok(term), |sum| model.add(&format!("{stem}.sum{first}"), term, sum))?);
    }
    Ok(sum.expect("a matrix has a column"))
}
