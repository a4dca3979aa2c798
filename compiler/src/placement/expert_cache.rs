//! Divides each GPU's memory between the experts of whole layers and a cache of the host's.
//!
//! A token's experts are much like those of the tokens before it. So a cache serves more of them than
//! its share of the memory, but each layer that it serves waits for the host once.

use std::collections::HashSet;

use sinter_plan::Capacity;

use super::demand::{Demand, Load, Unit};
use super::solver::Layout;
use super::{Device, Site};

/// The copies to and from the host of a layer that has experts there.
const HOST_LAYER_SECONDS: f64 = 36e-6;

/// What a layer with a cache adds to a token: its copies and its table, and if any expert is missed, the
/// GPU's wait until the host has started and ended.
const CACHED_LAYER_SECONDS: f64 = 12e-6;
const MISSED_LAYER_SECONDS: f64 = 30e-6;

/// A cache must save this much of the experts' time, since the hit rate is only a guess.
const LEAST_GAIN: f64 = 0.1;

/// The share of a token's experts that a cache lacks, if it holds `share` of them. It is a rough fit,
/// a few points too hopeful for the trained model whose hit rates docs/performance.md gives.
pub fn miss_rate(share: f64, experts: u32, used: u32) -> f64 {
    let tokens_held = share * f64::from(experts) / f64::from(used);
    ((1.0 - share) / (1.0 + 0.7 * tokens_held)).max(0.0)
}

/// For one token, besides the experts themselves.
pub fn cached_layer_seconds(miss_rate: f64, used: u32) -> f64 {
    CACHED_LAYER_SECONDS + MISSED_LAYER_SECONDS * (1.0 - (1.0 - miss_rate).powf(used.into()))
}

pub struct Divider<'a> {
    pub demand: &'a Demand,
    pub devices: &'a [Device],
    /// What each device has for weights and KV caches.
    pub rooms: Vec<u64>,
    pub capacity: Capacity,
}

/// The experts of one layer, as its GPU sees them.
struct Layer<'a> {
    /// Those on the GPU, and their bytes there and on the host.
    resident: Vec<&'a Load>,
    resident_bytes: [u64; 2],
    /// Of all, on the GPU.
    bytes: u64,
    is_whole: bool,
    /// To read what a token uses of all, on the GPU and on the host.
    seconds: [f64; 2],
    experts: u32,
    used: u32,
}

impl<'a> Divider<'a> {
    /// Each GPU's part of `bytes`, in proportion to its layers' experts on the host.
    pub fn shares(&self, layout: &Layout, bytes: u64) -> Vec<u64> {
        let on_host = |gpu| {
            self.layers(layout, gpu)
                .iter()
                .filter(|layer| !layer.is_whole)
                .map(|layer| u128::from(layer.bytes))
                .sum()
        };
        let sizes: Vec<u128> = (0..self.devices.len()).map(on_host).collect();
        let all = sizes.iter().sum::<u128>().max(1);
        sizes.iter().map(|&size| (size * u128::from(bytes) / all).min(size) as u64).collect()
    }

    /// Adds caches for which the layout has left room.
    pub fn with_caches(&self, mut layout: Layout, caches: &[u64]) -> Layout {
        for (gpu, &bytes) in caches.iter().enumerate().filter(|&(_, &bytes)| bytes > 0) {
            let layers = self.layers(&layout, gpu);
            let cached = layers.iter().take_while(|layer| !layer.is_whole).count();
            Self::apply(&mut layout, gpu, &layers, (cached, bytes));
        }
        layout
    }

