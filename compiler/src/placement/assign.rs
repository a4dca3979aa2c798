//! Gives every node of an imported graph its device.

use std::collections::BTreeMap;

use sinter_ir::{Graph, Node, NodeId, Op, Type, ValueId, WeightShape};

use super::demand::unit_of;
use super::pins::keeps_state;
use crate::family::Family;

/// `homes` has the device of each of its units, and `fixed` that of any node which is not at home.
pub fn assign(family: &Family, homes: &[u32], fixed: impl Fn(NodeId) -> Option<u32>) -> Graph {
    let mut graph = family.graph.clone();
    let schedule = graph.schedule();
    for &node in &schedule {
        let device = device_of_cache(&graph, node)
            .or_else(|| fixed(node))
            .or_else(|| device_of_operands(&graph, node))
            .unwrap_or_else(|| homes[unit_of(&graph, node, homes.len() - 1)]);
        graph.set_device(node, device);
    }
    for node in schedule {
        if is_angles(&graph, node) {
            repeat_for_each_device(&mut graph, node);
        }
    }
    graph
}

/// The last graph is an image encoder. Its rows lie in one buffer, on the device where the first graph starts.
pub fn join_encoder(graphs: &mut [Graph], start: u32, is_on_host: bool) {
    let [text, .., encoder] = graphs else { return };
    for node in text.schedule() {
        if matches!(text.node(node).operations[0].op, Op::ImageRows(_)) {
            text.set_device(node, start);
        }
    }
    if is_on_host {
        encoder.schedule().into_iter().for_each(|node| encoder.set_device(node, 0));
    }
    let last = encoder.output.and_then(|output| encoder.producer(output));
    encoder.set_device(last.expect("a verified graph has an output"), start);
}

/// Attention runs where its KV cache lives, whatever else is asked.
fn device_of_cache(graph: &Graph, node: NodeId) -> Option<u32> {
    let stays = |&input: &ValueId| {
        matches!(graph.ty(input), Type::Cache(_) | Type::Scores { .. } | Type::Relevance { .. })
    };
    let source = graph.producer(graph.node(node).inputs().into_iter().find(stays)?)?;
    Some(graph.node(source).device)
}

/// Light work stays with its operands, if they come from one device and its own layer. So experts on
/// the host are also gated and summed there, and only one row returns.
fn device_of_operands(graph: &Graph, node: NodeId) -> Option<u32> {
    let operation = &graph.node(node).operations[0];
    let is_matrix = |&input: &ValueId| matches!(graph.ty(input), Type::Weight(weight) if matches!(weight.shape, WeightShape::Matrices { .. }));
    if keeps_state(&operation.op) || operation.inputs.iter().any(is_matrix) {
        return None;
    }
    let activations =
        operation.inputs.iter().filter(|&&input| matches!(graph.ty(input), Type::Activation(_)));
    let sources =
        activations.filter_map(|&input| graph.producer(input)).filter(|&source| !is_angles(graph, source));
    let mut places = sources.map(|source| (graph.node(source).layer, graph.node(source).device));
    let (layer, device) = places.next()?;
    (layer == graph.node(node).layer && places.all(|place| place == (layer, device))).then_some(device)
}

fn is_angles(graph: &Graph, node: NodeId) -> bool {
    matches!(graph.node(node).operations[0].op, Op::Angles(_))
}

/// A node without activations for inputs is cheaper to run again than its result is to copy.
fn repeat_for_each_device(graph: &mut Graph, node: NodeId) {
    let original = graph.node(node).operations[0].result;
    let mut readers: BTreeMap<u32, Vec<NodeId>> = BTreeMap::new();
    for reader in graph.users(original) {
        readers.entry(graph.node(reader).device).or_default().push(reader);
    }
    let Some((first_device, _)) = readers.pop_first() else { return };
    graph.set_device(node, first_device);
    for (device, readers) in readers {
        let result =
            graph.add_value(format!("{}.on{device}", graph.value(original).name), graph.ty(original).clone());
        let mut copy = Node { device, ..graph.node(node).clone() };
        copy.operations[0].result = result;
        graph.add_node(copy);
        readers.into_iter().for_each(|reader| graph.replace_input(reader, original, result));
    }
}
