//! Gives each node its kernel, and each of that kernel's arguments its memory.

use std::collections::HashMap;
use std::ops::Range;

use sinter_ir::{Graph, NodeId, Op, Operation, Rows, Type, ValueId};
use sinter_kernels::{Argument, Context, Target};
use sinter_plan::{
    Address, Cache, Dispatch, Element, HostInput, HostSum, IMAGE_ROWS, LOGITS, Launch, Location, Port,
    Region, Retention, RowCount,
};

use super::borrowed::Borrowed;
use super::contents::CacheKey;
use super::{Action, DeviceContents, NodeDispatch, NodeLaunch, NodePrefetch, NodeTransfer, row_bytes};
use crate::family::Role;
use crate::memory::{self, ALIGNMENT, Access, Trace};
use crate::passes::canonical_task;
use crate::placement::HOST;
use crate::{Error, Result};

pub struct Bound {
    /// They follow the graph's schedule.
    pub actions: Vec<Action>,
    pub logits: Location,
    pub ports: Vec<(Port, Location)>,
    /// For each device, the part of its scratch that each value was given.
    pub buffers: Vec<HashMap<ValueId, Range<u64>>>,
}

/// Adds to each device the kernels, weights, KV caches and scratch that a fused graph needs there.
pub fn bind(
    graph: &Graph,
    role: &Role,
    borrowed: &Borrowed,
    devices: &mut [DeviceContents],
    contexts: &[Context],
) -> Result<Bound> {
    let mut binders: Vec<Binder> = devices
        .iter_mut()
        .zip(contexts.iter().copied())
        .map(|(contents, context)| Binder::new(graph, role, borrowed, contents, context))
        .collect();
    let mut actions = Vec::new();
    let mut schedule = graph.schedule().into_iter();
    while let Some(node) = schedule.next() {
        actions.extend(prefetches_before(node, &borrowed.prefetches));
        if graph.node(node).is_transfer() {
            actions.push(Action::Transfer(bind_transfer(graph, node, &mut binders)?));
        } else if graph.node(node).is(&Op::Dispatch) {
            actions.extend(bind_dispatch(graph, node, &mut schedule, &mut binders)?);
        } else {
            actions.push(Action::Launch(binders[graph.node(node).device as usize].bind(node)?));
        }
    }

    let output = graph.output.expect("a verified graph has an output");
    let device = graph.node(graph.producer(output).expect("a node computes the output")).device;
    let binder = &mut binders[device as usize];
    let mut results = Vec::new();
    let Address { region, offset } = binder.address(output, &mut results)?;
    binder.trace.results = results;
    let mut logits = Location { device, region, offset, row_bytes: row_bytes(graph.ty(output)) };

    let offsets: Vec<Vec<u64>> = binders.iter_mut().map(Binder::plan_scratch).collect::<Result<_>>()?;
    let resolve = |device: u32, offset: &mut u64| *offset = offsets[device as usize][*offset as usize];
    if logits.region == Region::Scratch {
        resolve(device, &mut logits.offset);
    }
    for action in &mut actions {
        match action {
            Action::Launch(NodeLaunch { device, launch, .. }) => {
                let in_scratch =
                    launch.arguments.iter_mut().filter(|address| address.region == Region::Scratch);
                in_scratch.for_each(|address| resolve(*device, &mut address.offset));
            }
            Action::Transfer(transfer) => {
                resolve(transfer.from, &mut transfer.from_offset);
                resolve(transfer.to, &mut transfer.to_offset);
            }
            Action::Dispatch(NodeDispatch { command, .. }) => {
                resolve(command.device, &mut command.table);
                command
                    .host_table
                    .iter_mut()
                    .chain([&mut command.routing])
                    .for_each(|offset| resolve(HOST, offset));
            }
            Action::Prefetch(_) | Action::AwaitPrefetch(_) => {}
        }
    }
    for index in 0..actions.len() {
        if let [Action::Dispatch(dispatch), later @ ..] = &mut actions[index..] {
            dispatch.command.host_sum = host_sum(graph, dispatch, later);
            if let Some(&Action::Transfer(NodeTransfer { node, from_offset, to_offset, row_bytes, .. })) =
                later.get(dispatch.wave_length)
                && graph.table_of(&graph.node(node).operations[0]).is_some()
            {
                dispatch.command.host_input = Some(HostInput { from_offset, to_offset, row_bytes });
            }
        }
    }
    let buffers: Vec<_> =
        binders.iter().zip(&offsets).map(|(binder, offsets)| binder.ranges(offsets)).collect();
    let ports = binders.into_iter().flat_map(|binder| binder.ports).collect();
    Ok(Bound { actions, logits, ports, buffers })
}

