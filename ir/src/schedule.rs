//! The order in which nodes run.

use std::collections::HashSet;

use crate::{Graph, Node, NodeId, Op, Operation, Rows, ValueId};

const HOST: u32 = 0;

impl Graph {
    /// The nodes that the output depends on, and then those that only later steps do. Each is as late
    /// as its readers allow, with all work on tokens before any on outputs. The order follows from the
    /// operations alone, not from ids.
    ///
    /// Around transfers the order changes so that devices work at the same time. A value leaves a
    /// GPU as soon as it exists, and what GPUs can do of a layer without the host's result is
    /// started before the host begins. A `dispatch` is followed at once by its `stream`, that one's wave,
    /// and any copy for the host's experts.
    pub fn schedule(&self) -> Vec<NodeId> {
        let mut unread: Vec<NodeId> =
            self.node_ids().filter(|&node| self.successors(node).next().is_none()).collect();
        unread.sort_by_key(|&node| self.node(node).results().map(|result| &self.value(result).name).min());
        let last = self.output.and_then(|output| self.producer(output));
        let mut order = self.depth_first(last.into_iter().chain(unread), &[]);
        order.sort_by_key(|&node| self.rows(node) == Rows::Outputs);
        if order.iter().any(|&node| self.node(node).is_transfer()) { self.overlapped(&order) } else { order }
    }

    /// The part that yields `output` and writes the caches `kept`. It finds the caches `given` as another
    /// graph has left them. Every value and node keeps its id.
    pub fn pruned(&self, output: ValueId, kept: &[ValueId], given: &[ValueId]) -> Self {
        let roots = kept.iter().chain([&output]).filter_map(|&value| self.producer(value));
        let needed: HashSet<NodeId> = self.depth_first(roots, given).into_iter().collect();
        let mut pruned = self.clone();
        pruned.output = Some(output);
        for node in self.node_ids().filter(|node| !needed.contains(node)) {
            pruned.remove_node(node);
        }
        pruned
    }

    /// The nodes that run for each wave of a `stream`, in order: its matmuls, and what lies between them.
    pub fn wave(&self, stream: NodeId) -> Vec<NodeId> {
        let table = self.node(stream).operations[0].result;
        let multiplies = |&node: &NodeId| {
            let is_its = |each: &Operation| each.op == Op::Matmul && self.table_of(each) == Some(table);
            self.node(node).operations.iter().any(is_its)
        };
        let (mut after, mut stack) = (HashSet::new(), vec![stream]);
        while let Some(node) = stack.pop() {
            let is_beside = |&next: &NodeId| self.node(next).layer == self.node(stream).layer;
            stack.extend(self.successors(node).filter(|next| is_beside(next) && after.insert(*next)));
        }
        let inputs = after.iter().flat_map(|&node| self.node(node).inputs());
        let from_before: Vec<ValueId> = inputs
            .filter(|&input| self.producer(input).is_none_or(|source| !after.contains(&source)))
            .collect();
        self.depth_first(self.users(table).into_iter().filter(multiplies), &from_before)
    }

    /// The number of layers that lead to the output, which leaves out those of a drafter.
    pub fn layers_before_output(&self) -> u32 {
        let nodes = self.depth_first(self.output.and_then(|output| self.producer(output)).into_iter(), &[]);
        nodes
            .into_iter()
            .filter_map(|node| self.node(node).layer)
            .max()
            .map_or(0, |last| last.saturating_add(1))
    }

    /// Inputs that come from another device are visited first, so that it starts early.
    fn depth_first(&self, roots: impl DoubleEndedIterator<Item = NodeId>, given: &[ValueId]) -> Vec<NodeId> {
        let mut order = Vec::with_capacity(self.node_count());
        let mut entered = HashSet::new();
        let mut stack: Vec<(NodeId, bool)> = roots.rev().map(|node| (node, false)).collect();
        while let Some((node, inputs_are_ready)) = stack.pop() {
            if inputs_are_ready {
                order.push(node);
            } else if entered.insert(node) {
                stack.push((node, true));
                let first = stack.len();
                let inputs =
                    self.node(node).inputs().into_iter().rev().filter(|input| !given.contains(input));
                stack.extend(inputs.filter_map(|input| Some((self.producer(input)?, false))));
                stack[first..].sort_by_key(|&(source, _)| self.node(source).is_transfer());
            }
        }
        order
    }

    fn overlapped(&self, order: &[NodeId]) -> Vec<NodeId> {
        let mut overlapped = Overlapped { graph: self, order: Vec::new(), started: HashSet::new() };
        for (index, &node) in order.iter().enumerate() {
            if self.node(node).device == HOST && !self.node(node).is_transfer() {
                let is_beside = |&&next: &&NodeId| {
                    self.node(next).layer == self.node(node).layer && self.rows(next) == self.rows(node)
                };
                let beside = order[index..].iter().take_while(is_beside);
                for &next in beside.clone() {
                    if overlapped.is_ready(next)
                        && self.node(next).device != HOST
                        && !self.node(next).is_transfer()
                    {
                        overlapped.start(next);
                    }
                }
                for &next in beside.filter(|&&next| self.node(next).is(&Op::Dispatch)) {
                    if overlapped.is_ready(next) {
                        overlapped.dispatch(next);
                    }
                }
            }
            overlapped.start(node);
        }
        overlapped.order
    }
}

/// A schedule in the making.
struct Overlapped<'a> {
    graph: &'a Graph,
    order: Vec<NodeId>,
    started: HashSet<NodeId>,
}

impl Overlapped<'_> {
    fn is_ready(&self, node: NodeId) -> bool {
        self.graph.predecessors(node).all(|source| self.started.contains(&source))
    }

    /// Adds a node after all that it needs, and then the copies that take its results off a GPU.
    fn start(&mut self, node: NodeId) {
        let graph = self.graph;
        if self.started.contains(&node) {
            return;
        }
        self.sources(node).into_iter().for_each(|source| self.start(source));
        let readers = graph.node(node).results().flat_map(|result| graph.users(result));
        let is_plain_copy = |reader: &Node| reader.is_transfer() && reader.operations[0].inputs.len() == 1;
        let leaves_gpu =
            |&reader: &NodeId| graph.node(node).device != HOST && is_plain_copy(graph.node(reader));
        let nodes = [node].into_iter().chain(readers.filter(leaves_gpu));
        self.order.extend(nodes.filter(|&node| self.started.insert(node)));
    }

    fn dispatch(&mut self, node: NodeId) {
        let graph = self.graph;
        let stream = graph.successors(node).find(|&next| graph.node(next).is(&Op::Stream));
        let Some(stream) = stream.filter(|stream| !self.started.contains(stream)) else { return };
        let copies = graph.successors(node).filter(|&next| graph.node(next).is_transfer()).collect();
        let together = [vec![node, stream], graph.wave(stream), copies].concat();
        let sources: Vec<NodeId> = together.iter().flat_map(|&each| self.sources(each)).collect();
        sources.into_iter().filter(|source| !together.contains(source)).for_each(|source| self.start(source));
        self.order.extend(together.into_iter().filter(|&each| self.started.insert(each)));
    }

    fn sources(&self, node: NodeId) -> Vec<NodeId> {
        self.graph.node(node).inputs().into_iter().filter_map(|input| self.graph.producer(input)).collect()
    }
}
