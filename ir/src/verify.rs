//! The invariants that every pass keeps.

use std::collections::HashSet;

use crate::{Activation, Encoding, Graph, NodeId, Operation, Type, ValueId, infer};

/// A broken invariant, with the values that break it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct VerifyError(pub String);

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(VerifyError(format!($($message)*)));
        }
    };
}

/// Checks that every result has one producer, a unique name, the type that its operation gives and
/// a part in the output or in a cache; that a node works on one kind of rows; and that the edges are those that
/// the operations imply, and form no cycle.
pub fn verify(graph: &Graph) -> Result<(), VerifyError> {
    let mut names = HashSet::new();
    for value in graph.values() {
        require!(names.insert(&value.name), "two values are named {}", value.name);
    }
    let mut produced = HashSet::new();
    for node in graph.node_ids() {
        require!(!graph.node(node).operations.is_empty(), "a node has no operations");
        for operation in &graph.node(node).operations {
            verify_type(graph, operation)?;
            require!(
                produced.insert(operation.result),
                "{} is computed twice",
                name(graph, operation.result)
            );
        }
    }
    let output = graph.output.filter(|output| produced.contains(output));
    let output = output.ok_or_else(|| VerifyError("no operation yields the graph's output".into()))?;
    require!(
        matches!(graph.ty(output), Type::Activation(Activation { encoding: Encoding::F32, .. })),
        "the output {} is {}, not a float32 activation",
        name(graph, output),
        graph.ty(output)
    );
    verify_order(graph)?;
    verify_uses(graph, output)?;
    graph.node_ids().try_for_each(|node| verify_node(graph, node))
}

fn verify_type(graph: &Graph, operation: &Operation) -> Result<(), VerifyError> {
    for value in operation.inputs.iter().chain([&operation.result]) {
        require!((value.0 as usize) < graph.values().len(), "value {} does not exist", value.0);
    }
    let result = graph.value(operation.result);
    let inputs: Vec<&Type> = operation.inputs.iter().map(|&input| graph.ty(input)).collect();
    let ty =
        infer(&operation.op, &inputs).map_err(|error| VerifyError(format!("{}: {error}", result.name)))?;
    require!(ty == result.ty, "{} is {}, but its operation yields {ty}", result.name, result.ty);
    Ok(())
}

/// A schedule puts each value before its readers unless there is a cycle.
fn verify_order(graph: &Graph) -> Result<(), VerifyError> {
    let mut ready = HashSet::new();
    for operation in graph.schedule().into_iter().flat_map(|node| &graph.node(node).operations) {
        for &input in &operation.inputs {
            let (reader, operand) = (name(graph, operation.result), name(graph, input));
            if !matches!(graph.ty(input), Type::Weight(_)) && !graph.is_given(input) {
                require!(graph.producer(input).is_some(), "{reader} reads {operand}, which nothing computes");
                require!(
                    ready.contains(&input),
                    "{reader} reads {operand}, which cannot be computed before it"
                );
            }
        }
        ready.insert(operation.result);
    }
    Ok(())
}

fn verify_uses(graph: &Graph, output: ValueId) -> Result<(), VerifyError> {
    let read: HashSet<ValueId> = graph.operations().flat_map(|operation| operation.inputs.clone()).collect();
    for Operation { result, .. } in graph.operations() {
        let is_kept = *result == output || matches!(graph.ty(*result), Type::Cache(_));
        require!(is_kept || read.contains(result), "nothing reads {}", name(graph, *result));
    }
    require!(graph.schedule().len() == graph.node_count(), "some nodes form a cycle apart from the output");
    Ok(())
}

fn verify_node(graph: &Graph, id: NodeId) -> Result<(), VerifyError> {
    let node = graph.node(id);
    let first = name(graph, node.operations[0].result);
    for result in node.results() {
        require!(
            graph.ty(result).rows() == Some(graph.rows(id)),
            "{first} and {} share a node but not their rows",
            name(graph, result)
        );
    }
    let mut implied: Vec<NodeId> =
        node.inputs().into_iter().filter_map(|input| graph.producer(input)).collect();
    let mut present: Vec<NodeId> = graph.predecessors(id).collect();
    implied.sort();
    present.sort();
    require!(implied == present, "the edges into the node of {first} are not its inputs");
    Ok(())
}

fn name(graph: &Graph, value: ValueId) -> &str {
    &graph.value(value).name
}
