//! What kernels compute.

use half::f16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sinter_kernels::lang::ir::Kernel;
use sinter_kernels::lang::*;
use sinter_plan::{HostCode, abi};

use super::super::lower_kernels;
use super::{executable, processor, runnable_processors};
use crate::Error;

/// Runs one block, whose arguments are the buffers.
fn run(host: &HostCode, kernel: &Kernel, buffers: &mut [Vec<u32>]) {
    let (code, entries) = lower_kernels(host, std::slice::from_ref(kernel)).unwrap();
    let code = executable(&code);
    let arguments: Vec<*mut u8> = buffers.iter_mut().map(|buffer| buffer.as_mut_ptr().cast()).collect();
    let mut local = vec![0; kernel.local_bytes as usize];
    // SAFETY: this is a kernel's entry, and each test's kernel stays within its buffers.
    unsafe {
        let kernel: abi::Kernel = std::mem::transmute(code[entries[0] as usize..].as_ptr());
        kernel(arguments.as_ptr(), local.as_mut_ptr(), 5, 7, 1);
    }
}

/// Compares an operation on words with a reference, at every width and on every processor.
fn check<const N: usize>(
    inputs: [Vec<u32>; N],
    ours: impl Fn([Val; N]) -> Val,
    expected: impl Fn([u32; N]) -> u32,
) {
    let count = inputs[0].len();
    for host in runnable_processors() {
        for lanes in [1, 2, 4] {
            let kernel = trace("map", 1, || {
                repeat(count as u32 / lanes, |index| {
                    let place = |buffer: usize| argument(buffer as u32).at(index, 4 * lanes);
                    place(N).store(I32, ours(std::array::from_fn(|input| place(input).load(I32, lanes))));
                });
            });
            let mut buffers = [&inputs[..], &[vec![0; count]]].concat();
            run(&host, &kernel, &mut buffers);
            for (index, &result) in buffers[N].iter().enumerate() {
                let operands = inputs.each_ref().map(|input| input[index]);
                assert_eq!(result, expected(operands), "{operands:x?} in {lanes} lanes on {host:?}");
            }
        }
    }
}

fn random<const N: usize>(word: impl Fn(&mut StdRng) -> u32) -> [Vec<u32>; N] {
    let mut rng = StdRng::seed_from_u64(1);
    std::array::from_fn(|_| (0..256).map(|_| word(&mut rng)).collect())
}

fn words<const N: usize>() -> [Vec<u32>; N] {
    let extremes = [0, 1, 0x7f7f_7f7f, 0x8080_8080, 0x8000_0000, u32::MAX];
    random(|rng| extremes.get(rng.random_range(0..12)).copied().unwrap_or_else(|| rng.random()))
}

/// Multiples of a quarter, whose sums and products are exact and often tie.
fn quarters<const N: usize>() -> [Vec<u32>; N] {
    random(|rng| ((rng.random_range(-40..40) as f32) / 4.0).to_bits())
}

fn check_floats<const N: usize>(ours: impl Fn([Val; N]) -> Val, expected: impl Fn([f32; N]) -> f32) {
    check(
        quarters(),
        |words| ours(words.map(Val::bits_to_float)).to_bits(),
        |words| expected(words.map(f32::from_bits)).to_bits(),
    );
}

fn byte_products(unsigned: u32, signed: u32) -> [i32; 4] {
    std::array::from_fn(|i| i32::from(unsigned.to_le_bytes()[i]) * i32::from(signed.to_le_bytes()[i] as i8))
}

#[test]
fn integer_arithmetic() {
    check(
        words(),
        |[a, b, c]| a * b + c * 8 - (a ^ b),
        |[a, b, c]| a.wrapping_mul(b).wrapping_add(c << 3).wrapping_sub(a ^ b),
    );
    check(
        words(),
        |[a, b]| a.min(b) - a.max(7),
        |[a, b]| (a as i32).min(b as i32).wrapping_sub((a as i32).max(7)) as u32,
    );
    check(
        words(),
        |[a]| (a >> block_x()) | a.shift_right_signed(9) & (a << block_y()),
        |[a]| a >> 5 | (a as i32 >> 9) as u32 & a << 7,
    );
}

