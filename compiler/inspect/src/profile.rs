//! Reads what `sinter-run profile --json` prints.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{Error, Inspection, Result, plain};

/// Each phase by its name.
#[derive(Serialize, Deserialize)]
pub struct Profile(BTreeMap<String, Phase>);

#[derive(Serialize, Deserialize)]
struct Phase {
    tokens: u32,
    steps: u32,
    kernels: Vec<KernelTime>,
}

#[derive(Serialize, Deserialize)]
struct KernelTime {
    device: String,
    kernel: String,
    mean_us: f64,
    share: f64,
    gbps: Option<f64>,
    limit_share: Option<f64>,
    limited_by: Option<String>,
}

impl Profile {
    /// Refuses the profile of another plan.
    pub fn parse(json: &[u8], inspection: &Inspection) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let profile: Self = serde_json::from_slice(json).map_err(|error| {
            Error(format!(
                "it is not the output of `sinter-run profile --json`: {}",
                plain(&error.to_string())
            ))
        })?;
        let launches = inspection.all_launches();
        let known: HashSet<_> =
            launches.filter_map(|launch| Some((&launch.device, launch.kernel.as_ref()?))).collect();
        // The names of copies are in parentheses.
        let is_foreign = |time: &&KernelTime| {
            !time.kernel.starts_with('(') && !known.contains(&(&time.device, &time.kernel))
        };
        match profile.0.values().flat_map(|phase| &phase.kernels).find(is_foreign) {
            Some(time) => Err(Error(plain(&format!(
                "it is the profile of another plan: this one has no kernel {} on {}",
                time.kernel, time.device
            )))),
            None => Ok(profile),
        }
    }
}
