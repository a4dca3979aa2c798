//! What a plan's image encoder takes, and what it costs.

use std::collections::HashSet;

use serde::Serialize;
use sinter_plan::vision::Sizing;

use crate::blueprint::Blueprint;
use crate::cost::weight_uses;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ImageReport {
    /// The type of the projector.
    pub projector: String,
    /// Of the largest image, without its markers.
    pub max_tokens: u32,
    /// These count in the figures of their devices too. The second has its ports.
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
}

impl ImageReport {
    pub(super) fn new(blueprint: &Blueprint) -> Option<Self> {
        let (vision, graph) = (blueprint.vision.as_ref()?, blueprint.graphs.last()?);
        let (program, devices) = (&graph.programs[0], &blueprint.devices);
        let mut weights = HashSet::new();
        for launch in program.launches() {
            let layout = &devices[launch.device as usize].weights;
            let extents =
                weight_uses(&program.graph, launch.node).filter_map(|(_, weight)| layout.extent(weight));
            weights.extend(extents.map(|extent| (launch.device, extent.offset, extent.bytes)));
        }
        let scratch = program.buffers.iter().filter_map(|ranges| {
            Some(
                ranges.values().map(|range| range.end).max()?
                    - ranges.values().map(|range| range.start).min()?,
            )
        });
        let ports = devices
            .iter()
            .flat_map(|device| &device.caches)
            .filter(|buffer| buffer.name.starts_with("image."));
        let pieces = match vision.preparation.sizing {
            Sizing::Tiles { across: across @ 2.., .. } => across * across + 1,
            _ => 1,
        };
        Some(Self {
            projector: graph.model.architecture.clone(),
            max_tokens: pieces * vision.rows,
            weights_bytes: weights.into_iter().map(|(.., bytes)| bytes).sum(),
            scratch_bytes: scratch.chain(ports.map(|buffer| buffer.page_bytes)).sum(),
        })
    }
}
