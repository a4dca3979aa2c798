//! Finds the plan for a job in the cache, or compiles it there.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish};
use sinter_codegen::Machine;
use sinter_compiler::{Error, Model, Options, Report, Weights, compile_models, dry_run_models, import};
use sinter_plan::PlanError;

use super::context::Request;
use super::gpus;
use crate::cache::{Cache, Choice, InUse, Key};
use crate::job::Job;
use crate::{tell, warn};

/// Says in two lines what it chose.
pub fn prepare(mut job: Job, request: &Request, cache: &Cache, limit: u64) -> Result<InUse> {
    warn(&gpus::add_local(&mut job.options)?);
    if job.options.weights == Weights::Embed {
        job.options.weights = Weights::Shared;
    }
    let model_bytes: u64 = job.models().iter().flat_map(Model::tensors).map(|tensor| tensor.bytes).sum();
    let host = Machine::host(job.options.cpu_codegen)?;
    let host_room = if request.is_open() { host_room(&job.options, model_bytes) } else { 0 };

    let shelf = cache.shelf(&job.main.files()[0].name, &job.files()?)?;
    let question = Key::of(&(&job.options, job.settings(), request, &host, host_room));
    if let Some(choice) = shelf.recall(&question)
        && let Some(plan) = shelf.take(&choice.plan)
    {
        announce(&choice, "from the cache");
        return Ok(plan);
    }

    let job = job.adapted()?;
    let spinner = spinner("Fitting the model to this machine");
    let dry_run = |options: &Options| dry_run_models(job.models(), options);
    let trained = trained_context(&job.main);
    let (options, report) = match job.options.pooling.is_some() || import::embeds(&job.main) {
        // Texts share no KV pool, so -c is the longest of them.
        true => {
            let context = job.options.context.map(|context| context.min(trained));
            let options = Options { context, ..job.options.clone() };
            dry_run(&options).map(|report| (options, report))?
        }
        false => request.fit(&job.options, trained, host_room, dry_run)?,
    };
    drop(spinner);
    let mut choice = Choice {
        plan: Key::of(&(without_budgets(&options), job.settings(), placement(&report), &host)),
        lines: [model_line(&report), context_line(&report)],
        warnings: report.warnings,
    };

    // Another start may be compiling the same plan, so look again once that has ended.
    let found = shelf.take(&choice.plan);
    let _lock = found.is_none().then(|| shelf.lock()).transpose()?;
    let plan = match found.or_else(|| shelf.take(&choice.plan)) {
        Some(plan) => {
            announce(&choice, "from the cache");
            plan
        }
        None => {
            announce(&choice, &format!("compiling into {}", cache.folder().display()));
            if !shelf.has_weights() {
                cache.trim(limit.saturating_sub(model_bytes));
            }
            let path = shelf.plan_path(&choice.plan);
            let compiled = compile_models(job.models(), &options, &path).map_err(advise_on_space)?;
            // Some need the weights to be read.
            let late: Vec<_> =
                compiled.warnings.into_iter().filter(|new| !choice.warnings.contains(new)).collect();
            warn(&late);
            choice.warnings.extend(late);
            shelf.take(&choice.plan).ok_or_else(|| anyhow!("cannot read {} back", path.display()))?
        }
    };
    shelf.remember(&question, &choice);
    Ok(plan)
}

/// It shows only on a terminal, and clears itself when dropped.
fn spinner(message: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Up to half of the memory that the weights leave free. It is a power of two, so that it seldom changes.
fn host_room(options: &Options, model_bytes: u64) -> u64 {
    let gpus = options.targets.iter().filter(|target| !target.name.starts_with("cpu"));
    let on_host =
        gpus.fold(model_bytes, |left, gpu| left.saturating_sub(gpu.budget_bytes.unwrap_or(u64::MAX)));
    let free = sinter_runtime::free_bytes().unwrap_or(0).saturating_sub(on_host);
    (free / 2).checked_ilog2().map_or(0, |power| 1 << power)
}

/// The importer refuses a model that does not say.
fn trained_context(model: &Model) -> u32 {
    let architecture: &str = model.metadata().require("general.architecture").unwrap_or_default();
    model.metadata().require(&format!("{architecture}.context_length")).unwrap_or(0).max(1)
}

/// Budgets matter to a plan only through its [`placement`].
fn without_budgets(options: &Options) -> Options {
    let mut options = options.clone();
    options.targets.iter_mut().for_each(|target| target.budget_bytes = None);
    options
}

fn placement(report: &Report) -> impl std::fmt::Debug + use<> {
    let mut devices = report.devices.clone();
    devices.iter_mut().for_each(|device| (device.budget_bytes, device.driver_bytes) = (0, 0));
    (devices, report.entry_points.clone())
}

fn model_line(report: &Report) -> String {
    let used = report.devices.iter().filter(|device| device.weights_bytes > 0);
    let places: Vec<String> =
        used.map(|device| format!("{} on {}", HumanBytes(device.weights_bytes), device.name)).collect();
    format!("{} ({}), {}", report.model.name, report.model.architecture, places.join(", "))
}

fn context_line(report: &Report) -> String {
    let (context, slots, pool) = (report.limits.context, report.limits.sequences, report.kv_tokens);
    if report.embedding.is_some() {
        return format!("texts of up to {context} tokens, in batches of {}", report.limits.step_tokens);
    }
    let tokens = match slots {
        1 => format!("a context of {context} tokens"),
        _ if u64::from(pool) >= u64::from(context) * u64::from(slots) => {
            format!("{slots} slots of {context} tokens")
        }
        _ => format!("{slots} slots of up to {context} tokens, {pool} in all"),
    };
    format!(
        "{tokens} ({} of KV cache)",
        HumanBytes(report.devices.iter().map(|device| device.kv_bytes).sum())
    )
}

fn announce(Choice { lines: [model, context], warnings, .. }: &Choice, source: &str) {
    warn(warnings);
    tell(&format!("model  {model}\nplan   {context}, {source}\n"));
}

fn advise_on_space(error: Error) -> anyhow::Error {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    match &error {
        Error::Plan(PlanError::Write { cause, .. })
            if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
        {
            anyhow!(
                "{error}; `sinter cache clear` frees space, XDG_CACHE_HOME moves the cache, and --weights external \
                 needs almost none"
            )
        }
        _ => error.into(),
    }
}
