//! Judges whether each launch finds its weights: among its device's own, or where the host's have arrived.

use std::collections::HashMap;

use sinter_ir::{Type, Weight};
use sinter_plan::{Address, Region};

use super::{Violation, buffer_bytes};
use crate::schedule::{Action, DeviceContents, NodeLaunch, Program};

pub fn audit_weights(program: &Program, devices: &[DeviceContents]) -> Result<(), Violation> {
    // For each device and buffer, its group and whether that has arrived.
    let mut buffers: HashMap<(u32, u32), (u32, bool)> = HashMap::new();
    // The device and the group in the pool, once for each launch that is left of the wave.
    let mut wave = Vec::new();
    for action in program.actions() {
        let pooled = wave.pop();
        match action {
            Action::Prefetch(prefetch) => {
                _ = buffers.insert((prefetch.device, prefetch.buffer), (prefetch.group, false))
            }
            Action::AwaitPrefetch(awaited) => {
                let own = buffers.iter_mut().filter(|((device, _), _)| *device == awaited.device);
                own.for_each(|(_, (_, has_arrived))| *has_arrived = true);
            }
            Action::Dispatch(dispatch) => {
                wave = vec![(dispatch.command.device, dispatch.command.group); dispatch.wave_length]
            }
            Action::Transfer(_) => {}
            Action::Launch(NodeLaunch { device, launch, values, .. }) => {
                let contents = &devices[*device as usize];
                let group_in = |buffer: u32| match contents.is_pool(buffer) {
                    true => pooled.filter(|(own, _)| own == device).map(|(_, group)| group),
                    false => buffers
                        .get(&(*device, buffer))
                        .filter(|(_, has_arrived)| *has_arrived)
                        .map(|&(group, _)| group),
                };
                for (value, &address) in values.iter().zip(&launch.arguments) {
                    let Some(value) = value.map(|value| program.graph.value(value)) else { continue };
                    let Type::Weight(weight) = &value.ty else { continue };
                    let is_there = match address.region {
                        Region::Weights => contents
                            .weights
                            .extent(weight)
                            .is_some_and(|extent| extent.offset == address.offset),
                        Region::Cache(buffer) => group_in(buffer)
                            .is_some_and(|group| holds([&devices[0], contents], group, weight, address)),
                        _ => false,
                    };
                    if !is_there {
                        return Err(Violation::NotThere(value.name.clone(), *device));
                    }
                }
            }
        }
    }
    Ok(())
}

/// Whether a group brings all of a weight from the host to an address, inside its buffer.
fn holds([host, gpu]: [&DeviceContents; 2], group: u32, weight: &Weight, address: Address) -> bool {
    let group = &gpu.offloaded.all[group as usize];
    let mut sources = group.described.matrices.iter().zip(&group.weights).filter(|(_, own)| *own == weight);
    let is_whole = sources.next().zip(host.weights.extent(weight)).is_some_and(|((matrix, _), extent)| {
        (matrix.offset, matrix.bytes * u64::from(group.described.members)) == (extent.offset, extent.bytes)
    });
    is_whole
        && group.offset_of(weight) == Some(address.offset)
        && group.described.member_bytes <= buffer_bytes(gpu, address.region)
}
