//! Dot products of *octets*, with Arm's `smmla`: two rows of activations by two of weights, eight columns deep.
//!
//! That is twice the work of a dot product of quads. The integers are exact either way, and are scaled
//! as in every other kernel, so results keep their bits.
//!
//! ```text
//! two entries of a packed K block:   | row 0: 8 bytes, row 1: 8 bytes | row 2: 8 bytes, row 3: 8 bytes |
//! ```

use super::packed_block::Staged;
use crate::format::GROUP;
use crate::lang::*;
use crate::matmul::integer::{Activations, Unscaled};

/// Regroups the quads of four rows as their octets.
pub(super) fn from_quads(quads: [Val; 8]) -> [Val; 8] {
    std::array::from_fn(|entry| {
        let first_row = entry as u32 % 2 * 2;
        quads[entry / 2 * 2]
            .shuffle_with(quads[entry / 2 * 2 + 1], |lane| lane % 2 * 4 + first_row + lane / 2)
    })
}

/// Adds one group. `bytes` are those of each row of activations.
pub(super) fn add_group(
    sums: &mut Unscaled,
    span: u32,
    weights: &[Staged],
    activations: &[Activations],
    bytes: &[Ptr],
) {
    for index in 0..GROUP / span {
        // For each vector of weights and each two rows of activations, the dot products of its first and last two rows.
        let mut dots = vec![vec![[int(0).splat(4); 2]; bytes.len().div_ceil(2)]; weights.len()];
        for column in (index * span..(index + 1) * span).step_by(16) {
            let sixteens: Vec<Val> = bytes.iter().map(|row| row.plus(column).load(I32, 4)).collect();
            for half in 0..2 {
                // A last row without a partner is taken twice.
                let join = |rows: &[Val]| halves(rows[0], rows[rows.len() - 1], half);
                let inputs: Vec<Val> = sixteens.chunks(2).map(join).collect();
                for (weights, dots) in weights.iter().zip(&mut dots) {
                    let octets = [0, 1].map(|rows| weights.entry(column / 4 + 2 * half + rows).load(I32, 4));
                    for (&input, dots) in inputs.iter().zip(dots) {
                        *dots = [0, 1].map(|rows| dots[rows].dot_octets(input, octets[rows]));
                    }
                }
            }
        }
        sums.add_span(0, weights, activations, index, |vector, row| {
            let [first, last] = dots[vector][row / 2];
            halves(first, last, row as u32 % 2)
        });
    }
}

/// The same half of each of two vectors.
fn halves(first: Val, second: Val, half: u32) -> Val {
    first.shuffle_with(second, |lane| lane / 2 * 4 + 2 * half + lane % 2)
}
