//! The table of routes, and reading a request within the limits.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use super::guard::{HEALTH_PATHS, guard};
use super::{generate, json};
use crate::api::{self, Fields, Prepared, info};
use crate::error::{ApiError, ApiResult};
use crate::schedule::Job;
use crate::server::Shared;

type Reader<T> = fn(Fields, &Shared) -> ApiResult<T>;
type WithShared = State<Arc<Shared>>;

/// The scheduler ends when the last copy of the router, and so of `jobs`, is dropped.
pub fn router(shared: Arc<Shared>, jobs: mpsc::Sender<Job>) -> Router {
    let generation = |prepare: Reader<Prepared>| {
        let jobs = jobs.clone();
        post(async move |State(shared): WithShared, body: Body| {
            require_engine(&shared)?;
            let (prepared, place) = read(&shared, body, prepare).await?;
            generate::respond(shared, &jobs, prepared, place).await
        })
    };
    let mut router = Router::new()
        .route("/metrics", get(metrics))
        .route("/props", get(async |State(shared): WithShared| json(info::properties(&shared))))
        .route("/tokenize", utility(info::tokenize))
        .route("/detokenize", utility(info::detokenize))
        .route("/apply-template", utility(api::apply_template))
        .route("/v1/completions", generation(api::prepare_completion))
        .route("/v1/models/{*name}", get(model));
    // llama-server has these without the version too.
    for version in ["/v1", ""] {
        router = router
            .route(&format!("{version}/chat/completions"), generation(api::prepare_chat))
            .route(&format!("{version}/models"), get(models));
    }
    for path in HEALTH_PATHS {
        router = router.route(path, get(health));
    }
    router
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(from_fn_with_state(shared.clone(), guard))
        .with_state(shared)
}

/// Places in the queue, or the refusal of a full one.
pub fn take_places(shared: &Shared, count: usize) -> ApiResult<OwnedSemaphorePermit> {
    shared.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
        let message = format!("all slots are busy, and the queue of {} is full", shared.config.max_queue);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
    })
}

fn utility(answer: Reader<String>) -> MethodRouter<Arc<Shared>> {
    post(async move |State(shared): WithShared, body: Body| {
        read(&shared, body, answer).await.map(|(text, _)| json(text))
    })
}

/// Takes a place in the queue first, which bounds the memory in bodies and the work waiting for the pool.
async fn read<T: Send + 'static>(
    shared: &Arc<Shared>,
    body: Body,
    reader: Reader<T>,
) -> ApiResult<(T, OwnedSemaphorePermit)> {
    let place = take_places(shared, 1)?;
    let bytes = read_body(shared, body).await?;
    let shared = shared.clone();
    let work = tokio::task::spawn_blocking(move || {
        let fields = Fields::parse(&bytes, shared.model.limits.context)?;
        Ok((reader(fields, &shared)?, place))
    });
    work.await.map_err(|_| ApiError::internal("the request could not be prepared"))?
}

async fn read_body(shared: &Shared, body: Body) -> ApiResult<Bytes> {
    let (limit, patience) = (shared.config.max_body_bytes, shared.config.idle_timeout);
    let too_large = || {
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes"))
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(patience, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(ApiError::bad_request(format!("the body cannot be read: {error}"))),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {patience:?}"))),
    }
}

fn require_engine(shared: &Shared) -> ApiResult<()> {
    if shared.is_ready.load(Ordering::Acquire) {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is loading"))
}

async fn health(State(shared): WithShared) -> ApiResult<Response> {
    require_engine(&shared)?;
    if *shared.draining.borrow() {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
    }
    Ok(json(json!({"status": "ok"})))
}

async fn metrics(State(shared): WithShared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], shared.metrics.lock().to_string())
}

async fn models(State(shared): WithShared) -> Response {
    json(json!({"object": "list", "data": [info::model(&shared)]}))
}

async fn model(State(shared): WithShared, Path(name): Path<String>) -> ApiResult<Response> {
    if name != shared.model.name {
        let message = format!("the model here is {}, not {name}", shared.model.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(json(info::model(&shared)))
}
