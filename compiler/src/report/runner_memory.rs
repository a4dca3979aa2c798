//! The host memory that `sinter-run` takes beside a plan's own. `serve` takes the most, so this is its need.

use crate::blueprint::Blueprint;

pub fn runner_bytes(blueprint: &Blueprint) -> u64 {
    let caches = blueprint.devices.iter().flat_map(|device| &device.caches);
    let checkpoint_bytes = caches.map(|cache| cache.checkpoint_bytes()).sum();
    image_bytes(blueprint)
        + sinter_plan::serving::runner_bytes(
            sinter_plan::serving::served(blueprint.capacity, blueprint.embedding.is_some()),
            blueprint.main().model.vocabulary,
            checkpoint_bytes,
        )
}

/// With a copy of each of the encoder's ports, from which it is filled or to which it is read.
fn image_bytes(blueprint: &Blueprint) -> u64 {
    let buffers = blueprint.devices.iter().flat_map(|device| &device.caches);
    let ports =
        buffers.filter(|buffer| buffer.name.starts_with("image.")).map(|buffer| 2 * buffer.page_bytes);
    if blueprint.vision.is_some() { sinter_plan::serving::IMAGE_BYTES as u64 + ports.sum::<u64>() } else { 0 }
}
