//! The chunked forms give what their rules give token by token.

use sinter_ir::{DeltaRule, Op, Rows, StateSpace, Type, ValueId};
use sinter_kernels::Task;
use sinter_plan::Limits;

use crate::generated::{Step, assert_close, bytes_of, dot, noise, operation, spans};

/// Heads, or the numbers of a key, take these in turn. The first hardly decays, and the second forgets at once.
const DECAY_RATES: [f32; 3] = [0.01, 50.0, 0.5];
const EPSILON: f32 = 1e-6;
const MIXED_STEP: [(u32, u32); 4] = [(9, 1), (5, 150), (0, 7), (0, 3)];

#[test]
fn long_and_short_spans_in_one_step() {
    check_delta_rule("sim:sm_90", whole(128), &MIXED_STEP, 0.0);
    check_delta_rule("sim:sm_90", whole(128), &[(9, 2), (5, 40)], 0.0);
}

#[test]
fn narrow_heads_and_little_shared_memory() {
    check_delta_rule("sim:sm_75", whole(128), &[(5, 70)], 0.0);
    check_delta_rule("sim:sm_86", whole(96), &[(5, 33)], 0.0);
}

#[test]
fn keys_that_are_nearly_the_same() {
    check_delta_rule("sim:sm_90", whole(32), &[(5, 64)], 20.0);
    check_delta_rule("sim:sm_90", by_key(32), &[(5, 64)], 20.0);
}

#[test]
fn a_decay_for_each_number_of_a_key() {
    check_delta_rule("sim:sm_90", by_key(128), &MIXED_STEP, 0.0);
    check_delta_rule("sim:sm_90", by_key(128), &[(9, 2), (5, 57)], 0.0);
    check_delta_rule("sim:sm_75", by_key(96), &[(5, 70)], 0.0);
}

#[test]
fn state_spaces_whose_heads_fill_a_block_or_straddle_two() {
    let space = |groups, state_size, head_size| StateSpace { groups, state_size, head_size };
    check_state_space("sim:sm_90", space(1, 128, 64), 3, &MIXED_STEP, 1.0);
    check_state_space("sim:sm_90", space(2, 64, 80), 8, &[(9, 2), (5, 40)], 1.0);
    check_state_space("sim:sm_75", space(1, 32, 16), 6, &[(5, 70)], 1.0);
}

#[test]
fn a_state_space_far_outside_the_range_of_half_floats() {
    for scale in [1e-4, 1e3] {
        let space = StateSpace { groups: 1, state_size: 32, head_size: 32 };
        check_state_space("sim:sm_90", space, 3, &[(5, 70), (0, 20)], scale);
    }
}

fn whole(size: u32) -> DeltaRule {
    DeltaRule::new(1, size, EPSILON)
}

fn by_key(size: u32) -> DeltaRule {
    DeltaRule { decays_by_key: true, ..whole(size) }
}

fn limits(step: &[(u32, u32)]) -> Limits {
    Limits { context: 256, sequences: step.len() as u32, step_tokens: step.iter().map(|span| span.1).sum() }
}

/// Rows of numbers between zero and one, each padded to 16 as an activation is.
fn gates(seed: u64, step: &Step, width: u32) -> Vec<Vec<f32>> {
    let padded = width.next_multiple_of(16);
    let numbers: Vec<f32> = noise(seed, step.tokens() * padded).iter().map(|x| 0.5 + 0.5 * x).collect();
    numbers.chunks(padded as usize).map(<[f32]>::to_vec).collect()
}

fn log_decays(step: &Step, width: u32) -> Vec<Vec<f32>> {
    let scaled =
        |row: Vec<f32>| row.iter().zip(DECAY_RATES.iter().cycle()).map(|(x, rate)| -x * rate).collect();
    gates(2, step, width).into_iter().map(scaled).collect()
}

