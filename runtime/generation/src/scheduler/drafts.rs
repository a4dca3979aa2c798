//! Adds drafts to a step where they promise to pay, and learns from how they fare.

use std::time::{Duration, Instant};

use sinter_plan::DrafterKind;
use sinter_runtime::{Drafting, Result};

use super::Scheduler;
use crate::Backend;
use crate::kv_pool::PAGE;
use crate::sequence::Sequence;
use crate::speculation::{
    Acceptance, Costs, Curve, Drafter, Guess, Ledger, Offer, Source, Synthetic, choose,
};

/// An answer is taken to go on for at least this long, or for as long again as it is.
const LEAST_HORIZON: usize = 128;

pub(super) struct Speculation {
    settings: Drafting,
    drafter: Option<Drafter>,
    synthetic: Option<Synthetic>,
    /// Of all sequences.
    acceptance: Acceptance,
    /// Of the target's steps without prompts, by rows.
    times: Curve,
    ledger: Ledger,
    /// For the current step: the drafter's part of the time that the ledger is to hear of.
    drafting_time: Duration,
    is_probe: bool,
}

/// A running sequence by its index, and the drafts that it is to get.
#[derive(Clone, Copy)]
struct Order {
    index: usize,
    source: Source,
    count: usize,
}

impl Speculation {
    pub fn new(backend: &mut dyn Backend) -> Option<Self> {
        let settings = backend.drafting()?;
        let drafter = settings.drafter.zip(backend.engine());
        Some(Self {
            settings,
            drafter: drafter.map(|(drafter, engine)| Drafter::new(engine, drafter)),
            synthetic: settings.synthetic_length.map(|length| Synthetic::new(length, settings.max_drafts)),
            acceptance: Acceptance::default(),
            times: Curve::default(),
            ledger: Ledger::default(),
            drafting_time: Duration::ZERO,
            is_probe: false,
        })
    }

    /// Learns from a step without prompts.
    pub fn record_step(&mut self, rows: usize, has_drafts: bool, time: Duration) {
        self.times.record(rows, time.as_secs_f32());
        if has_drafts || self.drafting_time > Duration::ZERO {
            self.ledger.charge((time + self.drafting_time).as_secs_f32(), self.is_probe);
        }
    }

    fn has_draft_model(&self) -> bool {
        self.drafter.as_ref().is_some_and(|drafter| drafter.kind == DrafterKind::Simple)
    }
}

impl Scheduler {
    /// Begins a round for some of the sequences that have their share of the step, and their pages for it.
    pub(super) fn draft(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let Some(mut speculation) = self.speculation.take() else { return Ok(()) };
        (speculation.drafting_time, speculation.is_probe) = (Duration::ZERO, false);
        self.give_state_slots(&speculation);
        let mut orders = self.order_drafts(&mut speculation, backend.is_asynchronous());
        // Drafts take only pages that nobody needs.
        orders.retain(|order| {
            order.count > 0 && self.pool.reserve(&mut self.running[order.index].lease, 1 + order.count)
        });

        let (of_model, of_ngrams): (Vec<Order>, Vec<Order>) =
            orders.iter().partition(|order| order.source == Source::Model);
        for order in of_ngrams {
            let Sequence { ngrams, lease, .. } = &self.running[order.index];
            let drafts: Vec<u32> = ngrams.drafts(&lease.tokens).take(order.count).collect();
            self.begin_round(order, &drafts);
        }
        let result = self.run_drafter(&mut speculation, backend, of_model);
        self.speculation = Some(speculation);
        result
    }

    /// Judges a sequence's next open draft, if it has one, by the token that it has drawn there. Returns the
    /// draft if it is accepted.
    pub(super) fn judge_draft(&mut self, index: usize, token: u32) -> Option<u32> {
        let (sequence, speculation) = (&mut self.running[index], self.speculation.as_mut()?);
        let (&draft, round) = (sequence.round.open().first()?, &sequence.round);
        // A grammar could not follow tokens that it did not allow.
        let is_free = sequence.picker.as_ref().is_some_and(|picker| picker.constraint.is_none());
        let synthetic = speculation.synthetic.as_mut().filter(|_| is_free);
        let is_right = synthetic.map_or(draft == token, Synthetic::accepts);
        // N-grams are judged by their next search.
        if round.source == Source::Model {
            for acceptance in [&mut sequence.acceptance, &mut speculation.acceptance] {
                acceptance.record(round.source, round.accepted(), is_right);
            }
        }
        is_right.then(|| {
            speculation.ledger.credit_token();
            sequence.mailbox.report(|progress| progress.accepted_drafts += 1);
            self.statistics.lock().accepted_drafts += 1;
            draft
        })
    }

    /// Drops the open drafts of a sequence, with their rows of logits.
    pub(super) fn end_round(&mut self, index: usize) {
        self.spare_rows.extend(self.running[index].drop_drafts(&mut self.pool));
    }

