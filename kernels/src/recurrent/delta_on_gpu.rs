//! The gated delta rule and its relatives on a GPU.
//!
//! The matrix is stored column after column, and stays in registers for a whole span. A *team* of
//! neighbouring threads holds a column, so a token costs two short exchanges and no barrier.

use super::delta_rule::Block;
use super::form::Decay;
use crate::lang::*;

pub(super) const TEAMS: u32 = 32;
pub(super) const TEAM_THREADS: u32 = 8;

pub(super) fn run(block: &Block) {
    let (team, member) = (gpu::thread() / TEAM_THREADS, gpu::thread() % TEAM_THREADS);
    // A thread's share of a column, a query or a key.
    let share = |start: Ptr| {
        let pieces = 0..block.key_size / 4 / TEAM_THREADS;
        pieces.map(move |piece| start.at(member, 16).plus(16 * TEAM_THREADS * piece))
    };
    let columns: Vec<Val> = (0..block.columns).step_by(TEAMS as usize).map(|first| team + first).collect();
    let stored = |column: Val| share(block.state.at(column, 4 * block.key_size));
    let dot = |entries: &[Var], vector: &[Val]| {
        let sums =
            entries.iter().zip(vector).fold(float(0.0), |sum, (entry, &x)| entry.get().mul_add(x, sum));
        gpu::reduce(sums.reduce(|a, b| a + b), TEAM_THREADS, |a, b| a + b)
    };

    // No other launch of the step touches the state, so it can arrive while the previous one runs.
    let continues = block.continues();
    let load = |place: Ptr| Var::new(continues.select(place.load(F32, 4), 0.0));
    let matrix: Vec<Vec<Var>> = columns.iter().map(|&column| stored(column).map(load).collect()).collect();
    let store = || {
        for (&column, entries) in columns.iter().zip(&matrix) {
            stored(column).zip(entries).for_each(|(place, entry)| place.store(F32, entry.get()));
        }
    };
    block.frame.await_inputs();
    block.each_run(|tokens, settled| {
        repeat(tokens, |token| {
            let staged = block.staged(token);
            let shared = |start: Ptr| share(start).map(|place| place.load(F32, 4)).collect::<Vec<_>>();
            let (query, key) = (shared(staged.query), shared(staged.key));
            let common_decays = match block.form.decay() {
                Decay::Whole => Some(vec![staged.decay.load_float(); key.len()]),
                Decay::Rows => Some(shared(staged.decay)),
                Decay::Columns => None,
            };
            let probe: Vec<Val> = match (block.form.decay(), &common_decays) {
                (Decay::Rows, Some(decays)) => {
                    key.iter().zip(decays).map(|(&key, &decay)| key * decay).collect()
                }
                _ => key.clone(),
            };
            for (&column, entries) in columns.iter().zip(&matrix) {
                let own = |start: Ptr| start.at(column, 4).load_float();
                let recalled = if block.form.recalls() { dot(entries, &probe) } else { float(0.0) };
                let correction = block.correction(staged, own(staged.values), recalled);
                let decays = common_decays.clone().unwrap_or_else(|| vec![own(staged.decay); key.len()]);
                for ((entry, key), decay) in entries.iter().zip(&key).zip(decays) {
                    entry.update(|entry| key.mul_add(correction, entry * decay));
                }
                let result = dot(entries, &query);
                when(member.equals(0), || {
                    let result = if block.form.recalls() { result } else { result + own(staged.results) };
                    staged.results.at(column, 4).store(F32, result);
                });
            }
            if block.takes_drafts() {
                when((token + 1).equals(settled), store);
            }
        });
    });
    if !block.takes_drafts() {
        store();
    }
}
