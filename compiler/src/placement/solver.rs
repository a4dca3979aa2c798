//! Cuts the units into one run for each device, by dynamic programming over the cuts.

use std::iter::Sum;
use std::ops::{Add, Range};

use sinter_plan::Capacity;

use super::demand::{Demand, Load};
use super::sums::Sums;
use super::{Device, Site};
use crate::Constraints;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The device of each unit.
    pub homes: Vec<u32>,
    /// Experts and tables that stay on the host, though their unit does not.
    pub spilled: Vec<Site>,
    /// The weights and KV caches of each device.
    pub bytes: Vec<u64>,
    /// The part of those that is a cache of the host's experts.
    pub expert_caches: Vec<u64>,
}

pub struct Solver<'a> {
    demand: &'a Demand,
    devices: &'a [Device],
    /// What each device has for weights and KV caches.
    rooms: Vec<u64>,
    capacity: Capacity,
    /// For each device.
    sums: Vec<Sums>,
}

/// Each field only breaks the ties of those before it. Integers keep those ties exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    missing_bytes: u64,
    /// The time to read what one token needs.
    picoseconds: u64,
    transfers: u64,
    /// The sum of the indexes of the devices in use, so that the first GPUs win.
    indexes: u64,
    /// The square of each GPU's fullness, so that an even load wins.
    unevenness: u64,
}

/// One device with one run of units.
struct Fill<'a> {
    cost: Cost,
    bytes: u64,
    /// The host keeps all experts of these units, and the loads in `spilled`.
    spilled_units: Range<usize>,
    spilled: Vec<&'a Load>,
}

impl<'a> Solver<'a> {
    pub fn new(demand: &'a Demand, devices: &'a [Device], rooms: Vec<u64>, capacity: Capacity) -> Self {
        let sums = (0..devices.len()).map(|device| Sums::new(demand, devices, device, capacity)).collect();
        Self { demand, devices, rooms, capacity, sums }
    }

    pub fn solve(&self, constraints: &Constraints) -> Layout {
        // -ngl and -ts count the units of the main graph. The others follow its output.
        let (units, main_units) = (self.demand.units.len(), self.demand.graph_units[0].end);
        let only = |end: usize| end..end + 1;
        let host_ends = match constraints.gpu_layers {
            _ if self.devices.len() == 1 => only(units),
            Some(0) => only(units),
            Some(count) => only(main_units.saturating_sub(count as usize)),
            None => 0..units + 1,
        };
        let ends = match self.shares(constraints) {
            None => self.best_ends(host_ends),
            Some(shares) => {
                let cost = |ends: &Vec<usize>| self.fills(ends).map(|fill| fill.cost).sum::<Cost>();
                let splits = host_ends.map(|host_end| {
                    let shared = if host_end < main_units { main_units } else { units };
                    let ends = proportional_ends(host_end, shared, &shares).into_iter();
                    ends.map(|end| if end == shared { units } else { end }).collect()
                });
                splits.min_by_key(cost).expect("the host's run has an end")
            }
        };

        let homes = (0..units).map(|unit| ends.partition_point(|&end| end <= unit) as u32).collect();
        let mut layout = Layout {
            homes,
            spilled: Vec::new(),
            bytes: Vec::new(),
            expert_caches: vec![0; self.devices.len()],
        };
        for fill in self.fills(&ends) {
            layout.bytes.push(fill.bytes);
            let whole = self.demand.units[fill.spilled_units].iter().flat_map(|unit| &unit.experts);
            for load in whole.chain(fill.spilled) {
                layout.bytes[0] += load.bytes(0, self.capacity);
                layout.spilled.extend(&load.nodes);
            }
        }
        layout
    }

    /// Where no GPU has a budget, nothing says that fewer would do, so all share alike.
    fn shares(&self, constraints: &Constraints) -> Option<Vec<f64>> {
        let gpus = &self.devices[1..];
        if constraints.split.iter().any(|&share| share > 0.0) {
            return Some(
                constraints.split.iter().copied().chain(std::iter::repeat(0.0)).take(gpus.len()).collect(),
            );
        }
        gpus.iter().all(|gpu| gpu.budget_bytes.is_none()).then(|| vec![1.0; gpus.len()])
    }

