//! The `sinter` command.

mod arguments;
mod cache;
mod changes;
mod emit_code;
mod input;
mod inspect;
mod job;
mod launch;

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish};
use sinter_compiler::{compile_models, dry_run_models};
use sinter_flags::files;
use sinter_plan::{PlanFile, PrivateKey, PublicKey};
use sinter_text::EncodeOptions;

use arguments::{Compile, Sign, Tokenize, Verify};
use input::Hub;
use inspect::{Diff, Inspect};
use job::Job;
use launch::Launch;

const LARGEST_TEXT_MIB: u64 = 256;

/// Runs GGUF language models, and compiles them to plans that sinter-run executes.
#[derive(Parser)]
#[command(name = "sinter", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt with a model, or chat with it
    Run(Launch),
    /// Serve a model over HTTP; takes llama-server's command line
    Serve(Launch),
    /// Compile a model to a plan
    Compile(Compile),
    /// Show the graphs, memory and kernels of a model or a plan
    Inspect(Inspect),
    /// Show what changed in fusion, placement and memory between two plans
    Diff(Diff),
    /// Run a plan's kernels one by one, and name the first that differs from the reference
    Verify(Verify),
    /// Print the token ids of a file
    Tokenize(Tokenize),
    /// Sign a plan in place, for `sinter-run --trust`
    Sign(Sign),
    /// List or clear the plans that `run` and `serve` have compiled
    #[command(subcommand)]
    Cache(cache::Command),
    #[command(flatten)]
    Manual(sinter_flags::manual::Command),
}

fn main() -> ExitCode {
    files::fail_writes_past_the_size_limit();
    run().unwrap_or_else(|error| {
        tell(&format!("error: {error}\n"));
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let program = launch::complete(CommandLine::command());
    let parsed = sinter_flags::parse_for(program.clone());
    let outcome = match CommandLine::from_arg_matches(&parsed.matches)?.command {
        Command::Run(launch) | Command::Serve(launch) => return launch.run(&program, &parsed),
        Command::Compile(arguments) => compile(&arguments),
        Command::Inspect(arguments) => arguments.run(),
        Command::Diff(arguments) => arguments.run(),
        Command::Verify(arguments) => verify(&arguments),
        Command::Tokenize(arguments) => tokenize(&arguments),
        Command::Sign(arguments) => sign(&arguments),
        Command::Cache(command) => command.run(),
        Command::Manual(command) => command.run(program),
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

fn compile(arguments: &Compile) -> Result<()> {
    let job = Job::open(&arguments.input, &arguments.choices)?.adapted()?;
    let started = Instant::now();
    let output = arguments.output.as_ref().filter(|_| !arguments.dry_run);
    let report = match output {
        Some(output) => compile_models(job.models(), &job.options, output)?,
        None => dry_run_models(job.models(), &job.options)?,
    };
    let seconds = started.elapsed().as_secs_f64();
    if let (Some(output), Some(folder)) = (output, &arguments.emit_code) {
        emit_code::write(&PlanFile::open(output)?, folder)?;
    }

    warn(&report.warnings);
    if arguments.json {
        print(&format!("{}\n", serde_json::to_string_pretty(&report)?))?;
    }
    match output.zip(report.plan_bytes) {
        Some((output, bytes)) => {
            tell(&format!(
                "{report}plan     {}, {}, in {seconds:.1} s\n",
                output.display(),
                HumanBytes(bytes)
            ));
        }
        None if arguments.json => {}
        None => print(&report.to_string())?,
    }
    Ok(())
}

fn verify(arguments: &Verify) -> Result<()> {
    let trust = arguments.trust.iter().map(PublicKey::read).collect::<Result<Vec<_>, _>>()?.concat();
    let options = sinter_runtime::Options { trust, cards: arguments.device.clone(), ..Default::default() };
    let (plan, mut model) = (options.open(&arguments.plan)?, Hub::default().open(&arguments.model)?);
    sinter_compiler::add_adapters(&mut model, &arguments.adapters.open(&Hub::default())?)?;
    let verification = sinter_compiler::verify(&plan, &model, &options)?;
    if let Some(difference) = verification.difference {
        bail!("{difference}");
    }
    let (launches, percent) = (verification.launches, 100.0 * verification.largest_error);
    print(&format!("all {launches} launches agree with the reference; the largest error is {percent:.2}%\n"))
}

fn sign(arguments: &Sign) -> Result<()> {
    let key = PrivateKey::read(&arguments.key)?;
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    let plan = sinter_plan::sign(&arguments.plan, &key, &move |done, total| {
        bar.set_length(total >> 20);
        bar.set_position(done >> 20);
    })?;
    if plan.has_external_weights() {
        warn(&["the weights are external, so the signature covers only the header of their GGUF".into()]);
    }
    tell(&format!("signed {} with {}\n", arguments.plan.display(), key.public_key()));
    Ok(())
}

fn tokenize(arguments: &Tokenize) -> Result<()> {
    let model = arguments.input.open()?;
    let tokenizer = sinter_compiler::tokenizer(&model)?;
    warn(tokenizer.warnings());

    let text = read_at_most(&arguments.file, LARGEST_TEXT_MIB)
        .map_err(|error| anyhow!("cannot read {}: {error}", arguments.file.display()))?;

    let options =
        EncodeOptions { add_special: !arguments.no_bos, parse_special: !arguments.no_parse_special };
    let mut line = String::new();
    for id in tokenizer.encode(text, options) {
        write!(line, "{id} ")?;
    }
    line.pop();
    print(&(line + "\n"))
}

fn read_at_most(path: &Path, mebibytes: u64) -> Result<Vec<u8>> {
    let (mut bytes, most_bytes) = (Vec::new(), mebibytes << 20);
    File::open(path)?.take(most_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most_bytes, "it is longer than {mebibytes} MiB");
    Ok(bytes)
}

/// A reader that leaves early, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write to standard output: {error}")
        }
        _ => Ok(()),
    }
}

fn warn(warnings: &[String]) {
    for warning in warnings {
        tell(&format!("warning: {warning}\n"));
    }
}

/// Unlike `eprint!`, it does not panic when standard error is closed.
fn tell(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
