//! The dot product of a group of integer weights with a group of 8-bit activations.
//!
//! Every kernel that multiplies integers does so here, which is why a CPU's results do not depend
//! on the kernel that a batch size selects.

use crate::Dot;
use crate::format::{GROUP, Group, Integers};
use crate::lang::*;
use crate::storage::Int8Block;

/// A group of weights for each lane.
pub(super) trait Weights {
    fn lanes(&self) -> u32;
    fn quad(&self, index: u32) -> Val;
    fn scale(&self, span: u32) -> Val;
    fn offset(&self, span: u32) -> Val;

    /// Whether it keeps each quad as its [`halves`](Self::halves), and not whole.
    fn has_halves(&self) -> bool {
        false
    }

    fn halves(&self, index: u32) -> [Val; 2] {
        halves_of(self.quad(index))
    }
}

/// Weights straight from their decoder.
pub(super) struct Decoded<'a> {
    integers: &'a Integers,
    group: Group<'a>,
    quads: [Val; 8],
}

/// Weights that are worked out in full, for use in several branches.
pub(super) struct Prepared {
    quads: [Val; 8],
    scales: Vec<Val>,
    offsets: Vec<Val>,
}

/// One group of a block of activations.
pub(super) struct Activations<'a> {
    pub block: Int8Block,
    pub group: u32,
    pub word: Box<dyn Fn(u32) -> Val + 'a>,
}

/// Sums for a tile of weights by activations, still to be multiplied by the activations' scales.
pub(super) struct Unscaled<'a> {
    integers: &'a Integers,
    dot: Dot,
    sums: Vec<Vec<Option<Val>>>,
}

impl<'a> Decoded<'a> {
    pub fn new(integers: &'a Integers, group: Group<'a>) -> Self {
        Self { integers, quads: (integers.quads)(&group), group }
    }
}

impl Weights for Decoded<'_> {
    fn lanes(&self) -> u32 {
        self.quads[0].lanes()
    }

    fn quad(&self, index: u32) -> Val {
        self.quads[index as usize]
    }

    fn scale(&self, span: u32) -> Val {
        (self.integers.scale)(&self.group, span)
    }

    fn offset(&self, span: u32) -> Val {
        self.integers.offset.expect("the format has offsets")(&self.group, span)
    }
}

impl Prepared {
    /// Also gives the format that the prepared integers have.
    pub fn new(integers: &Integers, dot: Dot, groups: &[Group]) -> (Vec<Self>, Integers) {
        let (flip, spans) = (flipped_bit(integers, dot), 0..GROUP / integers.span);
        let prepare = |group: &Group| Self {
            quads: (integers.quads)(group).map(|quad| quad ^ (flip * 0x0101_0101)),
            scales: spans.clone().map(|span| (integers.scale)(group, span)).collect(),
            offsets: spans.clone().filter_map(|span| Some(integers.offset?(group, span))).collect(),
        };
        let format =
            Integers { max: integers.max - flip, bias: integers.bias.wrapping_sub(flip), ..*integers };
        (groups.iter().map(prepare).collect(), format)
    }
}

impl Weights for Prepared {
    fn lanes(&self) -> u32 {
        self.quads[0].lanes()
    }

    fn quad(&self, index: u32) -> Val {
        self.quads[index as usize]
    }

    fn scale(&self, span: u32) -> Val {
        self.scales[span as usize]
    }

    fn offset(&self, span: u32) -> Val {
        self.offsets[span as usize]
    }
}

impl Activations<'_> {
    pub fn scale(&self) -> Val {
        (self.word)(self.block.scale()).bits_to_float()
    }

    fn quad(&self, index: u32) -> Val {
        (self.word)(self.group * GROUP / 4 + index)
    }

    fn negated_sum(&self, span: u32, index: u32) -> Val {
        if self.block.0 == GROUP && index == 1 {
            return self.negated_sum(GROUP, 0) - self.negated_sum(span, 0);
        }
        (self.word)(self.block.negated_sums(span) + self.group * GROUP / span + index)
    }

    fn float_sum(&self, span: u32, index: u32) -> Val {
        if self.block.0 == GROUP && span < GROUP {
            return (-self.negated_sum(span, index)).to_float();
        }
        (self.word)(self.block.float_sums(span) + self.group * GROUP / span + index).bits_to_float()
    }
}

impl<'a> Unscaled<'a> {
    pub fn new(integers: &'a Integers, dot: Dot, weights: usize, activations: usize) -> Self {
        Self { integers, dot, sums: vec![vec![None; activations]; weights] }
    }

    /// Goes on from earlier sums.
    pub fn resume(integers: &'a Integers, dot: Dot, sums: &[Vec<Var>]) -> Self {
        Self {
            integers,
            dot,
            sums: sums.iter().map(|sums| sums.iter().map(|sum| Some(sum.get())).collect()).collect(),
        }
    }

    pub fn get(&self, weights: usize, activations: usize) -> Val {
        self.sums[weights][activations].expect("a group was added")
    }

    /// Adds a group's dot products to the rows of the tile from `first` on.
    pub fn add(&mut self, first: usize, weights: &[impl Weights], activations: &[Activations]) {
        for index in 0..GROUP / self.integers.span {
            let dots = self.dots(weights, activations, index);
            self.add_span(first, weights, activations, index, |weights, activations| {
                dots[weights][activations]
            });
        }
    }

