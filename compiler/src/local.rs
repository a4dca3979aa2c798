//! Makes targets of this machine's GPUs, in place of a plain `cuda`, `rocm` or `musa`.

use indicatif::HumanBytes;
use sinter_codegen::Machine;
use sinter_runtime::{GpuVendor, LocalGpu};

use crate::options::FoundGpu;
use crate::{Error, Options, Result, TargetSpec};

/// A GPU with less free memory is another program's.
const LEAST_FREE_BYTES: u64 = 1 << 30;

/// Of its memory's peak, what an H100's kernels read.
const REACHED_SHARE: f64 = 0.925;

/// A GPU, and its budget or why it cannot be used.
struct Candidate {
    gpu: LocalGpu,
    budget: Result<Option<u64>, Unused>,
}

enum Unused {
    /// `--device` leaves it out.
    Unwanted,
    Because(String),
}

/// Replaces each plain vendor by a target for each of its GPUs. Gives a note on each GPU that is left out.
pub fn resolve_vendors(options: &mut Options) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for vendor in GpuVendor::ALL {
        let name = vendor.name();
        let Some(index) = options.targets.iter().position(|target| target.name == name) else { continue };
        if options.targets.iter().filter(|other| other.name.starts_with(name)).count() > 1 {
            return Err(Error::Refused(format!(
                "target `{name}` stands for all local GPUs, so it must be the only {name} target"
            )));
        }
        let refuse = |reason: String| {
            let example = ["cuda:sm_90", "rocm:gfx1100", "musa:mp_22"][vendor as usize];
            Error::Refused(format!(
                "target `{name}`: {reason}; to compile without a GPU, name its architecture, as in {example}"
            ))
        };
        let budget = options.targets.remove(index).budget_bytes;
        let candidates = examine(vendor.gpus().map_err(refuse)?, budget, options);
        let unused = reasons(&candidates);
        if !unused.is_empty() && candidates.iter().all(|candidate| candidate.budget.is_err()) {
            return Err(refuse(unused.join("; ")));
        }
        notes.extend(unused);
        add_targets(options, index, &candidates, budget.is_none());
    }
    Ok(notes)
}

/// Adds a target for each usable GPU of any vendor. Gives a note on each driver and GPU that is left out.
pub fn add_every_gpu(options: &mut Options) -> Vec<String> {
    let mut notes = Vec::new();
    for vendor in GpuVendor::ALL.into_iter().filter(|vendor| vendor.is_installed()) {
        let gpus = vendor.gpus().unwrap_or_else(|reason| {
            notes.push(reason);
            Vec::new()
        });
        let candidates = examine(gpus, None, options);
        notes.extend(reasons(&candidates));
        add_targets(options, options.targets.len(), &candidates, true);
    }
    notes
}

/// Only a GPU that may be used, and has no `budget`, gets a context.
fn examine(gpus: Vec<LocalGpu>, budget: Option<u64>, options: &Options) -> Vec<Candidate> {
    let budget_of = |gpu: &LocalGpu| {
        let names = options.constraints.gpus.as_ref();
        if names.is_some_and(|names| !names.iter().any(|name| name.eq_ignore_ascii_case(&gpu.name))) {
            return Err(Unused::Unwanted);
        }
        Machine::parse(&gpu.exact_target(), options.cpu_codegen)
            .map_err(|error| Unused::Because(error.to_string()))?;
        if budget.is_some() {
            return Ok(budget);
        }
        match gpu.free_bytes().map_err(Unused::Because)? {
            Some(free @ ..LEAST_FREE_BYTES) => {
                Err(Unused::Because(format!("only {} of it is free", HumanBytes(free))))
            }
            free => Ok(free),
        }
    };
    gpus.into_iter().map(|gpu| Candidate { budget: budget_of(&gpu), gpu }).collect()
}

fn reasons(candidates: &[Candidate]) -> Vec<String> {
    let reason = |candidate: &Candidate| match &candidate.budget {
        Err(Unused::Because(reason)) => Some(format!("{} is not used: {reason}", candidate.gpu.name)),
        _ => None,
    };
    candidates.iter().filter_map(reason).collect()
}

/// Inserts the targets of one vendor's GPUs, and keeps placement off those that cannot be used.
fn add_targets(options: &mut Options, index: usize, candidates: &[Candidate], are_budgets_measured: bool) {
    let target = |Candidate { gpu, budget }: &Candidate| {
        budget.as_ref().ok().map(|&budget_bytes| TargetSpec { name: gpu.exact_target(), budget_bytes })
    };
    // A target's place gives its GPU's number, so one that is left out still needs a target that compiles.
    if let Some(stand_in) = candidates.iter().find_map(target) {
        let targets =
            candidates.iter().map(|candidate| target(candidate).unwrap_or_else(|| stand_in.clone()));
        options.targets.splice(index..index, targets);
    }
    for Candidate { gpu, budget } in candidates {
        let name = gpu.name.clone();
        if budget.is_err() {
            options
                .constraints
                .gpus
                .iter_mut()
                .for_each(|names| names.retain(|own| !own.eq_ignore_ascii_case(&name)));
            options.unusable_gpus.push(name);
            continue;
        }
        // The user's own figure comes later, and so wins.
        let bandwidth = gpu.peak_gbps.map(|peak| (name.clone(), peak * REACHED_SHARE * 1e9));
        options.constraints.bandwidths.splice(..0, bandwidth);
        let is_integrated = gpu.is_integrated;
        options.found_gpus.push(FoundGpu {
            name,
            is_integrated,
            has_free_memory_as_budget: are_budgets_measured,
        });
    }
}
