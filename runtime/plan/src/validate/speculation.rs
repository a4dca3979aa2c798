//! Checks that a plan has the entry points of its drafter.

use super::Checked;
use crate::{
    DRAFT_LOGITS, DRAFT_SELECTOR, Drafter, DrafterKind, EntryPoint, MOST_DRAFTS, Manifest, Speculation,
    sampling,
};

impl Manifest {
    pub(super) fn validate_speculation(&self) -> Checked {
        let Some(Speculation { max_drafts, drafter, .. }) = self.speculation else { return Ok(()) };
        require!(
            (1..=MOST_DRAFTS).contains(&max_drafts) && max_drafts < self.limits.step_tokens,
            "a round of {max_drafts} drafts fits no step"
        );
        let Some(Drafter { kind, is_sampled }) = drafter else { return Ok(()) };
        let find = |name: &str| {
            let found = self.entry_points.iter().find(|entry_point| entry_point.name == name);
            found.ok_or_else(|| format!("its drafter lacks the entry point {name}"))
        };
        let vocabulary_of = |name: &str| {
            let entry_point = find(name)?;
            let vocabulary = entry_point.vocabulary().unwrap_or(0);
            let model = EntryPoint::of_model(name, vocabulary, Vec::new());
            require!(
                entry_point.inputs == model.inputs && entry_point.outputs == model.outputs,
                "{name} does not turn ids into logits"
            );
            Ok(vocabulary)
        };
        let vocabulary = vocabulary_of(DRAFT_LOGITS)?;
        require!(
            vocabulary == self.model.vocabulary || (kind == DrafterKind::Simple && !is_sampled),
            "its drafter has another vocabulary"
        );
        if let DrafterKind::Block { mask, selector_top_k } = kind {
            require!(mask < vocabulary, "its drafter's mask is no token");
            if let Some(top_k) = selector_top_k {
                require!(
                    vocabulary_of(DRAFT_SELECTOR)? == vocabulary && (1..=vocabulary).contains(&top_k),
                    "its selector does not suit its drafter"
                );
            }
        }
        if is_sampled { find(sampling::ENTRY_POINT).map(drop) } else { Ok(()) }
    }
}