    /// Adds one span of a group. `dot` gives its exact dot product, less its bias, for a place in the tile.
    pub fn add_span(
        &mut self,
        first: usize,
        weights: &[impl Weights],
        activations: &[Activations],
        index: u32,
        dot: impl Fn(usize, usize) -> Val,
    ) {
        let Integers { span, offset, .. } = *self.integers;
        for (row, (weights, sums)) in weights.iter().zip(&mut self.sums[first..]).enumerate() {
            let scale = weights.scale(index);
            for (column, sum) in sums.iter_mut().enumerate() {
                let dot = dot(row, column).to_float();
                *sum = Some(sum.map_or_else(|| dot * scale, |sum| dot.mul_add(scale, sum)));
            }
        }
        if offset.is_some() {
            let offsets: Vec<Val> = weights.iter().map(|weights| weights.offset(index)).collect();
            for (column, activations) in activations.iter().enumerate() {
                let total = activations.float_sum(span, index);
                for (offset, sums) in offsets.iter().zip(&mut self.sums[first..]) {
                    sums[column] = sums[column].map(|sum| offset.mul_add(total, sum));
                }
            }
        }
    }

    /// The exact dot products of one span, less its bias.
    fn dots(&self, weights: &[impl Weights], activations: &[Activations], index: u32) -> Vec<Vec<Val>> {
        let Integers { span, bias, max, .. } = *self.integers;
        let quads: Vec<u32> = (index * span / 4..(index + 1) * span / 4).collect();
        let sweep = |quads: &[u32], sums: &mut Vec<Vec<Val>>, part: &dyn Fn(Val) -> Val| {
            for &quad in quads {
                let unsigned: Vec<Val> = weights.iter().map(|weights| part(weights.quad(quad))).collect();
                for (column, activations) in activations.iter().enumerate() {
                    let signed = activations.quad(quad);
                    for (sums, &unsigned) in sums.iter_mut().zip(&unsigned) {
                        sums[column] = match self.dot {
                            Dot::Quads => sums[column].dot4(unsigned, signed),
                            Dot::SignedQuads => sums[column].signed_dot4(unsigned, signed),
                            Dot::Pairs => sums[column].dot_pairs(unsigned, signed),
                        };
                    }
                }
            }
        };
        let lanes = weights[0].lanes();
        let flip = flipped_bit(self.integers, self.dot);
        let bias = bias.wrapping_sub(flip);
        let start = |activations: &Activations| {
            if bias == 0 { int(0) } else { activations.negated_sum(span, index).splat(lanes) * bias }
        };
        if self.dot != Dot::Pairs {
            let mut sums = vec![activations.iter().map(start).collect(); weights.len()];
            sweep(&quads, &mut sums, &|quad| quad ^ (flip * 0x0101_0101));
            return sums;
        }

        if weights[0].has_halves() {
            let starts: Vec<Val> = activations.iter().map(start).collect();
            return weights
                .iter()
                .map(|weights| dots_of_halves(weights, &quads, activations, &starts))
                .collect();
        }
        // 16-bit sums take as many quads as cannot overflow. Bytes too large for even one go by
        // their halves.
        let (shifts, run): (&[u32], _) =
            if fitting(max) == 0 { (&[0, 4], fitting(15)) } else { (&[0], fitting(max)) };
        let mut sums = vec![vec![int(0); activations.len()]; weights.len()];
        for &shift in shifts {
            for quads in quads.chunks(run) {
                let mut pairs = vec![vec![int(0); activations.len()]; weights.len()];
                sweep(quads, &mut pairs, &|quad| {
                    if shifts.len() == 1 { quad } else { (quad >> shift) & 0x0f0f_0f0f }
                });
                for (sum, pairs) in sums.iter_mut().flatten().zip(pairs.into_iter().flatten()) {
                    *sum = *sum + (pairs.add_halves() << shift);
                }
            }
        }
        let starts: Vec<Val> = activations.iter().map(start).collect();
        sums.into_iter()
            .map(|sums| sums.into_iter().zip(&starts).map(|(sum, &start)| sum + start).collect())
            .collect()
    }
}

/// Whether the weights are too large for [`Dot::Pairs`] to multiply whole.
pub(super) fn goes_by_halves(integers: &Integers, dot: Dot) -> bool {
    dot == Dot::Pairs && fitting(integers.max) == 0
}

/// The quads of weights up to `max` whose products a 16-bit sum holds.
fn fitting(max: u32) -> usize {
    (i16::MAX as u32 / (2 * 127 * max)) as usize
}

/// The low and the high four bits of each byte.
pub(super) fn halves_of(quad: Val) -> [Val; 2] {
    [quad & 0x0f0f_0f0f, (quad >> 4) & 0x0f0f_0f0f]
}

/// Both halves meet each quad of activations while it is in a register.
fn dots_of_halves(
    weights: &impl Weights,
    quads: &[u32],
    activations: &[Activations],
    starts: &[Val],
) -> Vec<Val> {
    let mut pairs = vec![[int(0); 2]; activations.len()];
    for &quad in quads {
        let halves = weights.halves(quad);
        for (pairs, activations) in pairs.iter_mut().zip(activations) {
            let signed = activations.quad(quad);
            *pairs = [0, 1].map(|half| pairs[half].dot_pairs(halves[half], signed));
        }
    }
    pairs
        .iter()
        .zip(starts)
        .map(|([low, high], &start)| low.add_halves() + (high.add_halves() << 4) + start)
        .collect()
}

/// Flipping the top bit of an unsigned byte gives the signed byte that is 128 less.
fn flipped_bit(integers: &Integers, dot: Dot) -> u32 {
    if dot == Dot::SignedQuads && integers.max > 127 { 0x80 } else { 0 }
}
