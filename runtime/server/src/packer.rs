//! Runs a plan that embeds or ranks, with the texts of all open requests packed into each step.
//!
//! Requests take turns at adding a text, so a query waits for one step and not for a whole corpus.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use sinter_embedding::{Batch, Output, Text};
use sinter_generation::Statistics;
use sinter_runtime::Engine;
use tokio::sync::oneshot;

use crate::error::{ApiError, ApiResult};

/// The texts of one request. There is at least one.
pub struct Job {
    pub texts: Vec<Text>,
    pub output: Output,
    /// Takes the numbers of all texts, in order. It is closed when the client hangs up.
    pub reply: oneshot::Sender<ApiResult<Vec<f32>>>,
}

struct Open {
    job: Job,
    done: usize,
    numbers: ApiResult<Vec<f32>>,
}

/// Returns when no sender is left and every job is answered. If the engine fails, open jobs are dropped.
pub fn run(engine: &mut Engine, jobs: &Receiver<Job>, statistics: &Statistics) -> sinter_runtime::Result<()> {
    let mut open = VecDeque::new();
    loop {
        let awaited = match open.is_empty().then(|| jobs.recv()) {
            Some(Err(_)) => return Ok(()),
            awaited => awaited.and_then(Result::ok),
        };
        open.extend(awaited.into_iter().chain(jobs.try_iter()).map(Open::new));
        open.retain(|each| !each.job.reply.is_closed());
        if !open.is_empty() {
            // Each comes first in turn, where even the longest text has room.
            open.rotate_left(1);
            step(engine, open.make_contiguous(), statistics)?;
        }
        for each in std::mem::take(&mut open) {
            match each.numbers.is_ok() && each.done < each.job.texts.len() {
                true => open.push_back(each),
                false => drop(each.job.reply.send(each.numbers)),
            }
        }
    }
}

fn step(engine: &mut Engine, open: &mut [Open], statistics: &Statistics) -> sinter_runtime::Result<()> {
    let (started, mut batch) = (Instant::now(), Batch::new(engine.limits()));
    let owners = fill(&mut batch, open.iter().map(|each| &each.job.texts[each.done..]));
    let (rows, tokens) = (batch.run(engine)?, batch.tokens());
    for (row, owner) in owners.into_iter().enumerate() {
        let Open { job, done, numbers } = &mut open[owner];
        if let Ok(Err(error)) =
            numbers.as_mut().map(|numbers| job.output.append(*done, rows.floats(row), numbers))
        {
            *numbers = Err(ApiError::internal(error));
        }
        *done += 1;
    }
    statistics.count_step(tokens, started.elapsed());
    Ok(())
}

/// Returns, for each text that it has added, the index of its list.
fn fill<'a>(batch: &mut Batch<'a>, lists: impl Iterator<Item = &'a [Text]>) -> Vec<usize> {
    let (mut turns, mut owners) = (VecDeque::from_iter(lists.enumerate()), Vec::new());
    while let Some((owner, texts)) = turns.pop_front() {
        if let [next, rest @ ..] = texts
            && batch.try_add(next)
        {
            owners.push(owner);
            turns.push_back((owner, rest));
        }
    }
    owners
}

impl Open {
    fn new(job: Job) -> Self {
        Self { done: 0, numbers: Ok(Vec::with_capacity(job.texts.len() * job.output.width())), job }
    }
}

#[cfg(test)]
mod tests {
    use sinter_runtime::Limits;

    use super::*;

    #[test]
    fn requests_take_turns_until_the_step_is_full() {
        let texts =
            |lengths: &[usize]| Vec::from_iter(lengths.iter().map(|&length| Text::new(vec![0; length])));
        let lists = [texts(&[4; 100]), texts(&[3]), texts(&[20, 1]), texts(&[2, 2])];
        let owners = |sequences| {
            let mut batch = Batch::new(Limits { context: 20, sequences, step_tokens: 20 });
            (fill(&mut batch, lists.iter().map(Vec::as_slice)), batch.tokens())
        };
        assert_eq!(owners(8), (vec![0, 1, 3, 0, 3, 0], 19));
        assert_eq!(owners(2), (vec![0, 1], 7));
    }
}
