//! AMD's WMMA and MFMA, for a whole wave at once. The kernel IR's `Fragments` gives the layouts.

use std::array::from_fn;

use crate::tiles::{Registers, TILE_THREADS, half_to_float};

/// The lanes of the wave, given a lane's words of each factor.
pub(crate) fn lanes(words: u32) -> u32 {
    if words == 2 { 64 } else { 32 }
}

/// `wave` has the registers of every 32 lanes.
pub(crate) fn multiply(wave: &mut [Registers], words: usize) {
    let parts = wave.len() * TILE_THREADS / 16;
    let word = |lane: usize, register: usize| wave[lane / TILE_THREADS][register][lane % TILE_THREADS];
    let factor = |first: usize| -> [[f32; 16]; 16] {
        from_fn(|term| {
            from_fn(|row| {
                let (part, register) = (term / 2 / words, first + term / 2 % words);
                let own = word(16 * part + row, register);
                // Where both parts have every term, the hardware may read either.
                if words == 8 && own != word(16 + row, register) {
                    return f32::NAN;
                }
                half_to_float(own >> (16 * (term % 2)) & 0xffff)
            })
        })
    };
    let (a, b) = (factor(0), factor(words));
    let sums = 16 / parts;
    for (part, sum) in (0..parts).flat_map(|part| (0..sums).map(move |sum| (part, sum))) {
        let row = if words == 8 { 2 * sum + part } else { sums * part + sum };
        let mut products = [0.0; 16];
        for (a, b) in a.iter().zip(&b) {
            products.iter_mut().zip(b).for_each(|(product, b)| *product += a[row] * b);
        }
        let lanes = &mut wave[part / 2][2 * words + sum][part % 2 * 16..];
        lanes
            .iter_mut()
            .zip(products)
            .for_each(|(lane, product)| *lane = (f32::from_bits(*lane) + product).to_bits());
    }
}
