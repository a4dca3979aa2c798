//! Which of a plan's drafters a run uses, and how.

use sinter_plan::{Drafter, Manifest, Retention, SpecType};

use crate::{Error, Result};

/// Choices about speculative decoding. None of the documented ones can change an answer.
///
/// Later releases add fields, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpecOptions {
    /// Some of the plan's sources of drafts. The default is all of them.
    pub types: Option<Vec<SpecType>>,
    /// Most drafts in a round, up to the plan's.
    pub max_drafts: Option<u32>,
    /// For tests: draft in every round that a drafter can, even at a loss.
    #[doc(hidden)]
    pub always: bool,
    /// For timing only: accept drafts at random, so that a round yields this many tokens on average. The
    /// text is then noise.
    #[doc(hidden)]
    pub synthetic_length: Option<f64>,
    #[doc(hidden)]
    pub _more: (),
}

/// What is left of a plan's speculation under the options. It has at least one source of drafts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafting {
    pub max_drafts: u32,
    pub ngrams: bool,
    pub drafter: Option<Drafter>,
    /// The drafter keeps something in a sequence's state slot.
    pub has_slotted_state: bool,
    pub always: bool,
    pub synthetic_length: Option<f64>,
}

impl SpecOptions {
    /// Refuses what the plan lacks.
    #[doc(hidden)]
    pub fn resolve(&self, manifest: &Manifest) -> Result<Option<Drafting>> {
        let held = manifest.speculation.map_or_else(Vec::new, |speculation| speculation.types());
        let wanted = self.types.as_ref().unwrap_or(&held);
        if let Some(missing) = wanted.iter().find(|wanted| !held.iter().any(|&held| wanted.admits(held))) {
            let held = SpecType::list(&held);
            return Err(Error::Unsupported(format!(
                "--spec-type asks for {missing}, but this plan has {held}; compile it with --spec-type {missing}"
            )));
        }
        let Some(plan) = manifest.speculation.filter(|_| !wanted.is_empty() && self.max_drafts != Some(0))
        else {
            return match self.synthetic_length {
                Some(_) => Err(Error::Unsupported("--spec-synth-len needs a drafter, and none is on".into())),
                None => Ok(None),
            };
        };
        let max_drafts = self.max_drafts.unwrap_or(plan.max_drafts);
        if max_drafts > plan.max_drafts {
            let what = "this plan's number of drafts in a round (--spec-draft-n-max)";
            return Err(Error::Option { what, asked: max_drafts.into(), most: plan.max_drafts.into() });
        }
        let longest = max_drafts + 1;
        if let Some(length) = self.synthetic_length.filter(|length| !(1.0..=longest.into()).contains(length))
        {
            return Err(Error::Unsupported(format!(
                "--spec-synth-len is {length}, but a round of {max_drafts} drafts yields 1 to {longest} tokens"
            )));
        }
        let is_wanted = |held: SpecType| wanted.iter().any(|wanted| wanted.admits(held));
        let mut caches = manifest.devices.iter().flat_map(|device| &device.caches);
        Ok(Some(Drafting {
            max_drafts,
            ngrams: is_wanted(SpecType::NgramMod),
            drafter: plan.drafter.filter(|drafter| is_wanted(drafter.kind.spec_type())),
            has_slotted_state: caches.any(|cache| cache.only_drafts && cache.retention != Retention::All),
            always: self.always || self.synthetic_length.is_some(),
            synthetic_length: self.synthetic_length,
        }))
    }
}
