//! Chunked prefill: how many tokens of each prompt go into a step.

use std::time::Duration;

use crate::kv_pool::PAGE;

/// While answers are being written, a step's chunks are sized to take about this long.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// A prompt that can go on.
#[derive(Clone, Copy)]
pub struct Prompt {
    /// Its tokens that are still to be computed, and the most of them that this step may take.
    pub remaining: usize,
    pub most: usize,
    /// The last step in which it had a turn.
    pub served_in: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    pub tokens: usize,
    /// It had a turn at the half that goes round.
    pub had_turn: bool,
}

/// Learns how many prompt tokens fit in a pause.
pub struct Pace {
    tokens_per_pause: usize,
}

impl Pace {
    pub fn new() -> Self {
        Self { tokens_per_pause: PAGE }
    }

    /// The prompt tokens that a step may have beside `decoding` single ones.
    pub fn budget(&self, batch_size: usize, decoding: usize) -> usize {
        let room = batch_size - decoding;
        if decoding == 0 { room } else { room.min(self.tokens_per_pause) }
    }

    pub fn record(&mut self, prompt_tokens: usize, time: Duration) {
        // Below a page, the time of a step says more about reading the weights than about its tokens.
        if prompt_tokens >= PAGE {
            let fitting = prompt_tokens as f64 * LONGEST_PAUSE.div_duration_f64(time);
            self.tokens_per_pause = (fitting as usize / PAGE).max(1) * PAGE;
        }
    }
}

/// Half of the budget goes round, so that every prompt moves whatever else arrives. The rest goes to those
/// that are nearest to their end, which gives the shortest mean wait for a first token.
pub fn divide(budget: usize, prompts: &[Prompt]) -> Vec<Chunk> {
    let mut chunks = vec![Chunk::default(); prompts.len()];
    let mut order: Vec<usize> = (0..prompts.len()).collect();

    let mut round = budget.div_ceil(2);
    // Smaller chunks than a page would leave attention's tiles half empty.
    let turn = (round / prompts.len().max(1) / PAGE).max(1) * PAGE;
    order.sort_by_key(|&index| prompts[index].served_in);
    for &index in &order {
        let tokens = turn.min(round).min(prompts[index].most);
        chunks[index] = Chunk { tokens, had_turn: tokens > 0 };
        round -= tokens;
    }

    let mut rest = budget / 2 + round;
    order.sort_by_key(|&index| (prompts[index].remaining, index));
    for &index in &order {
        let more = rest.min(prompts[index].most - chunks[index].tokens);
        chunks[index].tokens += more;
        rest -= more;
    }
    chunks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(budget: usize, lengths: &[usize]) -> Vec<usize> {
        let prompts: Vec<_> =
            lengths.iter().map(|&remaining| Prompt { remaining, most: remaining, served_in: 0 }).collect();
        divide(budget, &prompts).iter().map(|chunk| chunk.tokens).collect()
    }

    #[test]
    fn a_prompt_of_any_length_gets_most_of_a_step_beside_a_longer_one() {
        assert_eq!(tokens(512, &[60_000]), [512]);
        assert_eq!(tokens(512, &[60_000, 6]), [506, 6]);
        assert_eq!(tokens(512, &[60_000, 1500]), [128, 384]);
        assert_eq!(tokens(512, &[60_000, 30_000, 900]), [64, 64, 384]);
        assert_eq!(tokens(1, &[9, 9]), [1, 0]);
    }

    #[test]
    fn every_prompt_moves_under_a_stream_of_shorter_ones() {
        let mut prompts = vec![Prompt { remaining: 10_000, most: 10_000, served_in: 0 }; 7];
        prompts.push(Prompt { remaining: 500, most: 500, served_in: 0 });
        let mut totals = [0; 8];
        for step in 1..=8 {
            for (index, chunk) in divide(128, &prompts).into_iter().enumerate() {
                totals[index] += chunk.tokens;
                if chunk.had_turn {
                    prompts[index].served_in = step;
                }
            }
        }
        assert_eq!(totals, [64, 64, 64, 64, 64, 64, 64, 9 * 64]);
    }
}
