//! Attention's kernels for tensor cores, on steps deep and uneven enough to be split.

use half::f16;
use sinter_ir::CacheFormat::{self, F16, Q4_0, Q8_0};
use sinter_ir::{Cache, Op, Rows, Type, ValueId};
use sinter_kernels::Task;
use sinter_plan::{Limits, PAGE_POSITIONS, Retention};

use crate::generated::{Step, assert_close, bytes_of, dot, noise, operation, spans};

#[derive(Clone, Copy)]
struct Heads {
    queries: u32,
    kv: u32,
    size: u32,
    formats: [CacheFormat; 2],
    window: Option<u32>,
}

const USUAL: Heads = Heads { queries: 4, kv: 1, size: 64, formats: [F16; 2], window: None };

#[test]
fn one_token_in_each_format() {
    for formats in [[F16; 2], [Q8_0; 2], [Q4_0, F16]] {
        check("sim:sm_90", 1, 1, Heads { queries: 6, kv: 2, size: 128, formats, window: None }, &[(400, 1)]);
    }
}

#[test]
fn a_few_tokens_of_one_sequence() {
    check("sim:sm_90", 8, 1, USUAL, &[(380, 7)]);
    check("sim:sm_86", 8, 1, Heads { queries: 7, size: 96, formats: [Q8_0; 2], ..USUAL }, &[(330, 8)]);
}

#[test]
fn deep_sequences_among_many_shallow_ones() {
    let mut step: Vec<_> = (0..36).map(|index| (index, 1)).collect();
    (step[2], step[34]) = ((600, 1), (300, 19));
    check("sim:sm_90", 64, 64, Heads { size: 32, ..USUAL }, &step);
    // So many sequences and KV heads get smaller blocks.
    let crowded = Heads { queries: 10, kv: 5, size: 32, formats: [F16, Q8_0], window: None };
    check("sim:sm_90", 64, 64, crowded, &[(3, 1), (330, 1), (70, 19)]);
}

#[test]
fn prefill_beside_decode() {
    for target in ["sim:sm_90", "sim:sm_75"] {
        check(target, 128, 3, USUAL, &[(20, 1), (900, 37), (700, 1)]);
    }
}

#[test]
fn prefill_with_wide_heads_quantized_caches_and_a_window() {
    check("sim:sm_90", 128, 1, Heads { queries: 3, size: 256, ..USUAL }, &[(250, 20)]);
    check("sim:sm_90", 128, 1, Heads { size: 128, formats: [Q8_0, Q4_0], ..USUAL }, &[(370, 20)]);
    check("sim:sm_90", 128, 2, Heads { window: Some(300), ..USUAL }, &[(3, 2), (900, 33)]);
}

#[track_caller]
fn check(target: &str, step_tokens: u32, sequences: u32, heads: Heads, step: &[(u32, u32)]) {
    let Heads { size, window, .. } = heads;
    let context = step.iter().map(|(position, tokens)| position + tokens).max().unwrap();
    let step = Step { target, limits: Limits { context, sequences, step_tokens }, spans: &spans(step) };
    let (width, scale) = (heads.queries * size, 8.0 / (size as f32).sqrt());
    let [keys, values] = heads.formats.map(|format| Cache {
        heads: heads.kv,
        head_size: size,
        format,
        window,
        stride: 1,
        packed: false,
    });
    let (floats, scores) = (
        Type::floats(Rows::Tokens, width),
        Type::Scores { rows: Rows::Tokens, heads: heads.queries, window },
    );
    let task = Task {
        values: vec![floats.clone(), Type::Cache(keys), Type::Cache(values), scores.clone(), scores, floats],
        operations: vec![
            operation(Op::Scores { scale, cap: None, sight: Default::default() }, &[0, 1], 3),
            operation(Op::Softmax, &[3], 4),
            operation(Op::Mix, &[4, 2], 5),
        ],
        outputs: vec![ValueId(5)],
    };
    let queries = noise(1, step.tokens() * width);
    let [keys, values] = [(2, keys), (3, values)].map(|(seed, cache)| Pool::new(seed, cache, step.pages()));

    let mut expected = Vec::new();
    for ((span, position), queries) in step.places().zip(queries.chunks(width as usize)) {
        let seen = window.map_or(0, |window| (position + 1).saturating_sub(window))..=position;
        for (head, query) in (0..).zip(queries.chunks(size as usize)) {
            let row = |position: u32| {
                let page = match Retention::of_rows(window, step.limits) {
                    Retention::Ring { pages, .. } => span * pages + position / PAGE_POSITIONS % pages,
                    _ => step.page(span, position / PAGE_POSITIONS),
                };
                (page * heads.kv + head / (heads.queries / heads.kv)) * PAGE_POSITIONS
                    + position % PAGE_POSITIONS
            };
            let (mut mixed, mut total) = (vec![0.0; size as usize], 0.0);
            for row in seen.clone().map(row) {
                let weight = (scale * dot(query, keys.row(row))).exp();
                mixed.iter_mut().zip(values.row(row)).for_each(|(sum, value)| *sum += weight * value);
                total += weight;
            }
            expected.extend(mixed.iter().map(|sum| sum / total));
        }
    }
    let actual = step.run(&task, &[bytes_of(&queries), keys.bytes, values.bytes], &[], width).result;
    assert_close(&actual, &expected, size);
}

/// Random pages of a KV cache, and the numbers that they stand for.
struct Pool {
    bytes: Vec<u8>,
    numbers: Vec<f32>,
    head_size: usize,
}

impl Pool {
    fn new(seed: u64, cache: Cache, pages: u32) -> Self {
        let share = PAGE_POSITIONS * cache.head_size;
        let (mut bytes, mut numbers) = (Vec::new(), Vec::new());
        for share in noise(seed, pages * cache.heads * share).chunks(share as usize) {
            let mut scales = Vec::new();
            for group in share.chunks(32) {
                let largest = if cache.format == Q8_0 { 127.0 } else { 7.0 };
                let codes: Vec<i8> = group.iter().map(|number| (number * largest).round() as i8).collect();
                let scale = f16::from_f32((1.0 + 0.3 * group[0]) / largest);
                match cache.format {
                    F16 => bytes.extend(group.iter().flat_map(|&number| f16::from_f32(number).to_le_bytes())),
                    Q8_0 => bytes.extend(codes.iter().map(|&code| code as u8)),
                    Q4_0 => {
                        bytes.extend((0..16).map(|i| (codes[i] + 8) as u8 | ((codes[i + 16] + 8) as u8) << 4))
                    }
                }
                if cache.format == F16 {
                    numbers.extend(group.iter().map(|&number| f16::from_f32(number).to_f32()));
                } else {
                    numbers.extend(codes.iter().map(|&code| f32::from(code) * scale.to_f32()));
                    scales.extend(scale.to_le_bytes());
                }
            }
            bytes.extend(scales);
        }
        Self { bytes, numbers, head_size: cache.head_size as usize }
    }

    fn row(&self, index: u32) -> &[f32] {
        &self.numbers[index as usize * self.head_size..][..self.head_size]
    }
}
