//! Host buffers that GPUs copy to and from during a step.

use sinter_plan::Command;

use crate::Result;
use crate::gpu::Gpu;
use crate::loading::{Loading, SLACK_BYTES};

/// The first GPU owns them. They are null without one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pinned {
    pub step: *mut u8,
    /// Rows on their way from one GPU to another.
    pub relay: *mut u8,
    /// The host's scratch region, where GPUs copy to or from it.
    pub scratch: Option<*mut u8>,
}

impl Pinned {
    pub fn allocate(gpu: &mut Gpu, loading: &Loading) -> Result<Self> {
        let manifest = loading.plan.manifest();
        let (mut relay_bytes, mut copies_with_host) = (0, false);
        for program in manifest.programs() {
            let largest = loading.capacity.largest_step(program.max_tokens);
            for command in program.commands() {
                match *command {
                    Command::Copy { from: 0, .. } | Command::Copy { to: 0, .. } => copies_with_host = true,
                    Command::Copy { rows, row_bytes, .. } => {
                        relay_bytes = relay_bytes.max(u64::from(rows.of(largest)) * row_bytes);
                    }
                    _ => {}
                }
            }
        }
        let mut allocate = |bytes| gpu.allocate_pinned(bytes + SLACK_BYTES);
        Ok(Self {
            step: allocate(4 * u64::from(manifest.step_words()))?,
            relay: allocate(relay_bytes)?,
            scratch: copies_with_host.then(|| allocate(manifest.devices[0].scratch_bytes)).transpose()?,
        })
    }
}
