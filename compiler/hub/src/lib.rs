//! Turns a Hugging Face model name into a local GGUF file.
//!
//! Files go to the hub's standard cache, which other tools share. A repository that has only
//! safetensors is converted once, and the result is kept beside them.

mod cache;
mod client;
mod convert;
mod error;
mod name;
mod progress;
mod repository;
mod select;
mod settings;

pub use error::Error;
pub use name::PREFIX;
pub use settings::Settings;

use std::path::PathBuf;
use std::time::Duration;

use convert::Precision;
use name::ModelName;
use repository::Repository;

/// The GGUF file for `hf:OWNER/REPO[:QUANT]`, with the settings of the environment. For a split
/// model it is the first shard. Progress goes to standard error.
pub fn resolve(name: &str) -> Result<PathBuf> {
    resolve_with(name, &Settings::from_environment()?)
}

pub fn resolve_with(name: &str, settings: &Settings) -> Result<PathBuf> {
    let name = ModelName::parse(name)?;
    match find(&name, settings) {
        // The file may be newer than the list.
        Err(Error::Choice { .. } | Error::Answer { .. }) if !settings.listing_lifetime.is_zero() => {
            find(&name, &Settings { listing_lifetime: Duration::ZERO, ..settings.clone() })
        }
        outcome => outcome,
    }
}

/// The file of the image encoder that goes with such a model, if its repository has one.
pub fn resolve_projector_with(name: &str, settings: &Settings) -> Result<Option<PathBuf>> {
    let name = ModelName::parse(name)?;
    let (repository, quant) = (Repository::open(&name.repository, settings)?, name.quant.as_deref());
    if let Some(file) = select::choose_projector(repository.files(), quant) {
        return repository.fetch(file).map(Some);
    }
    let is_converted =
        select::choose(repository.files(), quant).is_err() && convert::has_weights(&repository);
    match Precision::from_name(quant.unwrap_or("F16")).filter(|_| is_converted) {
        Some(precision) => convert::convert_projector(&repository, precision),
        None => Ok(None),
    }
}

fn find(name: &ModelName, settings: &Settings) -> Result<PathBuf> {
    let repository = Repository::open(&name.repository, settings)?;
    let has_safetensors = convert::has_weights(&repository);
    let path = match (select::choose(repository.files(), name.quant.as_deref()), has_safetensors) {
        (Ok(shards), _) => {
            let mut paths = shards.iter().map(|shard| repository.fetch(shard)).collect::<Result<Vec<_>>>()?;
            Ok(paths.swap_remove(0))
        }
        (Err(miss), true) => match Precision::from_name(name.quant.as_deref().unwrap_or("F16")) {
            Some(precision) if !miss.is_ambiguous => convert::convert(&repository, precision),
            _ => Err(repository.refusal(miss.explain(Precision::NAMES))),
        },
        (Err(miss), false) => Err(repository.refusal(miss.explain(&[]))),
    }?;
    repository.keep_listing();
    Ok(path)
}

type Result<T> = std::result::Result<T, Error>;
