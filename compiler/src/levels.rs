//! Plans with code for several processors or GPUs over one set of weights, as in `cpu:x86-64-v2,x86-64-v4` or
//! `cuda:sm_86,sm_89`.

use std::cmp::Reverse;

use sinter_codegen::Machine;
use sinter_plan::DeviceKind;

use crate::{Error, Options, Result};

/// Each has a manifest and code of its own.
const MOST_LEVELS: usize = 32;

/// The options once for each choice from the targets' lists, the most capable first. Devices with the
/// same list make the same choice.
pub fn each_level(options: &Options) -> Result<Vec<Options>> {
    let mut lists: Vec<&str> = Vec::new();
    for name in options.targets.iter().map(|spec| spec.name.as_str()) {
        if name.contains(',') && !lists.contains(&name) {
            lists.push(name);
        }
    }
    // A reader expects the levels of one host to lie together.
    lists.sort_by_key(|list| !list.starts_with("cpu"));
    let mut levels = vec![options.clone()];
    for list in lists {
        let choices = choices(list, options)?;
        if levels.len() * choices.len() > MOST_LEVELS {
            return Err(Error::Refused(format!(
                "the targets' lists make more than {MOST_LEVELS} combinations"
            )));
        }
        let choose = |level: &Options, choice: &String| {
            let mut level = level.clone();
            level
                .targets
                .iter_mut()
                .filter(|spec| spec.name == list)
                .for_each(|spec| spec.name.clone_from(choice));
            level
        };
        levels = levels.iter().flat_map(|level| choices.iter().map(|choice| choose(level, choice))).collect();
    }
    Ok(levels)
}

/// The distinct targets of a list, the most capable first.
fn choices(list: &str, options: &Options) -> Result<Vec<String>> {
    let Some((vendor @ ("cpu" | "cuda" | "rocm"), names)) = list.split_once(':') else {
        return Err(Error::Refused(format!(
            "target `{list}`: only cpu:, cuda: and rocm: take a list of names; give each device its own --target"
        )));
    };
    let mut choices = Vec::new();
    for name in names.split(',') {
        if name.is_empty() {
            return Err(Error::Refused(format!("target `{list}`: a processor's name is missing")));
        }
        let target = format!("{vendor}:{name}");
        let kind = Machine::parse(&target, options.cpu_codegen)?.device_kind();
        if choices.iter().all(|(other, _)| *other != kind) {
            choices.push((kind, target));
        }
    }
    choices.sort_by_key(|(kind, _)| {
        Reverse(match kind {
            DeviceKind::Cpu(host) => host.features.len(),
            DeviceKind::Cuda { capability, .. } => *capability as usize,
            // Code that fixes more settings runs on fewer GPUs.
            DeviceKind::Rocm { architecture, .. } => architecture.matches(':').count(),
            _ => 0,
        })
    });
    Ok(choices.into_iter().map(|(_, target)| target).collect())
}
