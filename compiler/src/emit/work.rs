//! The least that each kernel must move and compute, for a profile to compare its time with.

use sinter_ir::{Graph, NodeId, Op, Rows, Type, WeightShape};
use sinter_plan::{Address, PAGE_POSITIONS, Region, Work, sampling};

use crate::blueprint::Blueprint;
use crate::schedule::DeviceContents;

/// Fills in the work of each kernel that a program launches.
pub fn describe(blueprint: &Blueprint, devices: &mut [sinter_plan::Device]) {
    for program in blueprint.graphs.iter().flat_map(|graph| &graph.programs) {
        for each in program.launches() {
            let (device, contents) = (each.device as usize, &blueprint.devices[each.device as usize]);
            let states = each.launch.arguments.iter().zip(&each.values).map(|argument| match argument {
                (Address { region: Region::Cache(cache), .. }, None) => {
                    contents.caches[*cache as usize].page_bytes
                }
                _ => 0,
            });
            devices[device].kernels[each.launch.kernel as usize].work = Work {
                state_bytes: 2 * states.sum::<u64>(),
                ..node_work(&program.graph, each.node, contents)
            };
        }
    }
    let Some(sample) = &blueprint.sample else { return };
    let logits = sample.ports[sampling::LOGITS];
    for launch in &sample.launches {
        let reads_logits = launch.arguments.iter().any(|address| address.region == logits.region);
        let row_bytes = if reads_logits { logits.row_bytes } else { 0 };
        devices[sample.device as usize].kernels[launch.kernel as usize].work =
            Work { on_outputs: true, row_bytes, ..Work::default() };
    }
}

fn node_work(graph: &Graph, node: NodeId, contents: &DeviceContents) -> Work {
    let mut work = Work { on_outputs: graph.rows(node) == Rows::Outputs, ..Work::default() };
    let position_bytes = |cache| sinter_kernels::page_bytes(cache) / u64::from(PAGE_POSITIONS);
    for value in graph.node(node).inputs().into_iter().chain(graph.outputs(node)) {
        match *graph.ty(value) {
            Type::Activation(activation) => {
                work.row_bytes += u64::from(sinter_kernels::row_bytes(activation))
            }
            Type::Cache(cache) if graph.producer(value) == Some(node) => {
                work.row_bytes += position_bytes(cache)
            }
            Type::Cache(cache) => {
                work.position_bytes += position_bytes(cache);
                work.window = cache.window;
            }
            _ => {}
        }
    }
    for input in graph.node(node).inputs() {
        match *graph.ty(input) {
            Type::Positions(selection) => {
                work.window =
                    Some(selection.most() * if selection.whole_blocks { 1 } else { selection.stride })
            }
            Type::Relevance { stride } => work.position_bytes += u64::from(4 / stride),
            _ => {}
        }
    }
    for operation in &graph.node(node).operations {
        let types = || operation.inputs.iter().map(|&input| graph.ty(input));
        let routing = types().find_map(|ty| match *ty {
            Type::Routing { experts, used, .. } | Type::ExpertTiles { experts, used, .. } => {
                Some((used, experts))
            }
            _ => None,
        });
        for ty in types() {
            let Type::Weight(weight) = ty else { continue };
            let bytes = sinter_kernels::weight_bytes(weight, contents.weights.target()).unwrap_or(0);
            match (&operation.op, weight.shape, routing) {
                (Op::Embed(_), WeightShape::Matrices { rows, .. }, _) => {
                    work.row_bytes += bytes / u64::from(rows)
                }
                (_, _, Some((used, experts))) => {
                    work.expert_bytes += bytes;
                    (work.experts_used, work.experts) = (used, experts);
                }
                _ => work.weights_bytes += bytes,
            }
            if let (Op::Matmul, WeightShape::Matrices { count, rows, columns }) =
                (&operation.op, weight.shape)
            {
                let matrices = routing.map_or(count, |(used, _)| used);
                work.row_operations += 2 * u64::from(matrices) * u64::from(rows) * u64::from(columns);
            }
        }
        // Each number of a query, and of a mixed row, takes a product and a sum for each position.
        let counted = match operation.op {
            Op::Scores { .. } => &operation.inputs[..],
            Op::Relevance => &operation.inputs[..1],
            Op::Mix => std::slice::from_ref(&operation.result),
            _ => &[],
        };
        let stride =
            types().find_map(|ty| if let Type::Cache(cache) = ty { Some(cache.stride) } else { None });
        for &value in counted {
            if let Type::Activation(activation) = graph.ty(value) {
                work.position_operations += 2 * u64::from(activation.width / stride.unwrap_or(1));
            }
        }
    }
    work
}
