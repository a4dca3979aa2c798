//! The commands of `sinter-run`, which `sinter run` and `sinter serve` also call.
//!
//! This library is internal to Sinter, and all of it may change in any release.

#![doc(hidden)]

mod bench;
mod ceilings;
mod chat;
mod check;
mod doctor;
mod embed;
mod generate;
mod history;
mod images;
mod load;
mod logits;
mod npy;
mod perplexity;
mod profile;
mod progress;
mod sampling;
mod schema;
mod serve;
mod supervisor;
mod template;
mod terminal;
mod trace;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Runs a plan made by `sinter compile`.
#[derive(Parser)]
#[command(name = "sinter-run", version)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Continue a prompt, and print the new text
    Generate(generate::Arguments),
    /// Talk with the model in the terminal
    Chat(chat::Arguments),
    /// Answer the APIs of OpenAI, Anthropic and llama-server over HTTP
    Serve(serve::Arguments),
    /// Write a vector for each line of a file as a NumPy array
    Embed(embed::Arguments),
    /// Measure tokens per second in prefill and decode
    Bench(bench::Arguments),
    /// Show the time spent in each kernel
    Profile(profile::Arguments),
    /// Write the logits of a list of token ids as a NumPy array
    Logits(logits::Arguments),
    /// Measure how well the plan predicts a text, as llama-perplexity does
    Perplexity(perplexity::Arguments),
    /// Check every byte of a plan, and its signature, without running it
    Check(check::Arguments),
    /// Describe and measure this machine, and run a plan's self-tests: what a bug report needs
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Manual(sinter_flags::manual::Command),
}

/// Reports a failure on standard error.
pub fn run(arguments: Arguments) -> ExitCode {
    let result = match arguments.command {
        Command::Generate(arguments) => generate::run(&arguments),
        Command::Chat(arguments) => chat::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Embed(arguments) => embed::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Profile(arguments) => profile::run(&arguments),
        Command::Logits(arguments) => logits::run(&arguments),
        Command::Perplexity(arguments) => perplexity::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Manual(command) => command.run(Arguments::command()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when that is closed.
fn note(line: impl std::fmt::Display) {
    writeln!(io::stderr(), "{line}").ok();
}
