//! Every operation that works lane by lane, on scalars and on vectors, against plain Rust.

use half::f16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sinter_kernels::Dot;
use sinter_kernels::lang::*;

use crate::harness::{Runner, runners};

const COUNT: u32 = 1024;
const BYTE_TABLE: [u8; 16] = [129, 152, 173, 191, 207, 221, 234, 246, 1, 13, 25, 38, 53, 69, 89, 113];

struct Case {
    name: String,
    kernel: Box<dyn Fn([Val; 3]) -> Val>,
    reference: Box<dyn Fn([u32; 3]) -> u32>,
}

fn case(
    name: impl Into<String>,
    kernel: impl Fn([Val; 3]) -> Val + 'static,
    reference: impl Fn([u32; 3]) -> u32 + 'static,
) -> Case {
    Case { name: name.into(), kernel: Box::new(kernel), reference: Box::new(reference) }
}

fn float_case(name: &str, kernel: fn([Val; 3]) -> Val, reference: fn([f32; 3]) -> f32) -> Case {
    case(
        name,
        move |words| kernel(words.map(Val::bits_to_float)).to_bits(),
        move |words| reference(words.map(f32::from_bits)).to_bits(),
    )
}

/// Three operands for each lane. A quarter of them are `edges`, so that those also meet each other.
fn operands(edges: &[u32], draw: impl Fn(&mut StdRng) -> u32) -> [Vec<u32>; 3] {
    let mut random = StdRng::seed_from_u64(1);
    let mut one = || match random.random_bool(0.25) {
        true => edges[random.random_range(0..edges.len())],
        false => draw(&mut random),
    };
    [(); 3].map(|()| (0..COUNT).map(|_| one()).collect())
}

fn words() -> [Vec<u32>; 3] {
    operands(&[0, 1, !0, 1 << 31, !0 >> 1, 0x8080_8080, 0x7f7f_7f7f], |random| random.random())
}

fn floats(edges: &[f32]) -> [Vec<u32>; 3] {
    let edges: Vec<u32> = edges.iter().map(|edge| edge.to_bits()).collect();
    operands(&edges, |random| random.random_range(-100f32..100.0).to_bits())
}

fn check(runner: &Runner, widths: &[u32], operands: &[Vec<u32>; 3], cases: &[Case]) {
    let variants = || cases.iter().flat_map(|case| widths.iter().map(move |&lanes| (case, lanes)));
    let kernels = variants().map(|(case, lanes)| {
        trace("case", 1, || {
            repeat_range(0, COUNT, lanes, |i| {
                let operands = [1, 2, 3].map(|operand| argument(operand).at(i, 4).load(I32, lanes));
                argument(0).at(i, 4).store(I32, (case.kernel)(operands).splat(lanes));
            });
        })
    });
    let loaded = runner.load(&kernels.collect::<Vec<_>>());
    for (kernel, (case, lanes)) in variants().enumerate() {
        let (mut results, [mut a, mut b, mut c]) = (vec![0; COUNT as usize], operands.clone());
        loaded.run(kernel, &mut [&mut results, &mut a, &mut b, &mut c], [0; 3]);
        for (i, &result) in results.iter().enumerate() {
            let operands = [a[i], b[i], c[i]];
            let (name, label) = (&case.name, &runner.label);
            assert_eq!(result, (case.reference)(operands), "{name} of {operands:x?}, {lanes} lanes, {label}");
        }
    }
}

fn check_everywhere(operands: &[Vec<u32>; 3], cases: &[Case]) {
    for runner in runners() {
        check(&runner, &[1, runner.cpu.lanes], operands, cases);
    }
}

#[test]
fn integers() {
    let signed = |word: u32| word as i32;
    let cases = [
        case("add", |[a, b, _]| a + b, |[a, b, _]| a.wrapping_add(b)),
        case("sub", |[a, b, _]| a - b, |[a, b, _]| a.wrapping_sub(b)),
        case("mul", |[a, b, _]| a * b, |[a, b, _]| a.wrapping_mul(b)),
        case("min", |[a, b, _]| a.min(b), move |[a, b, _]| signed(a).min(signed(b)) as u32),
        case("max", |[a, b, _]| a.max(b), move |[a, b, _]| signed(a).max(signed(b)) as u32),
        case("logic", |[a, b, c]| (a & b) ^ (b | c), |[a, b, c]| (a & b) ^ (b | c)),
        case("shifts", |[a, b, _]| (a << 5) ^ (b >> 7), |[a, b, _]| (a << 5) ^ (b >> 7)),
        case("signed shift", |[a, ..]| a.shift_right_signed(9), move |[a, ..]| (signed(a) >> 9) as u32),
        case("equal", |[a, b, c]| a.equals(b).select(c, 7), |[a, b, c]| if a == b { c } else { 7 }),
        case("not equal", |[a, b, c]| a.differs(b).select(c, 7), |[a, b, c]| if a != b { c } else { 7 }),
        case(
            "booleans",
            |[a, b, c]| ((a.lt(b) & b.le(c)) | (a.gt(c) ^ true)).select(1, 0),
            move |words| {
                let [a, b, c] = words.map(signed);
                ((a < b && b <= c) || a <= c).into()
            },
        ),
        case("to float", |[a, ..]| a.to_float().to_bits(), move |[a, ..]| (signed(a) as f32).to_bits()),
    ];
    check_everywhere(&words(), &cases);
}

