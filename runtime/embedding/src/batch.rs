//! Packs whole texts into a step, one after another and without padding.

use sinter_plan::{EMBED, Limits, POOLED, TOKEN_TYPES};
use sinter_runtime::{Engine, Rows, Span};

use crate::{Error, Text};

pub struct Batch<'a> {
    texts: Vec<&'a Text>,
    tokens: usize,
    limits: Limits,
}

impl<'a> Batch<'a> {
    pub fn new(limits: Limits) -> Self {
        Self { texts: Vec::new(), tokens: 0, limits }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Adds a text, if there is room. An empty batch takes any, and the engine then judges it.
    pub fn try_add(&mut self, text: &'a Text) -> bool {
        let has_room = self.texts.len() < self.limits.sequences as usize
            && self.tokens + text.tokens.len() <= self.limits.step_tokens as usize;
        let is_taken = has_room || self.texts.is_empty();
        if is_taken {
            self.texts.push(text);
            self.tokens += text.tokens.len();
        }
        is_taken
    }

    /// A row for each text, in order.
    pub fn run<'engine>(&self, engine: &'engine mut Engine) -> sinter_runtime::Result<Rows<'engine>> {
        let span = |(seat, text): (u32, &&'a Text)| Span {
            tokens: &text.tokens,
            seat: Some(seat),
            outputs: 1,
            ..Span::default()
        };
        let spans: Vec<Span> = (0..).zip(&self.texts).map(span).collect();
        engine.begin(sinter_runtime::Batch::new(&spans))?;
        if engine.port_columns(EMBED, TOKEN_TYPES).is_some() {
            let types = |text: &&'a Text| {
                let second = text.second;
                (0..text.tokens.len()).map(move |token| u32::from(token >= second))
            };
            engine.write(EMBED, TOKEN_TYPES, &Vec::from_iter(self.texts.iter().flat_map(types)))?;
        }
        engine.call(EMBED)?;
        engine.read(EMBED, POOLED, 0..spans.len())
    }
}

/// Gives `take` the index and the row of each text, in order.
pub fn run_all<E: From<Error>>(
    engine: &mut Engine,
    texts: &[Text],
    mut take: impl FnMut(usize, &[f32]) -> Result<(), E>,
) -> Result<(), E> {
    let mut done = 0;
    while done < texts.len() {
        let mut batch = Batch::new(engine.limits());
        let count = texts[done..].iter().take_while(|text| batch.try_add(text)).count();
        let rows = batch.run(engine).map_err(Error::Engine)?;
        (0..count).try_for_each(|row| take(done + row, rows.floats(row)))?;
        done += count;
    }
    Ok(())
}