#[test]
fn division() {
    let by_lane =
        |a: Val, f: &dyn Fn(Val) -> Val| vector(&(0..a.lanes()).map(|i| f(a.lane(i))).collect::<Vec<_>>());
    for divisor in [3, 7, 64, 1000, u32::MAX] {
        check(
            words(),
            |[a]| by_lane(a, &|a| (a / divisor) ^ (a % divisor)),
            |[a]| (a / divisor) ^ (a % divisor),
        );
    }
    check(words(), |[a]| by_lane(a, &|a| (a / block_x()) ^ (a % block_y())), |[a]| (a / 5) ^ (a % 7));
}

#[test]
fn float_arithmetic() {
    check_floats(
        |[a, b, c]| a.mul_add(b, c) - a.abs().sqrt() / 3.0,
        |[a, b, c]| a * b + c - a.abs().sqrt() / 3.0,
    );
    check_floats(|[a, b, c]| a.min(b) * 64.0 + a.max(c), |[a, b, c]| a.min(b) * 64.0 + a.max(c));
    check_floats(|[a]| a.round().to_float(), |[a]| a.round_ties_even() + 0.0);
    check_floats(|[a]| (a * 1e8).round().to_float(), |[a]| a * 1e8);
}

#[test]
fn comparisons() {
    check_floats(
        |[a, b, c]| (a.lt(b) ^ b.le(c) | a.equals(c)).select(a, b),
        |[a, b, c]| {
            if (a < b) ^ (b <= c) || a == c { a } else { b }
        },
    );
    check(
        words(),
        |[a, b]| (a.lt(b) & a.differs(0) & first_block()).select(a, 9),
        |[a, b]| {
            if (a as i32) < b as i32 && a != 0 { a } else { 9 }
        },
    );
    check(words(), |[a, b]| block_x().lt(block_y()).select(a, b), |[a, _]| a);
}

#[test]
fn byte_products_are_exact() {
    check(
        words(),
        |[sum, a, b]| sum.dot4(a, b),
        |[sum, a, b]| sum.wrapping_add_signed(byte_products(a, b).iter().sum()),
    );
    check(
        words(),
        |[a, b]| int(0x0005_fffd).dot_pairs(a & 0x7f7f_7f7f, b).add_halves(),
        |[a, b]| (2 + byte_products(a & 0x7f7f_7f7f, b).iter().sum::<i32>()) as u32,
    );
}

#[test]
fn tables() {
    let bytes: [u8; 16] = std::array::from_fn(|index| (index * index + 20) as u8);
    check(
        words(),
        |[a]| (a & 0x0f0f_0f0f).byte_lookup(bytes),
        |[a]| u32::from_le_bytes(a.to_le_bytes().map(|byte| bytes[usize::from(byte & 15)])),
    );
    let [first, second] = words();
    let ours = |[a]: [Val; 1]| (a & 255).lookup(&first) + table(&second).at(block_x(), 4).plus(8).load_int();
    check(words(), ours, |[a]| first[a as usize & 255].wrapping_add(second[7]));
}

#[test]
fn every_half_widens_exactly() {
    let halves = (0..1 << 16).map(|half: u32| half | half.wrapping_mul(0x9e37_0000)).collect();
    let ours = |[half]: [Val; 1]| {
        let value = half.half_to_float();
        value.equals(value).select(value.to_bits(), 1)
    };
    check([halves], ours, |[half]| {
        let value = f16::from_bits(half as u16).to_f32();
        if value.is_nan() { 1 } else { value.to_bits() }
    });
}

#[test]
fn floats_round_to_the_nearest_even_half() {
    // Every half and every tie between two, with the floats on either side.
    let finite = |bits: u16| if bits == 0x7c00 { 65536.0 } else { f16::from_bits(bits).to_f32() };
    let points = (0..0x7c00).flat_map(|bits| [finite(bits), (finite(bits) + finite(bits + 1)) / 2.0]);
    let points = points.chain([65536.0, 1e30, 1e-30, f32::INFINITY]).map(f32::to_bits);
    let floats = points.flat_map(|bits| [bits, bits + 1, bits.wrapping_sub(1), bits | 1 << 31]).collect();
    let ours = |[bits]: [Val; 1]| {
        let place = local(8);
        place.store(F16, bits.bits_to_float());
        let half = place.load(U16, bits.lanes());
        (half & 0x7fff).gt(0x7c00).select(u32::MAX, half)
    };
    check([floats], ours, |[bits]| {
        let half = f16::from_f32(f32::from_bits(bits));
        if half.is_nan() { u32::MAX } else { half.to_bits().into() }
    });
}

