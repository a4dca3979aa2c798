//! Turns a fused graph into launches, with an address for each argument.

use std::collections::HashMap;

use sinter_ir::{Graph, NodeId, Rows, Type, ValueId};
use sinter_kernels::{Argument, Context};
use sinter_plan::{Address, Cache, Launch, Limits, Logits, Region, Retention};

use crate::kernel_set::KernelSet;
use crate::memory::{self, ALIGNMENT, Access, Trace};
use crate::passes::{self, NearMiss};
use crate::placement::Device;
use crate::task::canonical_task;
use crate::weights::WeightLayout;
use crate::{Error, Result};

/// A device, with the kernels and the memory that all programs share on it.
pub struct DeviceContents {
    pub device: Device,
    pub kernels: KernelSet,
    pub weights: WeightLayout,
    pub caches: Vec<Cache>,
    pub scratch_bytes: u64,
    /// The most scratch that any program has live at once.
    pub live_peak_bytes: u64,
    pub counters_bytes: u64,
    /// A cache has the same value id in the graphs of all programs.
    cache_indexes: HashMap<ValueId, u32>,
}

/// The work of a step of up to `max_tokens` tokens.
pub struct Program {
    pub max_tokens: u32,
    pub graph: Graph,
    pub near_misses: Vec<NearMiss>,
    /// With `head`, one for each node of the graph's schedule.
    pub body: Vec<NodeLaunch>,
    pub head: Vec<NodeLaunch>,
    pub logits: Logits,
}

pub struct NodeLaunch {
    pub node: NodeId,
    pub device: u32,
    pub launch: Launch,
    /// The value that each argument points at, where it points at one.
    pub values: Vec<Option<ValueId>>,
}

impl DeviceContents {
    pub fn new(device: Device) -> Self {
        Self {
            weights: WeightLayout::new(device.machine.target()),
            device,
            kernels: KernelSet::default(),
            caches: Vec::new(),
            scratch_bytes: 0,
            live_peak_bytes: 0,
            counters_bytes: 0,
            cache_indexes: HashMap::new(),
        }
    }

    /// The address of a cache, or of the state of the recurrent operation that yields `value`.
    fn cache(&mut self, value: ValueId, name: &str, page_bytes: u64, retention: Retention) -> Address {
        let index = *self.cache_indexes.entry(value).or_insert_with(|| {
            self.caches.push(Cache { name: name.to_owned(), page_bytes, retention });
            self.caches.len() as u32 - 1
        });
        Address { region: Region::Cache(index), offset: 0 }
    }
}

impl Program {
    /// Fuses and schedules a graph whose nodes have their devices, and adds what it needs to each.
    pub fn build(
        mut graph: Graph,
        limits: Limits,
        max_tokens: u32,
        devices: &mut [DeviceContents],
    ) -> Result<Self> {
        let contexts: Vec<Context> = devices
            .iter()
            .map(|contents| Context { target: contents.device.machine.target(), limits, max_tokens })
            .collect();
        let near_misses = passes::rewrite(&mut graph, &contexts)?;

        let mut binders: Vec<Binder> = devices
            .iter_mut()
            .zip(contexts)
            .map(|(contents, context)| Binder::new(&graph, contents, context))
            .collect();
        let mut launches = Vec::new();
        for node in graph.schedule() {
            launches.push(binders[graph.node(node).device as usize].bind(node)?);
        }

        let output = graph.output.expect("a verified graph has an output");
        let Type::Activation(activation) = graph.ty(output) else {
            unreachable!("the output is an activation")
        };
        let device = launches.last().expect("a node computes the output").device;
        let binder = &mut binders[device as usize];
        let logits_buffer = binder.buffers[&output];
        binder.trace.results.push(logits_buffer);

        let offsets: Vec<Vec<u64>> = binders.into_iter().map(Binder::plan_scratch).collect::<Result<_>>()?;
        for NodeLaunch { device, launch, .. } in &mut launches {
            for address in launch.arguments.iter_mut().filter(|address| address.region == Region::Scratch) {
                address.offset = offsets[*device as usize][address.offset as usize];
            }
        }
        let row_bytes = sinter_kernels::row_bytes(*activation).into();
        let logits = Logits { device, offset: offsets[device as usize][logits_buffer], row_bytes };
        let (body, head) = launches.into_iter().partition(|launch| graph.rows(launch.node) == Rows::Tokens);
        Ok(Self { max_tokens, graph, near_misses, body, head, logits })
    }

    pub fn launches(&self) -> impl Iterator<Item = &NodeLaunch> {
        self.body.iter().chain(&self.head)
    }
}

