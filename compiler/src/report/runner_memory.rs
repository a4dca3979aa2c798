//! The host memory that `sinter-run` takes beside a plan's own. `serve` takes the most, so this is its need.

use crate::blueprint::Blueprint;

pub fn runner_bytes(blueprint: &Blueprint) -> u64 {
    let caches = blueprint.devices.iter().flat_map(|device| &device.caches);
    let checkpoint_bytes = caches.map(|cache| cache.checkpoint_bytes()).sum();
    sinter_plan::serving::runner_bytes(
        sinter_plan::serving::served(blueprint.capacity, blueprint.embedding.is_some()),
        blueprint.main().model.vocabulary,
        checkpoint_bytes,
    )
}
