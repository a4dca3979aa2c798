//! Reads a request's body within the limits, and finds the plan that it is for.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;

use crate::api::Fields;
use crate::error::{ApiError, ApiResult};
use crate::memory::Share;
use crate::model::Ability;
use crate::plans::Plan;
use crate::service::Service;
use crate::shared::Shared;

pub type Reader<T> = fn(Fields, &Shared) -> ApiResult<T>;

/// What a reader made of a request.
pub struct Read<T> {
    pub value: T,
    pub plan: Arc<Plan>,
    /// In that plan's queue.
    pub place: OwnedSemaphorePermit,
}

pub async fn read<T: Send + 'static>(
    service: &Arc<Service>,
    body: Body,
    ability: Option<Ability>,
    reader: Reader<T>,
) -> ApiResult<Read<T>> {
    let (mut share, patience) = (service.memory.share(), service.config.idle_timeout);
    let receiving = tokio::time::timeout(patience, receive(body, service.config.max_body_bytes, &mut share));
    let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {patience:?}"));
    let bytes = receiving.await.map_err(too_slow)??;

    let room = service.memory.room_to_prepare(&bytes).await;
    let service = service.clone();
    let work = tokio::task::spawn_blocking(move || {
        let _room = room;
        let context = service.plans.all().iter().map(|shared| shared.model.limits.context).max();
        let fields = Fields::parse(&bytes, context.unwrap_or(0))?;
        drop((bytes, share));
        let name = fields.peek("model").as_str();
        let plan = match ability {
            Some(ability) => service.plans.choose_able(name, ability)?,
            None => service.plans.choose(name)?,
        };
        // The place comes before the costly part, so that a full queue is refused quickly.
        let place = plan.shared.take_places(1)?;
        Ok(Read { value: reader(fields, &plan.shared)?, plan, place })
    });
    work.await.map_err(|_| ApiError::internal("the request could not be prepared"))?
}

async fn receive(mut body: Body, limit: usize, share: &mut Share) -> ApiResult<Vec<u8>> {
    let mut bytes = Vec::new();
    while (bytes.len() as u64).saturating_add(body.size_hint().lower()) <= limit as u64 {
        let Some(frame) = body.frame().await else { return Ok(bytes) };
        let frame =
            frame.map_err(|error| ApiError::bad_request(format!("the body cannot be read: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        share.grow(data.len())?;
        bytes.extend_from_slice(&data);
    }
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes")))
}
