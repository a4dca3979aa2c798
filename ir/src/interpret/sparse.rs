//! The arithmetic of sparse attention, residual streams and hashed embeddings, on one row.

use super::rows::{best, dot, sigmoid, softmax, weighted_sum};
use crate::{Blend, DIGIT_BASE, NgramHash, Selection, StreamFactors};

/// The last position of each row that a token sees in a cache.
pub fn row_ends(position: u32, stride: u32) -> impl Iterator<Item = u32> {
    (stride - 1..=position).step_by(stride as usize)
}

pub fn relevance(queries: &[f32], key: &[f32], weights: Option<&[f32]>) -> f32 {
    let positive: Vec<f32> = queries.chunks(key.len()).map(|query| dot(query, key).max(0.0)).collect();
    dot(&positive, weights.unwrap_or(&vec![1.0; positive.len()])) + 0.0
}

pub fn top_k(
    Selection { count, stride, whole_blocks }: Selection,
    relevance: &[f32],
    position: u32,
) -> Vec<u32> {
    let firsts = best(relevance, count).into_iter().map(|row| row as u32 * stride);
    if !whole_blocks {
        return firsts.map(|first| first + stride - 1).collect();
    }
    firsts.flat_map(|first| first..first + stride).chain(relevance.len() as u32 * stride..=position).collect()
}

/// Each member is a position's values, with their gates or zeros.
pub fn pool(members: &[(&[f32], Option<&[f32]>)]) -> Vec<f32> {
    let column = |column: usize| {
        let gates: Vec<f32> =
            members.iter().map(|(_, gates)| gates.map_or(0.0, |gates| gates[column])).collect();
        dot(&softmax(&gates), &members.iter().map(|(values, _)| values[column]).collect::<Vec<_>>())
    };
    (0..members[0].0.len()).map(column).collect()
}

pub fn blend(Blend { inputs, outputs, first }: Blend, row: &[f32], factors: Option<&[f32]>) -> Vec<f32> {
    let output = |output: u32| {
        let factor =
            |input: u32| factors.map_or(1.0, |factors| factors[(first + input * outputs + output) as usize]);
        weighted_sum(&(0..inputs).map(factor).collect::<Vec<_>>(), row.chunks(row.len() / inputs as usize))
    };
    (0..outputs).flat_map(output).collect()
}

pub fn stream_factors(settings: StreamFactors, [logits, scales, biases]: [&[f32]; 3]) -> Vec<f32> {
    let (streams, epsilon) = (settings.streams as usize, settings.epsilon);
    let shifted = |index: usize| logits[index] * scales[(index / streams).min(2)] + biases[index];
    let mut factors: Vec<f32> = (0..streams).map(|index| sigmoid(shifted(index)) + epsilon).collect();
    if logits.len() == streams {
        return factors;
    }
    factors.extend((streams..2 * streams).map(|index| 2.0 * sigmoid(shifted(index))));
    let square: Vec<f32> = (2 * streams..logits.len()).map(shifted).collect();
    let mut square: Vec<f32> =
        square.chunks(streams).flat_map(softmax).map(|share| share + epsilon).collect();
    for turn in 1..2 * settings.iterations {
        let line_of = |index: usize| if turn % 2 == 1 { index % streams } else { index / streams };
        let mut sums = vec![epsilon; streams];
        square.iter().enumerate().for_each(|(index, share)| sums[line_of(index)] += share);
        square.iter_mut().enumerate().for_each(|(index, share)| *share /= sums[line_of(index)]);
    }
    factors.extend(square);
    factors
}

pub fn digits(number: u32) -> [f32; 2] {
    [number % DIGIT_BASE, number / DIGIT_BASE].map(|digit| digit as f32)
}

pub fn number(digits: &[f32]) -> u32 {
    digits[0] as u32 + digits[1] as u32 * DIGIT_BASE
}

/// `earlier` has what `token_digits` gave for each token before, the latest first.
pub fn hash_ngrams(hash: &NgramHash, own: u32, earlier: &[&[f32]]) -> Vec<f32> {
    let unbroken =
        earlier.iter().map_while(|row| number(row).checked_sub(1).filter(|&id| id != hash.end_token));
    let ids = [own].into_iter().chain(unbroken).chain(std::iter::repeat(hash.end_token));
    let terms: Vec<u64> =
        ids.zip(&hash.multipliers).map(|(id, factor)| factor.wrapping_mul(id.into())).collect();
    let row = |head: usize| {
        let mixed = terms[..hash.length_of(head)].iter().fold(0, |mixed, term| mixed ^ term);
        digits(hash.firsts[head] + (mixed % u64::from(hash.counts[head])) as u32)
    };
    (0..hash.counts.len()).flat_map(row).collect()
}
