//! A loaded plan that embeds or reranks.

use std::path::Path;

use sinter_runtime::{Engine, Options, Pooling};
use sinter_text::Codec;

use crate::{Error, Output, Reader, Result, Text, run_all};

/// The texts of one call are packed into as few steps as hold them. It stays usable after any error.
pub struct Embedder {
    engine: Engine,
    codec: Codec,
    output: Output,
}

/// The default gives whole vectors of length one, and refuses a text that is longer than the context.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Such a text loses its end instead. Of a query and a document, the longer is cut first.
    pub truncate: bool,
    /// Keeps only the first numbers of a vector, which suits models that were trained for that.
    pub dimensions: Option<usize>,
    /// Leaves a vector with the length that the model gave it.
    pub unnormalized: bool,
}

impl Embedder {
    /// A plan holds machine code: open only plans that you would trust as programs.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let plan = options.open(path)?;
        let (output, codec) = (Output::of(&plan).ok_or(Error::Generates)?, Codec::load(plan.text())?);
        Ok(Self { engine: Engine::load(&plan, options)?, codec, output })
    }

    /// With [`Pooling::Rank`] it can [`rerank`](Self::rerank), and otherwise [`embed`](Self::embed).
    pub fn pooling(&self) -> Pooling {
        self.engine.embedding().expect("`open` refuses other plans").pooling
    }

    /// The length of a whole vector, or 1 for a reranker.
    pub fn dimensions(&self) -> usize {
        self.output.width()
    }

    /// Most tokens in a text, or in a query and a document together.
    pub fn context(&self) -> u32 {
        self.engine.limits().context
    }

    /// A vector for each text.
    pub fn embed(&mut self, texts: &[impl AsRef<str>], settings: &Settings) -> Result<Vec<Vec<f32>>> {
        let (output, reader) =
            (self.output.vector(settings.dimensions, !settings.unnormalized)?, self.reader(settings));
        let texts = texts.iter().enumerate().map(|(index, text)| reader.text(index, text.as_ref()));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        Ok(self.run(&texts, output)?.chunks(output.width()).map(<[f32]>::to_vec).collect())
    }

    /// A score for each document, in their own order. A higher one answers the query better.
    pub fn rerank(
        &mut self,
        query: &str,
        documents: &[impl AsRef<str>],
        settings: &Settings,
    ) -> Result<Vec<f32>> {
        let output = self.output.score()?;
        let pairs = self.reader(settings).pairs(query, documents)?;
        self.run(&pairs, output)
    }

    fn reader(&self, settings: &Settings) -> Reader<'_> {
        let (vocabulary, context) = (self.engine.vocabulary(), self.context());
        Reader { codec: &self.codec, vocabulary, context, truncates: settings.truncate }
    }

    fn run(&mut self, texts: &[Text], output: Output) -> Result<Vec<f32>> {
        if texts.is_empty() {
            return Err(Error::NoTexts);
        }
        let mut numbers = Vec::with_capacity(texts.len() * output.width());
        run_all(&mut self.engine, texts, |index, row| output.append(index, row, &mut numbers))?;
        Ok(numbers)
    }
}
