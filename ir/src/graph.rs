//! Nodes and the edges between them.

use std::collections::HashMap;

use petgraph::Direction;
use petgraph::stable_graph::StableDiGraph;
use serde::{Deserialize, Serialize};

use crate::{Op, Type, Value, ValueId};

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
    /// An index into the plan's devices.
    pub device: u32,
    /// The fusion rules that made it.
    pub rules: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: StableDiGraph<Node, ValueId>,
    values: Vec<Value>,
    producers: HashMap<ValueId, NodeId>,
    /// The logits.
    pub output: Option<ValueId>,
}

impl Graph {
    pub fn add_value(&mut self, name: impl Into<String>, ty: Type) -> ValueId {
        self.values.push(Value { name: name.into(), ty });
        ValueId(self.values.len() as u32 - 1)
    }

    /// Adds a node whose inputs are weights or results of earlier nodes.
    pub fn add_node(&mut self, node: Node) -> NodeId {
        let inputs: Vec<ValueId> =
            node.operations.iter().flat_map(|operation| operation.inputs.clone()).collect();
        let results: Vec<ValueId> = node.operations.iter().map(|operation| operation.result).collect();
        let id = self.nodes.add_node(node);
        for input in inputs {
            if let Some(&producer) = self.producers.get(&input) {
                self.nodes.add_edge(producer, id, input);
            }
        }
        self.producers.extend(results.into_iter().map(|result| (result, id)));
        id
    }

    pub fn value(&self, value: ValueId) -> &Value {
        &self.values[value.0 as usize]
    }

    pub fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node]
    }

    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        self.producers.get(&value).copied()
    }

    pub fn successors(&self, node: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        self.nodes.neighbors_directed(node, Direction::Outgoing)
    }
}
