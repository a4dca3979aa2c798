//! `sinter run` and `sinter serve`: compile a model or reuse its plan, and hand that to the runner.

mod context;
mod gpus;
mod plan;
mod runner;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{Args, Command};
use sinter_compiler::Weights;
use sinter_flags::{Origin, Parsed, files};
use sinter_plan::PlanFile;

use crate::arguments::Choices;
use crate::cache::{Cache, Limit};
use crate::input::Input;
use crate::job::Job;
use crate::warn;
use context::{Request, Sharing};
use runner::Runner;

#[derive(Args)]
pub struct Launch {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    limit: Limit,
    #[command(flatten)]
    choices: Choices,
    #[command(flatten)]
    sharing: Sharing,
}

/// Gives `run` and `serve` the runner's flags, beside those of [`Launch`].
pub fn complete(program: Command) -> Command {
    let explain = |command: Command, slots: &str| {
        let context =
            "Tokens of context for all slots together; 0 for the trained context [default: what fits]";
        let targets = "A device, as for `sinter compile` [default: this machine's CPU and GPUs]";
        (command.args_override_self(true).allow_negative_numbers(true).version(env!("CARGO_PKG_VERSION")))
            .mut_arg("context", |flag| flag.help(context))
            .mut_arg("sequences", |flag| flag.help(slots.to_owned()).hide_default_value(true))
            .mut_arg("targets", |flag| flag.help(targets))
    };
    let serving_slots = "(-np) Slots, which divide the context among them [default: 4, which share it]";
    program
        .mut_subcommand("run", |run| {
            runner::add_flags(explain(run, "(-np) Slots [default: 1]"), &["generate", "chat"])
        })
        .mut_subcommand("serve", |serve| runner::add_flags(explain(serve, serving_slots), &["serve"]))
}

impl Launch {
    pub fn run(mut self, program: &Command, parsed: &Parsed) -> Result<ExitCode> {
        let mut runner = Runner::new(program, parsed);
        let options = self.choices.options();
        let slots = runner.origin("parallel").map(|_| options.sequences);
        let request = Request::new(&options, slots, &self.sharing, runner.serves());
        let path = self.input.path()?;
        if files::is_plan(&path) {
            lower_limits(&mut runner, &request, &PlanFile::open(&path)?)?;
            return Ok(sinter_run::run(runner.arguments(&path)));
        }

        runner.leave_out_compile_flags();
        if runner.serves() && runner.origin("alias").is_none() {
            runner.set("alias", self.input.name());
        }
        // Bad usage is refused before anything is downloaded.
        runner.arguments(&path);
        if runner.origin("trust").is_some() {
            bail!("--trust is for a signed plan, and {} is a model", path.display());
        }

        self.input.hub.trusts_recent_listing = true;
        let job = Job::open(&self.input, &self.choices)?;
        if job.options.weights == Weights::External {
            runner.set("gguf", &job.main.files()[0].path);
        }
        let cache = Cache::of_user()?;
        let plan = plan::prepare(job, &request, &cache, self.limit.bytes)?;
        cache.trim(self.limit.bytes);
        Ok(sinter_run::run(runner.arguments(&plan.path)))
    }
}

/// For a MODEL that is a plan already. The runner's `-c` is that of one slot.
fn lower_limits(runner: &mut Runner, request: &Request, plan: &PlanFile) -> Result<()> {
    let reason = format!(
        "is fixed in {}; give the model instead, or recompile with `sinter compile`",
        plan.path().display()
    );
    for origin in runner.compile_only_flags() {
        match origin {
            Origin::Typed(flag) => runner.refuse_usage(format!("{flag} {reason}")),
            Origin::Variable(name) => warn(&[format!("{name} is ignored, since it {reason}")]),
        }
    }
    if plan.pooling().is_some() {
        return Ok(());
    }
    let capacity = plan.manifest().capacity();
    let Some(size) = request.fixed_size(capacity.limits.context) else { return Ok(()) };
    let most = capacity.kv_tokens();
    if size.pool.is_some_and(|pool| pool > most) && runner.origin("kv-tokens").is_none() {
        bail!("-c asks for more than the {most} tokens of this plan's KV pool; recompile it for more");
    }
    let context = if size.pool.is_some() { size.context.min(capacity.limits.context) } else { size.context };
    for (flag, tokens) in [("ctx-size", Some(context)), ("kv-tokens", size.pool)] {
        if let Some(tokens) = tokens {
            runner.set(flag, OsString::from(tokens.to_string()));
        }
    }
    Ok(())
}
