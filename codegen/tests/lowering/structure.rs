//! Memory, lanes, control flow and the calling convention.

use sinter_codegen::compile;
use sinter_kernels::lang::ir::Access;
use sinter_kernels::lang::*;

use crate::harness::{Runner, runners};

/// Runs one block on a zeroed argument 0, which it returns, and `inputs` as argument 1.
fn run(runner: &Runner, inputs: &[u32], block: [u32; 3], body: impl FnOnce()) -> Vec<u32> {
    let mut results = vec![0; 128];
    runner.load(&[trace("test", 1, body)]).run(0, &mut [&mut results, &mut inputs.to_vec()], block);
    results
}

fn noise() -> Vec<u32> {
    (1..=64u32).map(|i| i.wrapping_mul(0x9e37_79b9)).collect()
}

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn narrow_integers_load_and_store_at_any_address() {
    let inputs = noise();
    let source = bytes(&inputs);
    for runner in runners() {
        for lanes in [1, runner.cpu.lanes] {
            for (element, access) in
                [(U8, Access::Plain), (I8, Access::Streaming), (U16, Access::Coherent), (I32, Access::Plain)]
            {
                let results = run(&runner, &inputs, [0; 3], || {
                    argument(0).store(I32, argument(1).plus(3).load_as(element, lanes, access));
                    argument(0).plus(65).store(element, argument(1).load(I32, lanes));
                });
                let size = element.bytes() as usize;
                let mut expected = vec![0; 512];
                for lane in 0..lanes as usize {
                    let stored = &source[3 + lane * size..][..size];
                    let extension = if element == I8 && stored[0] >= 128 { 255 } else { 0 };
                    expected[4 * lane..][..4].fill(extension);
                    expected[4 * lane..][..size].copy_from_slice(stored);
                    expected[65 + lane * size..][..size].copy_from_slice(&source[4 * lane..][..size]);
                }
                assert_eq!(bytes(&results), expected, "{element:?}, {lanes} lanes, {}", runner.label);
            }
        }
    }
}

#[test]
fn lanes_move_as_told() {
    let inputs = noise();
    for runner in runners() {
        let lanes = runner.cpu.lanes;
        let pick = |lane: u32| (5 * lane + 3) % (2 * lanes);
        let results = run(&runner, &inputs, [3, 0, 0], || {
            let [a, b] = [0, 1].map(|half| argument(1).at(half, 4 * lanes).load(I32, lanes));
            let rows = [
                a.shuffle_with(b, pick),
                vector(&(0..lanes).rev().map(|lane| a.lane(lane)).collect::<Vec<_>>()),
                a.reduce(|x, y| x + y).splat(lanes),
                a << block_x(),
                block_x().equals(3).select(b, a),
                (block_x().equals(3) & a.lt(0)).select(1, 0),
            ];
            (0..)
                .zip(rows)
                .for_each(|(row, value): (u32, _)| argument(0).at(row, 4 * lanes).store(I32, value));
        });
        let input = |lane: u32| inputs[lane as usize];
        let rows: [&dyn Fn(u32) -> u32; 6] = [
            &|lane| input(pick(lane)),
            &|lane| input(lanes - 1 - lane),
            &|_| (0..lanes).map(input).fold(0, u32::wrapping_add),
            &|lane| input(lane) << 3,
            &|lane| input(lanes + lane),
            &|lane| input(lane) >> 31,
        ];
        let expected: Vec<u32> = rows.iter().flat_map(|row| (0..lanes).map(row)).collect();
        assert_eq!(results[..expected.len()], expected, "{}", runner.label);
    }
}

