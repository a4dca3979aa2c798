//! Takes the images out of a request of any chat protocol, and leaves texts that stand in for them.

use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::{Value, json};
use sinter_image::{Attachments, Error};

use crate::error::{ApiError, ApiResult, Overflow};
use crate::shared::Shared;

/// `messages` are as the client sent them in `param`.
pub fn take(messages: &mut [Value], param: &'static str, shared: &Shared) -> ApiResult<Attachments> {
    let mut images = Attachments::new(shared.model.preparer.clone(), shared.model.limits.context);
    for (index, message) in messages.iter_mut().enumerate() {
        // Without an encoder, it would not help to hear what else is wrong with an image.
        let cause = |error| if shared.model.preparer.is_some() { error } else { refusal(Error::NoEncoder) };
        take_from(message, &mut images).map_err(cause).map_err(|error| ApiError {
            message: format!("{param}[{index}]: {}", error.message),
            param: Some(param),
            ..error
        })?;
    }
    Ok(images)
}

/// An image joins the texts beside it, so that no line break comes between them.
fn take_from(holder: &mut Value, images: &mut Attachments) -> ApiResult<()> {
    for field in ["content", "output"] {
        let Some(Value::Array(parts)) = holder.get_mut(field) else { continue };
        let mut follows_image = false;
        for mut part in std::mem::take(parts) {
            let file = file_of(&part).map_err(ApiError::bad_request)?;
            match &file {
                Some(file) => part = json!({"type": "text", "text": images.attach(file).map_err(refusal)?}),
                None => take_from(&mut part, images)?,
            }
            match (parts.last_mut().and_then(text_of), text_of(&mut part)) {
                (Some(earlier), Some(text)) if follows_image || file.is_some() => earlier.push_str(text),
                _ => parts.push(part),
            }
            follows_image = file.is_some();
        }
    }
    Ok(())
}

fn text_of(part: &mut Value) -> Option<&mut String> {
    let is_text = matches!(part["type"].as_str(), Some("text" | "input_text" | "output_text"));
    match part.get_mut("text") {
        Some(Value::String(text)) if is_text => Some(text),
        _ => None,
    }
}

/// There is none in a part that is no image.
fn file_of(part: &Value) -> Result<Option<Vec<u8>>, &'static str> {
    let encoded = match part["type"].as_str() {
        Some("image_url" | "input_image") => {
            let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
            let data = url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
            data.ok_or(
                "an image must be a data: URL in base64; this server fetches no URL and keeps no files",
            )?
            .1
        }
        Some("image") => {
            let data = part["source"]["data"].as_str().filter(|_| part["source"]["type"] == "base64");
            data.ok_or(
                "an image needs a source of type base64; this server fetches no URL and keeps no files",
            )?
        }
        _ => return Ok(None),
    };
    let digits = Vec::from_iter(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'='));
    STANDARD_NO_PAD.decode(digits).map(Some).map_err(|_| "an image is not valid base64")
}

fn refusal(error: Error) -> ApiError {
    match error {
        Error::MemoryFull => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error).with_code("memory_full"),
        Error::Context { tokens, context: room } => ApiError {
            overflow: Some(Overflow { tokens, room }),
            ..ApiError::bad_request(error).with_code("context_length_exceeded")
        },
        _ => ApiError::bad_request(error).with_code("invalid_image"),
    }
}