    /// Rows of logits that are free to wait for workers, beyond one for each slot.
    pub(super) fn rows_for_drafts(&self) -> usize {
        let waiting = self.running.iter().filter(|sequence| !sequence.logits.is_empty());
        self.draft_rows - waiting.map(|sequence| sequence.round.open().len()).sum::<usize>()
    }

    /// Where only the drafter keeps anything in state slots, no other part hands them out.
    fn give_state_slots(&mut self, speculation: &Speculation) {
        if self.states.is_some() || !speculation.settings.has_slotted_state {
            return;
        }
        for index in 0..self.running.len() {
            if self.running[index].share > 0 && self.running[index].lease.state_slot.is_none() {
                let is_free =
                    |&slot: &u32| self.running.iter().all(|other| other.lease.state_slot != Some(slot));
                self.running[index].lease.state_slot = (0..).find(is_free);
            }
        }
    }

    fn order_drafts(&mut self, speculation: &mut Speculation, is_asynchronous: bool) -> Vec<Order> {
        let members = (0..self.running.len()).filter(|&index| self.running[index].share > 0);
        let (prefilling, decoding): (Vec<usize>, Vec<usize>) =
            members.partition(|&index| self.running[index].is_prefilling());
        // Beside a prompt, a step has no idle arithmetic.
        if decoding.is_empty() || !(prefilling.is_empty() || speculation.settings.always) {
            return Vec::new();
        }
        let capacity = self.bounds.capacity;
        let tokens: usize = self.running.iter().map(|sequence| sequence.share).sum();
        let outputs = self.running.iter().filter(|sequence| sequence.has_output()).count();
        let mut most_drafts =
            (capacity.limits.step_tokens as usize - tokens).min(capacity.outputs as usize - outputs);

        // While a GPU runs the others, rows that go through a worker one by one would hold their sequence back.
        let can_wait = !is_asynchronous || decoding.len() == 1 || speculation.settings.always;
        let mut spare_rows = if can_wait { self.rows_for_drafts() } else { 0 };
        let offers: Vec<Offer> =
            decoding.iter().map(|&index| self.offer(speculation, index, &mut spare_rows)).collect();
        let order = |(&index, (source, count))| Order { index, source, count };
        if speculation.settings.always {
            let all = offers.iter().map(|offer| offer.best(usize::MAX)).map(|(source, chances)| {
                let count = chances.len().min(most_drafts);
                most_drafts -= count;
                (source, count)
            });
            return decoding.iter().zip(all).map(order).collect();
        }

        let Some(plain_step) = speculation.times.measured(decoding.len()) else { return Vec::new() };
        speculation.ledger.open_step(plain_step, decoding.len());
        let most_rows = decoding.len() + most_drafts;
        let drafter = speculation.drafter.as_ref();
        let costs = Costs {
            step: &speculation.times.estimates(most_rows),
            call: &drafter.map_or_else(Vec::new, |drafter| drafter.times.estimates(most_rows + 1)),
            drafts_blocks: drafter.is_some_and(Drafter::drafts_blocks),
            most_drafts,
        };
        let mut orders = Vec::new();
        if speculation.ledger.allows_drafts() {
            let choice = choose(&offers, &costs);
            let saved_per_token = plain_step / decoding.len() as f32 * (1.0 - choice.speedup.recip());
            orders.extend(decoding.iter().zip(choice.drafts).map(order));
            orders.retain(|order| {
                let pays = || {
                    self.catch_up_seconds(speculation, order.index)
                        <= saved_per_token * self.horizon(order.index)
                };
                order.count > 0 && (order.source != Source::Model || pays())
            });
        }
        if most_drafts > 0 && orders.is_empty() {
            let able = decoding.iter().zip(&offers).filter(|(_, offer)| !offer.model.is_empty());
            let probes = able.map(|(&index, _)| (index, self.catch_up_seconds(speculation, index)));
            let cheapest = probes.min_by(|a, b| a.1.total_cmp(&b.1));
            if let Some((index, _)) =
                cheapest.filter(|&(_, seconds)| speculation.ledger.allows_probe(seconds))
            {
                orders.push(Order { index, source: Source::Model, count: 1 });
                speculation.is_probe = true;
            }
        }
        orders
    }

    fn offer(&mut self, speculation: &mut Speculation, index: usize, spare_rows: &mut usize) -> Offer {
        let Sequence { lease, ngrams, acceptance, picker, longest, .. } = &mut self.running[index];
        let Speculation { settings, drafter, acceptance: overall, .. } = speculation;
        // The last token that a sequence may have is drawn, and never run.
        let mut room = (settings.max_drafts as usize).min(*longest - lease.tokens.len() - 1);
        let is_quick = picker.as_ref().is_some_and(|picker| {
            picker.constraint.is_none()
                && (picker.is_cheap() || self.device.is_some() && picker.suits_device())
        });
        if !is_quick {
            room = room.min(*spare_rows);
            *spare_rows -= room;
        }
        let verdict = |source, depth, is_right| {
            [&mut *acceptance, &mut *overall]
                .into_iter()
                .for_each(|each| each.record(source, depth, is_right));
        };
        let found = settings.ngrams.then(|| ngrams.search(&lease.tokens, verdict)).flatten();
        // The synthetic length is for full rounds, and for one drafter's work.
        let found = found.filter(|_| settings.synthetic_length.is_none() || drafter.is_none());
        let chances = |source| acceptance.survival(overall, source).take(room).collect();
        Offer {
            ngrams: found.map(|source| (source, chances(source))),
            model: if drafter.is_some() { chances(Source::Model) } else { Vec::new() },
        }
    }

