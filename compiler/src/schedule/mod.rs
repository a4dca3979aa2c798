//! Turns a placed graph into the program for one batch size.
//!
//! ```text
//! placed graph -> narrow -> offload -> fuse -> add transfers -> bind kernels and memory -> audit -> program
//! ```

mod audit;
mod bind;
mod borrowed;
mod contents;
mod kernel_set;
mod program;
mod sample;

use sinter_ir::{Graph, Rows};
use sinter_kernels::Context;
use sinter_plan::Capacity;

#[cfg(test)]
pub use audit::{Violation, audit};
pub use audit::{audit_ownership, audit_sample};
pub use contents::DeviceContents;
pub use kernel_set::KernelSet;
pub use program::{
    Action, NodeDispatch, NodeLaunch, NodePrefetch, NodeTransfer, Program, SampleProgram, reads_table,
    row_bytes,
};
pub use sample::{sampling_kernels, schedule_sample};

use crate::family::Role;
use crate::offload::{self, Offloading};
use crate::placement::add_transfers;
use crate::{Error, Result, passes};
use bind::Bound;
use borrowed::Borrowed;

/// Fuses and schedules a graph whose nodes have their devices, and adds what it needs to each.
pub fn schedule(
    mut graph: Graph,
    role: &Role,
    offloading: &Offloading,
    capacity: Capacity,
    max_tokens: u32,
    no_fuse: &[String],
    devices: &mut [DeviceContents],
) -> Result<Program> {
    let contexts: Vec<Context> = devices
        .iter()
        .map(|contents| Context::new(contents.device.machine.target(), capacity, max_tokens))
        .collect();
    passes::narrow(&mut graph, &contexts)?;
    let streamed = offload::rewrite(&mut graph, offloading, &contexts[0])?;
    let near_misses = passes::fuse(&mut graph, &contexts, no_fuse)?;
    add_transfers(&mut graph)?;
    offload::defer_inputs(&mut graph, &contexts[0]);

    let borrowed = Borrowed::new(&graph, &streamed, devices)?;
    let Bound { actions: mut body, logits, ports, buffers } =
        bind::bind(&graph, role, &borrowed, devices, &contexts)?;
    let head = body.split_off(body.partition_point(|action| graph.rows(action.node()) == Rows::Tokens));
    let program = Program { max_tokens, graph, near_misses, body, head, logits, ports, buffers };
    audit::audit(&program, devices, &contexts).map_err(|violation| {
        Error::Internal(format!("in the program for steps of {max_tokens}: {violation}"))
    })?;
    Ok(program)
}
