//! Tensor core operations, each for 32 threads at once. The kernel IR's `GpuOp` gives the layouts.

use std::array::from_fn;

use sinter_plan::simulated::{
    Access, EXCHANGE_REGISTERS, EXCHANGE_STRIDE, WGMMA_LOCAL_LEFT, WGMMA_TRANSPOSED,
};

use crate::Problem;
use crate::error::Blame;
use crate::local::{Local, Piece, WgmmaOperand, WgmmaReads};

pub(crate) const TILE_THREADS: usize = EXCHANGE_STRIDE;

/// One word from each thread. A tile is one register, with its half floats in row-major order.
pub(crate) type Register = [u32; TILE_THREADS];

pub(crate) type Registers = [Register; EXCHANGE_REGISTERS];

/// A tile as floats: the even columns and then the odd ones, each indexed by thread.
type Widened = [[f32; TILE_THREADS]; 2];

/// `first` is the index of the first of the threads.
pub(crate) fn load(
    registers: &mut Registers,
    transposed: bool,
    local: &mut Local,
    first: u32,
) -> Result<(), Blame> {
    let pointers = registers[0];
    for (index, tile) in registers[..4].iter_mut().enumerate() {
        let mut rows = [[0; 16]; 8];
        for (lane, row) in (8 * index..).zip(&mut rows) {
            let thread = first + lane as u32;
            *row = local.read(thread, pointers[lane].into()).map_err(|problem| (thread, problem))?;
        }
        if transposed {
            rows = transpose(&rows);
        }
        *tile = tile_of(&rows);
    }
    Ok(())
}

pub(crate) fn mma(registers: &mut Registers) {
    let (operands, sums) = registers.split_at_mut(6);
    let (a, b) = operands.split_at(4);
    accumulate(a, b.as_chunks().0, sums.as_chunks_mut().0);
}

/// Computes these threads' 16 rows of the matmul at once.
pub(crate) fn wgmma(
    registers: &mut Registers,
    parameter: u32,
    local: &mut Local,
    first: u32,
) -> Result<WgmmaReads, Blame> {
    let (operands, sums) = registers.split_at_mut(5);
    let columns = parameter & !(WGMMA_TRANSPOSED | WGMMA_LOCAL_LEFT);
    let right = locate(&operands[4], columns, parameter & WGMMA_TRANSPOSED != 0, first)?;
    let mut left = None;
    if parameter & WGMMA_LOCAL_LEFT != 0 {
        let whole = locate(&operands[0], 64, false, first)?;
        let top = u64::from(first) / TILE_THREADS as u64 % 4 * 16;
        let own = *left.insert(WgmmaOperand { pointer: whole.pointer + 128 * top, count: 16, ..whole });
        let tiles = read(own, local, first)?;
        operands[..4].copy_from_slice(&[tiles[0][0], tiles[1][0], tiles[0][1], tiles[1][1]]);
    }
    accumulate(&operands[..4], &read(right, local, first)?, sums.as_chunks_mut().0);
    Ok([left, Some(right)])
}

fn transpose(rows: &[Piece; 8]) -> [Piece; 8] {
    from_fn(|row| from_fn(|byte| rows[byte / 2][2 * row + byte % 2]))
}

/// All threads must name the same address.
fn locate(pointers: &Register, count: u32, transposed: bool, first: u32) -> Result<WgmmaOperand, Blame> {
    let address = u64::from(pointers[0]);
    if let Some(lane) = pointers.iter().position(|&pointer| pointer != pointers[0]) {
        return Err((first, Problem::WgmmaAddressDiffers { address, other: first + lane as u32 }));
    }
    if !matches!((address % 1024, transposed), (0, _) | (32 | 64 | 96, false)) {
        return Err((first, Problem::Misaligned { access: Access::LocalRead, address, bytes: 32 }));
    }
    Ok(WgmmaOperand { pointer: address, count, transposed })
}

