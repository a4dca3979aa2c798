//! What each unit asks of a device: bytes to hold, and bytes to read for a token.

use std::collections::HashSet;
use std::ops::Range;

use sinter_ir::{Cache, EmbedIndex, Graph, NodeId, Op, Rows, Type, ValueId, Weight};
use sinter_plan::{Capacity, Limits, Retention};

use super::pins::{Pins, is_routed};
use super::{Device, HOST, Site};
use crate::cost::bytes_read;
use crate::family::Family;
use crate::memory::ALIGNMENT;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Demand {
    pub units: Vec<Unit>,
    /// The units of each graph.
    pub graph_units: Vec<Range<usize>>,
    /// For each device, what the constraints put on it.
    pub pinned: Vec<Load>,
    /// Embedding tables. Each belongs to a unit, but may stay on the host.
    pub tables: Vec<Table>,
}

#[derive(Clone)]
pub struct Unit {
    /// What must be at its home.
    pub resident: Load,
    /// Routed experts, which may stay on the host. Matmuls that share an input move together.
    pub experts: Vec<Load>,
    /// Those that constraints keep on the host. They are in [`Demand::pinned`] too.
    pub host_experts: Load,
    /// How many experts it has and how many a token uses, unless a constraint puts any on a GPU.
    pub cacheable: Option<(u32, u32)>,
}

#[derive(Clone)]
pub struct Table {
    pub load: Load,
    pub unit: usize,
    /// The output unit, if that multiplies by it. At that unit's home it then costs nothing.
    pub tied_to: Option<usize>,
}

#[derive(Clone)]
pub struct Load {
    pub nodes: Vec<Site>,
    /// The size of its weights in the layout of each device.
    weights: Vec<u64>,
    counted: HashSet<Weight>,
    weights_read: u64,
    /// The recurrent state of one sequence.
    state_bytes: u64,
    pub caches: Vec<Cache>,
}

impl Demand {
    pub fn new(families: &[Family], devices: &[Device], pins: &Pins, max_drafts: u32) -> Result<Self> {
        let pinned = vec![Load::empty(devices); devices.len()];
        let mut demand = Self { units: Vec::new(), graph_units: Vec::new(), pinned, tables: Vec::new() };
        families.iter().try_for_each(|family| demand.add_graph(family, devices, pins, max_drafts))?;
        Ok(demand)
    }

    fn add_graph(&mut self, family: &Family, devices: &[Device], pins: &Pins, max_drafts: u32) -> Result<()> {
        let graph = &family.graph;
        let (index, layers) = (self.graph_units.len(), graph.layers_before_output() as usize);
        let first_unit = self.units.len();
        let output_unit = first_unit + layers;
        self.units.resize(
            output_unit + 1,
            Unit {
                resident: Load::empty(devices),
                experts: Vec::new(),
                host_experts: Load::empty(devices),
                cacheable: None,
            },
        );
        self.graph_units.push(first_unit..output_unit + 1);

        let site = |node: NodeId| Site { graph: index, node };
        let inputs = |node: NodeId| &graph.node(node).operations[0].inputs;
        let schedule = graph.schedule();
        let is_read_by_output = |weight: ValueId| {
            let mut output = schedule.iter().filter(|&&node| graph.rows(node) == Rows::Outputs);
            output.any(|&node| pins.device(site(node)).is_none() && inputs(node).contains(&weight))
        };
        for &node in &schedule {
            let operation = &graph.node(node).operations[0];
            if family.aliases().iter().any(|&(alias, _)| alias == operation.result) {
                continue;
            }
            let unit_index = first_unit + unit_of(graph, node, layers);
            let unit = &mut self.units[unit_index];
            if let Type::Routing { experts, used, .. } = *graph.ty(operation.result) {
                unit.cacheable = Some((experts, used));
            }
            match pins.device(site(node)).filter(|_| is_routed(operation)) {
                Some(HOST) => unit.host_experts.add(graph, site(node), devices, max_drafts)?,
                Some(_) => unit.cacheable = None,
                None => {}
            }
            let load = if let Some(device) = pins.device(site(node)) {
                &mut self.pinned[device as usize]
            } else if matches!(operation.op, Op::Embed(index) if index != EmbedIndex::Cycle) {
                let tied_to = is_read_by_output(inputs(node)[0]).then_some(output_unit);
                self.tables.push(Table { load: Load::empty(devices), unit: unit_index, tied_to });
                &mut self.tables.last_mut().expect("one was pushed").load
            } else if is_routed(operation) {
                let sibling =
                    unit.experts.iter().position(|load| inputs(load.nodes[0].node)[1] == inputs(node)[1]);
                let index = sibling.unwrap_or_else(|| {
                    unit.experts.push(Load::empty(devices));
                    unit.experts.len() - 1
                });
                &mut unit.experts[index]
            } else {
                &mut unit.resident
            };
            load.add(graph, site(node), devices, max_drafts)?;
        }
        Ok(())
    }