#[test]
fn variables_carry_values_through_loops_and_branches() {
    for runner in runners() {
        let results = run(&runner, &[], [27, 0, 0], || {
            // The Collatz sequence from 27 takes 111 steps, 41 of them from odd numbers.
            let (value, steps, odd) = (Var::new(block_x()), Var::new(0), Var::new(0));
            let running = Var::new(true);
            repeat_while(
                || running.get(),
                || {
                    let rise = || {
                        value.update(|value| value * 3 + 1);
                        odd.update(|odd| odd + 1);
                    };
                    branch((value.get() & 1).equals(1), rise, || value.update(|value| value >> 1));
                    steps.update(|steps| steps + 1);
                    when(value.get().equals(1), || running.set(false));
                },
            );
            let triangle = Var::new(int(0).splat(runner.cpu.lanes));
            repeat(block_x(), |row| repeat(row, |_| triangle.update(|sum| sum + 1)));
            repeat(block_y(), |_| triangle.set(0));
            for (index, value) in (0u32..).zip([steps.get(), odd.get(), triangle.get().lane(1)]) {
                argument(0).at(index, 4).store(I32, value);
            }
        });
        assert_eq!(results[..3], [111, 41, 27 * 26 / 2], "{}", runner.label);
    }
}

#[test]
fn a_block_sees_its_inputs_tables_and_local_memory() {
    for runner in runners() {
        for first in [0, 2] {
            let results = run(&runner, &[10, 11, 12, 13], [2, 5, first], || {
                let private = local(64);
                private.at(block_x(), 4).store(I32, block_y());
                argument(1).at_far(block_y(), 1 << 40).prefetch();
                argument(1).plus(1 << 20).prefetch_far();
                let values = [
                    first_block().select(1, 0),
                    private.plus(8).load_int(),
                    table(&[7, 8, 9]).at(block_x(), 4).load_int(),
                    argument(1).plus(12).at(-block_x(), 4).load_int(),
                    argument(1).at_far(block_x(), 1 << 33).at_far(block_x() - 6, 1 << 32).load_int(),
                ];
                (0u32..).zip(values).for_each(|(index, value)| argument(0).at(index, 4).store(I32, value));
            });
            assert_eq!(results[..5], [first.min(1), 5, 9, 11, 10], "{}", runner.label);
        }
    }
}

/// Code that a C compiler would turn into calls to `memset`, `memcpy` and a stack probe.
#[test]
fn fills_copies_and_large_frames_need_no_library() {
    const LIVE_VECTORS: u32 = 600;
    let inputs = noise();
    for runner in runners() {
        let results = run(&runner, &inputs, [20, 0, 0], || {
            repeat(block_x(), |i| argument(0).at(i, 4).store(I32, !0));
            repeat(block_x(), |i| argument(0).plus(80).at(i, 4).store(I32, argument(1).at(i, 4).load_int()));
            let sums: Vec<Var> =
                (0..LIVE_VECTORS).map(|i| Var::new(int(i).splat(runner.cpu.lanes))).collect();
            repeat(block_x(), |i| {
                let addend = argument(1).at(i, 4).load(I32, runner.cpu.lanes);
                sums.iter().for_each(|sum| sum.update(|sum| (sum >> 1) + addend));
            });
            argument(0)
                .plus(160)
                .store(I32, sums.iter().fold(int(0), |total, sum| total + sum.get()).lane(0));
        });
        let sum =
            |start: u32| inputs[..20].iter().fold(start, |sum, &addend| (sum >> 1).wrapping_add(addend));
        let total = (0..LIVE_VECTORS).map(sum).fold(0, u32::wrapping_add);
        assert_eq!(results[..41], [&[!0; 20], &inputs[..20], &[total]].concat(), "{}", runner.label);
    }
}

#[test]
fn the_same_kernels_give_the_same_bytes() {
    for runner in runners() {
        let kernel = |size: u32| {
            trace("test", 1, || {
                let start = argument(0).load(F32, runner.cpu.lanes);
                argument(0).store(F32, (0..size * 7 % 11).fold(start, |x, _| math::exp2(x)));
            })
        };
        let kernels: Vec<_> = (0..8).map(kernel).collect();
        let [first, second] = [(); 2].map(|()| compile(&runner.machine, &kernels, &[]).unwrap());
        assert!(first == second, "{}", runner.label);
    }
}
