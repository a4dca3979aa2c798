//! Runs one plan's requests on its engine.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;

use sinter_generation::{Backend, Inbox, Scheduler, Settings};
use sinter_runtime::{Engine, Limits};

use crate::packer::{self, Job};
use crate::plans::Plan;
use crate::service::Service;
use crate::shared::LoadedEngine;
use crate::{Error, memory};

/// A model that waits for its engine.
pub struct Worker {
    service: Arc<Service>,
    plan: Arc<Plan>,
    inboxes: Inboxes,
}

/// A plan reads the first if it generates, and otherwise the second.
pub(crate) struct Inboxes {
    pub requests: Inbox,
    pub jobs: Receiver<Job>,
}

impl Worker {
    pub(crate) fn new(service: Arc<Service>, plan: Arc<Plan>, inboxes: Inboxes) -> Self {
        Self { service, plan, inboxes }
    }

    /// Runs requests on this thread, until the server stops or a successor is ready, and all of them are answered.
    pub fn run(self, engine: &mut Engine, on_ready: impl FnOnce()) -> Result<(), Error> {
        let (shared, embeds) = (self.plan.shared.clone(), engine.embedding().is_some());
        let limits = if embeds { Limits { sequences: 1, ..engine.limits() } } else { engine.limits() };
        if shared.model.limits != limits {
            return Err(Error::Limits { model: shared.model.limits, engine: limits });
        }
        if !embeds {
            return self.run_backend(engine, on_ready);
        }
        publish(&self.service, self.plan, LoadedEngine { bounds: engine.bounds(), has_checkpoints: false })?;
        on_ready();
        Ok(packer::run(engine, &self.inboxes.jobs, &shared.statistics)?)
    }

    pub fn run_backend(self, backend: &mut dyn Backend, on_ready: impl FnOnce()) -> Result<(), Error> {
        let Self { service, plan, inboxes } = self;
        let (shared, bounds) = (plan.shared.clone(), backend.bounds());
        let state_bytes = backend.with_state_slots().map(|engine| engine.checkpoint_bytes());
        let checkpoints =
            state_bytes.map_or(0, |bytes| shared.config.checkpoint_count(bounds.slots(), bytes));
        let (checkpoints, has_checkpoints) = (checkpoints as usize, checkpoints > 0);
        let statistics = shared.statistics.clone();
        let settings = Settings { slots: None, checkpoints, keeps_branches: true, statistics };
        let scheduler = Scheduler::new(backend, inboxes.requests, settings)?;
        // This waits for the index, which is the last of the memory that loading takes.
        shared.model.grammars().ok();
        publish(&service, plan, LoadedEngine { bounds, has_checkpoints })?;
        on_ready();
        Ok(scheduler.run(backend)?)
    }
}

/// Lets the plan take requests, if they can have their memory.
fn publish(service: &Service, plan: Arc<Plan>, engine: LoadedEngine) -> Result<(), Error> {
    let shared = &plan.shared;
    let others = service.plans.all().into_iter().filter(|other| other.model.name != shared.model.name);
    let limits: Vec<_> = others.map(|other| other.model.limits).chain([shared.model.limits]).collect();
    memory::check_for_requests(&limits, &shared.config)?;
    service.memory.grow_for(&limits, &shared.config);

    shared.engine.set(engine).ok();
    service.has_served.store(true, Ordering::Relaxed);
    service.plans.replace(plan);
    Ok(())
}
