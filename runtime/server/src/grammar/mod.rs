//! Holds a model to a JSON schema or to well-formed tool calls, through llguidance.

mod arguments;
mod guide;
mod lark;
mod limits;
mod schema;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use sinter_text::Tokenizer;

pub use self::guide::SchemaGuide;
use crate::error::{ApiError, ApiResult};
use crate::reply::form::Form;
use crate::reply::{Reasoning, Syntax};

/// Schemas are compiled by recursion, on threads with this much stack.
pub const STACK_BYTES: usize = 32 << 20;

/// About what a compiled grammar holds, for each byte of its source.
const BYTES_PER_SOURCE_BYTE: usize = 64;

/// An index of one vocabulary, from which constraints are compiled.
pub struct Grammars(ParserFactory);

/// What a reply may look like.
pub struct Shape<'a> {
    pub reasoning: Reasoning,
    pub answer: Answer<'a>,
    pub calls: Option<Calls<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer<'a> {
    Text,
    Json(&'a Value),
    /// The model must call a tool.
    None,
}

pub struct Calls<'a> {
    pub form: &'static Form,
    pub tools: &'a [Tool],
    pub several: bool,
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
    /// Parameters that cannot be enforced in full are refused.
    pub strict: bool,
}

/// One sequence's place in a grammar.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    source_bytes: usize,
}

impl Grammars {
    /// `vocabulary` is the length of a row of logits.
    pub fn new(tokenizer: &Tokenizer, vocabulary: u32, is_markup: impl Fn(u32) -> bool) -> ApiResult<Self> {
        let ends: Vec<u32> =
            tokenizer.end_of_generation().iter().copied().filter(|&token| token < vocabulary).collect();
        let Some(&end) = ends.first() else {
            return Err(ApiError::bad_request(
                "schemas and tools need an end token, and this model has none",
            ));
        };
        // Markup is text to the grammar as it is to the parser. Other control tokens match nothing.
        let spell = |token| {
            let is_hidden = tokenizer.is_control(token) && !is_markup(token);
            let mark = (is_hidden || ends.contains(&token)).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            mark.into_iter().chain(tokenizer.piece(token).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..vocabulary).map(spell).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, end), &words).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(ApiError::internal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, shape: &Shape) -> ApiResult<Constraint> {
        let tools = shape.calls.as_ref().map_or(&[][..], |calls| calls.tools);
        let answer_schema = if let Answer::Json(schema) = shape.answer { Some(schema) } else { None };
        let source_bytes = limits::check(tools.iter().map(|tool| &tool.parameters).chain(answer_schema))?;
        if let Some(schema) = answer_schema {
            self.check(&schema::prepare(schema, false)).map_err(|reason| {
                ApiError::invalid("response_format", format!("the schema cannot be enforced: {reason}"))
            })?;
        }
        if shape.calls.as_ref().is_some_and(|calls| calls.form.syntax != Syntax::Json)
            && let Some(tool) =
                tools.iter().find(|tool| tool.strict && !arguments::is_structural(&tool.parameters))
        {
            let message = format!(
                "the parameters of {} cannot be enforced: this model does not write them as JSON, so a strict \
                 schema may use only type, properties, required, items and an enum of strings",
                tool.name
            );
            return Err(ApiError::invalid("tools", message));
        }
        let parameters = tools.iter().map(|tool| self.parameters_of(tool)).collect::<ApiResult<Vec<_>>>()?;
        let matcher = self
            .start(TopLevelGrammar::from_lark(lark::write(shape, &parameters)))
            .map_err(|reason| ApiError::bad_request(format!("the schemas cannot be enforced: {reason}")))?;
        Ok(Constraint { matcher, source_bytes })
    }

    /// Without `strict`, as much of a tool's schema is enforced as can be.
    fn parameters_of(&self, tool: &Tool) -> ApiResult<Value> {
        let parameters = schema::prepare(&schema::as_object(&tool.parameters), !tool.strict);
        match self.check(&parameters) {
            Ok(()) => Ok(parameters),
            Err(_) if !tool.strict => Ok(schema::prepare(&json!({"type": "object"}), false)),
            Err(reason) => {
                let message = format!("the parameters of {} cannot be enforced: {reason}", tool.name);
                Err(ApiError::invalid("tools", message))
            }
        }
    }

    fn check(&self, schema: &Value) -> Result<(), String> {
        self.start(TopLevelGrammar::from_json_schema(schema.clone())).map(drop)
    }

    fn start(&self, grammar: TopLevelGrammar) -> Result<Matcher, String> {
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        // Some grammars turn out empty or too costly only here, where the request can still be refused.
        matcher.compute_mask_or_eos().map_err(|error| first_line(&error))?;
        Ok(matcher)
    }
}

impl Constraint {
    pub fn bytes(&self) -> usize {
        self.source_bytes * BYTES_PER_SOURCE_BYTE
    }

    pub fn allowed_tokens(&mut self) -> ApiResult<SimpleVob> {
        self.matcher.compute_mask_or_eos().map_err(gave_up)
    }

    /// Moves past an allowed token, and says whether nothing may follow it.
    pub fn take(&mut self, token: u32) -> ApiResult<bool> {
        self.matcher.consume_token(token).map_err(gave_up)?;
        Ok(self.matcher.is_stopped())
    }
}

fn gave_up(error: impl ToString) -> ApiError {
    ApiError::bad_request(format!("the schema cannot be enforced any further: {}", first_line(&error)))
}

fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