#[test]
fn scalar_integers() {
    let cases = [
        case("div", |[a, b, _]| a / ((b >> 20) + 1), |[a, b, _]| a / ((b >> 20) + 1)),
        case("rem", |[a, b, _]| a % (b | 1), |[a, b, _]| a % (b | 1)),
        case("div by a constant", |[a, ..]| a / 7, |[a, ..]| a / 7),
        case("shift by a value", |[a, b, _]| a >> (b & 31), |[a, b, _]| a >> (b & 31)),
    ];
    for runner in runners() {
        check(&runner, &[1], &words(), &cases);
    }
}

#[test]
fn floats_round_as_written() {
    let cases = [
        float_case("add and sub", |[a, b, c]| a + b - c, |[a, b, c]| a + b - c),
        float_case("unfused", |[a, b, c]| a * b + c, |[a, b, c]| a * b + c),
        float_case("constants in order", |[a, ..]| a + 0.1 + 1000.3, |[a, ..]| a + 0.1 + 1000.3),
        float_case("div", |[a, b, _]| a / b / 3.0, |[a, b, _]| a / b / 3.0),
        float_case("min", |[a, b, _]| a.min(b), |[a, b, _]| a.min(b)),
        float_case("max", |[a, b, _]| a.max(b), |[a, b, _]| a.max(b)),
        float_case("sqrt of abs", |[a, ..]| a.abs().sqrt(), |[a, ..]| a.abs().sqrt()),
        float_case("round", |[a, ..]| a.round().to_float(), |[a, ..]| a.round_ties_even() as i32 as f32),
    ];
    check_everywhere(&floats(&[0.5, 1.5, 2.5, -0.5, -3.5, 1e-3, 8_388_607.5]), &cases);
}

#[test]
fn multiply_add_rounds_once_where_the_processor_can() {
    for runner in runners() {
        let fused = crate::harness::features(&runner.machine).contains(&"fma".to_owned());
        let reference =
            if fused { |[a, b, c]: [f32; 3]| a.mul_add(b, c) } else { |[a, b, c]: [f32; 3]| a * b + c };
        let cases = [float_case("mul_add", |[a, b, c]| a.mul_add(b, c), reference)];
        check(&runner, &[1, runner.cpu.lanes], &floats(&[1.0]), &cases);
    }
}

#[test]
fn float_comparisons_with_nan() {
    let cases = [
        float_case("equal", |[a, b, _]| a.equals(b).select(1.0, 0.0), |[a, b, _]| (a == b).into()),
        float_case("not equal", |[a, b, _]| a.differs(b).select(1.0, 0.0), |[a, b, _]| (a != b).into()),
        float_case("less", |[a, b, _]| a.lt(b).select(1.0, 0.0), |[a, b, _]| (a < b).into()),
        float_case("less or equal", |[a, b, _]| a.le(b).select(1.0, 0.0), |[a, b, _]| (a <= b).into()),
    ];
    check_everywhere(&floats(&[f32::NAN, 0.0, -0.0, f32::INFINITY]), &cases);
}

fn byte_products(unsigned: u32, signed: u32) -> [i32; 4] {
    std::array::from_fn(|i| i32::from(unsigned.to_le_bytes()[i]) * i32::from(signed.to_le_bytes()[i] as i8))
}

