//! Converts a repository of safetensors to one GGUF file.

mod architecture;
mod bert;
mod json;
mod pooling;
mod smolvlm;
mod tensors;
mod tokenizer;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;

use sinter_files::MappedFile;
use sinter_gguf::{TensorSpec, TensorType, Writer};

use crate::cache::write_atomically;
use crate::progress::byte_progress;
use crate::repository::Repository;
use crate::{Error, Result};
use architecture::Architecture;
use json::Json;
use pooling::Modules;
use tensors::{Checkpoint, Output};
use tokenizer::TokenizerFiles;

/// The type in which matrices are stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Precision(TensorType);

/// Part of the path of each result. Raising it makes an improved converter run again.
const REVISION: u32 = 1;
const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

impl Precision {
    pub const NAMES: &[&str] = &["F16", "Q8_0"];

    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.to_uppercase();
        TensorType::from_name(&name).filter(|_| Self::NAMES.contains(&&*name)).map(Self)
    }
}

pub(crate) fn has_weights(repository: &Repository) -> bool {
    repository.has(SINGLE_FILE) || repository.has(INDEX_FILE)
}

pub(crate) fn convert(repository: &Repository, precision: Precision) -> Result<PathBuf> {
    write_once(repository, "", precision, || {
        let (config, refused) = (Json::fetch(repository, "config.json")?, refusal_of(repository));
        let config = smolvlm::text_config(config);
        let mut architecture = Architecture::read(&config).map_err(refused)?;
        let classifies = architecture.bert.is_some_and(|bert| bert.classifies);
        let modules = Modules::fetch(repository)?.pooling_type().map_err(refused)?;
        if let Some(pooling) = classifies.then_some(pooling::RANK).or(modules) {
            architecture.set("pooling_type", pooling);
        }
        let files = TokenizerFiles::fetch(repository)?;
        files.describe(&config, architecture.vocabulary, &mut architecture.metadata).map_err(refused)?;
        Ok(architecture)
    })
}

/// Converts the model's image encoder, if it has one.
pub(crate) fn convert_projector(repository: &Repository, precision: Precision) -> Result<Option<PathBuf>> {
    if !repository.has(smolvlm::PROCESSOR_FILE) {
        return Ok(None);
    }
    let config = Json::fetch(repository, "config.json")?;
    let read = || {
        let processor = Json::fetch(repository, smolvlm::PROCESSOR_FILE)?;
        smolvlm::projector(&config, &processor).map_err(refusal_of(repository))
    };
    smolvlm::is_described_by(&config).then(|| write_once(repository, "mmproj-", precision, read)).transpose()
}

fn refusal_of(repository: &Repository) -> impl Fn(Refusal) -> Error + Copy {
    |Refusal(reason)| Error::Convert { repository: repository.name.to_owned(), reason }
}

/// Returns the cached result if there is one. `read` refuses what it can from small files, before the large downloads.
fn write_once(
    repository: &Repository,
    prefix: &str,
    precision: Precision,
    read: impl FnOnce() -> Result<Architecture>,
) -> Result<PathBuf> {
    let model_name = repository.name.rsplit('/').next().unwrap_or_default();
    let file_name = format!("{prefix}{model_name}-{}.gguf", precision.0);
    let folder = repository.cache.folder.join(format!("sinter-{REVISION}")).join(&repository.commit);
    let path = folder.join(&file_name);
    if path.is_file() {
        return Ok(path);
    }
    let _lock = repository.cache.lock(&file_name, &file_name)?;
    if path.is_file() {
        return Ok(path);
    }
    let (architecture, refused) = (read()?, refusal_of(repository));
    let mut metadata = architecture.metadata.clone();
    metadata.insert("general.name", repository.name);
    metadata.insert("general.file_type", if precision.0 == TensorType::F16 { 1u32 } else { 7 });

    let maps = map_weights(repository)?;
    let checkpoint = Checkpoint::read(&maps).map_err(refused)?;
    let outputs = tensors::plan(&checkpoint, &architecture, precision.0).map_err(refused)?;
    let specs: Vec<TensorSpec> = outputs.iter().map(|output| output.spec.clone()).collect();
    let total = outputs.iter().map(Output::bytes).sum();
    let progress = byte_progress(format!("Converting {} to {}", repository.name, precision.0), Some(total));
    let outcome = write_atomically(&path, |file| {
        let failed = Error::at(&path);
        let mut writer =
            Writer::new(BufWriter::with_capacity(1 << 20, file), &metadata, &specs).map_err(&failed)?;
        for output in &outputs {
            output.write(&mut writer).map_err(|error| match error.downcast::<Refusal>() {
                Ok(refusal) => refused(refusal),
                Err(error) => failed(error),
            })?;
            progress.inc(output.bytes());
        }
        for (name, map) in &maps {
            map.check().map_err(Error::at(name.as_ref()))?;
        }
        writer.finish().map(drop).map_err(failed)
    });
    progress.finish_and_clear();
    outcome.map(|()| path)
}

/// What about a model keeps it from being converted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

type Outcome<T> = std::result::Result<T, Refusal>;

fn map_weights(repository: &Repository) -> Result<Vec<(String, MappedFile)>> {
    let files: BTreeSet<String> = if repository.has(SINGLE_FILE) {
        [SINGLE_FILE.to_owned()].into()
    } else {
        let index = Json::fetch(repository, INDEX_FILE)?;
        let files = index.value["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        files.filter_map(|file| file.as_str().map(str::to_owned)).collect()
    };
    let map = |name: String| {
        let path = repository.fetch(&name)?;
        let map = File::open(&path).and_then(MappedFile::new);
        Ok((name, map.map_err(Error::at(&path))?))
    };
    files.into_iter().map(map).collect()
}
