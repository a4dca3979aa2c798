//! Nodes and the edges between them.

use std::collections::HashMap;

use petgraph::Direction;
use petgraph::stable_graph::StableDiGraph;
use petgraph::visit::EdgeRef;
use serde::{Deserialize, Serialize};

use crate::{Op, Rows, Type, Value, ValueId};

pub type NodeId = petgraph::stable_graph::NodeIndex;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub result: ValueId,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// Each comes after those that produce its inputs.
    pub operations: Vec<Operation>,
    pub layer: Option<u32>,
    /// An index into the plan's devices, of which the first is the host.
    pub device: u32,
    /// The rewrite rules that made it.
    pub rules: Vec<String>,
}

/// An edge joins the producer of a value to each other node that reads it.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: StableDiGraph<Node, ValueId>,
    values: Vec<Value>,
    producers: HashMap<ValueId, NodeId>,
    /// The logits.
    pub output: Option<ValueId>,
}

impl Node {
    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.operations.iter().map(|operation| operation.result)
    }

    /// The weights and the results of other nodes that it reads, each once, in order of appearance.
    pub fn inputs(&self) -> Vec<ValueId> {
        let mut inputs = Vec::new();
        for &input in self.operations.iter().flat_map(|operation| &operation.inputs) {
            if !inputs.contains(&input) && self.results().all(|result| result != input) {
                inputs.push(input);
            }
        }
        inputs
    }

    pub fn is_transfer(&self) -> bool {
        self.operations.iter().any(|operation| operation.op == Op::Transfer)
    }

    /// Whether it is this one operation.
    pub fn is(&self, op: &Op) -> bool {
        matches!(&self.operations[..], [only] if only.op == *op)
    }

    pub fn is_rowwise(&self) -> bool {
        self.operations.iter().all(|operation| operation.op.is_rowwise())
    }
}

impl Graph {
    pub fn add_value(&mut self, name: impl Into<String>, ty: Type) -> ValueId {
        self.values.push(Value { name: name.into(), ty });
        ValueId(self.values.len() as u32 - 1)
    }

    /// Adds a node whose inputs are weights or results of earlier nodes.
    pub fn add_node(&mut self, node: Node) -> NodeId {
        let inputs = node.inputs();
        let id = self.nodes.add_node(node);
        for input in inputs {
            self.connect(input, id);
        }
        self.producers.extend(self.nodes[id].results().map(|result| (result, id)));
        id
    }

    /// Removes a node. Its results stay as values that nothing produces.
    pub fn remove_node(&mut self, node: NodeId) -> Node {
        let node = self.nodes.remove_node(node).expect("the node is in the graph");
        for result in node.results() {
            self.producers.remove(&result);
        }
        node
    }

    /// Replaces `parts` with a node that yields all of their results.
    pub fn merge_nodes(&mut self, parts: &[NodeId], merged: Node) -> NodeId {
        let readers: Vec<(NodeId, ValueId)> = parts
            .iter()
            .flat_map(|&part| self.nodes.edges_directed(part, Direction::Outgoing))
            .filter(|edge| !parts.contains(&edge.target()))
            .map(|edge| (edge.target(), *edge.weight()))
            .collect();
        for &part in parts {
            self.remove_node(part);
        }
        let id = self.add_node(merged);
        for (reader, value) in readers {
            self.nodes.add_edge(id, reader, value);
        }
        id
    }

    /// Makes a node read `new` wherever it read `old`.
    pub fn replace_input(&mut self, node: NodeId, old: ValueId, new: ValueId) {
        let edge = self.nodes.edges_directed(node, Direction::Incoming).find(|edge| *edge.weight() == old);
        if let Some(edge) = edge.map(|edge| edge.id()) {
            self.nodes.remove_edge(edge);
        }
        if !self.nodes[node].inputs().contains(&new) {
            self.connect(new, node);
        }
        for input in self.nodes[node].operations.iter_mut().flat_map(|operation| &mut operation.inputs) {
            if *input == old {
                *input = new;
            }
        }
    }

    /// Gives a node's last operation one more operand, which the node does not read yet.
    pub fn push_input(&mut self, node: NodeId, input: ValueId) {
        self.connect(input, node);
        self.nodes[node].operations.last_mut().expect("a node has an operation").inputs.push(input);
    }

    pub fn set_type(&mut self, value: ValueId, ty: Type) {
        self.values[value.0 as usize].ty = ty;
    }

    pub fn set_device(&mut self, node: NodeId, device: u32) {
        self.nodes[node].device = device;
    }

    /// Every value, at the index of its id.
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    pub fn value(&self, value: ValueId) -> &Value {
        &self.values[value.0 as usize]
    }

    pub fn ty(&self, value: ValueId) -> &Type {
        &self.value(value).ty
    }

    pub fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node]
    }

    pub fn node_count(&self) -> usize {
        self.nodes.node_count()
    }

    pub fn layer_count(&self) -> u32 {
        self.nodes.node_weights().filter_map(|node| node.layer).max().map_or(0, |last| last.saturating_add(1))
    }

    /// Every node, in no particular order.
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.node_indices()
    }

    /// Every operation, in no particular order.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.nodes.node_weights().flat_map(|node| &node.operations)
    }

    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        self.producers.get(&value).copied()
    }

    /// Whether it is a cache that another graph writes.
    pub fn is_given(&self, value: ValueId) -> bool {
        matches!(self.ty(value), Type::Cache(_)) && self.producer(value).is_none()
    }

    /// The expert table that an operation reads, if any.
    pub fn table_of(&self, operation: &Operation) -> Option<ValueId> {
        operation.inputs.last().copied().filter(|&last| matches!(self.ty(last), Type::ExpertTable { .. }))
    }

    /// The other nodes that read a node's result, in order of their own first results.
    pub fn users(&self, value: ValueId) -> Vec<NodeId> {
        let edges = self.producer(value).into_iter().flat_map(|producer| self.nodes.edges(producer));
        let mut users: Vec<NodeId> =
            edges.filter(|edge| *edge.weight() == value).map(|edge| edge.target()).collect();
        users.sort_by_key(|&user| self.nodes[user].results().next());
        users
    }

    /// The readers of a node's results, once for each value that they read.
    pub fn successors(&self, node: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.neighbors_directed(node, Direction::Outgoing)
    }

    /// The producers of a node's inputs, once for each value.
    pub fn predecessors(&self, node: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.neighbors_directed(node, Direction::Incoming)
    }

    /// Whether a result must reach memory if `nodes` run as one kernel.
    pub fn escapes(&self, value: ValueId, nodes: &[NodeId]) -> bool {
        self.output == Some(value)
            || matches!(self.ty(value), Type::Cache(_))
            || self.users(value).iter().any(|user| !nodes.contains(user))
    }

    /// The results of a node that must reach memory.
    pub fn outputs(&self, node: NodeId) -> Vec<ValueId> {
        self.nodes[node].results().filter(|&result| self.escapes(result, &[node])).collect()
    }

    /// What the rows of a node's results stand for.
    pub fn rows(&self, node: NodeId) -> Rows {
        self.ty(self.nodes[node].operations[0].result).rows().expect("no operation produces a weight")
    }

    fn connect(&mut self, value: ValueId, reader: NodeId) {
        if let Some(producer) = self.producer(value) {
            self.nodes.add_edge(producer, reader, value);
        }
    }
}
