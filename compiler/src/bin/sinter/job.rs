//! All that goes into a plan, opened by the flags of `compile`.
//!
//! `sinter run` and `sinter serve` take every flag of [`Choices`], and key their cache by a [`Job`]. So
//! whatever changes a plan must be a flag there, and must end up in the options or the models here.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use sinter_compiler::import::{embeds, import};
use sinter_compiler::{Adapter, Model, Models, Options, Projector, Weights, add_adapters};
use sinter_gguf::Shard;

use crate::arguments::Choices;
use crate::changes::Keys;
use crate::input::Input;
use crate::warn;

pub struct Job {
    pub main: Model,
    pub drafter: Option<Model>,
    pub projector: Option<Projector>,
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
        if choices.embeddings && options.pooling.is_none() {
            ensure!(
                import(&main, &Default::default())?.embedding.is_some(),
                "--embeddings needs --pooling mean, cls or last here, since the file is that of a model which generates"
            );
        }
        let projector = open_projector(input, choices, &options, &main)?;
        let drafter = choices.drafter().map(|path| input.hub.open(path)).transpose()?;
        Ok(Self { main, drafter, projector, options, adapters, keys: choices.keys.clone() })
    }

    /// Reads the adapters into the main model and rewrites the projector, which must be done before compiling.
    pub fn adapted(mut self) -> Result<Self> {
        warn(&add_adapters(&mut self.main, &self.adapters)?);
        self.projector.as_mut().map(Projector::rewrite).transpose()?;
        Ok(self)
    }

    /// Tells the job's files from all others, and from what they were before a change. Fine-tunes share a
    /// header and a size, and reading the weights would take too long, so it goes by paths and times.
    pub fn files(&self) -> Result<impl Debug + use<>> {
        let identify = |file: &Shard| Ok((file.path.canonicalize()?, file.stamp(), file.header_hash.clone()));
        let adapters = self.adapters.iter().flat_map(|adapter| adapter.file.files()).map(identify);
        self.models().iter().flat_map(Model::files).map(identify).chain(adapters).collect::<Result<Vec<_>>>()
    }

    /// What shapes the plan beside the files and the options.
    pub fn settings(&self) -> impl Debug + use<> {
        let scales: Vec<f32> = self.adapters.iter().map(|adapter| adapter.scale).collect();
        (scales, self.keys.clone())
    }

    pub fn models(&self) -> Models<'_> {
        Models {
            drafter: self.drafter.as_ref(),
            projector: self.projector.as_ref().map(Projector::model),
            ..Models::only(&self.main)
        }
    }
}

/// The model's text is of use without a projector that was only found beside it.
fn open_projector(
    input: &Input,
    choices: &Choices,
    options: &Options,
    main: &Model,
) -> Result<Option<Projector>> {
    if choices.images.no_mmproj {
        return Ok(None);
    }
    if let Some(name) = &choices.images.mmproj {
        let path = input.hub.fetch_projector(name)?.unwrap_or_else(|| name.clone());
        return Ok(Some(Projector::open(path)?));
    }
    let open = || {
        let Some(path) = input.hub.fetch_projector(&input.path()?)? else { return Ok(None) };
        ensure!(options.weights != Weights::External, "it does not go with --weights external");
        ensure!(options.pooling.is_none() && !embeds(main), "images cannot be embedded");
        Ok(Some(Projector::open(path)?))
    };
    Ok(open().unwrap_or_else(|error| {
        warn(&[format!("leaving out the image encoder: {error}")]);
        None
    }))
}
