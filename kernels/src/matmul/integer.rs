//! The dot product of a group of integer weights with a group of 8-bit activations.
//!
//! Every kernel that multiplies integers does so here or, by its format and processor alone, in `cpu/stepped.rs`.
//! That is why a CPU's results do not depend on the kernel that a batch size selects.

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

    /// A quad less its bias, as signed bytes. Only for a format that [goes by its signs](goes_by_signs).
    fn signed_quad(&self, integers: &Integers, index: u32) -> Val {
        less_bias(integers, self.quad(index))
    }
}

/// Weights straight from their decoder.
pub(super) struct Decoded<'a> {
    pub integers: &'a Integers,
    pub group: Group<'a>,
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
        self.integers.scale.of(&self.group, span)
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
            scales: spans.clone().map(|span| integers.scale.of(group, span)).collect(),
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

    pub fn quad(&self, index: u32) -> Val {
        (self.word)(self.group * GROUP / 4 + index)
    }

    fn negated_sum(&self, span: u32, index: u32) -> Val {
        if self.block.0 == GROUP && index == 1 {
            return self.negated_sum(GROUP, 0) - self.negated_sum(span, 0);
        }
        (self.word)(self.block.negated_sums(span) + self.group * GROUP / span + index)
    }

    /// See [`Int8Block::centring`].
    pub fn centring(&self, index: u32) -> Val {
        (self.word)(self.block.centring() + 2 * self.group + index)
    }

    pub fn float_sum(&self, span: u32, index: u32) -> Val {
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
        if goes_by_signs(self.integers, self.dot) {
            return self.dots_by_signs(weights, activations, &quads);
        }
        let flip = flipped_bit(self.integers, self.dot);
        let sweep = |quads: &[u32], sums: &mut Vec<Vec<Val>>| {
            for &quad in quads {
                let unsigned: Vec<Val> =
                    weights.iter().map(|weights| weights.quad(quad) ^ (flip * 0x0101_0101)).collect();
                add_quad(sums, self.dot, &unsigned, activations, quad);
            }
        };
        let lanes = weights[0].lanes();
        let bias = bias.wrapping_sub(flip);
        let start = |activations: &Activations| {
            if bias == 0 { int(0) } else { activations.negated_sum(span, index).splat(lanes) * bias }
        };
        if self.dot != Dot::Pairs {
            let mut sums = vec![activations.iter().map(start).collect(); weights.len()];
            sweep(&quads, &mut sums);
            return sums;
        }

        // 16-bit sums take as many quads as cannot overflow.
        let mut sums = vec![vec![int(0); activations.len()]; weights.len()];
        for quads in quads.chunks(fitting(max)) {
            let mut pairs = vec![vec![int(0); activations.len()]; weights.len()];
            sweep(quads, &mut pairs);
            for (sum, pairs) in sums.iter_mut().flatten().zip(pairs.into_iter().flatten()) {
                *sum = *sum + pairs.add_halves();
            }
        }
        let starts: Vec<Val> = activations.iter().map(start).collect();
        sums.into_iter()
            .map(|sums| sums.into_iter().zip(&starts).map(|(sum, &start)| sum + start).collect())
            .collect()
    }

    /// The activations take the weights' signs, which leaves magnitudes small enough for a pair of products.
    fn dots_by_signs(
        &self,
        weights: &[impl Weights],
        activations: &[Activations],
        quads: &[u32],
    ) -> Vec<Vec<Val>> {
        let mut sums = vec![vec![int(0); activations.len()]; weights.len()];
        for &quad in quads {
            let with_magnitudes = |signed: Val| (signed, signed.apply_signs(signed));
            let weights: Vec<_> = weights
                .iter()
                .map(|weights| with_magnitudes(weights.signed_quad(self.integers, quad)))
                .collect();
            for (column, activations) in activations.iter().enumerate() {
                let bytes = activations.quad(quad);
                for (sums, &(signs, magnitudes)) in sums.iter_mut().zip(&weights) {
                    sums[column] =
                        sums[column] + int(0).dot_pairs(magnitudes, bytes.apply_signs(signs)).add_halves();
                }
            }
        }
        sums
    }
}

/// Adds the products of one quad to a tile's sums, which has a list for each of `weights`.
pub(super) fn add_quad(
    sums: &mut [Vec<Val>],
    dot: Dot,
    weights: &[Val],
    activations: &[Activations],
    quad: u32,
) {
    for (column, activations) in activations.iter().enumerate() {
        let signed = activations.quad(quad);
        for (sums, &weights) in sums.iter_mut().zip(weights) {
            sums[column] = match dot {
                Dot::Quads => sums[column].dot4(weights, signed),
                Dot::SignedQuads => sums[column].signed_dot4(weights, signed),
                Dot::Pairs => sums[column].dot_pairs(weights, signed),
            };
        }
    }
}

/// Whether the weights are too large for [`Dot::Pairs`] to multiply as unsigned bytes.
pub(super) fn goes_by_signs(integers: &Integers, dot: Dot) -> bool {
    dot == Dot::Pairs && fitting(integers.max) == 0
}

/// The quads of weights up to `max` whose products a 16-bit sum holds.
pub(super) fn fitting(max: u32) -> usize {
    (i16::MAX as u32 / (2 * 127 * max)) as usize
}

/// With its top bit flipped, a byte that is 128 too large is the signed byte.
pub(super) fn less_bias(&Integers { bias, max, .. }: &Integers, bytes: Val) -> Val {
    assert!(bias <= 128 && max - bias < 128, "a weight fits a signed byte");
    if bias == 0 { bytes } else { (bytes + (128 - bias) * 0x0101_0101) ^ 0x8080_8080_u32 }
}

/// Flipping the top bit of an unsigned byte gives the signed byte that is 128 less.
fn flipped_bit(integers: &Integers, dot: Dot) -> u32 {
    if dot == Dot::SignedQuads && integers.max > 127 { 0x80 } else { 0 }
}
