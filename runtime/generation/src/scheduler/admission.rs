//! Who gets a slot and pages, and who gives them up.
//!
//! Sequences are admitted in order of arrival, once the pool has room for their tokens. When it runs out,
//! the youngest gives up its pages and is computed again later. The oldest therefore always moves. A
//! sequence whose reader is behind yields to any that can run.

use std::time::Instant;

use super::Scheduler;
use crate::Error;
use crate::sequence::{Ending, Sequence};

impl Scheduler {
    pub(super) fn admit(&mut self) {
        while let Some(index) = self.waiting.iter().position(Sequence::is_ready) {
            let mut sequence = match self.free_a_slot() {
                Slot::Taken => break,
                Slot::Free => self.waiting.remove(index),
                Slot::YieldedBy(paused) => {
                    let next = self.waiting.remove(index);
                    insert_in_order(&mut self.waiting, *paused);
                    next
                }
            };
            if sequence.lease.tokens.is_empty() {
                sequence.lease.tokens = sequence.prompt.to_vec();
            }
            insert_in_order(&mut self.running, sequence);
        }

        for index in 0..self.running.len() {
            let sequence = &self.running[index];
            if sequence.is_admitted || sequence.is_paused || sequence.ending.is_some() {
                continue;
            }
            while !self.has_room_for(&self.running[index]) {
                let Some(paused) = self.youngest_admitted(|other| other.is_paused) else { return };
                self.preempt(paused);
            }
            let sequence = &mut self.running[index];
            sequence.is_admitted = true;
            sequence.mailbox.report(|progress| _ = progress.started_at.get_or_insert_with(Instant::now));
        }
    }

    /// Takes the pages for every share of the step, oldest first.
    pub(super) fn reserve_pages(&mut self) {
        for index in 0..self.running.len() {
            while let Sequence { lease, share: share @ 1.., .. } = &mut self.running[index]
                && !self.pool.reserve(lease, *share)
            {
                let victim =
                    self.youngest_admitted(|other| other.is_paused).or(self.youngest_admitted(|_| true));
                self.preempt(victim.expect("a sequence with a share is admitted"));
            }
        }
    }

    /// Takes back a sequence's pages and state slot. What it computed stays for reuse, if that is sound.
    pub(super) fn release(&mut self, sequence: &mut Sequence) {
        let is_unsound =
            matches!(sequence.ending, Some(Ending::Failed(Error::NotFinite { .. } | Error::Engine(_))));
        self.spare_rows.extend(sequence.drop_drafts(&mut self.pool));
        if let Some(states) = &mut self.states {
            states.release(&mut sequence.lease, sequence.reuses_cache.then_some(&sequence.stops));
        }
        self.pool.release(&mut sequence.lease);
        (sequence.is_admitted, sequence.share) = (false, 0);
        (sequence.lease.state_slot, sequence.drafted, sequence.ngrams) = Default::default();
        if is_unsound {
            self.pool.forget_idle_pages();
            self.states.iter_mut().for_each(|states| states.forget());
        }
    }

    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.statistics.lock().preemptions +=
            u64::from(sequence.lease.pages() > 0 && sequence.ending.is_none());
        self.release(&mut sequence);
        self.running.insert(index, sequence);
    }

    fn free_a_slot(&mut self) -> Slot {
        if self.running.len() < self.slots {
            return Slot::Free;
        }
        let can_leave = |sequence: &Sequence| sequence.is_paused && sequence.picker.is_some();
        let Some(index) = self.running.iter().rposition(can_leave) else { return Slot::Taken };
        self.preempt(index);
        Slot::YieldedBy(Box::new(self.running.remove(index)))
    }

    /// Whether the pool holds a sequence beside what the admitted ones will soon need.
    fn has_room_for(&self, sequence: &Sequence) -> bool {
        let admitted = self.running.iter().filter(|other| other.is_admitted);
        let owed: usize =
            admitted.map(|other| other.pages_wanted().saturating_sub(other.lease.pages())).sum();
        let fits = |shared: usize| owed + sequence.pages_wanted() - shared <= self.pool.available_pages();
        let but_last = &sequence.lease.tokens[..sequence.lease.tokens.len() - 1];
        fits(0) || (sequence.reuses_cache && fits(self.pool.held_pages_of(but_last)))
    }

    fn youngest_admitted(&self, is_eligible: impl Fn(&Sequence) -> bool) -> Option<usize> {
        self.running.iter().rposition(|sequence| sequence.is_admitted && is_eligible(sequence))
    }
}

enum Slot {
    Free,
    YieldedBy(Box<Sequence>),
    Taken,
}

fn insert_in_order(sequences: &mut Vec<Sequence>, sequence: Sequence) {
    sequences.insert(sequences.partition_point(|other| other.id < sequence.id), sequence);
}
