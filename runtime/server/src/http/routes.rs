//! The table of routes.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodRouter, any, get, post};

use super::guard::{HEALTH_PATHS, guard};
use super::read::{Reader, read};
use super::{WithService, embed, generate, json_text, page, status};
use crate::api::pooled::{self, Pooled};
use crate::api::{self, Prepared, info, llama, messages, responses};
use crate::error::ApiError;
use crate::model::Ability;
use crate::service::Service;

pub fn router(service: Arc<Service>) -> Router {
    let mut router = Router::new()
        .route("/metrics", get(status::metrics))
        .route("/props", get(status::properties))
        .route("/slots", get(status::slots))
        .route("/slots/{id}", any(async || slot_actions()))
        .route("/tokenize", utility(info::tokenize))
        .route("/detokenize", utility(info::detokenize))
        .route("/apply-template", utility(api::apply_template))
        .route("/completion", generation(llama::prepare_completion))
        .route("/completions", generation(llama::prepare_completion))
        .route("/infill", generation(llama::prepare_infill))
        .route("/v1/completions", generation(api::prepare_completion))
        .route("/v1/embeddings", pooling(Ability::Embed, pooled::embeddings))
        .route("/embeddings", pooling(Ability::Embed, pooled::native_embeddings))
        .route("/embedding", pooling(Ability::Embed, pooled::native_embeddings))
        .route("/v1/messages", generation(messages::prepare))
        .route("/v1/messages/count_tokens", utility(messages::count_tokens))
        .route("/v1/responses/{*rest}", any(async || responses::not_stored()))
        .route("/v1/models/{*name}", get(status::model));
    // llama-server has these without the version too.
    for version in ["/v1", ""] {
        router = router
            .route(&format!("{version}/chat/completions"), generation(api::prepare_chat))
            .route(&format!("{version}/chat/completions/input_tokens"), utility(api::count_chat_tokens))
            .route(&format!("{version}/responses"), generation(responses::prepare))
            .route(&format!("{version}/responses/input_tokens"), utility(responses::count_tokens))
            .route(&format!("{version}/rerank"), pooling(Ability::Rank, pooled::rerank))
            .route(&format!("{version}/reranking"), pooling(Ability::Rank, pooled::rerank))
            .route(&format!("{version}/models"), get(status::models));
    }
    for path in HEALTH_PATHS {
        router = router.route(path, get(status::health));
    }
    if service.config.chat_page {
        router = router.route("/", get(page::page));
    }
    router
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(from_fn_with_state(service.clone(), guard))
        .with_state(service)
}

fn generation(prepare: Reader<Prepared>) -> MethodRouter<Arc<Service>> {
    post(async move |State(service): WithService, body: Body| {
        generate::respond(&service, read(&service, body, Some(Ability::Generate), prepare).await?).await
    })
}

fn pooling(ability: Ability, prepare: Reader<Pooled>) -> MethodRouter<Arc<Service>> {
    post(async move |State(service): WithService, body: Body| {
        embed::respond(&service, read(&service, body, Some(ability), prepare).await?).await
    })
}

/// A route that needs no engine.
fn utility(answer: Reader<String>) -> MethodRouter<Arc<Service>> {
    post(async move |State(service): WithService, body: Body| {
        let text = read(&service, body, None, answer).await?.value;
        let mut share = service.memory.share();
        share.grow(text.len()).map(|()| json_text(share.until_sent(text)))
    })
}

fn slot_actions() -> ApiError {
    let message = "slots cannot be saved, restored or erased: all of them share one KV pool";
    ApiError::new(StatusCode::NOT_IMPLEMENTED, message)
}
