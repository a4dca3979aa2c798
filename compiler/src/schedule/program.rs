//! A scheduled graph: launches and copies, with an address for each argument.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use sinter_ir::{Graph, NodeId, Op, Type, ValueId};
use sinter_plan::{Dispatch, Launch, Location, Port, RowCount};

use super::DeviceContents;
use crate::passes::NearMiss;
use crate::placement::HOST;

/// The work of a step of up to `max_tokens` tokens.
pub struct Program {
    pub max_tokens: u32,
    pub graph: Graph,
    pub near_misses: Vec<NearMiss>,
    /// With `head`, they follow the graph's schedule.
    pub body: Vec<Action>,
    pub head: Vec<Action>,
    /// Or whatever else the graph yields.
    pub logits: Location,
    /// The inputs that the caller writes.
    pub ports: Vec<(Port, Location)>,
    /// For each device, the part of its scratch that each value was given.
    pub buffers: Vec<HashMap<ValueId, Range<u64>>>,
}

/// The one program of the `sample` entry point, for batches of every size.
pub struct SampleProgram {
    pub device: u32,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Where each of those lies.
    pub ports: BTreeMap<String, Location>,
    pub launches: Vec<Launch>,
    /// What the launches share of the scratch, from its start.
    pub temporary_bytes: u64,
}

#[derive(Clone)]
pub enum Action {
    Launch(NodeLaunch),
    Transfer(NodeTransfer),
    Dispatch(NodeDispatch),
    Prefetch(NodePrefetch),
    /// It comes just before the reader of that prefetch.
    AwaitPrefetch(NodePrefetch),
}

/// A `dispatch` and its `stream`.
#[derive(Clone)]
pub struct NodeDispatch {
    pub node: NodeId,
    pub stream: NodeId,
    /// It lacks its wave, which is the next `wave_length` actions. The action after those is its `host_input`, if it has one.
    pub command: Dispatch,
    pub wave_length: usize,
}

/// The dense weights that a node reads, on their way from the host to a buffer.
#[derive(Clone, Copy)]
pub struct NodePrefetch {
    pub node: NodeId,
    pub device: u32,
    pub group: u32,
    pub buffer: u32,
}

/// A copy between the scratch regions of two devices.
#[derive(Clone, Copy)]
pub struct NodeTransfer {
    pub node: NodeId,
    pub from: u32,
    pub from_offset: u64,
    pub to: u32,
    pub to_offset: u64,
    pub rows: RowCount,
    pub row_bytes: u64,
}

#[derive(Clone)]
pub struct NodeLaunch {
    pub node: NodeId,
    pub device: u32,
    pub launch: Launch,
    /// The value that each argument points at, where it points at one.
    pub values: Vec<Option<ValueId>>,
}

impl Action {
    pub fn launch(&self) -> Option<&NodeLaunch> {
        if let Self::Launch(launch) = self { Some(launch) } else { None }
    }

    pub fn node(&self) -> NodeId {
        match self {
            Self::Launch(launch) => launch.node,
            Self::Transfer(transfer) => transfer.node,
            Self::Dispatch(dispatch) => dispatch.node,
            Self::Prefetch(prefetch) | Self::AwaitPrefetch(prefetch) => prefetch.node,
        }
    }
}

impl Program {
    pub fn bytes_read_per_token(&self, devices: &[DeviceContents]) -> u64 {
        // Experts that a GPU shares with the host count there.
        let is_twin = |each: &&NodeLaunch| each.device != HOST && reads_table(&self.graph, each.node);
        let own = self.launches().filter(|each| !is_twin(each));
        own.map(|each| devices[each.device as usize].bytes_read(&self.graph, each.node)).sum()
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> u32 {
        match self.graph.output.map(|output| self.graph.ty(output)) {
            Some(Type::Activation(logits)) => logits.width,
            _ => unreachable!("a verified graph yields an activation"),
        }
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.body.iter().chain(&self.head)
    }

    pub fn launches(&self) -> impl Iterator<Item = &NodeLaunch> {
        self.actions().filter_map(Action::launch)
    }
}

/// Whether a node has a matmul that takes only the experts of a table.
pub fn reads_table(graph: &Graph, node: NodeId) -> bool {
    graph.node(node).operations.iter().any(|each| each.op == Op::Matmul && graph.table_of(each).is_some())
}

/// From one row of an activation, a routing or chosen positions to the next, which no target changes.
pub fn row_bytes(ty: &Type) -> u64 {
    match *ty {
        Type::Activation(activation) => sinter_kernels::row_bytes(activation).into(),
        Type::Routing { used, .. } => sinter_kernels::routing_row_bytes(used).into(),
        Type::Positions(selection) => sinter_kernels::positions_row_bytes(selection).into(),
        _ => unreachable!("{ty} has no rows in the scratch"),
    }
}
