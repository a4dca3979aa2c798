//! All that goes into a plan, opened by the flags of `compile`.
//!
//! `sinter run` and `sinter serve` take every flag of [`Choices`], and key their cache by a [`Job`]. So
//! whatever changes a plan must be a flag there, and must end up in the options or the models here.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use sinter_compiler::{Adapter, Companion, Model, Models, Options, Weights, add_adapters};
use sinter_gguf::Shard;

use crate::arguments::{Choices, Input};
use crate::changes::Keys;
use crate::warn;

pub struct Job {
    pub main: Model,
    /// Each with the name of its entry point.
    pub companions: Vec<(String, Model)>,
    pub drafter: Option<Model>,
    pub options: Options,
    /// They are part of `main` only once it is [`adapted`](Self::adapted).
    adapters: Vec<Adapter>,
    /// What has been changed in the keys of `main`.
    keys: Keys,
}

impl Job {
    /// Reads only headers.
    pub fn open(input: &Input, choices: &Choices) -> Result<Self> {
        let options = Options { show_progress: true, ..choices.options() };
        let adapters = choices.adapters.open(&input.hub)?;
        ensure!(
            adapters.is_empty() || options.weights != Weights::External,
            "--lora puts an adapter's weights in the plan, so it does not go with --weights external"
        );
        let mut main = input.open()?;
        choices.keys.apply(main.metadata_mut())?;
        ensure!(
            !choices.embeddings || options.pooling.is_some() || sinter_compiler::import::embeds(&main),
            "--embeddings needs --pooling mean, cls or last here, since the file is that of a model which generates"
        );
        let drafter = choices.drafter().map(|path| input.hub.open(path)).transpose()?;
        Ok(Self { main, companions: Vec::new(), drafter, options, adapters, keys: choices.keys.clone() })
    }

    /// Reads the adapters into the main model, which must be done before it is compiled.
    pub fn adapted(mut self) -> Result<Self> {
        warn(&add_adapters(&mut self.main, &self.adapters)?);
        Ok(self)
    }

    /// Tells the job's files from all others, and from what they were before a change. Fine-tunes share a
    /// header and a size, and reading the weights would take too long, so it goes by paths and times.
    pub fn files(&self) -> Result<impl Debug + use<>> {
        let identify = |file: &Shard| Ok((file.path.canonicalize()?, file.stamp(), file.header_hash.clone()));
        let adapters = self.adapters.iter().flat_map(|adapter| adapter.file.files()).map(identify);
        self.with_models(|models| {
            models.iter().flat_map(Model::files).map(identify).chain(adapters).collect::<Result<Vec<_>>>()
        })
    }

    /// What shapes the plan beside the files and the options.
    pub fn settings(&self) -> impl Debug + use<> {
        let names: Vec<String> = self.companions.iter().map(|(name, _)| name.clone()).collect();
        let scales: Vec<f32> = self.adapters.iter().map(|adapter| adapter.scale).collect();
        (names, scales, self.keys.clone())
    }

    pub fn with_models<T>(&self, work: impl FnOnce(Models) -> T) -> T {
        let companions: Vec<Companion> =
            self.companions.iter().map(|(name, model)| Companion { name, model }).collect();
        work(Models { main: &self.main, companions: &companions, drafter: self.drafter.as_ref() })
    }
}
