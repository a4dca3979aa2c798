//! Correct kernels give the right results, and strict mode finds nothing in them.

use half::f16;
use sinter_kernels::lang::gpu::*;
use sinter_kernels::lang::ir::{GpuOp, Kernel};
use sinter_kernels::lang::*;
use sinter_sim::Options;

use crate::{FAST, STRICT, run};

fn run_both(kernel: &Kernel, grid: [u32; 2], buffers: &[&[u32]]) -> Vec<u32> {
    let result = run(FAST, kernel, grid, buffers).unwrap();
    assert_eq!(run(STRICT, kernel, grid, buffers).unwrap(), result);
    result
}

fn pack(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

/// A row-major matrix of half floats.
fn matrix(rows: u32, columns: u32, entry: fn(u32, u32) -> f32) -> Vec<u32> {
    let word = |index| (index / (columns / 2), index % (columns / 2) * 2);
    (0..rows * columns / 2)
        .map(word)
        .map(|(row, column)| pack(entry(row, column), entry(row, column + 1)))
        .collect()
}

fn a_entry(row: u32, k: u32) -> f32 {
    ((row * 37 + k * 11 + row * k) % 23) as f32 - 11.0
}

fn b_entry(row: u32, k: u32) -> f32 {
    ((row * 5 + k * k + 3 * row * k) % 19) as f32 / 4.0 - 2.0
}

/// `1 + a * transpose(b)`, row-major.
fn matmul(rows: u32, columns: u32, depth: u32) -> Vec<u32> {
    let entry = |row, column| (0..depth).map(|k| a_entry(row, k) * b_entry(column, k)).sum::<f32>() + 1.0;
    (0..rows * columns).map(|index| entry(index / columns, index % columns).to_bits()).collect()
}

/// Stores each subgroup's 16 rows of sums in a row-major matrix.
fn store_sums(output: Ptr, sums: &[Val]) {
    let columns = 2 * sums.len() as u32;
    let row = thread() / 32 * 16 + thread() % 32 / 4;
    for (pair, sums) in (0..).zip(sums.chunks(2)) {
        output
            .at(row + pair % 2 * 8, 4 * columns)
            .at(thread() % 4, 8)
            .plus(pair / 2 * 32)
            .store(F32, vector(sums));
    }
}

#[test]
fn blocks_reduce_through_shuffles_barriers_and_atomics() {
    for subgroup in [32, 64] {
        let kernel = trace("sum", 256, || {
            let (partial, index) = (local(64), (block_y() * 3 + block_x()) * 256 + thread());
            let sum = reduce(argument(0).at(index, 4).load_int(), 32, |a, b| a + b);
            when((thread() % 32).equals(5), || partial.at(thread() / 32, 4).store(I32, sum));
            barrier();
            when(thread().equals(0), || {
                let total = Var::new(0);
                repeat(256 / 32, |part| total.update(|total| total + partial.at(part, 4).load_int()));
                atomic_add(argument(1), total.get());
            });
        });
        let input: Vec<u32> = (0..6 * 256).map(|index| index * index).collect();
        for strict in [false, true] {
            let sum = run(Options { subgroup, strict }, &kernel, [3, 2], &[&input, &[0]]).unwrap();
            assert_eq!(sum, [input.iter().sum::<u32>()]);
        }
    }
}

#[test]
fn an_empty_grid_runs_nothing() {
    let kernel = trace("store", 32, || argument(0).store(I32, 1));
    assert_eq!(run_both(&kernel, [4, 0], &[&[9]]), [9]);
}

#[test]
fn operations_of_one_thread() {
    let kernel = trace("scalars", 1, || {
        let (a, b) = (int(pack(1.5, -3.0)), int(pack(0.25, 8.0)));
        let results = [
            permute_bytes(int(0x4433_2211), int(0x8877_6655), 0x07c2),
            pick_bytes(int(0x4433_2211), int(0x8877_6655), int(0xffff_0742)),
            pack_halves(float(1e9), float(-0.1)),
            halves_sub(a, b),
            halves_mul_add(a, b, a),
            exp2(float(3.0)).to_bits(),
            exp2(float(f32::NEG_INFINITY)).to_bits(),
            reciprocal(float(4.0)).to_bits(),
            int(5).dot4(int(0xff00_0102), int(0x8000_03ff)),
            table(&[3, 4, 5, 6]).plus(8).load(I32, 2).lane(1),
            atomic_add(argument(0).plus(40), int(1)),
        ];
        (0..).zip(results).for_each(|(index, result)| argument(0).at(index, 4).store(I32, result));
        prefetch_range(argument(0).plus(1 << 20), int(64));
    });
    let expected = [
        0x1188_5533,
        0x1188_5533,
        pack(65504.0, -0.1),
        pack(1.25, -11.0),
        pack(1.875, -27.0),
        8f32.to_bits(),
        0,
        0.25f32.to_bits(),
        (5 - 2 + 3 - 255 * 128_i32) as u32,
        6,
        77,
    ];
    assert_eq!(run_both(&kernel, [1, 1], &[&[77; 11]]), expected);
}

#[test]
fn copies_land_when_their_group_is_waited_for() {
    let kernel = trace("copies", 1, || {
        let (staged, output) = (local(48), argument(1));
        let look = |index: u32| {
            let firsts = [0, 16, 32, 0].map(|offset| staged.plus(offset).load_int());
            output.at(index, 16).store(I32, vector(&firsts));
        };
        for group in 0..3 {
            copy_start(staged.plus(16 * group), argument(0).plus(16 * group));
            if group < 2 {
                signal(GpuOp::CopyCommit);
            }
        }
        for (index, unfinished) in (0..).zip([2, 1, 0]) {
            signal(GpuOp::CopyWait(unfinished));
            look(index);
        }
    });
    let seen = run(FAST, &kernel, [1, 1], &[&Vec::from_iter(10..22), &[0; 12]]).unwrap();
    let poison = u32::MAX;
    assert_eq!(seen.as_chunks().0, [[poison; 4], [10, poison, poison, 10], [10, 14, poison, 10]]);
}

#[test]
fn tiles_multiply() {
    for transposed in [false, true] {
        let kernel = trace("tiles", 32, || {
            let (a, b) = (local(512), local(512));
            for (to, from) in [(a, argument(0)), (b, argument(1))] {
                to.at(thread(), 16).store(I32, from.at(thread(), 16).load(I32, 4));
            }
            barrier();
            // Top left, bottom left, top right, bottom right of a 16 by 16 matrix.
            let row = |matrix: Ptr| matrix.at(thread() % 16, 32).at(thread() / 16, 16);
            let (a, b) = (load_tiles(row(a), false), load_tiles(row(b), transposed));
            let b = if transposed { [[b[0], b[1]], [b[2], b[3]]] } else { [[b[0], b[2]], [b[1], b[3]]] };
            store_sums(argument(2), b.map(|b| mma(a, b, [float(1.0); 4])).as_flattened());
        });
        let b = matrix(16, 16, if transposed { |k, row| b_entry(row, k) } else { b_entry });
        assert_eq!(run_both(&kernel, [1, 1], &[&matrix(16, 16, a_entry), &b, &[0; 256]]), matmul(16, 16, 16));
    }
}

#[test]
fn wgmma_with_a_in_local_memory_and_b_transposed() {
    const COLUMNS: u32 = 128;
    let kernel = trace("wgmma", 128, || {
        let (a, b) = (local(64 * 128), local(64 * 2 * COLUMNS));
        repeat_range(thread(), 64 * 8, 128, |index| {
            let (row, piece) = (index / 8, index % 8);
            copy_start(a.at(row, 128).at(piece ^ (row % 8), 16), argument(0).at(index, 16));
        });
        repeat_range(thread(), 64 * 16, 128, |index| {
            let (term, piece) = (index / 16, index % 16);
            let panel = b.at(term / 16 * 2 + piece / 8, 2048);
            copy_start(panel.at(term % 16, 128).at((piece ^ term) % 8, 16), argument(1).at(index, 16));
        });
        [GpuOp::CopyCommit, GpuOp::CopyWait(0), GpuOp::ProxyFence].into_iter().for_each(signal);
        branch(thread().lt(64), rendezvous, rendezvous);
        let mut sums = vec![float(1.0); COLUMNS as usize / 2];
        signal(GpuOp::WgmmaFence);
        for step in 0..4 {
            sums = wgmma(Left::Local(a.plus(32 * step)), b.plus(4096 * step), true, &sums);
        }
        signal(GpuOp::WgmmaCommit);
        store_sums(argument(2), &wgmma_wait(0, &sums));
    });
    let (a, b) = (matrix(64, 64, a_entry), matrix(64, COLUMNS, |term, column| b_entry(column, term)));
    assert_eq!(run_both(&kernel, [1, 1], &[&a, &b, &[0; 64 * COLUMNS as usize]]), matmul(64, COLUMNS, 64));
}

#[test]
fn wgmma_multiply() {
    const COLUMNS: u32 = 32;
    let kernel = trace("wgmma", 128, || {
        let b = local(1024 + COLUMNS * 128).plus(1024);
        repeat_range(thread(), COLUMNS * 8, 128, |piece| {
            let row = piece / 8;
            copy_start(b.at(row, 128).at((piece % 8) ^ (row % 8), 16), argument(1).at(piece, 16));
        });
        [GpuOp::CopyCommit, GpuOp::CopyWait(0), GpuOp::ProxyFence, GpuOp::Barrier]
            .into_iter()
            .for_each(signal);
        let a = argument(0).at(thread() / 32 * 16 + thread() % 32 / 4, 128).at(thread() % 4, 4);
        let mut sums = vec![float(1.0); COLUMNS as usize / 2];
        for step in 0..4 {
            let tiles = [0, 1024, 16, 1040].map(|tile| a.plus(32 * step + tile).load_int());
            signal(GpuOp::WgmmaFence);
            sums = wgmma(Left::Registers(tiles), b.plus(32 * step), false, &sums);
        }
        signal(GpuOp::WgmmaCommit);
        store_sums(argument(2), &wgmma_wait(0, &sums));
    });
    let (a, b) = (matrix(64, 64, a_entry), matrix(COLUMNS, 64, b_entry));
    assert_eq!(run_both(&kernel, [1, 1], &[&a, &b, &[0; 64 * COLUMNS as usize]]), matmul(64, COLUMNS, 64));
}
