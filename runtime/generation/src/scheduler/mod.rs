//! Continuous batching: each step takes a token from every running answer, and fills up with prompts.

mod admission;
mod drafts;
mod images;
mod step;
#[cfg(test)]
mod tests;
mod tokens;

use std::task::Waker;
use std::time::Duration;

use sinter_image::Encoder;
use sinter_plan::serving::{SAMPLING_THREADS, spare_draft_rows};
use sinter_runtime::Result;
use sinter_text::Workspace;

use crate::chunks::Pace;
use crate::client::Message;
use crate::kv_pool::KvPool;
use crate::mailbox::{Closed, Item};
use crate::sampling::{DeviceSampler, Workers};
use crate::sequence::{Ending, Sequence};
use crate::state::StateSlots;
use crate::{Backend, Bounds, Error, Inbox, Statistics};

#[derive(Clone)]
pub struct Settings {
    /// Most sequences at once, if fewer than the backend could run.
    pub slots: Option<u32>,
    /// Copies of sliding or recurrent state to keep in host memory.
    pub checkpoints: usize,
    /// Keep what earlier prompts computed beside what the latest needs, as for many clients. Otherwise a
    /// prompt reuses every token that it has in common with the cache, and may overwrite the rest.
    pub keeps_branches: bool,
    pub statistics: Statistics,
}

/// Runs requests on one backend, on the thread that calls it.
pub struct Scheduler {
    bounds: Bounds,
    slots: usize,
    inbox: Inbox,
    has_client: bool,
    arrivals: u64,
    /// Those with a slot, and those without. Each is in order of arrival.
    running: Vec<Sequence>,
    waiting: Vec<Sequence>,

    pool: KvPool,
    states: Option<StateSlots>,
    encoder: Encoder,
    /// The encoder ran in the latest step.
    has_encoded: bool,
    pace: Pace,
    steps: u64,
    last_step_time: Duration,

    device: Option<DeviceSampler>,
    workers: Workers,
    workspace: Workspace,
    /// Room for a row of logits for each slot, and for `draft_rows` more.
    spare_rows: Vec<Vec<f32>>,
    draft_rows: usize,
    speculation: Option<drafts::Speculation>,
    /// Readers that have something new.
    wakers: Vec<Waker>,
    statistics: Statistics,
}

impl Scheduler {
    /// Takes the memory for checkpoints and sampling.
    pub fn new(backend: &mut dyn Backend, inbox: Inbox, settings: Settings) -> Result<Self> {
        let Settings { slots, checkpoints, keeps_branches, statistics } = settings;
        let bounds = backend.bounds();
        let slots = bounds.slots().min(slots.unwrap_or(u32::MAX));
        let states =
            backend.with_state_slots().map(|engine| StateSlots::new(engine, checkpoints, keeps_branches));

        let lacking =
            |cause| sinter_runtime::Error::System { action: "take the memory for sampling".into(), cause };
        let row = |_| {
            let mut row = Vec::new();
            row.try_reserve_exact(bounds.vocabulary as usize).map_err(|error| lacking(error.into()))?;
            // Anything but zero makes the system commit the pages now.
            row.resize(bounds.vocabulary as usize, 1.0);
            Ok(row)
        };
        let sender = inbox.sender.clone();
        let give_back = move |returned| drop(sender.send(Message::Returned(returned)));
        let workers = Workers::start(slots.min(SAMPLING_THREADS), bounds.vocabulary, give_back);

        let draft_rows =
            backend.drafting().map_or(0, |drafting| spare_draft_rows(slots, drafting.max_drafts));

        let mut counts = statistics.lock();
        (counts.slots, counts.pages) = (slots, bounds.capacity.kv_pages as usize);
        drop(counts);
        Ok(Self {
            bounds,
            slots: slots as usize,
            inbox,
            has_client: true,
            arrivals: 0,
            running: Vec::new(),
            waiting: Vec::new(),
            pool: KvPool::new(bounds.capacity.kv_pages, keeps_branches),
            states: states.transpose()?,
            encoder: Encoder::default(),
            has_encoded: false,
            pace: Pace::new(),
            steps: 0,
            last_step_time: Duration::ZERO,
            device: backend.samples_on_device().then(|| DeviceSampler::new(bounds)),
            workers: workers.map_err(lacking)?,
            workspace: Workspace::try_new(bounds.vocabulary as usize)
                .map_err(|error| lacking(error.into()))?,
            spare_rows: (0..slots + draft_rows).map(row).collect::<Result<_>>()?,
            draft_rows: draft_rows as usize,
            speculation: drafts::Speculation::new(backend),
            wakers: Vec::new(),
            statistics,
        })
    }

