//! Lets GPUs multiply by weights that lie on the host: streamed for large steps, and cached for any.
//!
//! ```text
//!                   ,-> dispatch --> the host's matmuls -> combine -,
//! routing -> copy -'        '-> stream -> a GPU's matmuls -> combine -+-> add
//! ```

mod cost;
mod groups;
mod rewrite;

use sinter_ir::Graph;
use sinter_plan::Capacity;

pub use cost::HostExperts;
pub use groups::{Group, Groups};
pub use rewrite::{defer_inputs, rewrite};

use crate::placement::Placement;

/// With `--op-offload`, steps past this many tokens stream. Without it, a cache still serves those up to it.
const SMALL_STEP: u32 = 16;

/// Which steps of one graph take what to a GPU.
#[derive(Clone, Debug, Default)]
pub struct Offloading {
    /// Steps of more tokens than these stream routed experts, and dense matrices.
    pub experts_above: Option<u32>,
    pub dense_above: Option<u32>,
    /// The most tokens that use a cache, if not any number.
    pub cached_up_to: Option<u32>,
    /// For each device, whether it has a cache of experts.
    has_cache: Vec<bool>,
}

impl Offloading {
    pub fn choose(graph: &Graph, placement: &Placement, capacity: Capacity, asked: Option<bool>) -> Self {
        let [host, gpu, ..] = &placement.devices[..] else { return Self::default() };
        let step_tokens = capacity.limits.step_tokens;
        let threshold = |costs: Option<cost::Costs>| {
            let pays = costs?.streaming_pays_above(host.speed, gpu.speed, step_tokens);
            let chosen = match asked {
                Some(true) => Some(pays.unwrap_or(SMALL_STEP).min(SMALL_STEP)),
                Some(false) => None,
                None => pays,
            };
            chosen.filter(|&tokens| tokens < step_tokens)
        };
        let has_cache: Vec<bool> = placement.expert_caches.iter().map(|&bytes| bytes > 0).collect();
        let is_bounded = asked == Some(false) && has_cache.contains(&true) && SMALL_STEP < step_tokens;
        Self {
            experts_above: threshold(cost::Costs::of_experts(graph, &host.machine.target())),
            dense_above: threshold(cost::Costs::of_dense(graph, &host.machine.target())),
            cached_up_to: is_bounded.then_some(SMALL_STEP),
            has_cache,
        }
    }

    /// The batch sizes at which a program must end.
    pub fn batch_sizes(&self) -> impl Iterator<Item = u32> {
        [self.experts_above, self.dense_above, self.cached_up_to].into_iter().flatten()
    }

    pub fn streams(&self) -> bool {
        self.experts_above.or(self.dense_above).is_some()
    }

    fn caches(&self, device: u32, rows: u32) -> bool {
        self.has_cache.get(device as usize) == Some(&true)
            && self.cached_up_to.is_none_or(|most| rows <= most)
    }
}
