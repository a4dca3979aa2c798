//! The devices of a plan, and which of them runs each node.
//!
//! ```text
//! graphs + constraints -> demand -> solver -> expert caches -> layout -> assign -> (fusion) -> transfers
//! ```
//!
//! A *unit* is a layer, or the output after the last. Each has a *home* device: the host has the
//! first units, and each GPU a run of those that follow. The units of other graphs follow the main
//! graph's output, so they lie beside it, and are the last to leave a GPU. A drafter inside a graph
//! belongs to its output.

mod advice;
mod assign;
mod demand;
mod devices;
mod expert_cache;
mod pins;
mod solver;
mod speed;
mod sums;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::BTreeSet;

use sinter_ir::{Graph, NodeId};
use sinter_plan::Capacity;

pub use devices::Device;
pub use pins::is_routed;
pub use speed::Speed;
pub use transfers::add_transfers;

use crate::family::Family;
use crate::{Constraints, Error, Options, Result};
use demand::Demand;
use expert_cache::Divider;
pub use expert_cache::{cached_layer_seconds, miss_rate};
use pins::Pins;
use solver::{Layout, Solver};

pub const HOST: u32 = 0;

/// A node of one of the graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    graph: usize,
    node: NodeId,
}

/// Proposes placements, and learns from each what the weights and KV caches do not tell.
pub struct Placer<'a> {
    families: &'a [Family],
    options: &'a Options,
    capacity: Capacity,
    devices: Vec<Device>,
    pins: Pins,
    demand: Demand,
    /// What each device needs beyond the demand: scratch above all, which is known only after fusion.
    overheads: Vec<u64>,
}

pub struct Placement {
    /// Their nodes' devices are indexes into `devices`.
    pub graphs: Vec<Graph>,
    /// The host, and the GPUs that have work.
    pub devices: Vec<Device>,
    pub idle: Vec<Device>,
    /// For each of `devices`, the bytes of its cache of the host's experts.
    pub expert_caches: Vec<u64>,
    /// The index of each of `devices` among all that were offered.
    origins: Vec<usize>,
    layout: Layout,
}

impl<'a> Placer<'a> {
    pub fn new(
        families: &'a [Family],
        options: &'a Options,
        capacity: Capacity,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let devices = devices::resolve(options)?;
        check_split(&options.constraints, devices.len() - 1)?;
        let Constraints { gpu_layers, gpus, .. } = &options.constraints;
        if devices.len() == 1 && gpu_layers.is_some_and(|layers| layers > 0) && gpus.is_none() {
            warnings
                .push("-ngl is not used, since no target is a GPU; add one, such as --target cuda".into());
        }
        let graphs: Vec<&Graph> = families.iter().map(|family| &family.graph).collect();
        let pins = Pins::new(&graphs, &devices, &options.constraints, warnings)?;
        let demand = Demand::new(families, &devices, &pins, capacity.drafts)?;
        Ok(Self { families, options, capacity, overheads: vec![0; devices.len()], devices, pins, demand })
    }

    /// The fastest placement that fits by what is known so far, or else the one that lacks least.
    pub fn propose(&self) -> Result<Placement> {
        let layout = self.layout();
        let assign = |(index, family): (usize, &Family)| {
            let homes = &layout.homes[self.demand.graph_units[index].clone()];
            let fixed = |node| {
                let site = Site { graph: index, node };
                self.pins.device(site).or_else(|| layout.spilled.contains(&site).then_some(HOST))
            };
            assign::assign(family, homes, fixed)
        };
        let mut graphs: Vec<Graph> = self.families.iter().enumerate().map(assign).collect();

        if self.families.last().is_some_and(|family| family.members[0].role.own_capacity.is_some()) {
            assign::join_encoder(&mut graphs, layout.homes[0], self.options.constraints.projector_on_host);
        }
        let mut busy: BTreeSet<u32> = graphs.iter().flat_map(busy_devices).collect();
        if self.options.constraints.op_offload == Some(true) && busy.last() == Some(&HOST) {
            busy.insert(1);
        }
        let has_work = |device: usize| busy.contains(&(device as u32));
        let (origins, idle): (Vec<usize>, Vec<usize>) =
            (0..self.devices.len()).partition(|&device| device == 0 || has_work(device));
        let cloned = |indexes: &[usize]| indexes.iter().map(|&index| self.devices[index].clone()).collect();
        let (mut devices, idle): (Vec<Device>, _) = (cloned(&origins), cloned(&idle));
        if !has_work(0) {
            devices[0].make_portable(self.options)?;
        }
        for graph in &mut graphs {
            for node in graph.node_ids().collect::<Vec<_>>() {
                let index = origins.partition_point(|&origin| origin < graph.node(node).device as usize);
                graph.set_device(node, index as u32);
            }
        }
        let expert_caches = origins.iter().map(|&origin| layout.expert_caches[origin]).collect();
        Ok(Placement { graphs, devices, idle, expert_caches, origins, layout })
    }

