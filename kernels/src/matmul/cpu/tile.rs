//! The sums of a register tile: a few vectors of matrix rows by a few rows of activations.

use sinter_ir::Encoding;

use super::Strip;
use super::stepped::{Stepped, SteppedWeights};
use crate::format::{GROUP, Integers};
use crate::lang::*;
use crate::matmul::integer::{Activations, Unscaled};
use crate::storage::Int8Block;

pub(super) struct Tile {
    places: Vec<Vec<Ptr>>,
    /// Sums that change only once in a long block stay in memory, and leave the registers to it.
    registers: Option<Vec<Vec<Var>>>,
    lanes: u32,
}

impl Tile {
    /// Picks up the results of `rows` rows from `first`, or starts them at zero if `fresh`.
    pub fn open(strip: &Strip, first: Val, rows: u32, fresh: Val) -> Self {
        let (lanes, start) = (strip.cpu.lanes, strip.results.at(first, strip.result_stride));
        let row_places = |vector: u32| {
            (0..rows).map(|row| start.plus(row * strip.result_stride + 4 * vector * lanes)).collect()
        };
        let places: Vec<Vec<Ptr>> = (0..strip.weights.len() as u32).map(row_places).collect();
        when(fresh, || places.iter().flatten().for_each(|place| place.store(F32, float(0.0).splat(lanes))));
        let in_registers = !matches!(strip.matmul.encoding, Encoding::Int8 { block } if block > GROUP);
        let load = |places: &Vec<Ptr>| places.iter().map(|place| Var::new(place.load(F32, lanes))).collect();
        Self { registers: in_registers.then(|| places.iter().map(load).collect()), places, lanes }
    }

    pub fn close(self) {
        for (sum, place) in self.registers.iter().flatten().flatten().zip(self.places.iter().flatten()) {
            place.store(F32, sum.get());
        }
    }

    /// Adds one block of activations from each input. `add_group` adds the dot products of one of
    /// the block's groups.
    pub fn add_block(
        &self,
        strip: &Strip,
        integers: &Integers,
        blocks: &[Ptr],
        add_group: impl Fn(&mut Unscaled, u32, &[Activations]),
    ) {
        let block = Int8Block(strip.layout.format.activation_block());
        let mut unscaled = Unscaled::new(integers, strip.cpu.dot, self.places.len(), blocks.len());
        for group in 0..block.0 / GROUP {
            add_group(&mut unscaled, group, &activations(block, blocks, group));
        }
        self.add_scaled(block, blocks, |vector, row| unscaled.get(vector, row));
    }

    /// As [`Self::add_block`], with a loop over the groups. Unrolled, a tile's code for a long
    /// block would pass a core's cache of decoded instructions.
    pub fn add_block_in_loop(
        &self,
        strip: &Strip,
        integers: &Integers,
        blocks: &[Ptr],
        add_group: impl Fn(&mut Unscaled, Val, &[Activations]),
    ) {
        let block = Int8Block(strip.layout.format.activation_block());
        if block.0 == GROUP {
            return self.add_block(strip, integers, blocks, |sums, _, activations| {
                add_group(sums, int(0), activations)
            });
        }
        let zeros = || blocks.iter().map(|_| Var::new(float(0.0).splat(self.lanes))).collect();
        let sums: Vec<Vec<Var>> = self.places.iter().map(|_| zeros()).collect();
        repeat(block.0 / GROUP, |group| {
            let mut unscaled = Unscaled::resume(integers, strip.cpu.dot, &sums);
            add_group(&mut unscaled, group, &activations_in_loop(block, blocks, integers.span, group));
            for (vector, sums) in sums.iter().enumerate() {
                sums.iter().enumerate().for_each(|(row, sum)| sum.set(unscaled.get(vector, row)));
            }
        });
        self.add_scaled(block, blocks, |vector, row| sums[vector][row].get());
    }

