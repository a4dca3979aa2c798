//! Finds the place of each weight that a GPU reads in one program, but that lies on the host.

use std::collections::{HashMap, HashSet};

use sinter_ir::{Graph, NodeId, Op, Type, ValueId, Weight};
use sinter_plan::offload::Offload;
use sinter_plan::{Address, Region};

use super::{DeviceContents, NodePrefetch};
use crate::offload::Group;
use crate::placement::{Device, HOST};
use crate::{Error, Result};

#[derive(Default)]
pub struct Borrowed {
    /// By the reader and the weight. An expert's is that in a member at the start of the pool.
    pub addresses: HashMap<(NodeId, ValueId), Address>,
    /// The group of each `stream`.
    pub streams: HashMap<NodeId, u32>,
    /// For each node that reads dense weights, in order.
    pub prefetches: Vec<NodePrefetch>,
}

impl Borrowed {
    /// Adds the groups and their buffers to the devices. `dense` has the streamed weights that no routing chooses.
    pub fn new(graph: &Graph, dense: &HashSet<ValueId>, devices: &mut [DeviceContents]) -> Result<Self> {
        let mut borrowed = Self::default();
        let (host, gpus) = devices.split_first_mut().expect("there is a host");
        for node in graph.schedule().into_iter().filter(|&node| graph.node(node).device != HOST) {
            let (device, first) = (graph.node(node).device, &graph.node(node).operations[0]);
            let gpu = &mut gpus[device as usize - 1];
            if first.op == Op::Stream {
                let dispatch =
                    &graph.node(graph.producer(first.inputs[0]).expect("a table has a source")).operations[0];
                let Type::Routing { experts, used, .. } = *graph.ty(dispatch.inputs[0]) else {
                    unreachable!("a verified dispatch reads a routing");
                };
                let operations =
                    |&reader: &NodeId| graph.node(reader).operations.iter().map(move |each| (reader, each));
                let readers = graph.users(first.result);
                let matmuls = readers
                    .iter()
                    .flat_map(operations)
                    .filter(|(_, each)| each.op == Op::Matmul && graph.table_of(each).is_some());
                let reads = matmuls.map(|(reader, matmul)| (reader, matmul.inputs[0])).collect();
                let group = borrowed.add(graph, reads, Some((experts, used)), POOL, [host, gpu])?.0;
                gpu.offloaded.all[group as usize].is_cacheable |= graph.users(dispatch.result).len() > 1;
                borrowed.streams.insert(node, group);
            } else if graph.node(node).inputs().iter().any(|input| dense.contains(input)) {
                let weights = graph.node(node).inputs().into_iter().filter(|input| dense.contains(input));
                let turn = borrowed.prefetches.iter().filter(|earlier| earlier.device == device).count() % 2;
                let reads = weights.map(|weight| (node, weight)).collect();
                let (group, buffer) = borrowed.add(graph, reads, None, DENSE[turn], [host, gpu])?;
                borrowed.prefetches.push(NodePrefetch { node, device, group, buffer });
            }
        }
        Ok(borrowed)
    }

    /// Returns the indexes of the group and of its buffer.
    fn add(
        &mut self,
        graph: &Graph,
        mut reads: Vec<(NodeId, ValueId)>,
        routing: Option<(u32, u32)>,
        buffer: &str,
        [host, gpu]: [&mut DeviceContents; 2],
    ) -> Result<(u32, u32)> {
        reads.sort_by_key(|&(_, weight)| weight);
        let weight = |&(_, value): &(NodeId, ValueId)| match graph.ty(value) {
            Type::Weight(weight) => weight.clone(),
            other => unreachable!("a verified matmul has a weight, not {other}"),
        };
        let weights: Vec<Weight> = reads.iter().map(weight).collect();
        let index = match gpu.offloaded.all.iter().position(|group| group.weights == weights) {
            Some(index) => index,
            None => {
                let mut group = Group::new(weights, routing, &mut host.weights, &gpu.device.machine.target())
                    .map_err(Error::unsupported(&graph.value(reads[0].1).name))?;
                let twin = gpu.offloaded.all.iter().find(|other| {
                    other.arrival == group.arrival && other.described.wave == group.described.wave
                });
                group.described.repack_kernel = twin.map_or_else(
                    || gpu.kernels.borrow_mut().insert(group.arrival.generate(group.described.wave)),
                    |twin| twin.described.repack_kernel,
                );
                gpu.offloaded.all.push(group);
                gpu.offloaded.all.len() - 1
            }
        };
        let buffer = gpu.offload_buffer(buffer, gpu.offloaded.all[index].described.member_bytes);
        for (read, matrix) in reads.into_iter().zip(&gpu.offloaded.all[index].arrival.matrices) {
            self.addresses.insert(read, Address { region: Region::Cache(buffer), offset: matrix.offset });
        }
        Ok((index as u32, buffer))
    }
}

const STAGING: &str = "staging";
const POOL: &str = "experts";
/// Launches take turns at them, so that one's weights arrive while the other runs.
const DENSE: [&str; 2] = ["streamed0", "streamed1"];

impl DeviceContents {
    /// Sizes the staging and the pool, once all programs have added their groups.
    pub fn finish_offload(&mut self, cache_bytes: u64) {
        if !self.offloaded.all.is_empty() {
            self.offloaded.divide_cache(cache_bytes);
            self.offload_buffer(STAGING, self.offloaded.staging_bytes());
            self.offload_buffer(POOL, 2 * self.offloaded.wave_bytes() + self.offloaded.cache_bytes);
        }
    }

    /// Its part of the manifest.
    pub fn offload(&self, host: &Device) -> Option<Offload> {
        let find = |name| {
            self.caches
                .iter()
                .position(|cache| cache.name == self.buffer_name(name))
                .map(|index| index as u32)
        };
        Some(Offload {
            staging: find(STAGING)?,
            pool: find(POOL)?,
            wave_bytes: self.offloaded.wave_bytes(),
            groups: self.offloaded.all.iter().map(|group| group.described.clone()).collect(),
            host_bandwidth: host.speed.bandwidth as u64,
            host_operations: host.speed.operations as u64,
        })
    }

    pub(super) fn is_pool(&self, buffer: u32) -> bool {
        self.caches[buffer as usize].name == self.buffer_name(POOL)
    }

    fn offload_buffer(&mut self, name: &str, bytes: u64) -> u32 {
        let Region::Cache(index) = self.buffer(&self.buffer_name(name), bytes).region else {
            unreachable!("a buffer is among the caches");
        };
        index
    }

    fn buffer_name(&self, name: &str) -> String {
        format!("{}.{name}", self.device.name)
    }
}
