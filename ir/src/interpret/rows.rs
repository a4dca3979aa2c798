//! The arithmetic of each operation on one row. Sums are taken in double precision.

use crate::{Angles, Binary, DeltaRule, Gating, Route, StateSpace, Unary};

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub expert: usize,
    pub factor: f32,
}

pub fn unary(unary: Unary, x: f32) -> f32 {
    match unary {
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => {
            let inner = std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x);
            0.5 * x * (1.0 + inner.tanh())
        }
        Unary::GeluErf => (f64::from(x) * normal_share_below(x.into())) as f32,
        Unary::Sigmoid => sigmoid(x),
        Unary::Tanh => x.tanh(),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::SignedRoot { least } if x != 0.0 => x.abs().max(least).sqrt().copysign(x),
        Unary::SignedRoot { .. } => 0.0,
        Unary::Scale(factor) => x * factor,
        Unary::Offset(by) => x + by,
        Unary::Clamp { low, high } => x.max(low).min(high),
    }
}

/// `y` repeats along the row.
pub fn binary(binary: Binary, x: &[f32], y: &[f32]) -> Vec<f32> {
    x.iter().zip(y.iter().cycle()).map(|(x, y)| if binary == Binary::Add { x + y } else { x * y }).collect()
}

/// `history` has the rows before this one, the oldest first, and moves on by one.
pub fn convolve(history: &mut Vec<f32>, row: &[f32], taps: &[&[f32]]) -> Vec<f32> {
    history.resize((taps.len() - 1) * row.len(), 0.0);
    history.extend(row);
    let column = |column: usize| {
        let terms = history.chunks(row.len()).zip(taps).map(|(row, tap)| row[column] * tap[column]);
        sum(&terms.collect::<Vec<_>>())
    };
    let result = (0..row.len()).map(column).collect();
    history.drain(..row.len());
    result
}

/// `state` has each head's matrix, column after column.
pub fn delta_rule(
    rule: DeltaRule,
    state: &mut Vec<f32>,
    [row, log_decays, strengths]: [&[f32]; 3],
) -> Vec<f32> {
    let (size, key_heads, heads) = (rule.head_size as usize, rule.key_heads as usize, strengths.len());
    state.resize(heads * size * size, 0.0);
    let part = |index: usize| &row[index * size..][..size];
    let unit = |part: &[f32]| -> Vec<f32> {
        let length = (dot(part, part) + rule.epsilon).sqrt();
        part.iter().map(|x| x / length).collect()
    };
    let mut result = Vec::new();
    for (head, matrix) in state.chunks_mut(size * size).enumerate() {
        let key_head = if rule.consecutive { head / (heads / key_heads) } else { head % key_heads };
        let (query, key) = (unit(part(key_head)), unit(part(key_heads + key_head)));
        let decay = |row: usize| log_decays[if rule.decays_by_key { head * size + row } else { head }].exp();
        for (column, value) in matrix.chunks_mut(size).zip(part(2 * key_heads + head)) {
            column.iter_mut().enumerate().for_each(|(row, entry)| *entry *= decay(row));
            let correction = strengths[head] * (value - dot(column, &key));
            column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * correction);
            result.push(dot(column, &query) / (size as f32).sqrt());
        }
    }
    result
}

pub fn state_space(
    space: StateSpace,
    state: &mut Vec<f32>,
    [row, log_decays, steps, skips]: [&[f32]; 4],
) -> Vec<f32> {
    let [groups, size, head_size] =
        [space.groups, space.state_size, space.head_size].map(|each| each as usize);
    let (values, shared) = row.split_at(steps.len() * head_size);
    state.resize(values.len() * size, 0.0);
    let advance = |(index, (column, value)): (usize, (&mut [f32], &f32))| {
        let (head, group) = (index / head_size, index / (values.len() / groups));
        let (key, query) = (&shared[group * size..][..size], &shared[(groups + group) * size..][..size]);
        let (decay, gain) = (log_decays[head].exp(), steps[head] * value);
        column.iter_mut().zip(key).for_each(|(entry, key)| *entry = *entry * decay + key * gain);
        dot(column, query) + skips[head] * value
    };
    state.chunks_mut(size).zip(values).enumerate().map(advance).collect()
}

pub fn stretched(row: &[f32], times: usize) -> Vec<f32> {
    row.iter().flat_map(|&x| std::iter::repeat_n(x, times)).collect()
}

pub fn norm(group: &[f32], epsilon: f32, centered: bool) -> Vec<f32> {
    let count = group.len() as f32;
    let mean = if centered { sum(group) / count } else { 0.0 };
    let deviations: Vec<f32> = group.iter().map(|x| x - mean).collect();
    let root = (dot(&deviations, &deviations) / count + epsilon).sqrt();
    deviations.iter().map(|x| x / root).collect()
}