/// A node waits for its own dense weights, and then asks for those of its GPU's next reader.
fn prefetches_before(node: NodeId, all: &[NodePrefetch]) -> Vec<Action> {
    let Some(index) = all.iter().position(|prefetch| prefetch.node == node) else { return Vec::new() };
    let is_beside = |other: &&NodePrefetch| other.device == all[index].device;
    let first = (!all[..index].iter().any(|other| is_beside(&other))).then_some(Action::Prefetch(all[index]));
    let next = all[index + 1..].iter().find(is_beside).copied().map(Action::Prefetch);
    first.into_iter().chain([Action::AwaitPrefetch(all[index])]).chain(next).collect()
}

/// Takes the `stream` and its wave from the schedule too. Since a wave runs again and again, all of its
/// buffers are live together, as those of one launch are.
fn bind_dispatch(
    graph: &Graph,
    node: NodeId,
    schedule: &mut impl Iterator<Item = NodeId>,
    binders: &mut [Binder],
) -> Result<Vec<Action>> {
    let Operation { ref inputs, result: host_table, .. } = graph.node(node).operations[0];
    let apart =
        || Error::Internal(format!("the wave of {} does not follow it", graph.value(host_table).name));
    let stream = schedule.next().filter(|&next| graph.node(next).is(&Op::Stream)).ok_or_else(apart)?;
    let (device, rows, wave) = (graph.node(stream).device, graph.rows(node), graph.wave(stream));
    if !wave.iter().all(|&each| schedule.next() == Some(each) && graph.node(each).device == device) {
        return Err(apart());
    }

    let (host, mut access) = (&mut binders[HOST as usize], Access::default());
    let routing = host.address(inputs[0], &mut access.reads)?.offset;
    let host_offset = host.address(host_table, &mut access.writes)?.offset;
    host.record(rows, access);
    let (gpu, mut access) = (&mut binders[device as usize], Access::default());
    let table = gpu.address(graph.node(stream).operations[0].result, &mut access.writes)?.offset;
    let launches = wave
        .iter()
        .map(|&each| gpu.launch(each, &mut access).map(Action::Launch))
        .collect::<Result<Vec<_>>>()?;
    access.reads.retain(|buffer| !access.writes.contains(buffer));
    gpu.record(rows, access);

    let Type::Routing { used, .. } = *graph.ty(inputs[0]) else {
        unreachable!("a verified dispatch reads a routing")
    };
    let command = Dispatch {
        device,
        group: gpu.borrowed.streams[&stream],
        routing,
        rows: row_count(rows),
        used,
        host_table: (graph.users(host_table).len() > 1).then_some(host_offset),
        table,
        wave: Vec::new(),
        host_sum: None,
        host_input: None,
    };
    let dispatch = Action::Dispatch(NodeDispatch { node, stream, command, wave_length: wave.len() });
    Ok([vec![dispatch], launches].concat())
}

/// The result of the host's next launches, if that is the sum of a dispatch's experts and all that leaves them.
fn host_sum(graph: &Graph, dispatch: &NodeDispatch, later: &[Action]) -> Option<HostSum> {
    let on_host = |action: &&Action| action.launch().is_some_and(|launch| launch.device == HOST);
    let run = later.iter().skip_while(|action| !on_host(action)).take_while(on_host);
    let launches: Vec<&NodeLaunch> = run.filter_map(Action::launch).collect();
    let nodes: Vec<NodeId> = launches.iter().map(|launch| launch.node).collect();
    let (last, table) = (launches.last()?, graph.node(dispatch.node).operations[0].result);
    let combine = graph
        .node(last.node)
        .operations
        .last()
        .filter(|last| last.op == Op::Combine && graph.table_of(last) == Some(table))?;
    let leaving = nodes
        .iter()
        .flat_map(|&node| graph.node(node).results())
        .filter(|&result| graph.escapes(result, &nodes));
    let position = last.values.iter().position(|&value| value == Some(combine.result))?;
    let sum = HostSum {
        offset: last.launch.arguments[position].offset,
        row_bytes: row_bytes(graph.ty(combine.result)),
    };
    (leaving.eq([combine.result]) && graph.rows(last.node) == graph.rows(dispatch.node)).then_some(sum)
}

