//! Makes the copies between devices explicit.

use std::collections::HashMap;

use sinter_ir::{Graph, Node, Op, Operation, verify};

use crate::{Error, Result};

/// Gives each device one copy of each value that it reads from another. It runs after fusion, which
/// keeps quantized activations and expert tiles, whose form depends on the target, on their readers' device.
pub fn add_transfers(graph: &mut Graph) -> Result<()> {
    let mut copies = HashMap::new();
    for reader in graph.schedule() {
        let Node { layer, device, .. } = *graph.node(reader);
        for input in graph.node(reader).inputs() {
            if graph.node(reader).is(&Op::Stream)
                || graph.producer(input).is_none_or(|source| graph.node(source).device == device)
            {
                continue;
            }
            let copy = *copies.entry((input, device)).or_insert_with(|| {
                let result = graph
                    .add_value(format!("{}.to{device}", graph.value(input).name), graph.ty(input).clone());
                let operations = vec![Operation { op: Op::Transfer, inputs: vec![input], result }];
                graph.add_node(Node { operations, layer, device, rules: Vec::new() });
                result
            });
            graph.replace_input(reader, input, copy);
        }
    }
    verify(graph).map_err(|error| Error::Internal(format!("after adding transfers: {error}")))
}