    /// Takes the bytes that a proposal turned out to need on each of its devices. Returns whether it
    /// fits; if not, the next proposal differs. It is an error when no other would do better.
    pub fn review(&mut self, placement: &Placement, needs: &[u64]) -> Result<bool> {
        let needs = || placement.origins.iter().copied().zip(needs.iter().copied());
        for (device, need) in needs() {
            let overhead = need.saturating_sub(placement.layout.bytes[device]);
            // Any GPU may be given the layers that another has now.
            let alike = if device == 0 { 0..1 } else { 1..self.devices.len() };
            self.overheads[alike].iter_mut().for_each(|known| *known = overhead.max(*known));
        }
        let host_need = needs().next().map_or(0, |(_, need)| need);
        let lacks = |(device, need): (usize, u64)| {
            let shared = if self.devices[device].shares_host_memory { host_need } else { 0 };
            (need.saturating_add(shared).saturating_sub(self.devices[device].room()), device, need)
        };
        let Some((missing_bytes @ 1.., device, need)) = needs().map(lacks).max() else { return Ok(true) };
        if self.layout() != placement.layout {
            return Ok(false);
        }
        let device = &self.devices[device];
        let details = advice::details(self, device, need);
        Err(Error::OverBudget { device: device.name.clone(), missing_bytes, details })
    }

    /// Says so if the KV cache of a placement that fits has taken the place of layers on a GPU.
    pub fn displacement_warning(&self) -> Option<String> {
        advice::displacement_warning(self, &self.solve(&self.demand, self.capacity))
    }

    /// With any caches of experts.
    fn layout(&self) -> Layout {
        let (layout, constraints) = (self.solve(&self.demand, self.capacity), &self.options.constraints);
        let has_pins = self.demand.units.iter().any(|unit| !unit.host_experts.nodes.is_empty());
        if constraints.expert_cache_bytes.is_some() || (layout.spilled.is_empty() && !has_pins) {
            return layout;
        }
        let mut divider = self.divider(&self.demand, self.capacity);
        // A cache doubles weights that the host would not otherwise hold, which must not push it into paging.
        if self.devices[0].machine.name() == "cpu" && self.devices[0].budget_bytes.is_none() {
            let free = sinter_runtime::free_bytes().map(|free| free - free / 8);
            divider.rooms[0] = free.filter(|&free| layout.bytes[0] <= free).unwrap_or(u64::MAX);
        }
        let on_host = |layout: &Layout| layout.homes.iter().filter(|&&home| home == HOST).count();
        let (best, seconds) = divider.with_best_caches(layout, !has_pins);
        if self.devices.len() <= 2 || constraints.split.iter().any(|&share| share > 0.0) {
            return best;
        }
        // A GPU caches only for its own layers, so those may be better spread than the solver would.
        let split = divider.rooms[1..].iter().map(|&room| room.min(1 << 50) as f64).collect();
        let solver = Solver::new(&self.demand, &self.devices, self.rooms(), self.capacity);
        let (even, even_seconds) =
            divider.with_best_caches(solver.solve(&Constraints { split, ..constraints.clone() }), !has_pins);
        let fits = even.bytes.iter().zip(self.rooms()).all(|(&bytes, room)| bytes <= room);
        let has_cache = even.expert_caches.iter().any(|&bytes| bytes > 0);
        if fits && has_cache && on_host(&even) == on_host(&best) && even_seconds < seconds {
            even
        } else {
            best
        }
    }

    /// With only such caches of experts as were asked for.
    fn solve(&self, demand: &Demand, capacity: Capacity) -> Layout {
        let solve =
            |rooms| Solver::new(demand, &self.devices, rooms, capacity).solve(&self.options.constraints);
        let plain = solve(self.rooms());
        let Some(bytes @ 1..) = self.options.constraints.expert_cache_bytes else { return plain };
        let divider = self.divider(demand, capacity);
        let caches = divider.shares(&plain, bytes);
        let rooms = divider.rooms.iter().zip(&caches).map(|(room, cache)| room.saturating_sub(*cache));
        divider.with_caches(solve(rooms.collect()), &caches)
    }

    fn divider<'b>(&'b self, demand: &'b Demand, capacity: Capacity) -> Divider<'b> {
        Divider { demand, devices: &self.devices, rooms: self.rooms(), capacity }
    }

    /// What each device has for weights and KV caches.
    fn rooms(&self) -> Vec<u64> {
        let rooms = self.devices.iter().zip(&self.overheads);
        rooms.map(|(device, &overhead)| device.room().saturating_sub(overhead)).collect()
    }
}

/// The devices that run any node of a graph.
pub fn busy_devices(graph: &Graph) -> BTreeSet<u32> {
    graph.node_ids().map(|node| graph.node(node).device).collect()
}

fn check_split(constraints: &Constraints, gpus: usize) -> Result<()> {
    let shares = &constraints.split;
    if !shares.iter().all(|share| (0.0..1e18).contains(share)) {
        return Err(Error::Refused("-ts takes shares of zero or more".into()));
    }
    if shares.iter().skip(gpus).any(|&share| share > 0.0) {
        return Err(Error::Refused(format!("-ts has {} shares for {gpus} GPUs", shares.len())));
    }
    Ok(())
}