fn row_count(rows: Rows) -> RowCount {
    if rows == Rows::Tokens { RowCount::Tokens } else { RowCount::Outputs }
}

/// A transfer reads on one device and writes on another.
fn bind_transfer(graph: &Graph, node: NodeId, binders: &mut [Binder]) -> Result<NodeTransfer> {
    let operation = &graph.node(node).operations[0];
    let source = graph.producer(operation.inputs[0]).expect("no weight is transferred");
    let (from, to, rows) = (graph.node(source).device, graph.node(node).device, graph.rows(node));
    let (mut read, mut write) = (Access::default(), Access::default());
    let from_offset = binders[from as usize].address(operation.inputs[0], &mut read.reads)?.offset;
    let to_offset = binders[to as usize].address(operation.result, &mut write.writes)?.offset;
    binders[from as usize].record(rows, read);
    binders[to as usize].record(rows, write);
    let row_bytes = row_bytes(graph.ty(operation.result));
    Ok(NodeTransfer { node, from, from_offset, to, to_offset, rows: row_count(rows), row_bytes })
}

/// Finds the kernels and arguments of one program's nodes on one device. Until the scratch is
/// planned, the offset of a scratch address is the number of its buffer.
struct Binder<'a> {
    graph: &'a Graph,
    role: &'a Role,
    borrowed: &'a Borrowed,
    contents: &'a mut DeviceContents,
    context: Context,
    trace: Trace,
    buffers: HashMap<ValueId, usize>,
    ports: Vec<(Port, Location)>,
}

impl<'a> Binder<'a> {
    fn new(
        graph: &'a Graph,
        role: &'a Role,
        borrowed: &'a Borrowed,
        contents: &'a mut DeviceContents,
        context: Context,
    ) -> Self {
        Self {
            graph,
            role,
            borrowed,
            contents,
            context,
            trace: Trace::default(),
            buffers: HashMap::new(),
            ports: Vec::new(),
        }
    }

    fn bind(&mut self, node: NodeId) -> Result<NodeLaunch> {
        let mut access = Access::default();
        let launch = self.launch(node, &mut access)?;
        self.record(self.graph.rows(node), access);
        Ok(launch)
    }

