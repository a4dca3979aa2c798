//! Moves the host's matmuls of one program to GPUs, or shares them. It runs before fusion, when each node
//! has one operation.

use std::collections::{HashMap, HashSet};

use sinter_ir::{Binary, Graph, Node, NodeId, Op, Operation, Rows, Type, ValueId, infer, verify};
use sinter_kernels::Context;

use super::Offloading;
use crate::placement::{HOST, is_routed};
use crate::{Error, Result};

/// The GPU that works for the host's own layers.
const FIRST_GPU: u32 = 1;

/// So few rows reach the host sooner with the routing than after it.
const EAGER_ROWS: u32 = 16;

/// Returns the dense weights that GPUs now read, but do not hold.
pub fn rewrite(graph: &mut Graph, offloading: &Offloading, context: &Context) -> Result<HashSet<ValueId>> {
    let mut rewriter = Rewriter { graph, moved: HashSet::new(), streamed: HashSet::new() };
    let exceeds = |threshold: Option<u32>, rows| threshold.is_some_and(|most| context.max_rows(rows) > most);
    for node in rewriter.graph.schedule() {
        let graph = &*rewriter.graph;
        let (Node { operations, device, .. }, rows) = (graph.node(node), graph.rows(node));
        match operations[0].op {
            Op::Combine => {
                let routing = operations[0].inputs[1];
                let streams = exceeds(offloading.experts_above, rows);
                if streams || offloading.caches(rewriter.device_of(routing), context.max_rows(rows)) {
                    rewriter.dispatch(node, routing, streams)?;
                }
            }
            _ if *device != HOST || is_routed(&operations[0]) => {}
            Op::Matmul if rows == Rows::Tokens && exceeds(offloading.dense_above, rows) => {
                rewriter.stream(node)
            }
            _ => rewriter.follow_operands(node),
        }
    }
    verify(rewriter.graph).map_err(|error| Error::Internal(format!("after offloading: {error}")))?;
    Ok(rewriter.streamed)
}

/// Once transfers are in the graph, lets the rows of a large step follow the `dispatch`. Uploads then start
/// sooner, and a host without experts gets no rows.
pub fn defer_inputs(graph: &mut Graph, context: &Context) {
    let dispatches: Vec<NodeId> =
        graph.node_ids().filter(|&node| graph.node(node).is(&Op::Dispatch)).collect();
    for dispatch in dispatches {
        let table = graph.node(dispatch).operations[0].result;
        let Some(gpu) =
            graph.users(table).into_iter().map(|user| graph.node(user)).find(|user| user.is(&Op::Stream))
        else {
            continue;
        };
        // The host's sum returns to the routing's device.
        let routers: Vec<NodeId> = graph
            .predecessors(dispatch)
            .filter(|&copy| graph.node(copy).is_transfer())
            .flat_map(|copy| graph.predecessors(copy))
            .collect();
        if !routers.iter().any(|&router| graph.node(router).device == gpu.device) {
            continue;
        }
        let reads_table = |node: NodeId| graph.node(node).inputs().contains(&table);
        let is_only_for_experts = |node: NodeId| reads_table(node) || graph.successors(node).all(reads_table);
        let is_input = |&node: &NodeId| {
            let is_rows = |operation: &Operation| matches!(graph.ty(operation.result), Type::Activation(_));
            graph.node(node).is_transfer()
                && is_rows(&graph.node(node).operations[0])
                && graph.predecessors(node).all(|source| graph.node(source).device == gpu.device)
                && graph.successors(node).all(is_only_for_experts)
        };
        let readers = graph.users(table).into_iter().filter(|&user| graph.node(user).device == HOST);
        let sources = readers.flat_map(|reader| graph.predecessors(reader));
        let input = sources.flat_map(|source| graph.predecessors(source).chain([source])).find(is_input);
        if let Some(input) = input.filter(|_| context.max_rows(graph.rows(dispatch)) > EAGER_ROWS) {
            graph.push_input(input, table);
        }
    }
}

struct Rewriter<'a> {
    graph: &'a mut Graph,
    /// Results that placement had left on the host.
    moved: HashSet<ValueId>,
    streamed: HashSet<ValueId>,
}

