//! The indexer and its top-k, on steps deep enough to be split and narrowed down.

use half::f16;
use sinter_ir::{Cache, CacheFormat, Op, Rows, Selection, Type, ValueId};
use sinter_kernels::Task;
use sinter_plan::{Limits, PAGE_POSITIONS};

use crate::generated::{Step, assert_close, bytes_of, dot, noise, operation, spans};

const TARGETS: [&str; 3] = ["sim:sm_90", "sim:gfx906", "sim:mp_21"];

fn limits(step: &[(u32, u32)]) -> Limits {
    let context =
        step.iter().map(|(position, tokens)| position + tokens).max().unwrap().next_multiple_of(256);
    Limits { context, sequences: step.len() as u32, step_tokens: step.iter().map(|span| span.1).sum() }
}

#[test]
fn every_row_that_a_token_sees_is_rated() {
    for target in TARGETS {
        check_relevance(target, 32, 128, 1, &[(1100, 1)]);
        check_relevance(target, 4, 64, 4, &[(2, 1), (2100, 3), (0, 19)]);
    }
}

#[test]
fn the_best_rows_are_chosen_and_the_earlier_among_equals() {
    let selection = |count, stride, whole_blocks| Selection { count, stride, whole_blocks };
    for target in TARGETS {
        check_top_k(target, selection(200, 1, false), &[(5000, 1), (199, 2)], |x| x);
        check_top_k(target, selection(20, 4, true), &[(900, 2), (1, 1)], |x| (8.0 * x).round());
    }
    // So many equal keys leave too many candidates.
    check_top_k("sim:sm_90", selection(20, 4, false), &[(9000, 1)], |x| if x > 0.995 { x } else { 0.0 * x });
}

#[track_caller]
fn check_relevance(target: &str, heads: u32, size: u32, stride: u32, step: &[(u32, u32)]) {
    let step = Step { target, limits: limits(step), spans: &spans(step) };
    let cache =
        Cache { heads: 1, head_size: size, format: CacheFormat::F16, window: None, stride, packed: false };
    let [queries, weights] = [heads * size, heads].map(|width| Type::floats(Rows::Tokens, width));
    let task = Task {
        values: vec![queries, Type::Cache(cache), weights, Type::Relevance { stride }],
        operations: vec![operation(Op::Relevance, &[0, 1, 2], 3)],
        outputs: vec![ValueId(3)],
    };
    let (page_rows, padded_heads, width) =
        (PAGE_POSITIONS / stride, heads.next_multiple_of(16), step.limits.context / stride);
    let (queries, weights) = (noise(1, step.tokens() * heads * size), noise(2, step.tokens() * padded_heads));
    let keys: Vec<f16> = noise(3, step.pages() * page_rows * size).into_iter().map(f16::from_f32).collect();
    let inputs =
        [bytes_of(&queries), keys.iter().flat_map(|key| key.to_le_bytes()).collect(), bytes_of(&weights)];
    let actual = step.run(&task, &inputs, &[], width).result;

    let queries = queries.chunks((heads * size) as usize).zip(weights.chunks(padded_heads as usize));
    for (((span, position), (queries, weights)), actual) in
        step.places().zip(queries).zip(actual.chunks(width as usize))
    {
        let relevance = |row: u32| {
            let first = (step.page(span, row / page_rows) * page_rows + row % page_rows) * size;
            let key: Vec<f32> =
                keys[first as usize..][..size as usize].iter().map(|key| key.to_f32()).collect();
            queries
                .chunks(size as usize)
                .zip(weights)
                .map(|(query, weight)| weight * dot(query, &key).max(0.0))
                .sum()
        };
        let expected: Vec<f32> = (0..(position + 1) / stride).map(relevance).collect();
        assert_close(&actual[..expected.len()], &expected, expected.len().max(1) as u32);
    }
}

/// `shape` turns noise into relevances.
#[track_caller]
fn check_top_k(target: &str, selection: Selection, step: &[(u32, u32)], shape: fn(f32) -> f32) {
    let Selection { count, stride, whole_blocks } = selection;
    let step = Step { target, limits: limits(step), spans: &spans(step) };
    let task = Task {
        values: vec![Type::Relevance { stride }, Type::Positions(selection)],
        operations: vec![operation(Op::TopK { count, whole_blocks }, &[0], 1)],
        outputs: vec![ValueId(1)],
    };
    let width = step.limits.context / stride;
    let relevance: Vec<f32> = noise(1, step.tokens() * width).into_iter().map(shape).collect();
    let actual = step.run(&task, &[bytes_of(&relevance)], &[], selection.most()).result;

    let rows = relevance.chunks(width as usize).zip(actual.chunks(selection.most() as usize));
    for ((span, position), (relevance, actual)) in step.places().zip(rows) {
        let mut best: Vec<u32> = (0..(position + 1) / stride).collect();
        best.sort_by(|&a, &b| relevance[b as usize].partial_cmp(&relevance[a as usize]).unwrap());
        best.truncate(count as usize);
        let is_chosen = |&at: &u32| match whole_blocks {
            true => best.contains(&(at / stride)) || at / stride == (position + 1) / stride,
            false => best.contains(&(at / stride)) && (at + 1) % stride == 0,
        };
        let index = |at: u32| step.page(span, at / PAGE_POSITIONS) * PAGE_POSITIONS + at % PAGE_POSITIONS;
        let mut expected: Vec<u32> = (0..=position).filter(is_chosen).map(index).collect();
        let mut actual: Vec<u32> = actual[..expected.len()].iter().map(|word| word.to_bits()).collect();
        expected.sort_unstable();
        actual.sort_unstable();
        assert_eq!(actual, expected, "at position {position} on {target}");
    }
}
