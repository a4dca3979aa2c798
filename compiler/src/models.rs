//! The models that go into one plan.

use sinter_gguf::Model;
use sinter_ir::verify;
use sinter_plan::LOGITS;

use crate::import::{Imported, import};
use crate::{Error, Options, Result};

const MOST_COMPANIONS: usize = 8;
const MOST_NAME_BYTES: usize = 32;

/// Each becomes a graph of the plan. They share its limits, devices, scratch, page numbers and kernels.
#[derive(Clone, Copy, Debug)]
pub struct Models<'a> {
    /// It exports `logits`, and gives the plan its tokenizer.
    pub main: &'a Model,
    pub companions: &'a [Companion<'a>],
    /// A draft model, or the file of a drafter.
    pub drafter: Option<&'a Model>,
    /// An image encoder, once it has been [rewritten](crate::Projector::rewrite).
    pub projector: Option<&'a Model>,
}

/// A model beside the main one. It exports `NAME.logits`.
#[derive(Clone, Copy, Debug)]
pub struct Companion<'a> {
    pub name: &'a str,
    pub model: &'a Model,
}

impl<'a> Models<'a> {
    pub fn only(main: &'a Model) -> Self {
        Self { main, companions: &[], drafter: None, projector: None }
    }

    /// `index` is a weight's [`model`](sinter_ir::WeightSource::model).
    pub(crate) fn get(self, index: u32) -> &'a Model {
        self.iter().nth(index as usize).expect("a weight comes from one of the models")
    }

    pub(crate) fn drafter_index(self) -> u32 {
        1 + self.companions.len() as u32
    }

    pub fn iter(self) -> impl Iterator<Item = &'a Model> {
        std::iter::once(self.main)
            .chain(self.companions.iter().map(|companion| companion.model))
            .chain(self.drafter)
            .chain(self.projector)
    }

    /// What the names of each model's entry point and KV caches start with.
    pub(crate) fn prefixes(self) -> Result<Vec<String>> {
        if self.companions.len() > MOST_COMPANIONS {
            return Err(Error::Refused(format!("a plan holds at most {} models", MOST_COMPANIONS + 1)));
        }
        let mut prefixes = vec![String::new()];
        for Companion { name, .. } in self.companions {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_plain || !(1..=MOST_NAME_BYTES).contains(&name.len()) {
                return Err(Error::Refused(format!(
                    "the name {name:?} must be 1 to {MOST_NAME_BYTES} letters, digits and underscores"
                )));
            }
            let prefix = format!("{name}.");
            if prefixes.contains(&prefix) || (*name == "draft" && self.drafter.is_some()) {
                return Err(Error::Refused(format!("two models would export {prefix}{LOGITS}")));
            }
            prefixes.push(prefix);
        }
        Ok(prefixes)
    }
}

pub fn import_verified(model: &Model, model_index: u32, options: &Options) -> Result<Imported> {
    verified(import(model, &options.for_import(model_index))?)
}

pub fn verified(imported: Imported) -> Result<Imported> {
    verify(&imported.graph).map_err(|error| Error::Internal(format!("in the imported graph: {error}")))?;
    Ok(imported)
}
