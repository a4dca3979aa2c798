//! How long a step should take.

use sinter_ir::{Graph, NodeId, Op, Rows, Type, WeightShape};

use crate::cost::weight_uses;
use crate::offload::HostExperts;
use crate::placement::{HOST, cached_layer_seconds, miss_rate};
use crate::schedule::{Action, DeviceContents, NodeDispatch, NodeLaunch, Program, row_bytes};

/// Starting a step on a GPU, and fetching its logits.
const GPU_STEP_SECONDS: f64 = 40e-6;

/// The copy of one row, and its share of the wait until the other device notices.
const TRANSFER_SECONDS: f64 = 12e-6;

/// The time of a program's largest step, with one output, at the start of a context. Only the link's
/// work gets credit for overlap.
pub fn step_seconds(program: &Program, devices: &[DeviceContents]) -> f64 {
    let step = Step { program, devices };
    let seconds = |action: &Action| match action {
        // The host's work for its experts counts with the dispatch.
        _ if serves_host_experts(&program.graph, action.node()) => 0.0,
        Action::Launch(launch) => step.launch_seconds(launch),
        Action::Transfer(copy) => {
            let further_bytes = f64::from(step.rows(copy.node) - 1) * copy.row_bytes as f64;
            TRANSFER_SECONDS + further_bytes / devices[copy.from.max(copy.to) as usize].device.speed.link
        }
        Action::Dispatch(dispatch) => step.miss_seconds(dispatch),
        Action::Prefetch(prefetch) => {
            let gpu = &devices[prefetch.device as usize];
            gpu.offloaded.all[prefetch.group as usize].described.host_bytes() as f64 / gpu.device.speed.link
        }
        Action::AwaitPrefetch(_) => 0.0,
    };
    program.actions().map(seconds).sum::<f64>() + if devices.len() > 1 { GPU_STEP_SECONDS } else { 0.0 }
}

fn serves_host_experts(graph: &Graph, node: NodeId) -> bool {
    graph.node(node).device == HOST
        && graph.node(node).operations.iter().any(|each| graph.table_of(each).is_some())
}

struct Step<'a> {
    program: &'a Program,
    devices: &'a [DeviceContents],
}

impl Step<'_> {
    fn rows(&self, node: NodeId) -> u32 {
        if self.program.graph.rows(node) == Rows::Tokens { self.program.max_tokens } else { 1 }
    }

    fn launch_seconds(&self, NodeLaunch { node, device, .. }: &NodeLaunch) -> f64 {
        let (graph, contents) = (&self.program.graph, &self.devices[*device as usize]);
        let speed = contents.device.speed;
        let matmuls = weight_uses(graph, *node).filter(|(operation, _)| operation.op == Op::Matmul);
        let operations = matmuls.map(|(matmul, weight)| match (weight.shape, graph.ty(matmul.result)) {
            (WeightShape::Matrices { columns, .. }, Type::Activation(result)) => {
                2.0 * f64::from(columns) * f64::from(result.width)
            }
            _ => 0.0,
        });
        let values = graph.node(*node).inputs().into_iter().chain(graph.outputs(*node));
        let moved: u64 = values
            .map(|value| graph.ty(value))
            .filter(|ty| matches!(ty, Type::Activation(_)))
            .map(row_bytes)
            .sum();
        let each_further_row = operations.sum::<f64>() / speed.operations + moved as f64 / speed.bandwidth;
        speed.seconds_to_launch(contents.bytes_read(graph, *node))
            + f64::from(self.rows(*node) - 1) * each_further_row
    }

    /// For the experts that the cache lacks.
    fn miss_seconds(&self, NodeDispatch { node, command, .. }: &NodeDispatch) -> f64 {
        let (gpu, rows) = (&self.devices[command.device as usize], self.rows(*node));
        let (group, speeds) = (
            &gpu.offloaded.all[command.group as usize].described,
            [&self.devices[0], gpu].map(|each| each.device.speed),
        );
        let experts = HostExperts {
            experts: group.members,
            used: command.used,
            bytes: group.host_bytes() as f64,
            operations: group.operations as f64,
        };
        let [on_host, on_link] = experts.seconds(rows, speeds[0], speeds[1]);
        let share = f64::from(group.slots) / f64::from(group.members);
        match command.host_table {
            // The few misses of one token are mostly too few to split.
            Some(_) if rows == 1 => {
                let misses = miss_rate(share, group.members, command.used);
                // That covers the layer's three copies, which mostly lie under the cache's wave.
                on_host.min(on_link) * misses + cached_layer_seconds(misses, command.used)
                    - 3.0 * TRANSFER_SECONDS
            }
            Some(_) => experts.shared_seconds(rows, speeds[0], speeds[1]) * (1.0 - share),
            None => on_link,
        }
    }
}
