//! The serialized form of a graph.

use serde::{Deserialize, Serialize};

use crate::{Graph, Node, Value, ValueId, VerifyError, verify};

/// The edges are left out, since they follow from the operations.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredGraph {
    values: Vec<Value>,
    /// In the order in which they run.
    nodes: Vec<Node>,
    output: Option<ValueId>,
}

impl From<Graph> for StoredGraph {
    fn from(graph: Graph) -> Self {
        let nodes = graph.schedule().into_iter().map(|node| graph.node(node).clone()).collect();
        Self { values: graph.values().to_vec(), nodes, output: graph.output }
    }
}

impl TryFrom<StoredGraph> for Graph {
    type Error = VerifyError;

    fn try_from(stored: StoredGraph) -> Result<Self, VerifyError> {
        let mut graph = Self::default();
        for value in stored.values {
            graph.add_value(value.name, value.ty);
        }
        for node in stored.nodes {
            graph.add_node(node);
        }
        graph.output = stored.output;
        verify(&graph)?;
        Ok(graph)
    }
}
