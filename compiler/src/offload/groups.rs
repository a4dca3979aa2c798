//! The host's weights that one GPU reads, and the memory that they pass through.

use sinter_ir::{Weight, WeightShape};
use sinter_kernels::{Arrival, Target, Unsupported};
use sinter_plan::offload::{HostMatrix, WeightGroup};

use crate::memory::WeightLayout;

/// A wave this long keeps the link busy while the host queues the next. The GPU has room for three.
const WAVE_BYTES: u64 = 64 << 20;
/// Wide experts make a wave longer, since the driver queues only so many calls.
const LEAST_WAVE_EXPERTS: u32 = 6;
/// With fewer for a layer, little of the upload would lie under compute.
const LEAST_WAVES: u32 = 4;

#[derive(Default)]
pub struct Groups {
    pub all: Vec<Group>,
    /// The part of the pool that is a cache.
    pub cache_bytes: u64,
}

pub struct Group {
    pub weights: Vec<Weight>,
    pub arrival: Arrival,
    pub described: WeightGroup,
    /// The experts that a token uses, unless it is dense.
    pub used: Option<u32>,
    /// The host computes the experts that a cache lacks.
    pub is_cacheable: bool,
}

impl Group {
    /// `routing` is the number of experts and of those that a token uses. Its kernel is yet to be set.
    pub fn new(
        weights: Vec<Weight>,
        routing: Option<(u32, u32)>,
        host: &mut WeightLayout,
        gpu: &Target,
    ) -> Result<Self, Unsupported> {
        let members = routing.map_or(1, |(experts, _)| experts);
        let arrival = Arrival::new(&weights, members, gpu)?;
        let mut described = WeightGroup {
            members,
            matrices: Vec::new(),
            wave: ((WAVE_BYTES / arrival.member_bytes) as u32)
                .max(LEAST_WAVE_EXPERTS)
                .min(members.div_ceil(LEAST_WAVES)),
            repack_kernel: 0,
            blocks: arrival.blocks(),
            member_bytes: arrival.member_bytes,
            operations: 0,
            slots: 0,
            slots_offset: 0,
        };
        for (weight, matrix) in weights.iter().zip(&arrival.matrices) {
            described
                .matrices
                .push(HostMatrix { offset: host.place(weight)?.offset, bytes: matrix.host_bytes });
            if let WeightShape::Matrices { count, rows, columns } = weight.shape {
                described.operations += 2 * u64::from(count / members) * u64::from(rows) * u64::from(columns);
            }
        }
        Ok(Self { weights, arrival, described, used: routing.map(|(_, used)| used), is_cacheable: false })
    }

    /// The place of one of its weights in a member.
    pub fn offset_of(&self, weight: &Weight) -> Option<u64> {
        Some(self.arrival.matrices[self.weights.iter().position(|own| own == weight)?].offset)
    }
}

impl Groups {
    pub fn staging_bytes(&self) -> u64 {
        self.all
            .iter()
            .map(|group| u64::from(group.described.wave) * group.described.host_bytes())
            .max()
            .unwrap_or(0)
    }

    pub fn wave_bytes(&self) -> u64 {
        let routed = self.all.iter().filter(|group| group.used.is_some());
        routed.map(|group| u64::from(group.described.wave) * group.described.member_bytes).max().unwrap_or(0)
    }

    /// Gives each layer the same share of its experts, as nearly as whole ones allow.
    pub fn divide_cache(&mut self, bytes: u64) {
        let mut next = 2 * self.wave_bytes();
        let cacheable = self.all.iter_mut().filter(|group| group.is_cacheable);
        let mut groups: Vec<&mut WeightGroup> = cacheable.map(|group| &mut group.described).collect();
        let all: u64 = groups.iter().map(|group| u64::from(group.members) * group.member_bytes).sum();
        self.cache_bytes = bytes.min(all);
        let mut left = self.cache_bytes;
        for group in &mut groups {
            group.slots = (u128::from(group.members) * u128::from(self.cache_bytes) / u128::from(all)) as u32;
            left -= u64::from(group.slots) * group.member_bytes;
        }
        for group in groups {
            if group.member_bytes <= left && group.slots < group.members {
                (group.slots, left) = (group.slots + 1, left - group.member_bytes);
            }
            group.slots_offset = next;
            next += u64::from(group.slots) * group.member_bytes;
        }
    }
}
