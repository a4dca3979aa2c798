//! K-quants on a processor without VNNI, which multiplies bytes into pairs of 16-bit sums.
//!
//! Widening such a pair takes a multiplication anyway. So it also applies the span's integer scale, and a block of
//! 256 is converted to a float once:
//!
//! ```text
//! unit * float(sum of count * dot product) + sum of offset * sum of activations
//! ```
//!
//! The matvec and the matmul both work in this order, so their results have the same bits.

use crate::Dot;
use crate::format::{GROUP, Integers, Scale, Steps};
use crate::lang::*;
use crate::matmul::integer::{Activations, Decoded, Weights, add_quad, fitting};
use crate::storage::CENTRE;

/// A group of weights with [`Steps`], for each lane.
pub(super) trait SteppedWeights: Weights {
    fn unit(&self) -> Val;
    /// A span's scale in units, in both halves of the word.
    fn counts(&self, span: u32) -> Val;
    /// A span's offset, with any bias that [`Stepped::add_dots`] leaves out.
    fn whole_offset(&self, span: u32) -> Val;
}

#[derive(Clone, Copy)]
pub(super) struct Stepped<'a>(&'a Integers);

impl<'a> Stepped<'a> {
    pub fn of(integers: &'a Integers, dot: Dot) -> Option<Self> {
        (dot == Dot::Pairs && matches!(integers.scale, Scale::Stepped(_))).then_some(Self(integers))
    }

    /// Six-bit weights overflow 16 bits within a span, but less their bias they do not. Sums that start
    /// from the bias's share therefore end right, however they wrap on the way.
    fn is_centred(self) -> bool {
        self.0.bias == CENTRE && self.0.span == 16
    }

    pub fn has_offsets(self) -> bool {
        self.0.offset.is_some() || (self.0.bias != 0 && !self.is_centred())
    }

    /// Adds one group's scaled dot products to the integers of a tile, which has a list for each of `weights`.
    pub fn add_dots(
        self,
        dots: &mut [Vec<Val>],
        weights: &[impl SteppedWeights],
        activations: &[Activations],
    ) {
        let span_quads = self.0.span / 4;
        let run = if self.is_centred() { span_quads } else { span_quads.min(fitting(self.0.max) as u32) };
        for first in (0..GROUP / 4).step_by(run as usize) {
            let span = first / span_quads;
            let start = |row: &Activations| if self.is_centred() { row.centring(span) } else { int(0) };
            let mut pairs: Vec<Vec<Val>> = vec![activations.iter().map(start).collect(); weights.len()];
            for quad in first..first + run {
                let unsigned: Vec<Val> = weights.iter().map(|weights| weights.quad(quad)).collect();
                add_quad(&mut pairs, Dot::Pairs, &unsigned, activations, quad);
            }
            for ((dots, pairs), weights) in dots.iter_mut().zip(pairs).zip(weights) {
                let counts = weights.counts(span);
                dots.iter_mut().zip(pairs).for_each(|(dot, pairs)| *dot = *dot + pairs.dot_halves(counts));
            }
        }
    }

    /// Turns a block's integers into floats, which its activations' scales have still to multiply.
    /// `group` gives the weights and the activations of each of its groups.
    pub fn finish<'b, W: SteppedWeights>(
        self,
        dots: &[Vec<Val>],
        groups: u32,
        group: impl Fn(u32) -> (Vec<W>, Vec<Activations<'b>>),
    ) -> Vec<Vec<Val>> {
        let in_units = |(dots, weights): (&Vec<Val>, W)| {
            let unit = weights.unit();
            dots.iter().map(|dot| dot.to_float() * unit).collect()
        };
        let mut sums: Vec<Vec<Val>> = dots.iter().zip(group(0).0).map(in_units).collect();
        if !self.has_offsets() {
            return sums;
        }
        for (weights, activations) in (0..groups).map(group) {
            for span in 0..GROUP / self.0.span {
                let offsets: Vec<Val> = weights.iter().map(|weights| weights.whole_offset(span)).collect();
                for (row, activations) in activations.iter().enumerate() {
                    let total = activations.float_sum(self.0.span, span);
                    for (sums, offset) in sums.iter_mut().zip(&offsets) {
                        sums[row] = offset.mul_add(total, sums[row]);
                    }
                }
            }
        }
        sums
    }
}

impl Decoded<'_> {
    fn steps(&self) -> Steps {
        match self.integers.scale {
            Scale::Stepped(steps) => steps,
            Scale::Float(_) => unreachable!("the format has steps"),
        }
    }
}

impl SteppedWeights for Decoded<'_> {
    fn unit(&self) -> Val {
        (self.steps().unit)(&self.group)
    }

    fn counts(&self, span: u32) -> Val {
        let Steps { count, zero, .. } = self.steps();
        let count = count(&self.group, span) - zero;
        (count & 0xffff) | (count << 16)
    }

    fn whole_offset(&self, span: u32) -> Val {
        match (self.integers.offset, self.integers.bias) {
            (None, bias) => self.scale(span) * -(bias as f32),
            (Some(_), 0) => self.offset(span),
            (Some(_), _) => unreachable!("no format with steps has both an offset and a bias"),
        }
    }
}