#[test]
fn products_of_bytes() {
    let quads = case(
        "dot4",
        |[sum, unsigned, signed]| sum.dot4(unsigned, signed),
        |[sum, unsigned, signed]| sum.wrapping_add_signed(byte_products(unsigned, signed).iter().sum()),
    );
    let halves = case(
        "dot halves",
        |[a, b, _]| a.dot_halves(b),
        |[a, b, _]| {
            (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a as i32 >> 16) * (b as i32 >> 16))
                as u32
        },
    );
    check_everywhere(&words(), &[quads, halves]);

    let pairs = [
        case(
            "dot pairs",
            |[sums, unsigned, signed]| sums.dot_pairs(unsigned & 0x3f3f_3f3f, signed),
            |[sums, unsigned, signed]| {
                let products = byte_products(unsigned & 0x3f3f_3f3f, signed);
                let half = |i: usize| (sums >> (8 * i)).wrapping_add_signed(products[i] + products[i + 1]);
                half(0) & 0xffff | half(2) << 16
            },
        ),
        case(
            "apply signs",
            |[bytes, signs, _]| bytes.apply_signs(signs | 0x0101_0101),
            |[bytes, signs, _]| {
                let [bytes, signs] = [bytes, signs].map(u32::to_le_bytes);
                u32::from_le_bytes(std::array::from_fn(|i| {
                    if signs[i] < 128 { bytes[i] } else { bytes[i].wrapping_neg() }
                }))
            },
        ),
    ];
    for runner in runners().iter().filter(|runner| runner.cpu.dot == Dot::Pairs) {
        check(runner, &[1, runner.cpu.lanes], &words(), &pairs);
    }
}

#[test]
fn lookups() {
    let entry = |index: u32| (index + 1).wrapping_mul(0x9e37_79b9);
    let mut cases = Vec::from([1, 2, 8, 16, 32, 64, 256, 512, 2048].map(|length| {
        case(
            format!("lookup in {length}"),
            move |[a, ..]| (a & (length - 1)).lookup(&(0..length).map(entry).collect::<Vec<_>>()),
            move |[a, ..]| entry(a % length),
        )
    }));
    cases.push(case(
        "byte lookup",
        |[a, ..]| (a & 0x0f0f_0f0f).byte_lookup(BYTE_TABLE),
        |[a, ..]| u32::from_le_bytes(a.to_le_bytes().map(|byte| BYTE_TABLE[usize::from(byte % 16)])),
    ));
    check_everywhere(&words(), &cases);
}

/// Runs `body` at each `lanes`-th index of the inputs, on scalars and on vectors.
fn convert(inputs: &[u32], body: fn(Val, u32), check: impl Fn(&[u32], &str)) {
    for runner in runners() {
        for lanes in [1, runner.cpu.lanes] {
            let kernel =
                trace("convert", 1, || repeat_range(0, inputs.len() as u32, lanes, |i| body(i, lanes)));
            let mut results = vec![0; inputs.len()];
            runner.load(&[kernel]).run(0, &mut [&mut results, &mut inputs.to_vec()], [0; 3]);
            check(&results, &format!("{lanes} lanes, {}", runner.label));
        }
    }
}

fn same_float(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

#[test]
fn every_half_widens_exactly() {
    let expect = |results: &[u32], label: &str| {
        for (half, &result) in (0..=u16::MAX).zip(results) {
            assert!(same_float(f32::from_bits(result), f16::from_bits(half).to_f32()), "{half:#x}, {label}");
        }
    };
    let under_noise: Vec<u32> = (0..1 << 16).map(|half: u32| half | half.wrapping_mul(77) << 16).collect();
    let from_words =
        |i, lanes| argument(0).at(i, 4).store(F32, argument(1).at(i, 4).load(I32, lanes).half_to_float());
    convert(&under_noise, from_words, expect);

    let packed: Vec<u32> = (0..1 << 16).map(|pair: u32| (2 * pair) & 0xffff | (2 * pair + 1) << 16).collect();
    convert(
        &packed,
        |i, lanes| argument(0).at(i, 4).store(F32, argument(1).at(i, 2).load(F16, lanes)),
        expect,
    );
}

#[test]
fn floats_narrow_to_the_nearest_even_half() {
    // Each half, the midpoint above it, and the floats on either side of that midpoint.
    let around = |half: u16| {
        let [low, high] = [half, half.wrapping_add(1)].map(|half| f16::from_bits(half).to_f32());
        let middle = (low + high) / 2.0;
        [low, middle.next_down(), middle, middle.next_up()]
    };
    let extremes = [65519.996, 65520.0, 65536.0, 1e9, f32::MAX, 1e-10, 1e-40, 0.0].map(|x: f32| [x, -x]);
    let inputs: Vec<f32> = (0..=u16::MAX).flat_map(around).chain(extremes.into_iter().flatten()).collect();
    convert(
        &inputs.iter().map(|input| input.to_bits()).collect::<Vec<_>>(),
        |i, lanes| argument(0).at(i, 2).store(F16, argument(1).at(i, 4).load(F32, lanes)),
        |results, label| {
            let halves = results.iter().flat_map(|&word| [word as u16, (word >> 16) as u16]);
            for (&input, half) in inputs.iter().zip(halves) {
                let expected = f16::from_f32(input).to_f32();
                assert!(same_float(f16::from_bits(half).to_f32(), expected), "{input:e}, {label}");
            }
        },
    );
}
