//! Places a plan's graphs and schedules their programs, until those fit the devices' budgets.

use std::collections::BTreeSet;

use sinter_ir::{Graph, Type};
use sinter_plan::{Capacity, DRAFT_LOGITS};

use crate::family::Family;
use crate::offload::Offloading;
use crate::placement::{Device, Placement, Placer, busy_devices};
use crate::schedule::{
    DeviceContents, Program, SampleProgram, audit_ownership, audit_sample, schedule, schedule_sample,
};
use crate::{Constraints, Error, Options, Result};

/// Shorter inputs run the program for this many tokens.
const SMALLEST_PACKED_STEP: u32 = 8;

/// The part of a blueprint that depends on the devices.
pub struct Placed {
    pub devices: Vec<DeviceContents>,
    pub idle: Vec<Device>,
    /// For each entry point of each family.
    pub programs: Vec<Vec<Program>>,
    pub sample: Option<SampleProgram>,
    /// Its large steps stream weights from the host.
    streams: bool,
}

/// Builds the programs of one proposed placement after another, until their memory fits.
pub fn place(
    families: &[Family],
    options: &Options,
    capacity: Capacity,
    warnings: &mut Vec<String>,
) -> Result<Placed> {
    let earlier_warnings = warnings.len();
    let mut placer = Placer::new(families, options, capacity, warnings)?;
    loop {
        let placement = placer.propose()?;
        let placed = build_programs(&placement, families, capacity, options)?;
        let needs: Vec<u64> = placed.devices.iter().map(|contents| contents.total_bytes(capacity)).collect();
        match placer.review(&placement, &needs) {
            Ok(false) => {}
            Ok(true) => {
                warnings.extend(placer.displacement_warning());
                let has_cache = placed.devices.iter().any(|contents| contents.offloaded.cache_bytes > 0);
                if options.constraints.expert_cache_bytes > Some(0) && !has_cache {
                    warnings.push(
                        "--moe-cache-mib does nothing, since no layer on a GPU has its experts on the host"
                            .into(),
                    );
                }
                return Ok(placed);
            }
            Err(_) if options.constraints.op_offload.is_none() && placed.streams => {
                let constraints = Constraints { op_offload: Some(false), ..options.constraints.clone() };
                warnings.truncate(earlier_warnings);
                warnings.push(
                    "prefill does not stream the host's weights, since a GPU has no room for them".into(),
                );
                return place(families, &Options { constraints, ..options.clone() }, capacity, warnings);
            }
            Err(refusal) => return Err(refusal),
        }
    }
}

/// For each entry point, one program for each batch size that suits any of its devices. Then the sampler.
fn build_programs(
    placement: &Placement,
    families: &[Family],
    capacity: Capacity,
    options: &Options,
) -> Result<Placed> {
    let (no_fuse, mut streams) = (&options.no_fuse, false);
    let mut devices = DeviceContents::of_all(&placement.devices);
    let (mut programs, mut owners): (Vec<Vec<Program>>, Vec<usize>) = Default::default();
    for (whole, family) in placement.graphs.iter().zip(families) {
        for member in family.members.iter().filter(|member| member.role.own_capacity.is_none()) {
            let (graph, mut role) = (member.cut(whole), member.role.clone());
            // A drafter borrows the sampler where its logits are like the target's.
            let is_drafter = role.drafts_from.is_some() && role.entry_point == DRAFT_LOGITS;
            role.is_sampled |= is_drafter && logits_of(&graph) == logits_of(&placement.graphs[0]);
            let offloading = Offloading::choose(&graph, placement, capacity, options.constraints.op_offload);
            streams |= offloading.streams();
            let targets = busy_devices(&graph)
                .into_iter()
                .chain(offloading.streams().then_some(1))
                .map(|index| placement.devices[index as usize].machine.target());
            let sizes = targets.flat_map(|target| sinter_kernels::batch_sizes(&target, capacity));
            let mut sizes: BTreeSet<u32> = sizes.chain(offloading.batch_sizes()).collect();
            if role.takes_whole_inputs {
                sizes.retain(|&tokens| tokens >= SMALLEST_PACKED_STEP.min(capacity.limits.step_tokens));
            }
            let count = 1 + sizes.range(..role.most_tokens.unwrap_or(u32::MAX)).count();
            let program = |max_tokens| {
                schedule(graph.clone(), &role, &offloading, capacity, max_tokens, no_fuse, &mut devices)
            };
            programs.push(sizes.into_iter().take(count).map(program).collect::<Result<_>>()?);
            owners.push(role.family);
        }
    }
    devices
        .iter_mut()
        .zip(&placement.expert_caches)
        .for_each(|(contents, &bytes)| contents.finish_offload(bytes));
    let decode = &programs[0][0];
    let sample = match families[0].members[0].role.is_sampled {
        true => schedule_sample(decode.logits, decode.vocabulary(), capacity, &mut devices),
        false => None,
    };
    // An image encoder comes last, since its part of the scratch lies after all others.
    if let Some((whole, family)) = placement.graphs.last().zip(families.last())
        && let member = &family.members[0]
        && let Some(own) = member.role.own_capacity
    {
        let (graph, patches) = (member.cut(whole), own.limits.step_tokens);
        programs.push(vec![schedule(
            graph,
            &member.role,
            &Offloading::default(),
            own,
            patches,
            no_fuse,
            &mut devices,
        )?]);
        owners.push(member.role.family);
    }
    let audited = audit_ownership(owners.into_iter().zip(&programs), &devices).and_then(|()| {
        sample.iter().try_for_each(|sample| audit_sample(sample, &programs[0], &devices, capacity))
    });
    audited.map_err(|violation| Error::Internal(violation.to_string()))?;
    Ok(Placed { devices, idle: placement.idle.clone(), programs, sample, streams })
}

/// Their device and their type.
fn logits_of(graph: &Graph) -> Option<(u32, &Type)> {
    let output = graph.output?;
    Some((graph.node(graph.producer(output)?).device, graph.ty(output)))
}
