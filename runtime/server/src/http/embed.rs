//! Hands texts to their plan's packer, and sends what comes back.

use std::convert::Infallible;
use std::time::Instant;

use axum::body::Body;
use axum::response::Response;
use futures_util::stream;
use tokio::sync::oneshot;

use super::json_text;
use super::read::Read;
use crate::api::pooled::Pooled;
use crate::error::{ApiError, ApiResult};
use crate::packer::Job;
use crate::service::Service;

pub async fn respond(service: &Service, request: Read<Pooled>) -> ApiResult<Response> {
    let (Read { value: pooled, plan, place }, started) = (request, Instant::now());
    let (mut share, shared) = (service.memory.share(), plan.shared.clone());
    shared.engine()?;
    share.grow(pooled.bytes())?;

    let Pooled { texts, output, form } = pooled;
    let (count, tokens) = (texts.len(), texts.iter().map(|text| text.tokens.len()).sum());
    let (reply, answer) = oneshot::channel();
    // If nothing takes the job, its reply is closed too.
    plan.packer.send(Job { texts, output, reply }).ok();
    drop(plan);
    let numbers = answer.await.map_err(|_| ApiError::internal("the engine has failed"))??;
    drop(place);
    let (name, seconds) = (&shared.model.name, started.elapsed().as_secs_f64());
    let unit = if count == 1 { "text" } else { "texts" };
    shared.config.log(format_args!("{name}: {count} {unit}, {tokens} tokens in {seconds:.3} s"));

    // As text, vectors are several times their size, so they are written only as fast as the client reads.
    let pieces = form.write(numbers, output.width(), shared.model.name.clone(), tokens).map(move |piece| {
        let _held = &share;
        Ok::<_, Infallible>(piece)
    });
    Ok(json_text(Body::from_stream(stream::iter(pieces))))
}
