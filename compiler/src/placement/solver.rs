//! Cuts the slots into one run for each device, by dynamic programming over the cuts.

use std::iter::Sum;
use std::ops::{Add, Range};

use sinter_ir::NodeId;
use sinter_plan::Limits;

use super::Device;
use super::demand::{Demand, Load};
use super::sums::Sums;
use crate::Constraints;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The device of each slot.
    pub homes: Vec<u32>,
    /// Experts and tables that stay on the host, though their slot does not.
    pub spilled: Vec<NodeId>,
    /// The weights and caches of each device.
    pub bytes: Vec<u64>,
}

pub struct Solver<'a> {
    demand: &'a Demand,
    devices: &'a [Device],
    /// What each device has for weights and caches.
    rooms: Vec<u64>,
    limits: Limits,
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

/// One device with one run of slots.
struct Fill<'a> {
    cost: Cost,
    bytes: u64,
    /// The host keeps all experts of these slots, and the loads in `spilled`.
    spilled_slots: Range<usize>,
    spilled: Vec<&'a Load>,
}

impl<'a> Solver<'a> {
    pub fn new(demand: &'a Demand, devices: &'a [Device], rooms: Vec<u64>, limits: Limits) -> Self {
        let sums = (0..devices.len()).map(|device| Sums::new(demand, devices, device, limits)).collect();
        Self { demand, devices, rooms, limits, sums }
    }

    pub fn solve(&self, constraints: &Constraints) -> Layout {
        let slots = self.demand.slots.len();
        let host_ends = match constraints.gpu_layers {
            _ if self.devices.len() == 1 => slots..slots + 1,
            Some(count) => slots.saturating_sub(count as usize)..slots.saturating_sub(count as usize) + 1,
            None => 0..slots + 1,
        };
        let ends = match self.shares(constraints) {
            None => self.best_ends(host_ends),
            Some(shares) => {
                let cost = |ends: &Vec<usize>| self.fills(ends).map(|fill| fill.cost).sum::<Cost>();
                let splits = host_ends.map(|host_end| proportional_ends(host_end, slots, &shares));
                splits.min_by_key(cost).expect("the host's run has an end")
            }
        };

        let homes = (0..slots).map(|slot| ends.partition_point(|&end| end <= slot) as u32).collect();
        let mut layout = Layout { homes, spilled: Vec::new(), bytes: Vec::new() };
        for fill in self.fills(&ends) {
            layout.bytes.push(fill.bytes);
            let whole = self.demand.slots[fill.spilled_slots].iter().flat_map(|slot| &slot.experts);
            for load in whole.chain(fill.spilled) {
                layout.bytes[0] += load.bytes(0, self.limits);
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
        let slots = self.demand.slots.len();
        // For each count of slots, the cheapest way for the devices so far to take them.
        let mut best: Vec<Option<(Cost, Vec<usize>)>> = (0..=slots)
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
            best = (0..=slots).map(|end| if is_last && end < slots { None } else { extended(end) }).collect();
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
        let size = |load: &Load| load.bytes(device, self.limits);
        let resident = size(&self.demand.pinned[device]).saturating_add(sums.resident_bytes.over(&run));
        let whole = sums.expert_bytes.longest_tail(&run, room.saturating_sub(resident));
        let left_over = run.start..whole.start;
        let mut fill = Fill {
            cost: Cost::default(),
            bytes: resident.saturating_add(sums.expert_bytes.over(&whole)),
            spilled_slots: run.start..whole.start.saturating_sub(1).max(run.start),
            spilled: Vec::new(),
        };
        let mut picoseconds = (sums.resident_picoseconds.over(&run))
            .saturating_add(sums.expert_picoseconds.over(&whole))
            .saturating_add(on_host.expert_picoseconds.over(&fill.spilled_slots));
        // The row and its routing go to the host, and the sum comes back.
        fill.cost.transfers = 3 * sums.expert_layers.over(&left_over);
        for load in self.demand.slots[left_over].last().iter().flat_map(|slot| &slot.experts) {
            let fits = fill.bytes.saturating_add(size(load)) <= room;
            if fits {
                fill.bytes += size(load);
            } else {
                fill.spilled.push(load);
            }
            let reader = &self.devices[if fits { device } else { 0 }];
            picoseconds = picoseconds.saturating_add(load.picoseconds(reader, self.limits));
        }
        fill.cost.picoseconds = picoseconds;
        for table in self.demand.tables.iter().filter(|_| run.contains(&0)) {
            let bytes =
                if table.is_tied && run.end == self.demand.slots.len() { 0 } else { size(&table.load) };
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

/// As in llama.cpp, a slot goes to the first GPU whose running share is past the slot's start.
fn proportional_ends(host_end: usize, slots: usize, shares: &[f64]) -> Vec<usize> {
    let total: f64 = shares.iter().sum();
    let gpu_ends = (1..=shares.len()).map(|count| {
        let share = shares[..count].iter().sum::<f64>() / total;
        host_end + (share * (slots - host_end) as f64).ceil() as usize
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
