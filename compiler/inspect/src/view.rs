//! A graph as names and text, with its decisions. Nodes and values also serve as their own JSON form.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use sinter_ir::{Graph, Type, ValueId};

use crate::{Decisions, Inspection, Launch, NearMiss, Program, Result, Selection};

pub struct View<'a> {
    pub graph: &'a Graph,
    /// In the order in which they run.
    pub nodes: Vec<Node<'a>>,
    /// The index of the node that yields each value.
    pub producers: HashMap<&'a str, usize>,
    pub values: HashMap<&'a str, Value<'a>>,
}

#[derive(Serialize)]
pub struct Node<'a> {
    /// The result of its main operation.
    pub name: &'a str,
    pub layer: Option<u32>,
    /// Absent if only the import ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<u32>,
    pub rules: &'a [String],
    pub operations: Vec<Operation<'a>>,
    pub inputs: Vec<&'a str>,
    /// The results that reach memory.
    pub outputs: Vec<&'a str>,
    pub near_misses: &'a [NearMiss],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<&'a Launch>,
}

#[derive(Serialize)]
pub struct Operation<'a> {
    pub result: &'a str,
    pub op: &'static str,
    pub inputs: Vec<&'a str>,
    pub attributes: String,
}

#[derive(Serialize)]
pub struct Value<'a> {
    #[serde(rename = "type")]
    pub ty: String,
    pub details: &'a Type,
}

impl Inspection {
    /// The one graph that a picture shows.
    pub(crate) fn pictured(&self, selection: Selection) -> Result<(View<'_>, String)> {
        Ok(match self.selected_programs(selection)?.first() {
            Some(program) => (View::of(program), format!("the program for {}", program.batch_size())),
            None => (View::new(&self.imported, &[]), "as imported".into()),
        })
    }
}

impl<'a> View<'a> {
    pub fn of(program: &'a Program) -> Self {
        Self::new(&program.graph, &program.decisions)
    }

    pub fn new(graph: &'a Graph, decisions: &'a [Decisions]) -> Self {
        let name = |value: ValueId| graph.value(value).name.as_str();
        let names = |values: &[ValueId]| values.iter().copied().map(name).collect::<Vec<_>>();
        let mut producers = HashMap::new();
        let mut nodes = Vec::new();
        for (index, id) in graph.schedule().into_iter().enumerate() {
            let (node, decisions) = (graph.node(id), decisions.get(index));
            producers.extend(node.results().map(|result| (name(result), index)));
            let outputs = graph.outputs(id);
            // The first of several matmuls, but the last step of attention.
            let kind = node
                .operations
                .iter()
                .rfind(|operation| !operation.op.is_rowwise())
                .map(|last| last.op.name());
            let main = node.operations.iter().find(|operation| Some(operation.op.name()) == kind);
            let operations = node.operations.iter().map(|operation| Operation {
                result: name(operation.result),
                op: operation.op.name(),
                inputs: names(&operation.inputs),
                attributes: operation.op.attributes_text(),
            });
            nodes.push(Node {
                name: name(main.map_or(outputs[0], |operation| operation.result)),
                layer: node.layer,
                device: decisions.map(|_| node.device),
                rules: &node.rules,
                operations: operations.collect(),
                inputs: names(&node.inputs()),
                outputs: names(&outputs),
                near_misses: decisions.map_or(&[], |decisions| &decisions.near_misses),
                launch: decisions.map(|decisions| &decisions.launch),
            });
        }
        let values = graph.values().iter();
        let values =
            values.map(|value| (&*value.name, Value { ty: value.ty.to_string(), details: &value.ty }));
        Self { graph, nodes, producers, values: values.collect() }
    }

    /// Every value that these nodes read or yield.
    pub fn values_of(&self, nodes: &[usize]) -> BTreeMap<&'a str, &Value<'a>> {
        let nodes = nodes.iter().map(|&index| &self.nodes[index]);
        let names = nodes.flat_map(|node| node.inputs.iter().copied().chain(node.results()));
        names.map(|name| (name, &self.values[name])).collect()
    }

    pub fn is_weight(&self, name: &str) -> bool {
        matches!(self.values[name].details, Type::Weight(_))
    }
}

impl<'a> Node<'a> {
    pub fn results(&self) -> impl Iterator<Item = &'a str> + '_ {
        self.operations.iter().map(|operation| operation.result)
    }

    pub fn kernel(&self) -> Option<&'a str> {
        self.launch?.kernel.as_deref()
    }

    /// Whether it is one of the two nodes that divide a layer's experts between the host and a GPU.
    pub fn is_dispatch(&self) -> bool {
        matches!(self.operations[..], [Operation { op: "dispatch" | "stream", .. }])
    }

    /// A name without the prefix that it shares with the rest of this node's layer, such as `blk.7.`.
    pub fn short<'n>(&self, name: &'n str) -> &'n str {
        short_name(name, self.layer)
    }

    /// The names of its operations, with a count for repeats: `norm`, `matmul×3`.
    pub fn op_names(&self) -> Vec<String> {
        let runs = self.operations.chunk_by(|before, after| before.op == after.op);
        runs.map(|run| if run.len() == 1 { run[0].op.into() } else { format!("{}×{}", run[0].op, run.len()) })
            .collect()
    }
}

/// `blk.7.attn_q` is `attn_q` within layer 7.
pub fn short_name(name: &str, within: Option<u32>) -> &str {
    let mut parts = name.splitn(3, '.').skip(1);
    match (parts.next().and_then(|number| number.parse().ok()), parts.next()) {
        (Some(layer), Some(rest)) if within == Some(layer) => rest,
        _ => name,
    }
}
