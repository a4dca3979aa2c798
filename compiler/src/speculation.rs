//! Chooses a plan's sources of drafts, and the room that they need.

use sinter_plan::{Capacity, DrafterKind, MOST_DRAFTS, SpecType};

use crate::import::{self, Attached, ImportError, Imported};
use crate::models::import_verified;
use crate::{Error, Models, Options, Result};

/// A step of four tokens costs a CPU little more than one of a single token, and a GPU has eight at that price.
const USUAL_DRAFTS: u32 = 3;
const LONG_DRAFTS: u32 = 7;
/// Verifying pays only while a step waits for its weights, so all sequences share this many rows for drafts.
const MOST_DRAFT_ROWS: u32 = 96;

#[derive(Clone, Default)]
pub struct Sources {
    pub ngrams: bool,
    pub drafter: Option<Drafter>,
}

#[derive(Clone)]
pub enum Drafter {
    /// A model of its own.
    Simple(Box<Imported>),
    Attached(Box<Attached>),
}

/// What a plan may have, the most wanted first. Each but the last must move nothing off a GPU that the last
/// has there, and fit the budgets. `options` has the plan's context.
pub fn candidates(
    models: Models,
    target: &Imported,
    options: &Options,
    capacity: Capacity,
    warnings: &mut Vec<String>,
) -> Result<Vec<Sources>> {
    let is_default = options.spec_types.is_none() && models.drafter.is_none();
    let has_no_room = options.max_drafts == Some(0) || (is_default && capacity.limits.step_tokens == 1);
    if has_no_room || options.spec_types.as_ref().is_some_and(Vec::is_empty) {
        return match models.drafter {
            Some(_) => Err(Error::Refused("-md gives a drafter, but the other flags turn drafts off".into())),
            None => Ok(vec![Sources::default()]),
        };
    }
    let wanted = options.spec_types.as_deref();
    let mut candidates = Vec::new();
    if is_default && target.has_mtp_head {
        match import::attach(target, models.main, &options.for_import(0)) {
            Ok(head) => {
                candidates.push(Sources { ngrams: true, drafter: Some(Drafter::Attached(head.into())) })
            }
            Err(cause) => warnings.push(format!("leaving out the MTP head: {cause}")),
        }
    }
    let ngrams = wanted.is_none_or(|types| types.contains(&SpecType::NgramMod));
    candidates.push(Sources { ngrams, drafter: asked_drafter(models, target, options)? });
    if is_default && options.max_drafts.is_none() {
        candidates.push(Sources::default());
    }
    Ok(candidates)
}

fn asked_drafter(models: Models, target: &Imported, options: &Options) -> Result<Option<Drafter>> {
    let mut types = options.spec_types.iter().flatten().copied().filter(|&each| each != SpecType::NgramMod);
    let asked = types.next();
    if let Some((first, second)) = asked.zip(types.find(|&other| Some(other) != asked)) {
        return Err(Error::Refused(format!(
            "a plan has one drafter beside ngram-mod, not {first} and {second}"
        )));
    }
    let Some(file) = models.drafter else {
        return match asked {
            None => Ok(None),
            Some(SpecType::DraftMtp) if target.has_mtp_head => Ok(Some(Drafter::Attached(
                import::attach(target, models.main, &options.for_import(0))?.into(),
            ))),
            Some(SpecType::DraftMtp) => Err(Error::Refused(
                "draft-mtp needs an MTP head, and the model has none; give one with -md".into(),
            )),
            Some(other) => Err(Error::Refused(format!("{other} needs a drafter; give its file with -md"))),
        };
    };
    if import::embeds(file) {
        return Err(ImportError::Drafter("it embeds texts, and predicts no tokens".into()).into());
    }
    import::check_vocabulary(models.main, file)?;
    let (found, index) = (import::spec_type_of(file)?, models.drafter_index());
    // A whole model may lend its MTP head alone.
    let lends_head = (asked, found) == (Some(SpecType::DraftMtp), SpecType::DraftSimple);
    if let Some(asked) = asked.filter(|asked| !asked.admits(found) && !lends_head) {
        return Err(ImportError::Drafter(format!(
            "--spec-type asks for {asked}, and the file is for {found}"
        ))
        .into());
    }
    let drafter = match found {
        SpecType::DraftSimple if !lends_head => {
            import_verified(file, index, options).map(Box::new).map(Drafter::Simple)
        }
        _ => import::attach(target, file, &options.for_import(index))
            .map(|attached| Drafter::Attached(attached.into()))
            .map_err(Error::from),
    };
    drafter.map(Some).map_err(|error| match error {
        Error::Import(ImportError::Drafter(_)) => error,
        Error::Import(cause) => Error::Refused(format!("in the drafter: {cause}")),
        other => other,
    })
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        !self.ngrams && self.drafter.is_none()
    }

    pub fn kind(&self) -> Option<DrafterKind> {
        self.drafter.as_ref().map(|drafter| match drafter {
            Drafter::Simple(_) => DrafterKind::Simple,
            Drafter::Attached(attached) => attached.wiring.kind,
        })
    }

    /// Adds room for drafts to a capacity that has none.
    pub fn widen(&self, plain: Capacity, options: &Options) -> Result<Capacity> {
        if self.is_empty() {
            return Ok(plain);
        }
        let trained = match &self.drafter {
            Some(Drafter::Attached(attached)) => attached.wiring.most_drafts,
            _ => None,
        };
        let limits = [
            (MOST_DRAFTS, "a plan takes"),
            (plain.limits.step_tokens - 1, "a step (-ub) has room for"),
            (trained.unwrap_or(MOST_DRAFTS), "the drafter's block has room for"),
        ];
        let (most, reason) = limits.into_iter().min().expect("there are limits");
        let has_gpu = options.targets.iter().any(|target| !target.name.starts_with("cpu"));
        let usual = if has_gpu || trained.is_some() { LONG_DRAFTS } else { USUAL_DRAFTS };
        let drafts = options.max_drafts.unwrap_or(usual.min(most).max(1));
        if drafts > most {
            return Err(Error::Refused(format!(
                "--spec-draft-n-max is {drafts}, but {reason} only {most} drafts"
            )));
        }
        let sequences = plain.limits.sequences;
        let outputs = plain.outputs.max(sequences + (sequences * drafts).min(MOST_DRAFT_ROWS));
        Ok(Capacity { drafts, outputs, ..plain })
    }
}
