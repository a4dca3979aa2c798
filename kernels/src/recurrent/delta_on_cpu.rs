//! The gated delta rule and its relatives on a CPU.
//!
//! A block's columns are stored as *strips* of a few vectors across, each of which stays in the nearest
//! cache for a whole run of tokens. Lanes are columns, so nothing is summed across a vector. One pass down a
//! strip updates it, multiplies it with the query, and multiplies it with the next token's key.
//! Drafts, which are all in one run, go on in a copy of the strip.

use super::delta_rule::{Block, Staged};
use super::form::Decay;
use crate::Cpu;
use crate::lang::*;

pub(super) fn run(block: &Block, cpu: Cpu) {
    let (size, lanes, decay, recalls) = (block.key_size, cpu.lanes, block.form.decay(), block.form.recalls());
    // Each vector across needs three registers through a pass.
    let vectors = if cpu.registers >= 32 && block.columns.is_multiple_of(4 * lanes) { 4 } else { 2 };
    let (row_bytes, zeros) = (4 * lanes * vectors, float(0.0).splat(lanes));
    let across = |start: Ptr| (0..vectors).map(move |vector| start.plus(4 * lanes * vector));
    let sums = || (0..vectors).map(|_| Var::new(zeros)).collect::<Vec<_>>();
    // What a row is multiplied by to recall a token's key.
    let probe = |staged: Staged, row: Val| {
        let key = staged.key.at(row, 4).load_float();
        if decay == Decay::Rows { key * staged.decay.at(row, 4).load_float() } else { key }
    };

    branch(
        block.continues(),
        || {},
        || repeat(size * block.columns / lanes, |i| block.state.at(i, 4 * lanes).store(F32, zeros)),
    );
    let copy = block.takes_drafts().then(|| local(size * row_bytes));
    block.each_run(|tokens, settled| {
        repeat(block.columns / lanes / vectors, |strip| {
            let matrix = block.state.at(strip, size * row_bytes);
            let of_strip =
                |start: Ptr| across(start.at(strip, row_bytes)).map(|place| place.load(F32, lanes));
            let prefetch =
                |row: Ptr| (0..row_bytes).step_by(64).for_each(|line| row.plus(4096 + line).prefetch_far());
            let recalled = sums();
            if recalls {
                repeat(size, |row| {
                    let (start, key) = (matrix.at(row, row_bytes), probe(block.staged(int(0)), row));
                    prefetch(start);
                    for (place, sum) in across(start).zip(&recalled) {
                        sum.update(|sum| place.load(F32, lanes).mul_add(key, sum));
                    }
                });
            }
            let advance = |token: Val, from: Ptr, to: Ptr| {
                let (staged, next) = (block.staged(token), block.staged((token + 1).min(tokens - 1)));
                let correct =
                    |(value, recalled): (Val, &Var)| block.correction(staged, value, recalled.get());
                let corrections: Vec<Val> = of_strip(staged.values).zip(&recalled).map(correct).collect();
                let results = sums();
                let decays: Vec<Val> = match decay {
                    Decay::Whole => vec![staged.decay.load_float(); vectors as usize],
                    Decay::Rows => Vec::new(),
                    Decay::Columns => {
                        Var::set_all(&results, of_strip(staged.results));
                        of_strip(staged.decay).collect()
                    }
                };
                recalled.iter().for_each(|sum| sum.set(zeros));
                repeat(size, |row| {
                    let [query, key] = [staged.query, staged.key].map(|start| start.at(row, 4).load_float());
                    let row_decay = (decay == Decay::Rows).then(|| staged.decay.at(row, 4).load_float());
                    let next_key = recalls.then(|| probe(next, row));
                    if !recalls {
                        prefetch(from.at(row, row_bytes));
                    }
                    let places = across(from.at(row, row_bytes)).zip(across(to.at(row, row_bytes)));
                    for (i, (old, new)) in places.enumerate() {
                        let decayed = old.load(F32, lanes) * row_decay.unwrap_or_else(|| decays[i]);
                        let entry = corrections[i].mul_add(key, decayed);
                        new.store(F32, entry);
                        results[i].update(|sum| entry.mul_add(query, sum));
                        next_key
                            .into_iter()
                            .for_each(|key| recalled[i].update(|sum| entry.mul_add(key, sum)));
                    }
                });
                across(staged.results.at(strip, row_bytes))
                    .zip(results)
                    .for_each(|(place, result)| place.store(F32, result.get()));
            };
            let settled = if copy.is_some() { settled.max(0).min(tokens) } else { tokens };
            repeat(settled, |token| advance(token, matrix, matrix));
            if let Some(copy) = copy {
                when(settled.lt(tokens), || advance(settled, matrix, copy));
                repeat_range(settled + 1, tokens, 1, |token| advance(token, copy, copy));
            }
        });
    });
}