/// For every eight rows or columns of the result, an operand's left and right tiles.
fn read(operand: WgmmaOperand, local: &mut Local, thread: u32) -> Result<Vec<[Register; 2]>, Blame> {
    let mut all = vec![[[0; TILE_THREADS]; 2]; operand.count as usize / 8];
    for (eight, tiles) in (0..).zip(&mut all) {
        for (half, tile) in (0..).zip(tiles) {
            let mut rows = [[0; 16]; 8];
            for (row, address) in rows.iter_mut().zip(operand.tile_pieces(eight, half)) {
                *row = local.read_for_wgmma(thread, address).map_err(|problem| (thread, problem))?;
            }
            *tile = tile_of(&if operand.transposed { transpose(&rows) } else { rows });
        }
    }
    Ok(all)
}

fn tile_of(rows: &[Piece; 8]) -> Register {
    let words = rows.as_flattened().as_chunks().0;
    from_fn(|thread| u32::from_le_bytes(words[thread]))
}

/// Adds the product of the four tiles of `a` with each pair of `b` to the matching sums. A product
/// of half floats is exact, so every host gives the same bits.
fn accumulate(a: &[Register], b: &[[Register; 2]], sums: &mut [[Register; 4]]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(a: &[Register], b: &[[Register; 2]], sums: &mut [[Register; 4]]) {
            accumulate_inline(a, b, sums);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(a, b, sums) };
    }
    accumulate_inline(a, b, sums);
}

#[inline(always)]
fn accumulate_inline(a: &[Register], b: &[[Register; 2]], sums: &mut [[Register; 4]]) {
    let a = [widen(&a[0]), widen(&a[1]), widen(&a[2]), widen(&a[3])];
    for (b, sums) in b.iter().zip(sums) {
        // One vector holds a row of results, as the registers do: columns 0, 2, 4, 6, 1, 3, 5, 7.
        let mut steps = [[0.0; 8]; 16];
        for (tile, steps) in b.iter().zip(steps.as_chunks_mut::<8>().0) {
            let tile = widen(tile);
            for (k, step) in steps.iter_mut().enumerate() {
                for (lane, value) in step.iter_mut().enumerate() {
                    *value = tile[k % 2][4 * (lane % 4 * 2 + lane / 4) + k / 2];
                }
            }
        }
        for (bottom, sums) in sums.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let mut rows = [[0.0; 8]; 8];
            for (k, step) in steps.iter().enumerate() {
                let column = &a[k / 8 * 2 + bottom][k % 2][k % 8 / 2..];
                for (g, row) in rows.iter_mut().enumerate() {
                    for (sum, value) in row.iter_mut().zip(step) {
                        *sum += column[4 * g] * value;
                    }
                }
            }
            for (odd, register) in sums.iter_mut().enumerate() {
                for (thread, sum) in register.iter_mut().enumerate() {
                    *sum = (f32::from_bits(*sum) + rows[thread / 4][4 * odd + thread % 4]).to_bits();
                }
            }
        }
    }
}

#[inline(always)]
fn widen(tile: &Register) -> Widened {
    let mut floats = [[0.0; TILE_THREADS]; 2];
    for (thread, word) in tile.iter().enumerate() {
        floats[0][thread] = half_to_float(word & 0xffff);
        floats[1][thread] = half_to_float(word >> 16);
    }
    floats
}

/// Has no branches, so that it vectorizes.
#[inline(always)]
pub(crate) fn half_to_float(half: u32) -> f32 {
    const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
    // Exponent 31 lands on 255, which keeps infinities and NaNs; the product removes the excess.
    let normal = f32::from_bits(half << 13 & 0x0fff_e000 | 0x7000_0000) * f32::from_bits(15 << 23);
    // This is the value of a subnormal, and no less than `normal` otherwise.
    let subnormal = normal + normal - SMALLEST_NORMAL;
    f32::from_bits(normal.to_bits().min(subnormal.to_bits()) | half << 16 & 0x8000_0000)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, expected) = (super::half_to_float(bits.into()), half::f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan(), "{bits:#x}");
        }
    }
}
