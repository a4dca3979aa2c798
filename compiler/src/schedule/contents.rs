//! What all programs share on one device.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use sinter_ir::{Graph, NodeId, ValueId};
use sinter_plan::{Address, Cache, Capacity, Region, Retention, StepLayout};

use super::KernelSet;
use crate::cost;
use crate::memory::WeightLayout;
use crate::offload::Groups;
use crate::placement::Device;

/// A device, with the kernels and the memory that all programs share on it.
pub struct DeviceContents {
    pub device: Device,
    /// GPUs of one kind have one set, which is compiled and stored once.
    pub kernels: Rc<RefCell<KernelSet>>,
    pub weights: WeightLayout,
    pub caches: Vec<Cache>,
    pub offloaded: Groups,
    pub scratch_bytes: u64,
    /// The most scratch that any program has live at once.
    pub live_peak_bytes: u64,
    pub counters_bytes: u64,
    cache_indexes: HashMap<CacheKey, u32>,
}

/// A KV cache, or the state of the recurrent operation that yields `value`. Its id is the same in all
/// programs of a family, and means something else in another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CacheKey {
    pub family: usize,
    pub value: ValueId,
}

impl DeviceContents {
    pub fn new(device: Device) -> Self {
        Self {
            weights: WeightLayout::new(device.machine.target()),
            device,
            kernels: Rc::default(),
            caches: Vec::new(),
            offloaded: Groups::default(),
            scratch_bytes: 0,
            live_peak_bytes: 0,
            counters_bytes: 0,
            cache_indexes: HashMap::new(),
        }
    }

    pub fn of_all(devices: &[Device]) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for device in devices {
            let twin = all.iter().find(|earlier| earlier.device.machine == device.machine);
            let kernels = twin.map_or_else(Rc::default, |twin| Rc::clone(&twin.kernels));
            all.push(Self { kernels, ..Self::new(device.clone()) });
        }
        all
    }

    /// KV caches and recurrent state.
    pub fn cache_bytes(&self, capacity: Capacity) -> u64 {
        self.caches.iter().filter(|cache| !is_buffer(cache)).map(|cache| cache.bytes(capacity)).sum()
    }

    /// Its own weights, and its cache of the host's.
    pub fn weights_bytes(&self) -> u64 {
        self.weights.bytes() + self.offloaded.cache_bytes
    }

    /// Activations, counters, the inputs of a step, and the buffers of ports and of streamed weights.
    pub fn working_bytes(&self, capacity: Capacity) -> u64 {
        let buffers = self.caches.iter().filter(|cache| is_buffer(cache));
        let buffer_bytes: u64 = buffers.map(|buffer| buffer.bytes(capacity)).sum();
        self.scratch_bytes
            + self.counters_bytes
            + (buffer_bytes - self.offloaded.cache_bytes)
            + 4 * u64::from(StepLayout::new(capacity).words)
    }

    pub fn total_bytes(&self, capacity: Capacity) -> u64 {
        self.weights_bytes() + self.cache_bytes(capacity) + self.working_bytes(capacity)
    }

    /// The bytes of its weights that a node reads for one token.
    pub fn bytes_read(&self, graph: &Graph, node: NodeId) -> u64 {
        let read = |(operation, weight)| {
            let bytes = sinter_kernels::weight_bytes(weight, self.weights.target()).unwrap_or(0);
            cost::bytes_read(graph, operation, weight, bytes)
        };
        cost::weight_uses(graph, node).map(read).sum()
    }

    /// Makes room for a program whose scratch takes `bytes`, with `live_peak` of them live at once.
    pub(super) fn reserve_scratch(&mut self, bytes: u64, live_peak: u64) {
        self.scratch_bytes = self.scratch_bytes.max(bytes);
        self.live_peak_bytes = self.live_peak_bytes.max(live_peak);
    }

    /// The address of the buffer with this name, which is added or grown to hold `bytes`.
    pub(super) fn buffer(&mut self, name: &str, bytes: u64) -> Address {
        let known = self.caches.iter().position(|cache| is_buffer(cache) && cache.name == name);
        let index = known.unwrap_or_else(|| {
            self.caches.push(Cache {
                name: name.to_owned(),
                page_bytes: 0,
                retention: Retention::Buffer,
                only_drafts: false,
            });
            self.caches.len() - 1
        });
        self.caches[index].page_bytes = self.caches[index].page_bytes.max(bytes);
        Address { region: Region::Cache(index as u32), offset: 0 }
    }

    /// The address of a KV cache or of recurrent state, which is added unless it is there.
    pub(super) fn cache(&mut self, key: CacheKey, cache: Cache) -> Address {
        let index = *self.cache_indexes.entry(key).or_insert_with(|| {
            self.caches.push(cache);
            self.caches.len() as u32 - 1
        });
        Address { region: Region::Cache(index), offset: 0 }
    }
}

fn is_buffer(cache: &Cache) -> bool {
    cache.retention == Retention::Buffer
}
