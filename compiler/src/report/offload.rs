//! What GPUs do with the host's weights.

use std::fmt;

use indicatif::HumanBytes;
use serde::Serialize;

use super::prediction::step_seconds;
use crate::blueprint::Blueprint;
use crate::placement::miss_rate;
use crate::schedule::{Action, Program};

/// Large steps take the host's weights through a GPU.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StreamingReport {
    /// The fewest tokens of a step that streams routed experts, and dense matrices.
    pub experts_from_tokens: Option<u32>,
    pub dense_from_tokens: Option<u32>,
    /// The bytes a second that the cost model assumes from the host to a GPU.
    pub link_bandwidth: u64,
    /// Tokens a second in steps of `-ub` tokens, at the start of a context.
    pub predicted_prefill_tps: f64,
}

/// Over all GPUs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ExpertCacheReport {
    pub bytes: u64,
    /// The layers that it serves, and the share of their experts that it holds.
    pub layers: usize,
    pub share: f64,
    /// For a trained model's decode.
    pub predicted_hit_rate: f64,
}

impl StreamingReport {
    pub(super) fn new(blueprint: &Blueprint) -> Option<Self> {
        let programs = &blueprint.main().programs;
        let largest = programs.last()?;
        let from = |is_its: fn(&Action) -> bool| {
            let has_it = |program: &&Program| program.body.iter().any(is_its);
            let without = programs.iter().rev().find(|program| !has_it(program));
            has_it(&largest).then(|| without.map_or(1, |program| program.max_tokens + 1))
        };
        let experts_from_tokens = from(|action| matches!(action, Action::Dispatch(_)));
        let dense_from_tokens = from(|action| matches!(action, Action::Prefetch(_)));
        experts_from_tokens.or(dense_from_tokens)?;
        Some(Self {
            experts_from_tokens,
            dense_from_tokens,
            link_bandwidth: blueprint.devices[1].device.speed.link as u64,
            predicted_prefill_tps: (f64::from(largest.max_tokens)
                / step_seconds(largest, &blueprint.devices))
            .round(),
        })
    }
}

impl ExpertCacheReport {
    pub(super) fn new(blueprint: &Blueprint) -> Option<Self> {
        let caches = blueprint
            .devices
            .iter()
            .map(|contents| &contents.offloaded)
            .filter(|groups| groups.cache_bytes > 0);
        let groups: Vec<_> =
            caches.clone().flat_map(|groups| &groups.all).filter(|group| group.is_cacheable).collect();
        let (mut share, mut hit_rate) = (0.0, 0.0);
        for group in &groups {
            let own = f64::from(group.described.slots) / f64::from(group.described.members);
            share += own / groups.len() as f64;
            hit_rate += (1.0 - miss_rate(own, group.described.members, group.used?)) / groups.len() as f64;
        }
        let [share, predicted_hit_rate] = [share, hit_rate].map(|part: f64| (1e3 * part).round() / 1e3);
        let bytes = caches.map(|groups| groups.cache_bytes).sum();
        (bytes > 0).then_some(Self { bytes, layers: groups.len(), share, predicted_hit_rate })
    }
}

impl fmt::Display for StreamingReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kinds = [("experts", self.experts_from_tokens), ("dense layers", self.dense_from_tokens)];
        let describe = |(kind, tokens): (&str, Option<u32>)| match tokens? {
            1 => Some(format!("{kind} in every step")),
            tokens => Some(format!("{kind} from {tokens} tokens a step")),
        };
        let kinds: Vec<String> = kinds.into_iter().filter_map(describe).collect();
        let (speed, link) = (self.predicted_prefill_tps, self.link_bandwidth as f64 / 1e9);
        write!(
            f,
            "streams the host's {}; about {speed} tokens/s over a link of {link:.0} GB/s",
            kinds.join(", and ")
        )
    }
}

impl fmt::Display for ExpertCacheReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [share, hits] = [self.share, self.predicted_hit_rate].map(|part| 100.0 * part);
        write!(
            f,
            "{} for the host's experts of {} layers; about {hits:.0}% hits, where as whole layers it would serve {share:.0}%",
            HumanBytes(self.bytes),
            self.layers
        )
    }
}