    /// Returns when the client is gone and all requests are done, or when the engine fails.
    pub fn run(mut self, backend: &mut dyn Backend) -> Result<()> {
        loop {
            if self.step(backend)? {
                continue;
            } else if !self.has_client && self.running.is_empty() && self.waiting.is_empty() {
                return Ok(());
            }
            self.wait();
        }
    }

    /// Runs one step, unless no sequence can run. If the engine fails, so does every open request.
    pub fn step(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        self.take_messages();
        self.retire();
        self.admit();
        self.update_gauges();
        if !backend.is_asynchronous() {
            self.wake_readers();
        }
        let result = self.run_batch(backend);
        if let Err(error) = &result {
            for sequence in self.running.iter_mut().chain(&mut self.waiting) {
                sequence.ending = Some(Ending::Failed(Error::Engine(error.to_string())));
            }
        }
        self.retire();
        // Waking readers takes system calls, which can wait until the GPU has its next step.
        if !matches!(result, Ok(true)) || !backend.is_asynchronous() {
            self.wake_readers();
        }
        result
    }

    /// After a [`step`](Self::step) that ran nothing, blocks until something has happened.
    pub fn wait(&mut self) {
        let message = self.inbox.messages.recv().expect("the inbox has a sender of its own");
        self.handle(message);
    }

    fn take_messages(&mut self) {
        while let Ok(message) = self.inbox.messages.try_recv() {
            self.handle(message);
        }
    }

    /// Leaves every running sequence at its index, so it can be called inside a step.
    fn handle(&mut self, message: Message) {
        match message {
            Message::Submitted(sequence) => {
                self.arrivals += 1;
                self.waiting.push(Sequence { id: self.arrivals, ..*sequence });
            }
            Message::Returned(returned) => self.take_back(returned),
            Message::Reader => {}
            Message::ClientLeft => self.has_client = false,
        }
    }

    /// Removes the sequences that have ended, and notes which readers are behind.
    fn retire(&mut self) {
        let mut cancelled = 0;
        for sequence in self.running.iter_mut().chain(&mut self.waiting) {
            sequence.is_paused = sequence.mailbox.is_full();
            if let (None, Some(reason)) = (&sequence.ending, sequence.mailbox.closed()) {
                sequence.ending = Some(Ending::Closed);
                cancelled += u64::from(reason == Closed::HungUp);
            }
        }
        let is_over = |sequence: &mut Sequence| sequence.ending.is_some() && sequence.picker.is_some();
        let mut ended: Vec<_> =
            self.running.extract_if(.., is_over).chain(self.waiting.extract_if(.., is_over)).collect();
        for sequence in &mut ended {
            self.spare_rows.extend(std::mem::take(&mut sequence.logits));
            self.release(sequence);
        }
        self.statistics.lock().cancelled += cancelled;
        // A client that hears of its end must find the counts up to date.
        self.update_gauges();
        for Sequence { ending, mailbox, .. } in ended {
            let end = match ending {
                Some(Ending::Finished(finish)) => Ok(finish),
                Some(Ending::Failed(error)) => Err(error),
                _ => continue,
            };
            self.wakers.extend(mailbox.send(Item::End(end)));
        }
    }

    fn wake_readers(&mut self) {
        self.wakers.drain(..).for_each(Waker::wake);
    }

    fn update_gauges(&self) {
        let admitted = self.running.iter().filter(|sequence| sequence.is_admitted).count();
        let mut counts = self.statistics.lock();
        (counts.running, counts.waiting) = (admitted, self.running.len() - admitted + self.waiting.len());
        (counts.held_pages, counts.idle_pages) = (self.pool.held_pages(), self.pool.idle_pages());
    }
}