#[test]
fn narrow_accesses_touch_only_their_bytes() {
    for host in runnable_processors() {
        for lanes in [1, 2, 4] {
            for element in [U8, I8, U16, I32] {
                let kernel = trace("move", 1, || {
                    let value = argument(0).plus(1).load(element, lanes);
                    argument(1).plus(3).store(element, value);
                    argument(2).store(I32, value);
                });
                let source: Vec<u8> = (0..20).map(|index| 0x7c + index).collect();
                let source_words =
                    source.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
                let mut buffers = [source_words, vec![0; 5], vec![0; 4]];
                run(&host, &kernel, &mut buffers);

                let moved = &source[1..][..(element.bytes() * lanes) as usize];
                let mut expected = [0; 20];
                expected[3..][..moved.len()].copy_from_slice(moved);
                assert_eq!(
                    buffers[1].iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(),
                    expected
                );
                for (&lane, bytes) in buffers[2].iter().zip(moved.chunks(element.bytes() as usize)) {
                    let unsigned = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
                    assert_eq!(lane, if element == I8 { unsigned as i8 as u32 } else { unsigned });
                }
            }
        }
    }
}

#[test]
fn lanes_move() {
    let kernel = trace("lanes", 1, || {
        let (input, output) = (argument(0), argument(1));
        let (a, b) = (input.load(I32, 4), input.plus(16).load(I32, 4));
        output.store(I32, a.shuffle_with(b, |lane| 7 - 2 * lane));
        output
            .plus(16)
            .store(I32, input.load(I32, 2).shuffle_with(input.plus(16).load(I32, 2), |lane| 2 - lane));
        output.plus(24).store(I32, b.reduce(|x, y| x + y));
        output.plus(28).store(I32, a.lt(12).lane(1).select(1, 2));
        let (only_broadcast, also_scalar) = (input.plus(8).load_int(), input.plus(12).load_int());
        output.plus(32).store(I32, a * only_broadcast + also_scalar + (also_scalar + 1));
    });
    for host in runnable_processors() {
        let mut buffers = [(10..18).collect(), vec![0; 12]];
        run(&host, &kernel, &mut buffers);
        assert_eq!(buffers[1], [17, 15, 13, 11, 14, 11, 62, 1, 147, 159, 171, 183]);
    }
}

#[test]
fn variables_cross_branches_and_loops() {
    let kernel = trace("control", 1, || {
        let sum = Var::new(int(0).splat(4));
        repeat(block_y(), |row| {
            repeat(row, |column| {
                // The same address arithmetic in both arms and after them.
                let word = || argument(0).plus(64).at(int(0) - (row + column), 4).load_int();
                branch(
                    (column & 1).equals(0),
                    || sum.update(|sum| sum + word()),
                    || sum.update(|sum| sum * 3 - word()),
                );
                sum.update(|sum| sum ^ word());
            });
        });
        argument(1).store(I32, sum.get());
    });
    let expected = (0..7).flat_map(|row| (0..row).map(move |column| (column, 16 - row - column)));
    let expected = expected.fold(0u32, |sum, (column, word)| {
        word ^ if column % 2 == 0 { sum.wrapping_add(word) } else { sum.wrapping_mul(3).wrapping_sub(word) }
    });
    let mut buffers = [(0..17).collect(), vec![0; 4]];
    run(&processor("native"), &kernel, &mut buffers);
    assert_eq!(buffers[1], [expected; 4]);
}

#[test]
fn refuses_what_the_target_lacks() {
    let wide = trace("wide", 1, || argument(0).store(F32, float(0.0).splat(8)));
    for (kernel, cause) in [(wide, "8 lanes"), (trace("barrier", 1, gpu::barrier), "Barrier")] {
        let error = lower_kernels(&processor("x86-64-v3"), &[kernel]).unwrap_err();
        assert!(matches!(&error, Error::Unsupported { reason, .. } if reason.contains(cause)), "{error}");
    }
}

#[test]
fn code_does_not_depend_on_which_core_compiled_it() {
    let kernel = |index| trace("store", 1, || argument(0).store(I32, block_x().lookup(&[index, 1])));
    let kernels: Vec<_> = (0..40).map(kernel).collect();
    let lower = || lower_kernels(&processor("x86-64-v2"), &kernels).unwrap();
    assert_eq!(lower(), lower());
}