pub fn hadamard(group: &[f32]) -> Vec<f32> {
    let entry =
        |row: usize, column: usize| if (row & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    let matrix_row = |row| (0..group.len()).map(|column| entry(row, column)).collect::<Vec<f32>>();
    (0..group.len()).map(|row| dot(&matrix_row(row), group) / (group.len() as f32).sqrt()).collect()
}

pub fn angles(angles: &Angles, position: u32, divisors: Option<&[f32]>) -> Vec<f32> {
    let turn = |pair: u32| {
        let divisor = divisors.map_or(1.0, |divisors| divisors[pair as usize]);
        let (sine, cosine) =
            ((position - position % angles.stride) as f32 * (angles.frequency(pair) / divisor)).sin_cos();
        [cosine * angles.magnitude, sine * angles.magnitude]
    };
    (0..angles.pairs).flat_map(turn).collect()
}

pub fn rope(row: &[f32], angles: &[f32], head_size: usize) -> Vec<f32> {
    let mut row = row.to_vec();
    for head in row.chunks_mut(head_size) {
        for (pair, turn) in head.chunks_mut(2).zip(angles.chunks(2)) {
            let (cosine, sine) = (turn[0], turn[1]);
            (pair[0], pair[1]) = (pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine);
        }
    }
    row
}

pub fn matmul(
    weight: &[f32],
    (rows, columns): (usize, usize),
    x: &[f32],
    routing: Option<&[Choice]>,
) -> Vec<f32> {
    let all: Vec<&[f32]> = weight.chunks(rows * columns).collect();
    let matrices = match routing {
        Some(choices) => choices.iter().map(|choice| all[choice.expert]).collect(),
        None => all,
    };
    let pairs = matrices.into_iter().zip(x.chunks(columns).cycle());
    pairs.flat_map(|(matrix, slice)| matrix.chunks(columns).map(|row| dot(row, slice))).collect()
}

/// `vector` is the bias, or the table.
pub fn route(route: &Route, logits: &[f32], vector: Option<&[f32]>, token_id: u32) -> Vec<Choice> {
    let factors = match route.gating {
        Gating::Softmax => softmax(logits),
        Gating::Sigmoid => logits.iter().map(|&logit| sigmoid(logit)).collect(),
        Gating::RootSoftplus => logits.iter().map(|&logit| unary(Unary::Softplus, logit).sqrt()).collect(),
    };
    let (bias, table) = if route.by_token { (None, vector) } else { (vector, None) };
    let mut scores = factors.clone();
    scores.iter_mut().zip(bias.unwrap_or_default()).for_each(|(score, bias)| *score += bias);
    if let Some(groups) = route.groups {
        let size = scores.len() / groups.count as usize;
        let best_two = |group: &[f32]| best(group, 2).iter().map(|&index| group[index]).sum();
        let kept = best(&scores.chunks(size).map(best_two).collect::<Vec<f32>>(), groups.used);
        for (_, group) in scores.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index)) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    let chosen = match table.and_then(|table| table.chunks(route.used as usize).nth(token_id as usize)) {
        Some(listed) => listed.iter().map(|&expert| (expert as usize).min(logits.len() - 1)).collect(),
        None => best(&scores, route.used),
    };
    let total = if route.normalize { chosen.iter().map(|&expert| factors[expert]).sum() } else { 1.0 };
    chosen
        .into_iter()
        .map(|expert| Choice { expert, factor: factors[expert] / total * route.scale })
        .collect()
}

pub fn softmax(row: &[f32]) -> Vec<f32> {
    let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<f32> = row.iter().map(|x| (x - largest).exp()).collect();
    let total = sum(&powers);
    powers.iter().map(|power| power / total).collect()
}

pub fn weighted_sum<'a>(factors: &[f32], rows: impl Iterator<Item = &'a [f32]>) -> Vec<f32> {
    let mut totals: Vec<f64> = Vec::new();
    for (&factor, row) in factors.iter().zip(rows) {
        totals.resize(row.len(), 0.0);
        totals.iter_mut().zip(row).for_each(|(total, &x)| *total += f64::from(factor) * f64::from(x));
    }
    totals.into_iter().map(|total| total as f32).collect()
}

pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>() as f32
}

fn sum(row: &[f32]) -> f32 {
    row.iter().copied().map(f64::from).sum::<f64>() as f32
}

/// By its series around zero, whose terms all have one sign.
fn normal_share_below(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (1..120).scan(x, |term, n| {
        *term *= x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    0.5 + (x + terms.sum::<f64>()) * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The indexes of the largest scores, best first. Among equals the lower index wins.
pub fn best(scores: &[f32], count: u32) -> Vec<usize> {
    let mut indexes: Vec<usize> = (0..scores.len()).collect();
    indexes.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    indexes.truncate(count as usize);
    indexes
}
