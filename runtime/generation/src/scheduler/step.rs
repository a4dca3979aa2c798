//! Builds one batch and runs it.

use std::time::Instant;

use sinter_image::Room;
use sinter_runtime::{Batch, Result};

use super::Scheduler;
use crate::Backend;
use crate::chunks::{self, Prompt};
use crate::sequence::{Ending, Sequence};

impl Scheduler {
    /// Returns whether the step changed anything.
    pub(super) fn run_batch(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        self.reuse_prefixes(backend)?;
        self.encode_images(backend)?;
        self.choose_shares();
        if self.running.iter().all(|sequence| sequence.share == 0) {
            return Ok(self.has_encoded);
        }
        self.reserve_pages();
        if let Some((states, engine)) = self.states.as_mut().zip(backend.with_state_slots()) {
            for sequence in self.running.iter_mut().filter(|sequence| sequence.share > 0) {
                states.take(engine, &self.pool, &mut sequence.lease, None)?;
            }
        }
        self.draft(backend)?;
        let members = self.running.iter().filter(|sequence| sequence.share > 0);
        let (spans, drafts): (Vec<_>, Vec<_>) =
            members.map(|each| (each.span(), each.round.open().len() as u32)).unzip();
        if spans.is_empty() {
            // All that could run were preempted.
            return Ok(true);
        }

        let (image_rows, axes) = self.image_inputs();
        let started = Instant::now();
        backend.start(Batch::new(&spans).with_drafts(&drafts).with_images(&image_rows, &axes))?;
        let (sequences, drafts) = (spans.len(), drafts.iter().sum::<u32>() as usize);
        self.wake_readers();
        let outputs: Vec<usize> =
            (0..self.running.len()).filter(|&index| self.running[index].has_output()).collect();
        let prompt_tokens = self.advance();
        self.pick_tokens(backend, &outputs)?;
        backend.wait()?;
        self.last_step_time = started.elapsed();
        self.pace.record(prompt_tokens, self.last_step_time);
        if let Some(speculation) = self.speculation.as_mut().filter(|_| prompt_tokens == 0) {
            speculation.record_step(sequences + drafts, drafts > 0, self.last_step_time);
        }

        let mut counts = self.statistics.lock();
        counts.offload = backend.engine().and_then(|engine| engine.offload_counts()).unwrap_or_default();
        counts.prompt_tokens += prompt_tokens as u64;
        counts.steps += 1;
        counts.step_time += self.last_step_time;
        drop(counts);
        self.save_states(backend)?;
        self.await_picks(&outputs);
        Ok(true)
    }

    fn reuse_prefixes(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let wants_reuse = |each: &&mut Sequence| each.can_run() && each.reuses_cache && each.is_prefilling();
        for sequence in self.running.iter_mut().filter(wants_reuse) {
            let Sequence { lease, stops, prompt, .. } = sequence;
            match self.states.as_mut().zip(backend.with_state_slots()) {
                Some((states, engine)) => {
                    states.resume(engine, &mut self.pool, lease)?;
                    states.place_stops(&self.pool, lease, stops, prompt.len());
                }
                None => self.pool.reuse(lease),
            }
            // What it finds again after a preemption is its own work.
            let skipped = lease.cached().min(prompt.len()).saturating_sub(sequence.furthest);
            if skipped > 0 {
                sequence.furthest = lease.cached();
                sequence.mailbox.report(|progress| progress.cached_tokens += skipped);
                self.statistics.lock().cached_tokens += skipped as u64;
            }
        }
        Ok(())
    }

    fn choose_shares(&mut self) {
        self.steps += 1;
        for sequence in &mut self.running {
            sequence.share = usize::from(sequence.can_run() && !sequence.is_prefilling());
        }
        let decoding = self.running.iter().map(|sequence| sequence.share).sum();
        if self.has_encoded && decoding > 0 {
            // The answers have had their pause.
            return;
        }
        let budget = self.pace.budget(self.bounds.capacity.limits.step_tokens as usize, decoding);
        let prefilling: Vec<usize> =
            (0..self.running.len()).filter(|&index| self.may_prefill(index)).collect();
        let whole = |&index: &usize| match self.running[index].image_room(&self.encoder) {
            Room::Exactly(tokens) => Some((index, tokens)),
            _ => None,
        };
        if let Some((index, tokens)) = prefilling.iter().find_map(whole) {
            (self.running[index].share, self.running[index].served_in) = (tokens, self.steps);
            return;
        }
        let describe = |&index: &usize| {
            let Sequence { lease, stops, served_in, .. } = &self.running[index];
            let most = match self.running[index].image_room(&self.encoder) {
                Room::Text(tokens) | Room::Mixed(tokens) => tokens.min(stops.room(lease)),
                Room::Exactly(_) | Room::Wants(_) => 0,
            };
            Prompt { remaining: lease.pending(), most, served_in: *served_in }
        };
        let prompts: Vec<Prompt> = prefilling.iter().map(describe).collect();
        for (index, chunk) in prefilling.into_iter().zip(chunks::divide(budget, &prompts)) {
            let sequence = &mut self.running[index];
            sequence.share = chunk.tokens;
            if chunk.had_turn {
                sequence.served_in = self.steps;
            }
        }
    }

    /// A prompt waits for the pages that an earlier one is about to compute, so that each is computed once.
    pub(super) fn may_prefill(&self, index: usize) -> bool {
        let sequence = &self.running[index];
        let leads = |earlier: &Sequence| match self.states {
            _ if !earlier.can_run() => false,
            Some(_) => earlier.stops.will_serve(&earlier.lease, &sequence.lease),
            None => sequence.lease.could_share_next_page_of(&earlier.lease),
        };
        sequence.can_run()
            && sequence.is_prefilling()
            && !(sequence.reuses_cache && self.running[..index].iter().any(leads))
    }

    /// Records the step's tokens as cached, and returns how many of them were prefilled.
    fn advance(&mut self) -> usize {
        let mut prompt_tokens = 0;
        for sequence in self.running.iter_mut().filter(|sequence| sequence.share > 0) {
            if sequence.is_prefilling() {
                prompt_tokens += sequence.share;
                sequence.mailbox.report(|progress| progress.done_tokens = sequence.furthest);
            }
            sequence.awaits_token = sequence.has_output();
            self.pool.advance(&mut sequence.lease, sequence.share);
            sequence.furthest = sequence.furthest.max(sequence.lease.cached());
            if sequence.lease.cached() == sequence.longest {
                // It asked for no tokens.
                sequence.ending = Some(Ending::Finished(sequence.at_longest));
            }
        }
        prompt_tokens
    }

    fn save_states(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let Some((states, engine)) = self.states.as_mut().zip(backend.with_state_slots()) else {
            return Ok(());
        };
        for Sequence { lease, stops, share, .. } in &self.running {
            if *share > 0 && stops.is_reached_by(lease) {
                states.save(engine, &self.pool, lease, stops)?;
            }
        }
        Ok(())
    }
}
