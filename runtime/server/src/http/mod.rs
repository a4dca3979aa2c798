//! Connections, routes and what guards them.

mod connection;
mod embed;
mod generate;
mod guard;
mod origin;
mod page;
mod read;
mod routes;
mod socket;
mod status;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};

pub use self::connection::{listen, serve};
pub use self::routes::router;
use crate::service::Service;

type WithService = State<Arc<Service>>;

pub fn json(value: impl ToString) -> Response {
    json_text(value.to_string())
}

fn json_text(text: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text.into()).into_response()
}
