//! The state that a sequence keeps in its state slot: sliding windows and recurrent state.

use std::ops::Range;

use sinter_plan::{Address, Device, Limits, PAGE_POSITIONS, Region, Retention};

/// The caches of a plan that have a part for each state slot.
#[derive(Clone, Debug, Default)]
pub(crate) struct SlottedState {
    caches: Vec<SlottedCache>,
    pub checkpoint_bytes: u64,
    /// Rejected drafts may have been written this far past a sequence's end.
    drafts: u32,
}

#[derive(Clone, Copy, Debug)]
struct SlottedCache {
    device: usize,
    region: Region,
    page_bytes: u64,
    /// The window and the pages of a ring. Any other cache has one page.
    ring: Option<(u32, u32)>,
}

impl SlottedState {
    pub fn new(devices: &[Device], drafts: u32) -> Self {
        let mut caches = Vec::new();
        for (device, described) in devices.iter().enumerate() {
            for (index, cache) in (0..).zip(&described.caches) {
                let ring = match cache.retention {
                    _ if cache.only_drafts => continue,
                    Retention::All | Retention::Buffer => continue,
                    Retention::Ring { window, pages } => Some((window, pages)),
                    Retention::Summary => None,
                };
                caches.push(SlottedCache {
                    device,
                    region: Region::Cache(index),
                    page_bytes: cache.page_bytes,
                    ring,
                });
            }
        }
        let all = devices.iter().flat_map(|device| &device.caches);
        Self { caches, checkpoint_bytes: all.map(|cache| cache.checkpoint_bytes()).sum(), drafts }
    }

    /// One for each sequence, or none if the model has no such state.
    pub fn slots(&self, limits: Limits) -> u32 {
        if self.caches.is_empty() { 0 } else { limits.sequences }
    }

    /// Whether a state slot that has been written up to `peak` positions can go on from `length`.
    pub fn still_holds(&self, length: u32, peak: u32) -> bool {
        self.caches.iter().all(|cache| match cache.ring {
            Some(_) if length == peak => true,
            Some((window, pages)) => {
                peak + self.drafts - length.saturating_sub(window - 1) <= pages * PAGE_POSITIONS
            }
            None => length == peak,
        })
    }

    /// What the token after `length` positions reads of a state slot: each run of bytes with its device,
    /// its address there and its place in a checkpoint.
    pub fn runs(&self, slot: u32, length: u32) -> impl Iterator<Item = (usize, Address, Range<usize>)> + '_ {
        let runs = self
            .caches
            .iter()
            .flat_map(move |cache| cache.live_pages(slot, length).map(|pages| (cache, pages)));
        runs.filter(|(_, pages)| !pages.is_empty()).scan(0, |end, (cache, pages)| {
            let address = Address { region: cache.region, offset: u64::from(pages.start) * cache.page_bytes };
            let start = std::mem::replace(end, *end + pages.len() * cache.page_bytes as usize);
            Some((cache.device, address, start..*end))
        })
    }
}

impl SlottedCache {
    /// Two ranges, since a window may wrap around its ring.
    fn live_pages(&self, slot: u32, length: u32) -> [Range<u32>; 2] {
        let Some((window, pages)) = self.ring else { return [slot..slot + 1, 0..0] };
        let first = length.saturating_sub(window - 1) / PAGE_POSITIONS;
        let count = (length.div_ceil(PAGE_POSITIONS) - first).min(pages);
        let (start, end) = (first % pages, first % pages + count);
        [start..end.min(pages), 0..end.saturating_sub(pages)]
            .map(|run| slot * pages + run.start..slot * pages + run.end)
    }
}
