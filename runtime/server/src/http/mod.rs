//! Connections, routes and what guards them.

mod connection;
mod generate;
mod guard;
mod routes;
mod socket;

use axum::http::header;
use axum::response::{IntoResponse, Response};

pub use self::connection::{listen, serve};
pub use self::guard::Keys;
pub use self::routes::router;

pub fn json(value: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