    /// The first position that the drafter lacks.
    fn drafted(&self, speculation: &Speculation, index: usize) -> usize {
        let Sequence { lease, drafted, .. } = &self.running[index];
        match speculation.has_draft_model() {
            false => lease.cached(),
            true if speculation.settings.has_slotted_state => *drafted,
            true => self.pool.drafted(lease),
        }
    }

    fn catch_up_seconds(&self, speculation: &Speculation, index: usize) -> f32 {
        let lacking = self.running[index].lease.cached() - self.drafted(speculation, index);
        speculation
            .drafter
            .as_ref()
            .map_or(0.0, |drafter| drafter.seconds_per_token * lacking.saturating_sub(1) as f32)
    }

    /// The tokens that a sequence is likely still to write.
    fn horizon(&self, index: usize) -> f32 {
        let Sequence { lease, prompt, longest, .. } = &self.running[index];
        (lease.tokens.len() - prompt.len()).max(LEAST_HORIZON).min(longest - lease.tokens.len()) as f32
    }

    fn run_drafter(
        &mut self,
        speculation: &mut Speculation,
        backend: &mut dyn Backend,
        orders: Vec<Order>,
    ) -> Result<()> {
        let Some(engine) = backend.engine().filter(|_| !orders.is_empty()) else { return Ok(()) };
        // Others wait meanwhile, so a long prompt is caught up on over several steps.
        let is_patient = speculation.settings.always || self.running.len() == 1;
        let mut budget =
            if is_patient { usize::MAX } else { self.pace.budget(engine.limits().step_tokens as usize, 1) };
        let (mut ready, mut started) = (Vec::new(), Instant::now());
        for order in orders {
            let (mut from, lease) =
                (self.drafted(speculation, order.index), &self.running[order.index].lease);
            let cached = lease.cached();
            // One more token rides along with the first call, if it lies in the sequence's own page.
            if cached - from > usize::from(!cached.is_multiple_of(PAGE)) {
                let end = cached.min(from.saturating_add(budget));
                speculation
                    .drafter
                    .as_mut()
                    .map_or(Ok(()), |drafter| drafter.catch_up(engine, lease, from..end))?;
                (budget, from) = (budget - (end - from), end);
                self.running[order.index].mark_drafted(&mut self.pool, end);
                if end < cached {
                    continue;
                }
            }
            ready.push((order, from));
        }
        // Catching up was weighed against a whole answer, unless this is a probe.
        if !speculation.is_probe {
            started = Instant::now();
        }

        let Some(drafter) = &mut speculation.drafter else { return Ok(()) };
        let follows_samplers = drafter.follows_samplers(self.bounds.vocabulary);
        let guess = |&(Order { index, count, .. }, from): &(Order, usize)| {
            let Sequence { lease, picker, .. } = &self.running[index];
            let picker = picker.as_ref().filter(|picker| follows_samplers && picker.draws_cheaply());
            Guess {
                lease,
                from,
                wanted: count,
                sampler: picker.map(|picker| picker.sampler.clone()),
                drafts: Vec::new(),
            }
        };
        let mut guesses: Vec<Guess> = ready.iter().map(guess).collect();
        if !guesses.is_empty() {
            drafter.draft(engine, &mut guesses, self.device.as_mut(), &mut self.workspace)?;
        }
        let drafts: Vec<Vec<u32>> = guesses.into_iter().map(|guess| guess.drafts).collect();
        for ((order, _), drafts) in ready.into_iter().zip(drafts) {
            let sequence = &mut self.running[order.index];
            // A call that yields nothing has still taken its token.
            let taken = order.count.min(drafts.len() + 1);
            sequence.mark_drafted(&mut self.pool, sequence.lease.cached() + taken);
            self.begin_round(order, &drafts);
        }
        speculation.drafting_time = started.elapsed();
        Ok(())
    }

    /// An end token is never run, so the drafts stop before one, and before an image that n-grams found.
    fn begin_round(&mut self, Order { index, source, .. }: Order, drafts: &[u32]) {
        let tokenizer = self.inbox.codec.tokenizer();
        let can_run = |draft: u32| draft < self.bounds.vocabulary && !tokenizer.is_end_of_generation(draft);
        let count = drafts.iter().take_while(|&&draft| can_run(draft)).count();
        let Sequence { round, lease, mailbox, .. } = &mut self.running[index];
        round.begin(source, lease.tokens[lease.cached()], &drafts[..count]);
        mailbox.report(|progress| progress.drafts += count);
        self.statistics.lock().drafts += count as u64;
    }
}
