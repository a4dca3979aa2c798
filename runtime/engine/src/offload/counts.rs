//! Counts of hits, misses and bytes, for profiles and metrics.

/// What has become of the host's weights since the plan was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffloadCounts {
    /// Each expert counts once in each step that uses it: as found in a GPU's cache,
    pub hits: u64,
    /// as uploaded for that step,
    pub uploads: u64,
    /// or as computed by the host beside those.
    pub on_host: u64,
    /// The bytes of weights that went to GPUs.
    pub link_bytes: u64,
}

impl OffloadCounts {
    /// The share of the experts that were in a cache, unless none were asked for.
    pub fn hit_rate(&self) -> Option<f64> {
        let all = self.hits + self.uploads + self.on_host;
        (all > 0).then(|| self.hits as f64 / all as f64)
    }

    /// What has been counted after `earlier`.
    #[doc(hidden)]
    pub fn since(self, earlier: Self) -> Self {
        self.zip(earlier, u64::saturating_sub)
    }

    pub(crate) fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            hits: join(self.hits, other.hits),
            uploads: join(self.uploads, other.uploads),
            on_host: join(self.on_host, other.on_host),
            link_bytes: join(self.link_bytes, other.link_bytes),
        }
    }
}
