//! Divides the experts that the cache lacks between the link and the host's threads.

use std::time::Duration;

use sinter_plan::offload::{Offload, WeightGroup};

/// The most that one timing moves an estimate, since a thread may have been descheduled: at first, and in the end.
const FIRST_CORRECTION: f64 = 4.0;
const LATE_CORRECTION: f64 = 1.1;

/// A share that the host never gets is not timed, so its estimate falls until it is tried again.
const IDLE_CORRECTION: f64 = 0.995;

const SIZE_CLASSES: usize = 16;

/// The seconds that the link needs.
#[derive(Clone, Copy)]
pub(super) struct LinkTime {
    /// Besides the copies: its backlog, and the wave after them.
    pub delay: f64,
    pub each: f64,
    /// For the step's rows, which travel each way if the host has any expert.
    pub copy: f64,
    /// It works while the host's threads do.
    pub overlaps: bool,
}

pub(super) struct Split {
    /// The host's share, where the user has fixed it, and what rounding has left over.
    fixed: Option<(f64, f64)>,
    bandwidth: f64,
    operations: f64,
    /// By the powers of two of a step's rows and of its own experts.
    slowness: [[Slowness; SIZE_CLASSES]; SIZE_CLASSES],
    /// The place there and the estimate of the host's latest share.
    awaited: Option<([usize; 2], f64)>,
}

#[derive(Clone, Copy)]
struct Slowness {
    /// The host's time over the estimate.
    factor: f64,
    /// The most that the next timing changes it by.
    trust: f64,
}

impl Split {
    pub fn new(offload: &Offload, host_share: Option<f64>) -> Self {
        Self {
            fixed: host_share.map(|share| (share, 0.0)),
            bandwidth: offload.host_bandwidth as f64,
            operations: offload.host_operations as f64,
            slowness: [[Slowness { factor: 1.0, trust: FIRST_CORRECTION }; SIZE_CLASSES]; SIZE_CLASSES],
            awaited: None,
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    /// How many of the misses go over the link, so that both sides end soonest. `misses` has the rows of each,
    /// the busiest first: an upload takes as long for one row as for all.
    pub fn uploads(
        &mut self,
        group: &WeightGroup,
        rows: u32,
        misses: impl DoubleEndedIterator<Item = u32> + ExactSizeIterator,
        link: LinkTime,
    ) -> usize {
        let count = misses.len();
        if let Some((share, left_over)) = &mut self.fixed {
            let owed = *share * count as f64 + *left_over;
            *left_over = owed.fract();
            return count.saturating_sub(owed as usize);
        }
        let slowness = &mut self.slowness[size_class(rows as usize)];
        let reading = group.host_bytes() as f64 / self.bandwidth;
        let total = |uploads: usize, on_host: f64| {
            let on_link = if uploads == 0 { 0.0 } else { link.delay + uploads as f64 * link.each };
            let on_host = on_host * slowness[size_class(count - uploads)].factor;
            let copy = if uploads < count { link.copy } else { 0.0 };
            copy + if link.overlaps { on_link.max(copy + on_host) } else { on_link + copy + on_host }
        };
        let (mut best, mut on_host) = ((count, 0.0), 0.0);
        for (uploads, rows) in misses.enumerate().rev() {
            on_host += reading + f64::from(rows - 1) * group.operations as f64 / self.operations;
            if total(uploads, on_host) < total(best.0, best.1) {
                best = (uploads, on_host);
            }
        }
        let (uploads, estimate) = best;
        if uploads > 0 {
            slowness[size_class(count - uploads + 1)].factor *= IDLE_CORRECTION;
        }
        self.awaited =
            (uploads < count).then_some(([rows as usize, count - uploads].map(size_class), estimate));
        uploads
    }

    /// Learns from the time of the host's latest share.
    pub fn host_took(&mut self, time: Duration) {
        if let Some(([rows, experts], estimate)) = self.awaited.take() {
            let Slowness { factor, trust } = &mut self.slowness[rows][experts];
            *factor *= (time.as_secs_f64() / (estimate * *factor)).clamp(trust.recip(), *trust);
            *trust = trust.powf(0.75).max(LATE_CORRECTION);
        }
    }
}

fn size_class(count: usize) -> usize {
    (count.next_power_of_two().ilog2() as usize).min(SIZE_CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use sinter_plan::offload::HostMatrix;

    use super::*;

    const LINK: LinkTime = LinkTime { delay: 0.0, each: 2.0, copy: 0.0, overlaps: true };

    /// The host reads an expert in a second, and each further row takes a tenth of that.
    fn uploads(split: &mut Split, misses: &[u32], link: LinkTime) -> usize {
        let group = WeightGroup {
            members: 64,
            matrices: vec![HostMatrix { offset: 0, bytes: 1000 }],
            wave: 1,
            repack_kernel: 0,
            blocks: 1,
            member_bytes: 1024,
            operations: 100,
            slots: 0,
            slots_offset: 0,
        };
        split.uploads(&group, 1, misses.iter().copied(), link)
    }

    fn split(host_share: Option<f64>) -> Split {
        let offload = Offload {
            staging: 0,
            pool: 1,
            wave_bytes: 0,
            groups: Vec::new(),
            host_bandwidth: 1000,
            host_operations: 1000,
        };
        Split::new(&offload, host_share)
    }

    #[test]
    fn both_sides_end_together() {
        let mut split = split(None);
        assert_eq!(uploads(&mut split, &[1; 9], LINK), 3);
        assert_eq!(uploads(&mut split, &[1], LINK), 0);
        assert_eq!(uploads(&mut split, &[500, 400, 300, 2, 1, 1], LINK), 3);
        assert_eq!(uploads(&mut split, &[1; 9], LinkTime { delay: 6.0, ..LINK }), 1);
        assert_eq!(uploads(&mut split, &[1; 9], LinkTime { copy: 9.0, ..LINK }), 9);
    }

    #[test]
    fn staged_copies_take_only_the_experts_for_which_they_beat_the_host() {
        assert_eq!(
            uploads(&mut split(None), &[30, 12, 10, 1, 1, 1, 1, 1, 1], LinkTime { overlaps: false, ..LINK }),
            2
        );
    }

    #[test]
    fn a_slow_host_gets_less_and_one_late_step_changes_little() {
        let mut split = split(None);
        assert_eq!(uploads(&mut split, &[1; 30], LINK), 10);
        for _ in 0..20 {
            let on_host = 30 - uploads(&mut split, &[1; 30], LINK);
            split.host_took(Duration::from_secs(4 * on_host as u64));
        }
        assert_eq!(uploads(&mut split, &[1; 30], LINK), 20);
        split.host_took(Duration::from_secs(5000));
        assert!((20..=21).contains(&uploads(&mut split, &[1; 30], LINK)));
    }

    #[test]
    fn a_fixed_share_holds_over_single_misses() {
        let mut split = split(Some(0.25));
        assert_eq!((0..8).map(|_| uploads(&mut split, &[1], LINK)).sum::<usize>(), 6);
    }
}