    fn launch(&mut self, node: NodeId, access: &mut Access) -> Result<NodeLaunch> {
        let graph = self.graph;
        let name = &graph.value(graph.node(node).operations[0].result).name;
        let (task, originals) = canonical_task(graph, &[node]);
        let call =
            self.contents.kernels.borrow_mut().call(task, &self.context).map_err(Error::unsupported(name))?;

        let mut addresses = HashMap::new();
        for input in graph.node(node).inputs() {
            let borrowed = self.borrowed.addresses.get(&(node, input)).copied();
            addresses.insert(input, borrowed.map_or_else(|| self.address(input, &mut access.reads), Ok)?);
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
                    self.cache(originals[of.0 as usize], bytes, Retention::Summary)
                }
                Argument::Port { of, columns } => self.port(node, originals[of.0 as usize], columns),
                Argument::ImageRows { bytes } => self.contents.buffer(IMAGE_ROWS, bytes),
                Argument::Counters { bytes } => {
                    let offset = counters_end;
                    counters_end += bytes.next_multiple_of(ALIGNMENT);
                    Address { region: Region::Counters, offset }
                }
            });
            values.push(value);
        }
        self.contents.counters_bytes = self.contents.counters_bytes.max(counters_end);
        let launch = Launch { kernel: call.kernel, grid: call.grid, arguments };
        Ok(NodeLaunch { node, device: graph.node(node).device, launch, values })
    }

    fn record(&mut self, rows: Rows, access: Access) {
        match rows {
            Rows::Tokens => self.trace.body.push(access),
            Rows::Outputs => self.trace.head.push(access),
        }
    }

    fn ranges(&self, offsets: &[u64]) -> HashMap<ValueId, Range<u64>> {
        let range = |buffer: usize| offsets[buffer]..offsets[buffer] + self.trace.sizes[buffer];
        self.buffers.iter().map(|(&value, &buffer)| (value, range(buffer))).collect()
    }

    /// Gives a value its memory, if it has none yet. A scratch buffer is added to `accessed`.
    fn address(&mut self, value: ValueId, accessed: &mut Vec<usize>) -> Result<Address> {
        let name = &self.graph.value(value).name;
        Ok(match self.graph.ty(value) {
            Type::Weight(weight) => {
                let extent = self.contents.weights.place(weight).map_err(Error::unsupported(name))?;
                Address { region: Region::Weights, offset: extent.offset }
            }
            Type::Cache(cache) if !cache.packed => {
                let retention = Retention::of_rows(cache.window, self.context.limits);
                self.cache(value, sinter_kernels::page_bytes(*cache), retention)
            }
            Type::Scores { .. } => {
                return Err(Error::Internal(format!("the scores {name} leave their node")));
            }
            ty if self.role.own_capacity.is_some() && self.graph.output == Some(value) => {
                self.contents.buffer(IMAGE_ROWS, sinter_kernels::value_bytes(ty, &self.context))
            }
            ty if self.is_sampled(value) => {
                self.contents.buffer(LOGITS, sinter_kernels::value_bytes(ty, &self.context))
            }
            ty => {
                let add = || self.trace.add_buffer(sinter_kernels::value_bytes(ty, &self.context));
                scratch(*self.buffers.entry(value).or_insert_with(add), accessed)
            }
        })
    }

    /// The buffer that the caller fills for the operation of `node` that yields `value`.
    fn port(&mut self, node: NodeId, value: ValueId, columns: u32) -> Address {
        let (name, row_bytes) = (&self.graph.value(value).name, 4 * u64::from(columns));
        let bytes = row_bytes * u64::from(self.context.limits.step_tokens);
        let address @ Address { region, offset } =
            self.contents.buffer(&format!("{}.{name}", self.role.entry_point), bytes);
        let node = self.graph.node(node);
        let is_index =
            node.operations.iter().any(|each| each.result == value && matches!(each.op, Op::Embed(_)));
        let port =
            Port::new(name, if is_index { Element::U32 } else { Element::F32 }, RowCount::Tokens, columns);
        self.ports.push((port, Location { device: node.device, region, offset, row_bytes }));
        address
    }

    /// Logits stay on a GPU for the `sample` entry point, so they must outlive the scratch.
    fn is_sampled(&self, value: ValueId) -> bool {
        self.role.is_sampled
            && self.graph.output == Some(value)
            && matches!(self.context.target, Target::Gpu(_))
    }

    fn cache(&mut self, value: ValueId, page_bytes: u64, retention: Retention) -> Address {
        let Role { family, prefix, aliases, drafts_from, .. } = self.role;
        let value =
            aliases.iter().find(|(alias, _)| *alias == value).map_or(value, |&(_, original)| original);
        let name = format!("{prefix}{}", self.graph.value(value).name);
        let only_drafts = drafts_from.is_some_and(|first| value >= first);
        self.contents
            .cache(CacheKey { family: *family, value }, Cache { name, page_bytes, retention, only_drafts })
    }

    /// The offset of each buffer.
    fn plan_scratch(&mut self) -> Result<Vec<u64>> {
        let arena = memory::plan(&self.trace);
        memory::check(&self.trace, &arena).map_err(|fault| {
            let (device, tokens) = (&self.contents.device.name, self.context.max_tokens);
            Error::Internal(format!("in the scratch of {device} for steps of {tokens}: {fault}"))
        })?;
        // Steps of text run between the stages of an image encoder, so its part lies after theirs.
        let is_apart = self.role.own_capacity.is_some();
        let start = if is_apart { self.contents.scratch_bytes.next_multiple_of(ALIGNMENT) } else { 0 };
        let live_before = if is_apart { self.contents.live_peak_bytes } else { 0 };
        self.contents.reserve_scratch(start + arena.bytes, live_before + arena.live_peak);
        Ok(arena.offsets.into_iter().map(|offset| start + offset).collect())
    }
}

fn scratch(buffer: usize, accessed: &mut Vec<usize>) -> Address {
    accessed.push(buffer);
    Address { region: Region::Scratch, offset: buffer as u64 }
}
