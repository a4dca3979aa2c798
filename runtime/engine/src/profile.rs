//! Time spent in each kernel.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use sinter_plan::{Device, Work};

/// The launches of one kernel, or the copies in one direction, while a profile ran.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelTime {
    pub device: String,
    pub kernel: String,
    pub calls: u64,
    pub total: Duration,
    /// When each call ran, on a clock that counts only the time inside calls.
    pub launches: Vec<Range<Duration>>,
    /// What one call must do. It is zero for a copy.
    #[doc(hidden)]
    pub work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Kernel(u32),
    Upload,
    Download,
    /// A GPU's wait for weights from the host.
    AwaitWeights,
}

#[derive(Default)]
pub(crate) struct Profile {
    launches: BTreeMap<(usize, Activity), Vec<Range<Duration>>>,
    clock: Duration,
}

impl Profile {
    pub fn add(&mut self, device: usize, activity: Activity, time: Duration) {
        self.launches.entry((device, activity)).or_default().push(self.clock..self.clock + time);
        self.clock += time;
    }

    pub fn finish(self, devices: &[Device]) -> Vec<KernelTime> {
        let describe = |((device, activity), launches): (_, Vec<Range<Duration>>)| {
            let device: &Device = &devices[device];
            let kernel = match activity {
                Activity::Kernel(kernel) => &device.kernels[kernel as usize].name,
                Activity::Upload => "(upload)",
                Activity::Download => "(download)",
                Activity::AwaitWeights => "(weights from the host)",
            };
            let work = match activity {
                Activity::Kernel(kernel) => device.kernels[kernel as usize].work,
                _ => Work::default(),
            };
            let (calls, total) =
                (launches.len() as u64, launches.iter().map(|span| span.end - span.start).sum());
            KernelTime { device: device.name.clone(), kernel: kernel.into(), calls, total, launches, work }
        };
        let mut times: Vec<_> = self.launches.into_iter().map(describe).collect();
        times.sort_by_key(|time| std::cmp::Reverse(time.total));
        times
    }
}
