//! Checks every range that weights pass through on their way from the host to a GPU's kernels.

use super::{Checked, buffer, fits, has_kernel};
use crate::offload::{Offload, TABLE_UNIT_BYTES, WeightGroup, table_words};
use crate::{Device, DeviceKind, Dispatch, HostInput, HostSum, Location, Manifest, StepCounts, limits};

impl Manifest {
    pub(super) fn validate_offload(&self, device: &Device) -> Checked {
        let Some(offload) = &device.offload else { return Ok(()) };
        require!(!matches!(device.kind, DeviceKind::Cpu(_)), "it offloads to itself");
        require!(offload.host_bandwidth > 0 && offload.host_operations > 0, "its host has no speed");
        let (staging, pool) = (buffer_bytes(device, offload.staging)?, buffer_bytes(device, offload.pool)?);
        let mut free = offload.wave_bytes.saturating_mul(2);
        require!(
            offload.staging != offload.pool
                && offload.wave_bytes.is_multiple_of(TABLE_UNIT_BYTES)
                && free <= pool
                && pool / TABLE_UNIT_BYTES <= i32::MAX as u64,
            "its pool of experts has the wrong size"
        );
        for group in &offload.groups {
            has_kernel(device, group.repack_kernel)?;
            require!(
                (1..=limits::MEMBERS).contains(&group.members)
                    && (1..=group.members).contains(&group.wave)
                    && group.slots <= group.members
                    && group.blocks > 0
                    && (group.member_bytes | group.slots_offset).is_multiple_of(TABLE_UNIT_BYTES),
                "a group of weights has an impossible shape"
            );
            for matrix in &group.matrices {
                let bytes = matrix.bytes.saturating_mul(group.members.into());
                require!(
                    fits(matrix.offset, bytes, self.devices[0].weights_bytes),
                    "a matrix ends outside the host's weights"
                );
            }
            require!(
                group.host_bytes().saturating_mul(group.wave.into()) <= staging,
                "a wave ends outside the staging"
            );
            if group.slots > 0 {
                let bytes = group.member_bytes.saturating_mul(group.slots.into());
                require!(
                    group.slots_offset >= free && fits(group.slots_offset, bytes, pool),
                    "the slots of its cache of experts overlap, or end outside the pool"
                );
                free = group.slots_offset + bytes;
            }
        }
        Ok(())
    }

    pub(super) fn validate_dispatch(&self, dispatch: &Dispatch, largest: StepCounts) -> Checked {
        let Dispatch {
            device,
            group,
            routing,
            rows,
            used,
            host_table,
            table,
            ref wave,
            host_sum,
            host_input,
        } = *dispatch;
        let group = self.group(device, group)?;
        require!(
            group.member_bytes.saturating_mul(group.wave.into()) <= self.offload_of(device)?.wave_bytes,
            "a wave of experts ends outside its part of the pool"
        );
        require!((routing | table | host_table.unwrap_or(0)).is_multiple_of(4), "a dispatch is not aligned");
        self.holds_rows(Location::in_scratch(0, routing, 8 * u64::from(used)), rows.of(largest))?;
        if let Some(HostSum { offset, row_bytes }) = host_sum {
            self.holds_rows(Location::in_scratch(0, offset, row_bytes), rows.of(largest))?;
        }
        if let Some(HostInput { from_offset, to_offset, row_bytes }) = host_input {
            self.holds_rows(Location::in_scratch(device, from_offset, row_bytes), rows.of(largest))?;
            self.holds_rows(Location::in_scratch(0, to_offset, row_bytes), rows.of(largest))?;
        }
        require!(used > 0, "a routing chooses no experts");
        for (device, offset) in host_table.map(|offset| (0, offset)).into_iter().chain([(device, table)]) {
            self.holds_rows(Location::in_scratch(device, offset, 4), table_words(group.members))?;
        }
        wave.iter().try_for_each(|launch| self.validate_launch(self.device(device)?, launch, largest))
    }

    pub(super) fn validate_prefetch(&self, device: u32, group: u32, buffer: u32) -> Checked {
        let bytes = self.group(device, group)?.member_bytes;
        require!(bytes <= buffer_bytes(self.device(device)?, buffer)?, "a prefetch ends outside its buffer");
        Ok(())
    }

    pub(super) fn offload_of(&self, device: u32) -> Checked<&Offload> {
        let device = self.device(device)?;
        device.offload.as_ref().ok_or_else(|| format!("{} takes no weights from the host", device.name))
    }

    fn group(&self, device: u32, group: u32) -> Checked<&WeightGroup> {
        let found = self.offload_of(device)?.groups.get(group as usize);
        found.ok_or_else(|| format!("there is no group {group} of weights"))
    }
}

fn buffer_bytes(device: &Device, index: u32) -> Checked<u64> {
    buffer(device, index).map(|buffer| buffer.page_bytes).ok_or_else(|| format!("there is no buffer {index}"))
}