    /// As [`Self::add_block`], for stepped weights. `weights` gives a group's for each vector, and
    /// `meanwhile` runs before each group.
    pub fn add_stepped_block<W: SteppedWeights>(
        &self,
        strip: &Strip,
        stepped: Stepped,
        blocks: &[Ptr],
        weights: impl Fn(u32) -> Vec<W>,
        meanwhile: impl Fn(u32),
    ) {
        let block = Int8Block(strip.layout.format.activation_block());
        let mut dots = vec![vec![int(0); blocks.len()]; self.places.len()];
        for group in 0..block.0 / GROUP {
            meanwhile(group);
            stepped.add_dots(&mut dots, &weights(group), &activations(block, blocks, group));
        }
        self.add_stepped_dots(stepped, block, blocks, &dots, weights);
    }

    /// The same with a loop over the groups.
    pub fn add_stepped_block_in_loop<W: SteppedWeights>(
        &self,
        strip: &Strip,
        stepped: Stepped,
        blocks: &[Ptr],
        weights: impl Fn(Val) -> Vec<W>,
        meanwhile: impl Fn(Val),
    ) {
        let block = Int8Block(strip.layout.format.activation_block());
        let zeros = || blocks.iter().map(|_| Var::new(int(0).splat(self.lanes))).collect();
        let dots: Vec<Vec<Var>> = self.places.iter().map(|_| zeros()).collect();
        let values = || -> Vec<Vec<Val>> {
            dots.iter().map(|dots| dots.iter().map(|dot| dot.get()).collect()).collect()
        };
        repeat(block.0 / GROUP, |group| {
            meanwhile(group);
            let mut later = values();
            stepped.add_dots(&mut later, &weights(group), &activations_in_loop(block, blocks, 16, group));
            dots.iter().flatten().zip(later.into_iter().flatten()).for_each(|(dot, later)| dot.set(later));
        });
        self.add_stepped_dots(stepped, block, blocks, &values(), |group| weights(int(group)));
    }

    /// Adds the integers that a whole block of stepped weights gave.
    fn add_stepped_dots<W: SteppedWeights>(
        &self,
        stepped: Stepped,
        block: Int8Block,
        blocks: &[Ptr],
        dots: &[Vec<Val>],
        weights: impl Fn(u32) -> Vec<W>,
    ) {
        let sums = stepped
            .finish(dots, block.0 / GROUP, |group| (weights(group), activations(block, blocks, group)));
        self.add_scaled(block, blocks, |vector, row| sums[vector][row]);
    }

    /// Adds one column: a vector of float weights times a float from each input.
    pub fn add_column(&self, weights: &[Val], inputs: impl Iterator<Item = Ptr>) {
        for (row, input) in inputs.enumerate() {
            let x = input.load_float();
            weights.iter().enumerate().for_each(|(vector, &weight)| self.add(vector, row, weight, x));
        }
    }

    /// Adds each vector's sum for each row, times the scale of that row's block.
    fn add_scaled(&self, block: Int8Block, blocks: &[Ptr], sum: impl Fn(usize, usize) -> Val) {
        for (row, start) in blocks.iter().enumerate() {
            let scale = start.plus(4 * block.scale()).load_int().bits_to_float();
            (0..self.places.len()).for_each(|vector| self.add(vector, row, sum(vector, row), scale));
        }
    }

    fn add(&self, vector: usize, row: usize, a: Val, b: Val) {
        let place = self.places[vector][row];
        match &self.registers {
            Some(registers) => registers[vector][row].update(|sum| a.mul_add(b, sum)),
            None => place.store(F32, a.mul_add(b, place.load(F32, self.lanes))),
        }
    }
}

/// One group of each of `blocks`.
fn activations(block: Int8Block, blocks: &[Ptr], group: u32) -> Vec<Activations<'static>> {
    let read = |&start: &Ptr| Activations {
        block,
        group,
        word: Box::new(move |word| start.plus(4 * word).load_int()),
    };
    blocks.iter().map(read).collect()
}

/// The same for a group that a loop picks, whose sums are of `span` columns.
fn activations_in_loop(block: Int8Block, blocks: &[Ptr], span: u32, group: Val) -> Vec<Activations<'static>> {
    let read = |&start: &Ptr| {
        // From one group to the next, its bytes are further apart than its sums.
        let stride = move |word: u32| if word < block.scale() { GROUP } else { 4 * GROUP / span };
        let word = Box::new(move |word| start.at(group, stride(word)).plus(4 * word).load_int());
        Activations { block, group: 0, word }
    };
    blocks.iter().map(read).collect()
}
