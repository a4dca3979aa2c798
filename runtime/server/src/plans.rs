//! The plans that take new requests, by the names of their models.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use sinter_generation::Client;

use crate::error::{ApiError, ApiResult};
use crate::model::Ability;
use crate::packer::Job;
use crate::shared::Shared;

/// The way into one plan. When the last copy is dropped, its scheduler finishes what it has and returns.
pub(crate) struct Plan {
    pub shared: Arc<Shared>,
    pub client: Client,
    pub packer: Sender<Job>,
}

/// In the operator's order. It is empty once the server has stopped.
pub(crate) struct Plans(Mutex<Vec<Arc<Plan>>>);

impl Plans {
    pub fn new(plans: Vec<Arc<Plan>>) -> Self {
        Self(Mutex::new(plans))
    }

    pub fn all(&self) -> Vec<Arc<Shared>> {
        self.lock().iter().map(|plan| plan.shared.clone()).collect()
    }

    /// The plan for a request's `model`. A single plan answers to any name.
    pub fn choose(&self, name: Option<&str>) -> ApiResult<Arc<Plan>> {
        let plans = self.lock();
        match &plans[..] {
            [only] => Ok(only.clone()),
            several => find(several, name),
        }
    }

    /// As [`choose`](Self::choose), for a route that not every plan has. The only one that has it needs no name.
    pub fn choose_able(&self, name: Option<&str>, ability: Ability) -> ApiResult<Arc<Plan>> {
        let able =
            Vec::from_iter(self.lock().iter().filter(|plan| plan.shared.model.ability() == ability).cloned());
        let plan = match (name, &able[..]) {
            (None, [only]) => only.clone(),
            _ => self.choose(name)?,
        };
        plan.shared.model.require(ability).map(|()| plan)
    }

    pub fn named(&self, name: &str) -> ApiResult<Arc<Plan>> {
        find(&self.lock(), Some(name))
    }

    /// Takes the place of the plan with the same name. Requests that have chosen that one stay with it.
    pub fn replace(&self, plan: Arc<Plan>) {
        let mut plans = self.lock();
        if let Some(old) = plans.iter_mut().find(|old| old.shared.model.name == plan.shared.model.name) {
            *old = plan;
        }
    }

    pub fn close(&self) {
        self.lock().clear();
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Plan>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn find(plans: &[Arc<Plan>], name: Option<&str>) -> ApiResult<Arc<Plan>> {
    if let Some(plan) =
        plans.iter().find(|plan| plan.shared.model.names().any(|own| Some(own.as_str()) == name))
    {
        return Ok(plan.clone());
    }
    let names = plans.iter().map(|plan| plan.shared.model.name.as_str()).collect::<Vec<_>>().join(", ");
    Err(match name {
        None => ApiError::invalid("model", format!("model is required: this server has {names}")),
        Some(name) => {
            let message = format!("this server has {names}, and no model named {name}");
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
        }
    })
}
