//! Hands a request to the scheduler and carries its events to the client.
//!
//! When the client hangs up, hyper drops the future or the body that holds the receiver. The scheduler sees
//! that before its next step.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::json_text;
use super::memory::Share;
use super::routes::take_places;
use crate::api::{Delivery, Document, Prepared, Responder};
use crate::error::{ApiError, ApiResult};
use crate::schedule::{Event, Job};
use crate::server::Shared;

/// A silent stream gets a comment this often, so that proxies keep it open through a queue or a long prompt.
const HEARTBEAT: Duration = Duration::from_secs(15);
const STREAM_HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

struct Exchange {
    events: UnboundedReceiver<(usize, Event)>,
    responder: Responder,
    share: Share,
}

pub async fn respond(
    shared: Arc<Shared>,
    jobs: &mpsc::Sender<Job>,
    prepared: Prepared,
    mut places: OwnedSemaphorePermit,
) -> ApiResult<Response> {
    let mut share = shared.memory.share();
    share.grow(prepared.bytes())?;
    let Prepared { prompts, recipe, delivery, style } = prepared;
    let (choices, capacity) =
        (prompts.len(), shared.model.slots() as usize + shared.config.max_queue as usize);
    if choices > capacity {
        let message =
            format!("{choices} choices are more than the {capacity} that the slots and the queue hold");
        return Err(ApiError::invalid("n", message));
    }
    places.merge(take_places(&shared, choices - 1)?);

    let (sender, events) = unbounded_channel();
    let (recipe, queued_at) = (Arc::new(recipe), Instant::now());
    for (choice, prompt) in prompts.into_iter().enumerate() {
        let place = places.split(1).expect("there is a place for each choice");
        let job =
            Job { choice, prompt, recipe: recipe.clone(), events: sender.clone(), queued_at, _place: place };
        jobs.send(job).map_err(|_| engine_stopped())?;
    }
    drop(sender);

    let mut exchange =
        Exchange { events, responder: Responder::new(shared, style, delivery, choices), share };
    if delivery == Delivery::Whole {
        while !exchange.responder.is_finished() {
            exchange.next_chunks().await?;
        }
        return Ok(json_text(exchange.share.until_sent(exchange.responder.whole().to_string())));
    }
    let stream = futures_util::stream::unfold(Some(exchange), async |exchange| {
        let mut exchange = exchange?;
        let (text, goes_on) = exchange.next_events().await;
        Some((Ok::<_, Infallible>(text), goes_on.then_some(exchange)))
    });
    Ok((STREAM_HEADERS, Body::from_stream(stream)).into_response())
}

impl Exchange {
    async fn next_chunks(&mut self) -> ApiResult<Vec<Document>> {
        let (choice, event) = self.events.recv().await.ok_or_else(engine_stopped)?;
        self.share.grow(self.responder.bytes_kept_of(&event))?;
        self.responder.take(choice, event)
    }

    /// Server-sent events, and whether more will follow.
    async fn next_events(&mut self) -> (String, bool) {
        loop {
            match tokio::time::timeout(HEARTBEAT, self.next_chunks()).await {
                Err(_) => return (":\n\n".into(), true),
                Ok(Err(error)) => return (format!("data: {}\n\n", error.to_json()), false),
                Ok(Ok(chunks)) if chunks.is_empty() => {}
                Ok(Ok(chunks)) => {
                    let text: String = chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect();
                    let is_finished = self.responder.is_finished();
                    return (if is_finished { text + "data: [DONE]\n\n" } else { text }, !is_finished);
                }
            }
        }
    }
}

fn engine_stopped() -> ApiError {
    ApiError::internal("the engine has stopped")
}