    /// The end of each device's run.
    fn best_ends(&self, host_ends: Range<usize>) -> Vec<usize> {
        let units = self.demand.units.len();
        // For each count of units, the cheapest way for the devices so far to take them.
        let mut best: Vec<Option<(Cost, Vec<usize>)>> = (0..=units)
            .map(|end| host_ends.contains(&end).then(|| (self.fill(0, 0..end).cost, vec![end])))
            .collect();
        for gpu in 1..self.devices.len() {
            let extended = |end: usize| {
                let (cost, ends) = (0..=end)
                    .filter_map(|start| {
                        best[start]
                            .as_ref()
                            .map(|(cost, ends)| (*cost + self.fill(gpu, start..end).cost, ends))
                    })
                    .min_by_key(|&(cost, _)| cost)?;
                Some((cost, [ends, &[end][..]].concat()))
            };
            let is_last = gpu == self.devices.len() - 1;
            best = (0..=units).map(|end| if is_last && end < units { None } else { extended(end) }).collect();
        }
        best.pop().flatten().expect("the last device can take all that is left").1
    }

    fn fills(&self, ends: &[usize]) -> impl Iterator<Item = Fill<'a>> {
        (0..ends.len())
            .map(|device| self.fill(device, if device == 0 { 0 } else { ends[device - 1] }..ends[device]))
    }

    /// A GPU takes what every token reads, then whole layers of experts from the last on, then
    /// parts of one more layer, and then the tables, of which a token reads a single row.
    fn fill(&self, device: usize, run: Range<usize>) -> Fill<'a> {
        let (sums, on_host) = (&self.sums[device], &self.sums[0]);
        let room = if device == 0 { u64::MAX } else { self.rooms[device] };
        let size = |load: &Load| load.bytes(device, self.capacity);
        let resident = size(&self.demand.pinned[device]).saturating_add(sums.resident_bytes.over(&run));
        let whole = sums.expert_bytes.longest_tail(&run, room.saturating_sub(resident));
        let left_over = run.start..whole.start;
        let mut fill = Fill {
            cost: Cost::default(),
            bytes: resident.saturating_add(sums.expert_bytes.over(&whole)),
            spilled_units: run.start..whole.start.saturating_sub(1).max(run.start),
            spilled: Vec::new(),
        };
        let mut picoseconds = (sums.resident_picoseconds.over(&run))
            .saturating_add(sums.expert_picoseconds.over(&whole))
            .saturating_add(on_host.expert_picoseconds.over(&fill.spilled_units));
        // The row and its routing go to the host, and the sum comes back.
        fill.cost.transfers = 3 * sums.expert_layers.over(&left_over);
        for load in self.demand.units[left_over].last().iter().flat_map(|unit| &unit.experts) {
            let fits = fill.bytes.saturating_add(size(load)) <= room;
            if fits {
                fill.bytes += size(load);
            } else {
                fill.spilled.push(load);
            }
            let reader = &self.devices[if fits { device } else { 0 }];
            picoseconds = picoseconds.saturating_add(load.picoseconds(reader, self.capacity));
        }
        fill.cost.picoseconds = picoseconds;
        for table in self.demand.tables.iter().filter(|table| run.contains(&table.unit)) {
            let is_free = table.tied_to.is_some_and(|output| run.contains(&output));
            let bytes = if is_free { 0 } else { size(&table.load) };
            if bytes == 0 || fill.bytes.saturating_add(bytes) <= room {
                fill.bytes = fill.bytes.saturating_add(bytes);
            } else {
                fill.cost.transfers += 1;
                fill.spilled.push(&table.load);
            }
        }

        fill.cost.transfers += u64::from(!run.is_empty());
        fill.cost.indexes = if run.is_empty() { 0 } else { device as u64 };
        fill.cost.missing_bytes = fill.bytes.saturating_sub(room);
        fill.cost.unevenness = (1e3 * fill.bytes as f64 / room.max(1) as f64).powi(2) as u64;
        fill
    }
}

/// As in llama.cpp, a unit goes to the first GPU whose running share is past the unit's start.
fn proportional_ends(host_end: usize, units: usize, shares: &[f64]) -> Vec<usize> {
    let total: f64 = shares.iter().sum();
    let gpu_ends = (1..=shares.len()).map(|count| {
        let share = shares[..count].iter().sum::<f64>() / total;
        host_end + (share * (units - host_end) as f64).ceil() as usize
    });
    [host_end].into_iter().chain(gpu_ends).collect()
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            missing_bytes: self.missing_bytes.saturating_add(other.missing_bytes),
            picoseconds: self.picoseconds.saturating_add(other.picoseconds),
            transfers: self.transfers + other.transfers,
            indexes: self.indexes + other.indexes,
            unevenness: self.unevenness.saturating_add(other.unevenness),
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}
