//! Rules that decide where a step narrows from all of its tokens to those whose logits are wanted.
//! They run before fusion, when each node has one operation.

use std::collections::BTreeMap;

use sinter_ir::{Graph, NodeId, Op, Rows, Type, ValueId};

use super::Generators;
use super::driver::{Edit, Patch};
use crate::Result;

/// A step of one token has nothing to select from.
pub fn drop_selection(graph: &Graph, node: NodeId, generators: &dyn Generators) -> Result<Vec<Patch>> {
    if !is_selection(graph, node) || generators.max_tokens() > 1 {
        return Ok(Vec::new());
    }
    let narrowed = graph.node_ids().filter(|&other| graph.rows(other) == Rows::Outputs);
    let edits = narrowed.map(|other| Edit::SetRows(other, Rows::Tokens));
    Ok(vec![Patch::Edit(edits.chain([Edit::Bypass(node)]).collect())])
}

/// Work that only feeds a selection runs on the selected rows: everything after the last attention
/// that has a KV cache of its own, or after the last recurrence.
pub fn hoist_selection(graph: &Graph, selection: NodeId, _: &dyn Generators) -> Result<Vec<Patch>> {
    if !is_selection(graph, selection) {
        return Ok(Vec::new());
    }
    let mut passed: Vec<NodeId> = Vec::new();
    for node in graph.schedule().into_iter().rev() {
        if graph.rows(node) == Rows::Tokens
            && (keeps_rows_apart(&graph.node(node).operations[0].op) || reads_earlier_cache(graph, node))
            && graph.successors(node).all(|user| user == selection || passed.contains(&user))
        {
            passed.push(node);
        }
    }

    let mut frontier: BTreeMap<ValueId, Vec<NodeId>> = BTreeMap::new();
    for &node in passed.iter().rev() {
        for input in graph.node(node).inputs() {
            let is_cache = matches!(graph.ty(input), Type::Cache(_));
            if !is_cache && graph.producer(input).is_some_and(|producer| !passed.contains(&producer)) {
                frontier.entry(input).or_default().push(node);
            }
        }
    }
    if passed.is_empty() || frontier.keys().any(|&value| !matches!(graph.ty(value), Type::Activation(_))) {
        return Ok(Vec::new());
    }

    let select =
        |(input, readers)| Edit::Interpose { op: Op::SelectOutputs, input, readers, name_suffix: "out" };
    let mut edits: Vec<Edit> = frontier.into_iter().map(select).collect();
    edits.extend(passed.into_iter().map(|node| Edit::SetRows(node, Rows::Outputs)));
    edits.push(Edit::Bypass(selection));
    Ok(vec![Patch::Edit(edits)])
}

fn is_selection(graph: &Graph, node: NodeId) -> bool {
    graph.node(node).operations[0].op == Op::SelectOutputs
}

/// Whether a node is part of an attention over the KV cache of an earlier layer. Such layers leave
/// nothing behind for later tokens, so only the outputs need to pass through them.
fn reads_earlier_cache(graph: &Graph, node: NodeId) -> bool {
    let operation = &graph.node(node).operations[0];
    let source = |index: usize| graph.producer(operation.inputs[index]);
    match operation.op {
        Op::Softmax | Op::Mix => source(0).is_some_and(|scores| reads_earlier_cache(graph, scores)),
        Op::Scores { .. } => source(1).is_some_and(|keys| graph.node(keys).layer != graph.node(node).layer),
        _ => false,
    }
}

/// Whether a row of the result depends on that row of the operands and on nothing else of the step.
fn keeps_rows_apart(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_)
            | Op::Binary(_)
            | Op::Columns { .. }
            | Op::Norm { .. }
            | Op::Blend(_)
            | Op::StreamFactors(_)
            | Op::Rope { .. }
            | Op::Hadamard { .. }
            | Op::Matmul
            | Op::Route(_)
            | Op::Combine
    )
}
