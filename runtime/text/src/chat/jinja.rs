//! Jinja as transformers sets it up for chat templates, with limits on its work.

use std::error::Error as _;
use std::fmt::Write as _;

use chrono::{DateTime, Local};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::guard::GuardedText;
use super::{ChatError, LONGEST_PROMPT, python};

/// Instructions for one prompt: enough for thousands of messages.
const FUEL: u64 = 20_000_000;
const NAME: &str = "chat template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, ChatError> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        // Debug information would copy the messages into errors.
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|output, _, value| match value.as_str() {
            Some(text) => Ok(output.write_str(text)?),
            None => Ok(output.write_str(&python::to_text(value)?)?),
        });
        environment.add_filter("string", python::to_text);
        environment.add_filter("tojson", python::to_json);
        environment.add_test("iterable", |value: &Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        environment.add_function("raise_exception", |message: Value| -> Result<Value, Error> {
            Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
        });
        environment
            .add_template_owned(NAME, prepare(source))
            .map_err(|error| ChatError::Syntax(error.to_string()))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String, ChatError> {
        let mut output = LimitedOutput(Vec::new());
        let template = self.0.get_template(NAME).map_err(classify)?;
        template.render_captured_to(variables, &mut output).map_err(classify)?;
        String::from_utf8(output.0).map_err(|error| ChatError::Failed(error.to_string()))
    }
}

/// The `strftime_now` function, for a request made at `now`.
pub fn strftime_at(now: DateTime<Local>) -> Value {
    Value::from_function(move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", now.format(format))
            .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("bad time format {format:?}")))?;
        Ok::<_, Error>(text)
    })
}

/// Jinja reads any line ending as LF. `{% generation %}` marks text for training, and does nothing here.
fn prepare(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let parts = source.split_inclusive("{%").enumerate().map(|(index, part)| {
        let tag =
            part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches([' ', '-', '+']));
        match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        }
    });
    parts.collect()
}

fn classify(error: Error) -> ChatError {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(Raised(message)) = causes.into_iter().find_map(|cause| cause.downcast_ref()) {
        return ChatError::Raised(GuardedText::from_marked(message).text);
    }
    match error.kind() {
        ErrorKind::OutOfFuel => ChatError::TooMuchWork(format!("{FUEL} steps")),
        ErrorKind::WriteFailure => ChatError::TooMuchWork(format!("{} MiB of text", LONGEST_PROMPT >> 20)),
        _ => ChatError::Failed(error.to_string()),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

struct LimitedOutput(Vec<u8>);

impl std::io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_PROMPT {
            return Err(std::io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