/// Two heads share one query and key. `likeness` is added to every query, key and value.
#[track_caller]
fn check_delta_rule(target: &str, rule: DeltaRule, step: &[(u32, u32)], likeness: f32) {
    let (heads, size) = (2, rule.head_size);
    let step = Step { target, limits: limits(step), spans: &spans(step) };
    let decays_of_head = if rule.decays_by_key { size } else { 1 };
    let widths = [(2 + heads) * size, heads * decays_of_head, heads, heads * size];
    let task = Task {
        values: widths.map(|width| Type::floats(Rows::Tokens, width)).to_vec(),
        operations: vec![operation(Op::DeltaRule(rule), &[0, 1, 2], 3)],
        outputs: vec![ValueId(3)],
    };
    let rows: Vec<f32> = noise(1, step.tokens() * widths[0]).iter().map(|x| x + likeness + 0.3).collect();
    let (log_decays, strengths) = (log_decays(&step, widths[1]), gates(3, &step, heads));
    let mut state = noise(4, step.limits.sequences * heads * size * size);
    let inputs = [&rows, &log_decays.concat(), &strengths.concat()].map(|floats| bytes_of(floats));
    let actual = step.run(&task, &inputs, &state, widths[3]);

    let (mut expected, length) = (Vec::new(), size as usize);
    for (token, (span, position)) in step.places().enumerate() {
        let parts: Vec<&[f32]> =
            rows[token * widths[0] as usize..][..widths[0] as usize].chunks(length).collect();
        let unit =
            |part: &[f32]| part.iter().map(|x| x / (dot(part, part) + EPSILON).sqrt()).collect::<Vec<_>>();
        let (query, key) = (unit(parts[0]), unit(parts[1]));
        let matrices = state.chunks_mut(length * length).skip((span * heads) as usize);
        for (head, (matrix, values)) in matrices.zip(&parts[2..]).enumerate() {
            let log_decays = log_decays[token].chunks(decays_of_head as usize).nth(head).unwrap();
            for (column, value) in matrix.chunks_mut(length).zip(*values) {
                for (entry, log_decay) in column.iter_mut().zip(log_decays.iter().cycle()) {
                    *entry *= if position == 0 { 0.0 } else { log_decay.exp() };
                }
                let correction = strengths[token][head] * (value - dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * correction);
                expected.push(dot(column, &query) / (size as f32).sqrt());
            }
        }
    }
    assert_close(&actual.result, &expected, size);
    assert_close(&actual.state, &state, size * size);
}

/// `scale` multiplies every query, key and value, and its square the state and the skips.
#[track_caller]
fn check_state_space(target: &str, space: StateSpace, heads: u32, step: &[(u32, u32)], scale: f32) {
    let StateSpace { groups, state_size, head_size } = space;
    let step = Step { target, limits: limits(step), spans: &spans(step) };
    let inner = heads * head_size;
    let widths = [inner + 2 * groups * state_size, heads, heads, heads, inner];
    let task = Task {
        values: widths.map(|width| Type::floats(Rows::Tokens, width)).to_vec(),
        operations: vec![operation(Op::StateSpace(space), &[0, 1, 2, 3], 4)],
        outputs: vec![ValueId(4)],
    };
    let scaled = |seed, count, by: f32| noise(seed, count).iter().map(|x| (x + 0.3) * by).collect::<Vec<_>>();
    let rows = scaled(1, step.tokens() * widths[0], scale);
    let (log_decays, steps) = (log_decays(&step, heads), gates(3, &step, heads));
    let mut state = scaled(4, step.limits.sequences * inner * state_size, scale * scale);
    let skips = scaled(5, 16, scale * scale);
    let inputs = [&rows, &log_decays.concat(), &steps.concat(), &skips].map(|floats| bytes_of(floats));
    let actual = step.run(&task, &inputs, &state, inner);

    let (mut expected, length) = (Vec::new(), state_size as usize);
    for (token, ((span, position), row)) in step.places().zip(rows.chunks(widths[0] as usize)).enumerate() {
        let (values, shared) = row.split_at(inner as usize);
        let shared: Vec<&[f32]> = shared.chunks(length).collect();
        let columns = state.chunks_mut(length).skip((span * inner) as usize);
        for (index, (column, value)) in columns.zip(values).enumerate() {
            let (head, group) = (index / head_size as usize, index / (inner / groups) as usize);
            let decay = if position == 0 { 0.0 } else { log_decays[token][head].exp() };
            for (entry, key) in column.iter_mut().zip(shared[group]) {
                *entry = *entry * decay + key * steps[token][head] * value;
            }
            expected.push(dot(column, shared[groups as usize + group]) + skips[head] * value);
        }
    }
    assert_close(&actual.result, &expected, head_size);
    assert_close(&actual.state, &state, head_size * state_size);
}