/// Finds the kernels and arguments of one program's nodes on one device. Until the scratch is
/// planned, the offset of a scratch address is the number of its buffer.
struct Binder<'a> {
    graph: &'a Graph,
    contents: &'a mut DeviceContents,
    context: Context,
    trace: Trace,
    buffers: HashMap<ValueId, usize>,
}

impl<'a> Binder<'a> {
    fn new(graph: &'a Graph, contents: &'a mut DeviceContents, context: Context) -> Self {
        Self { graph, contents, context, trace: Trace::default(), buffers: HashMap::new() }
    }

    fn bind(&mut self, node: NodeId) -> Result<NodeLaunch> {
        let graph = self.graph;
        let name = &graph.value(graph.node(node).operations[0].result).name;
        let (task, originals) = canonical_task(graph, &[node]);
        let call = self.contents.kernels.call(task, &self.context).map_err(Error::unsupported(name))?;

        let mut access = Access::default();
        let mut addresses = HashMap::new();
        for input in graph.node(node).inputs() {
            addresses.insert(input, self.address(input, &mut access.reads)?);
        }
        for output in graph.outputs(node) {
            addresses.insert(output, self.address(output, &mut access.writes)?);
        }

        let (mut arguments, mut values) = (Vec::new(), Vec::new());
        let mut counters_end = 0;
        for argument in call.arguments {
            let mut value = None;
            arguments.push(match argument {
                Argument::Step => Address { region: Region::Step, offset: 0 },
                Argument::Value(local) => {
                    value = originals.get(local.0 as usize).copied();
                    *value.and_then(|value| addresses.get(&value)).ok_or_else(|| {
                        Error::Internal(format!("the kernel for {name} takes a value that is not in memory"))
                    })?
                }
                Argument::Temporary { bytes } => scratch(self.trace.add_buffer(bytes), &mut access.writes),
                Argument::State { of, bytes } => {
                    let result = originals[of.0 as usize];
                    self.contents.cache(result, &graph.value(result).name, bytes, Retention::Summary)
                }
                Argument::Counters { bytes } => {
                    let offset = counters_end;
                    counters_end += bytes.next_multiple_of(ALIGNMENT);
                    Address { region: Region::Counters, offset }
                }
            });
            values.push(value);
        }
        self.contents.counters_bytes = self.contents.counters_bytes.max(counters_end);
        match graph.rows(node) {
            Rows::Tokens => self.trace.body.push(access),
            Rows::Outputs => self.trace.head.push(access),
        }
        let launch = Launch { kernel: call.kernel, grid: call.grid, arguments };
        Ok(NodeLaunch { node, device: graph.node(node).device, launch, values })
    }

    /// Gives a value its memory, if it has none yet. A scratch buffer is added to `accessed`.
    fn address(&mut self, value: ValueId, accessed: &mut Vec<usize>) -> Result<Address> {
        let name = &self.graph.value(value).name;
        Ok(match self.graph.ty(value) {
            Type::Weight(weight) => {
                let extent = self.contents.weights.place(weight).map_err(Error::unsupported(name))?;
                Address { region: Region::Weights, offset: extent.offset }
            }
            Type::Cache(cache) => {
                let retention = Retention::of_rows(cache.window, self.context.limits);
                self.contents.cache(value, name, sinter_kernels::page_bytes(*cache), retention)
            }
            Type::Scores { .. } => {
                return Err(Error::Internal(format!("the scores {name} leave their node")));
            }
            ty => {
                let add = || self.trace.add_buffer(sinter_kernels::value_bytes(ty, &self.context));
                scratch(*self.buffers.entry(value).or_insert_with(add), accessed)
            }
        })
    }

    /// The offset of each buffer.
    fn plan_scratch(self) -> Result<Vec<u64>> {
        let arena = memory::plan(&self.trace);
        memory::check(&self.trace, &arena).map_err(|fault| {
            let (device, tokens) = (&self.contents.device.name, self.context.max_tokens);
            Error::Internal(format!("in the scratch of {device} for steps of {tokens}: {fault}"))
        })?;
        self.contents.scratch_bytes = self.contents.scratch_bytes.max(arena.bytes);
        self.contents.live_peak_bytes = self.contents.live_peak_bytes.max(arena.live_peak);
        Ok(arena.offsets)
    }
}

fn scratch(buffer: usize, accessed: &mut Vec<usize>) -> Address {
    accessed.push(buffer);
    Address { region: Region::Scratch, offset: buffer as u64 }
}