impl Rewriter<'_> {
    fn stream(&mut self, matmul: NodeId) {
        let Operation { ref inputs, result, .. } = self.graph.node(matmul).operations[0];
        if self.graph.output != Some(result) {
            self.streamed.insert(inputs[0]);
            self.relocate(matmul, self.device_of(inputs[1]).max(FIRST_GPU));
        }
    }

    /// Light work follows an operand that has moved, so that rows cross the link only around attention.
    fn follow_operands(&mut self, node: NodeId) {
        let Operation { op, inputs, result } = &self.graph.node(node).operations[0];
        let is_light = op.is_rowwise() || matches!(op, Op::Route(_));
        let stays =
            inputs.iter().chain([result]).any(|&value| matches!(self.graph.ty(value), Type::Cache(_)))
                || self.graph.output == Some(*result);
        let leads = |input: &&ValueId| {
            self.moved.contains(input) && matches!(self.graph.ty(**input), Type::Activation(_))
        };
        if let Some(&leader) = inputs.iter().find(leads).filter(|_| is_light && !stays) {
            self.relocate(node, self.device_of(leader));
        }
    }

    /// Gives the experts behind a `Combine` a table for the GPU, and one for the host if that has them all.
    fn dispatch(&mut self, combine: NodeId, routing: ValueId, streams: bool) -> Result<()> {
        let graph = &*self.graph;
        let block = self.expert_block(combine, routing);
        let matmuls = block.iter().filter(|&&node| is_routed(&graph.node(node).operations[0]));
        let (on_host, elsewhere): (Vec<NodeId>, Vec<_>) =
            matmuls.partition(|&&node| graph.node(node).device == HOST);
        let home = self.device_of(routing);
        let gpu = elsewhere.first().map_or(home.max(FIRST_GPU), |&node| graph.node(node).device);
        let is_shared = elsewhere.is_empty();
        if on_host.is_empty()
            || !(is_shared || streams)
            || elsewhere.iter().any(|&node| graph.node(node).device != gpu)
        {
            return Ok(());
        }

        let (layer, name) = (graph.node(combine).layer, graph.value(routing).name.clone());
        let host_table = self.add(format!("{name}.on_host"), Op::Dispatch, vec![routing], layer, HOST)?;
        let gpu_table = self.add(format!("{name}.on_gpu"), Op::Stream, vec![host_table], layer, gpu)?;
        if !is_shared {
            on_host.iter().for_each(|&matmul| self.graph.push_input(matmul, gpu_table));
            block.into_iter().for_each(|node| self.relocate(node, gpu));
            return Ok(());
        }

        let host_sum = self.graph.node(combine).operations[0].result;
        let (readers, mut twins) = (self.graph.users(host_sum), HashMap::new());
        for node in block {
            let Operation { op, inputs, result } = self.graph.node(node).operations[0].clone();
            let mut own: Vec<ValueId> =
                inputs.iter().map(|input| *twins.get(input).unwrap_or(input)).collect();
            self.graph.set_device(node, HOST);
            if node == combine || on_host.contains(&node) {
                own.push(gpu_table);
                self.graph.push_input(node, host_table);
            }
            twins.insert(
                result,
                self.add(format!("{}.gpu", self.graph.value(result).name), op, own, layer, gpu)?,
            );
        }
        let name = format!("{}.both", self.graph.value(host_sum).name);
        let sum = self.add(name, Op::Binary(Binary::Add), vec![twins[&host_sum], host_sum], layer, home)?;
        readers.into_iter().for_each(|reader| self.graph.replace_input(reader, host_sum, sum));
        self.moved.extend((home != HOST).then_some(sum));
        Ok(())
    }

    /// The routed matmuls that lead to a `Combine`, with the work between them and itself, each after its sources.
    fn expert_block(&self, combine: NodeId, routing: ValueId) -> Vec<NodeId> {
        fn visit(
            graph: &Graph,
            node: NodeId,
            routing: ValueId,
            block: &mut Vec<NodeId>,
            seen: &mut HashSet<NodeId>,
        ) -> bool {
            let operation = &graph.node(node).operations[0];
            if seen.insert(node) {
                let is_beside = |&source: &NodeId| graph.node(source).layer == graph.node(node).layer;
                let inputs = operation.inputs.iter().filter(|&&input| input != routing);
                let sources = inputs.filter_map(|&input| graph.producer(input)).filter(is_beside);
                let inside = sources.filter(|&source| visit(graph, source, routing, block, seen)).count();
                if inside > 0 || (is_routed(operation) && operation.inputs[2] == routing) {
                    block.push(node);
                }
            }
            block.contains(&node)
        }
        let mut block = Vec::new();
        visit(self.graph, combine, routing, &mut block, &mut HashSet::new());
        block
    }

    fn add(
        &mut self,
        name: String,
        op: Op,
        inputs: Vec<ValueId>,
        layer: Option<u32>,
        device: u32,
    ) -> Result<ValueId> {
        let types: Vec<&Type> = inputs.iter().map(|&input| self.graph.ty(input)).collect();
        let ty = infer(&op, &types).map_err(|error| Error::Internal(format!("while offloading: {error}")))?;
        let result = self.graph.add_value(name, ty);
        let operations = vec![Operation { op, inputs, result }];
        self.graph.add_node(Node { operations, layer, device, rules: vec!["offload".into()] });
        Ok(result)
    }

    fn relocate(&mut self, node: NodeId, device: u32) {
        self.moved.insert(self.graph.node(node).operations[0].result);
        self.graph.set_device(node, device);
    }

    fn device_of(&self, value: ValueId) -> u32 {
        self.graph.producer(value).map_or(HOST, |node| self.graph.node(node).device)
    }
}
