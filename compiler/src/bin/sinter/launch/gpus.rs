//! Gives `sinter run` and `sinter serve` this machine's GPUs.

use anyhow::Result;
use sinter_compiler::{Options, add_every_gpu, resolve_vendors};

/// Budgets are multiples of this, so that small changes of free memory lead to the same plan.
const BUDGET_STEP_BYTES: u64 = 256 << 20;

/// Puts the local GPUs in place of absent targets, or of a plain vendor. Returns warnings.
pub fn add_local(options: &mut Options) -> Result<Vec<String>> {
    let constraints = &options.constraints;
    let wants_none =
        constraints.gpu_layers == Some(0) || constraints.gpus.as_ref().is_some_and(Vec::is_empty);
    let given: Vec<_> = options.targets.iter().map(|target| target.budget_bytes).collect();
    let mut warnings =
        if given.is_empty() && !wants_none { add_every_gpu(options) } else { resolve_vendors(options)? };
    for target in options.targets.iter_mut().filter(|target| !given.contains(&target.budget_bytes)) {
        target.budget_bytes = target.budget_bytes.map(|free| free - free % BUDGET_STEP_BYTES);
    }
    if options.targets.is_empty() {
        warnings.extend(drop_gpu_flags(options));
    }
    Ok(warnings)
}

fn drop_gpu_flags(options: &mut Options) -> Vec<String> {
    let constraints = &mut options.constraints;
    let has_layers = constraints.gpu_layers.take().is_some_and(|layers| layers > 0);
    let has_shares = !std::mem::take(&mut constraints.split).is_empty();
    let flags = [(has_layers, "-ngl"), (has_shares, "-ts")].into_iter().filter(|&(is_given, _)| is_given);
    flags.map(|(_, flag)| format!("{flag} has no effect: there is no GPU to use")).collect()
}

#[test]
fn without_a_gpu_its_flags_only_warn() {
    let mut options = Options::default();
    (options.constraints.gpu_layers, options.constraints.split) = (Some(99), vec![1.0, 1.0]);
    assert_eq!(drop_gpu_flags(&mut options).len(), 2);
    assert_eq!(options, Options::default());
}
