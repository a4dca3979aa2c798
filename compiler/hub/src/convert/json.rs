//! The JSON files of a repository, with errors that name the file and the key.

use std::fmt::Debug;
use std::fs;
use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::Value;

use super::{Outcome, Refusal};
use crate::repository::Repository;
use crate::{Error, Result};

pub struct Json {
    file: &'static str,
    pub value: Value,
}

const MOST_BYTES: u64 = 128 << 20;

impl Json {
    pub fn fetch(repository: &Repository, file: &'static str) -> Result<Self> {
        let value = serde_json::from_str(&fetch_text(repository, file)?).map_err(|error| Error::Convert {
            repository: repository.name.to_owned(),
            reason: format!("{file} is not valid JSON: {error}"),
        })?;
        Ok(Self { file, value })
    }

    /// An absent file has no keys.
    pub fn fetch_optional(repository: &Repository, file: &'static str) -> Result<Self> {
        if repository.has(file) {
            Self::fetch(repository, file)
        } else {
            Ok(Self { file, value: Value::Null })
        }
    }

    /// The value at a path of keys with slashes between them. Null counts as absent.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, path: &str) -> Outcome<Option<T>> {
        let value = self.value.pointer(&format!("/{path}")).filter(|value| !value.is_null());
        let parsed = value.map(T::deserialize).transpose();
        parsed.map_err(|error| Refusal(format!("`{path}` in {} is unusable: {error}", self.file)))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, path: &str) -> Outcome<T> {
        self.get(path)?.ok_or_else(|| Refusal(format!("{} has no `{path}`", self.file)))
    }

    pub fn count(&self, path: &str) -> Outcome<u32> {
        self.require::<NonZeroU32>(path).map(u32::from)
    }

    /// Refuses a setting that GGUF cannot express, unless it has its usual value.
    pub fn insist<'a, T: Deserialize<'a> + PartialEq + Debug>(&'a self, path: &str, usual: T) -> Outcome<()> {
        match self.get::<T>(path)? {
            Some(other) if other != usual => {
                Err(Refusal(format!("`{path}` is {other:?}; only {usual:?} is supported")))
            }
            _ => Ok(()),
        }
    }
}

pub fn fetch_text(repository: &Repository, file: &str) -> Result<String> {
    let path = repository.fetch_within(file, MOST_BYTES)?;
    let text = fs::read_to_string(&path).map_err(Error::at(&path))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}
