//! A whole step of the `logits` entry point, which every plan has.

use sinter_plan::LOGITS;

use crate::{Batch, Engine, Error, Result, Span};

/// Up to [`Limits::sequences`](crate::Limits::sequences) rows of logits, lent from the engine's own
/// memory. A step with at most one output for each span has no others.
pub struct Logits<'engine> {
    engine: &'engine mut Engine,
}

impl Engine {
    /// Runs the spans together, and returns when their positions are in the KV cache.
    ///
    /// The result has the first [`Limits::sequences`](crate::Limits::sequences) outputs, in order of span
    /// and position, and leads to any others. After [`Error::Input`] nothing has changed.
    pub fn step(&mut self, spans: &[Span]) -> Result<Logits<'_>> {
        self.step_batch(Batch::new(spans))
    }

    #[doc(hidden)]
    pub fn step_batch(&mut self, batch: Batch) -> Result<Logits<'_>> {
        self.begin(batch)?;
        self.call(LOGITS)?;
        Logits::read(self)
    }
}

impl<'engine> Logits<'engine> {
    pub fn len(&self) -> usize {
        self.engine.inputs().selected().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One value for each token of the vocabulary. Panics where `row` is not below `len`.
    pub fn row(&self, row: usize) -> &[f32] {
        self.engine.fetched_logits().floats(self.checked(row))
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        (0..self.len()).map(|row| self.row(row))
    }

    /// As [`row`](Self::row), for as long as the engine is borrowed.
    pub fn into_row(self, row: usize) -> &'engine [f32] {
        let row = self.checked(row);
        self.engine.fetched_logits().floats(row)
    }

    /// The index of a row's span in the step, and the position of its token.
    pub fn origin(&self, row: usize) -> (usize, u32) {
        self.engine.inputs().origin(self.checked(row))
    }

    /// Computes the step's next rows in place of these, if it has more.
    pub fn next_rows(self) -> Result<Option<Self>> {
        let has_more = self.engine.call_for_next_outputs(LOGITS)?;
        has_more.then(|| Self::read(self.engine)).transpose()
    }

    fn read(engine: &'engine mut Engine) -> Result<Self> {
        let count = engine.inputs().selected().len();
        let rows = engine.read(LOGITS, LOGITS, 0..count)?;
        if let Some(row) = (0..count).find(|&row| !rows.is_finite(row)) {
            let (span, position) = engine.inputs().origin(row);
            return Err(Error::NotFinite { span, position });
        }
        Ok(Self { engine })
    }

    fn checked(&self, row: usize) -> usize {
        assert!(row < self.len(), "there is no row {row} among {} rows of logits", self.len());
        row
    }
}