    /// Gives a cache to each GPU that cannot hold its layers' experts. Returns the layout and its seconds for
    /// a token's experts. Unless `may_move`, whole layers stay where they are.
    pub fn with_best_caches(&self, mut layout: Layout, may_move: bool) -> (Layout, f64) {
        let mut seconds = 0.0;
        for gpu in 1..self.devices.len() {
            let layers = self.layers(&layout, gpu);
            let spare = self.rooms[gpu].saturating_sub(layout.bytes[gpu]);
            let lacking: u64 = layers.iter().map(|layer| layer.bytes - layer.resident_bytes[0]).sum();
            let plain = layers.iter().map(Layer::seconds_without_cache).sum::<f64>();
            let fewest = layers.iter().take_while(|layer| layer.resident.is_empty()).count();
            let most = if may_move { layers.len() } else { fewest };
            let choice = |cached: usize| {
                let [freed, moved] = [0, 1]
                    .map(|side| layers[..cached].iter().map(|layer| layer.resident_bytes[side]).sum::<u64>());
                let bytes = spare.saturating_add(freed);
                let fits = moved == 0 || layout.bytes[0].saturating_add(moved) <= self.rooms[0];
                fits.then(|| (Self::seconds(&layers, cached, bytes), (cached, bytes)))
            };
            let best = (fewest.max(1)..=most)
                .filter(|_| lacking > spare)
                .filter_map(choice)
                .min_by(|a, b| a.0.total_cmp(&b.0));
            match best.filter(|&(time, _)| time < (1.0 - LEAST_GAIN) * plain) {
                Some((time, choice)) => {
                    Self::apply(&mut layout, gpu, &layers, choice);
                    seconds += time;
                }
                None => seconds += plain,
            }
        }
        (layout, seconds)
    }

    /// With a cache of `bytes` for the first `cached` layers.
    fn seconds(layers: &[Layer], cached: usize, bytes: u64) -> f64 {
        let share = bytes as f64 / layers[..cached].iter().map(|layer| layer.bytes as f64).sum::<f64>();
        let with_cache = |layer: &Layer| {
            let misses = miss_rate(share, layer.experts, layer.used);
            cached_layer_seconds(misses, layer.used)
                + layer.seconds[0] * (1.0 - misses)
                + layer.seconds[1] * misses
        };
        layers[..cached]
            .iter()
            .map(with_cache)
            .chain(layers[cached..].iter().map(Layer::seconds_without_cache))
            .sum()
    }

    fn apply(layout: &mut Layout, gpu: usize, layers: &[Layer], (cached, bytes): (usize, u64)) {
        for layer in &layers[..cached] {
            layout.spilled.extend(layer.resident.iter().flat_map(|load| &load.nodes));
            layout.bytes[gpu] -= layer.resident_bytes[0];
            layout.bytes[0] += layer.resident_bytes[1];
        }
        layout.expert_caches[gpu] = bytes.min(layers[..cached].iter().map(|layer| layer.bytes).sum());
        layout.bytes[gpu] += layout.expert_caches[gpu];
    }

    /// Those of a GPU, with the least on it first. The host has none.
    fn layers(&self, layout: &Layout, gpu: usize) -> Vec<Layer<'a>> {
        let spilled: HashSet<Site> = layout.spilled.iter().copied().collect();
        let layer = |unit: &'a Unit| {
            let (experts, used) = unit.cacheable?;
            let all = || unit.experts.iter().chain([&unit.host_experts]);
            let resident: Vec<&Load> =
                unit.experts.iter().filter(|load| !spilled.contains(&load.nodes[0])).collect();
            let resident_bytes =
                [gpu, 0].map(|device| resident.iter().map(|load| load.bytes(device, self.capacity)).sum());
            let bytes = all().map(|load| load.bytes(gpu, self.capacity)).sum();
            let seconds = |device: usize| {
                all().map(|load| load.picoseconds(&self.devices[device], self.capacity) as f64 / 1e12).sum()
            };
            Some(Layer {
                is_whole: resident_bytes[0] == bytes,
                resident,
                resident_bytes,
                bytes,
                seconds: [gpu, 0].map(seconds),
                experts,
                used,
            })
        };
        let own =
            self.demand.units.iter().zip(&layout.homes).filter(|&(_, &home)| gpu > 0 && home as usize == gpu);
        let mut layers: Vec<Layer> = own.filter_map(|(unit, _)| layer(unit)).collect();
        layers.sort_by_key(|layer| (layer.is_whole, !layer.resident.is_empty()));
        layers
    }
}

impl Layer<'_> {
    fn seconds_without_cache(&self) -> f64 {
        let on_gpu = self.resident_bytes[0] as f64 / self.bytes.max(1) as f64;
        let copies = if self.is_whole { 0.0 } else { HOST_LAYER_SECONDS };
        copies + self.seconds[0] * on_gpu + self.seconds[1] * (1.0 - on_gpu)
    }
}
