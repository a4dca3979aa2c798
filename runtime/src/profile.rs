//! Time spent in each kernel.

use std::collections::BTreeMap;
use std::time::Duration;

use sinter_plan::Device;

/// The launches of one kernel, or the copies in one direction, while a profile ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelTime {
    pub device: String,
    pub kernel: String,
    pub calls: u64,
    pub total: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Kernel(u32),
    Upload,
    Download,
}

#[derive(Default)]
pub(crate) struct Profile {
    totals: BTreeMap<(usize, Activity), (u64, Duration)>,
}

impl Profile {
    pub fn add(&mut self, device: usize, activity: Activity, time: Duration) {
        let (calls, total) = self.totals.entry((device, activity)).or_default();
        *calls += 1;
        *total += time;
    }

    pub fn finish(self, devices: &[Device]) -> Vec<KernelTime> {
        let describe = |((device, activity), (calls, total))| {
            let device: &Device = &devices[device];
            let kernel = match activity {
                Activity::Kernel(kernel) => &device.kernels[kernel as usize].name,
                Activity::Upload => "(upload)",
                Activity::Download => "(download)",
            };
            KernelTime { device: device.name.clone(), kernel: kernel.into(), calls, total }
        };
        let mut times: Vec<_> = self.totals.into_iter().map(describe).collect();
        times.sort_by_key(|time| std::cmp::Reverse(time.total));
        times
    }
}