    pub fn caches_mut(&mut self) -> impl Iterator<Item = &mut Cache> {
        let residents = self.units.iter_mut().map(|unit| &mut unit.resident);
        residents.chain(&mut self.pinned).flat_map(|load| &mut load.caches)
    }
}

impl Load {
    fn empty(devices: &[Device]) -> Self {
        let weights = vec![0; devices.len()];
        Self {
            nodes: Vec::new(),
            weights,
            counted: HashSet::new(),
            weights_read: 0,
            state_bytes: 0,
            caches: Vec::new(),
        }
    }

    pub fn bytes(&self, device: usize, capacity: Capacity) -> u64 {
        self.weights[device].saturating_add(self.cache_bytes(capacity))
    }

    /// The time that a device takes to read it, for a token halfway through the context.
    pub fn picoseconds(&self, device: &Device, capacity: Capacity) -> u64 {
        let one_sequence = capacity.within(Limits { sequences: 1, ..capacity.limits });
        let bytes_read = self.weights_read + self.cache_bytes(one_sequence) / 2;
        (bytes_read as f64 * 1e12 / device.speed.bandwidth) as u64
    }

    /// KV caches and recurrent state, for all sequences.
    fn cache_bytes(&self, capacity: Capacity) -> u64 {
        let bytes = |cache: &Cache| {
            let pages = Retention::of_rows(cache.window, capacity.limits).pages(capacity);
            sinter_kernels::page_bytes(*cache).saturating_mul(pages)
        };
        let state_bytes = self.state_bytes.saturating_mul(Retention::Summary.pages(capacity));
        self.caches.iter().map(bytes).fold(state_bytes, u64::saturating_add)
    }

    fn add(&mut self, graph: &Graph, site: Site, devices: &[Device], max_drafts: u32) -> Result<()> {
        let operation = &graph.node(site.node).operations[0];
        self.nodes.push(site);
        match graph.ty(operation.result) {
            Type::Cache(cache) if !cache.packed => self.caches.push(*cache),
            Type::Activation(x) => {
                self.state_bytes +=
                    sinter_kernels::state_bytes(&operation.op, operation.inputs.len(), x.width, max_drafts);
            }
            _ => {}
        }
        for value in operation.inputs.iter().map(|&input| graph.value(input)) {
            let Type::Weight(weight) = &value.ty else { continue };
            if !self.counted.insert(weight.clone()) {
                continue;
            }
            for (index, device) in devices.iter().enumerate() {
                let bytes = sinter_kernels::weight_bytes(weight, &device.machine.target())
                    .map_err(Error::unsupported(&value.name))?;
                self.weights[index] += bytes.next_multiple_of(ALIGNMENT);
                if index == 0 {
                    self.weights_read += bytes_read(graph, operation, weight, bytes);
                }
            }
        }
        Ok(())
    }
}

/// What comes before the first layer belongs to it.
pub fn unit_of(graph: &Graph, node: NodeId, layers: usize) -> usize {
    match (graph.node(node).layer, graph.rows(node)) {
        (Some(layer), _) => layers.min(layer as usize),
        (None, Rows::Tokens) => 0,
        (None, Rows::Outputs) => layers,
    }
}
