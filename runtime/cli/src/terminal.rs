//! What `generate` and `chat` share: the user's texts on the way in, and the answer on the way out.

use std::io::{self, IsTerminal, StdoutLock, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use sinter_text::{LongStart, Tokenizer, read_text_file};

#[derive(clap::Args)]
#[group(id = "system", multiple = false)]
pub struct SystemArguments {
    /// A system message; also -sys
    #[arg(long, alias = "system", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// A file that holds the system message; also -sysf
    #[arg(long, value_name = "FILE")]
    system_prompt_file: Option<PathBuf>,
}

impl SystemArguments {
    pub fn text(&self, tokenizer: &Tokenizer, context: u32) -> Result<Option<String>> {
        let text =
            self.system_prompt_file.as_deref().map(read_prompt).transpose()?.or(self.system_prompt.clone());
        check_start("the system message", text.as_deref().unwrap_or_default(), tokenizer, context)?;
        Ok(text)
    }
}

/// Refuses a huge text by its start, since tokenizing all of it takes seconds.
pub fn check_start(what: &str, text: &str, tokenizer: &Tokenizer, context: u32) -> Result<()> {
    let Some(LongStart { bytes, tokens }) = tokenizer.long_start(text, context) else { return Ok(()) };
    bail!("the first {bytes} bytes of {what} have {tokens} tokens, and the context holds {context}")
}

/// Editors end a file with a line break, which llama.cpp drops too.
pub fn read_prompt(file: &Path) -> Result<String> {
    let mut text = read_text_file(file)?;
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    Ok(text)
}

/// Writes an answer to standard output as it is made.
pub struct Printer {
    output: StdoutLock<'static>,
    is_terminal: bool,
    outcome: io::Result<()>,
}

impl Printer {
    pub fn new() -> Self {
        let output = io::stdout().lock();
        Self { is_terminal: output.is_terminal(), output, outcome: Ok(()) }
    }

    /// Breaks once the output has failed.
    pub fn print(&mut self, text: &str) -> ControlFlow<()> {
        let text = harmless(text, self.is_terminal);
        if self.outcome.is_ok() {
            self.outcome = self.output.write_all(text.as_bytes()).and_then(|()| self.output.flush());
        }
        if self.outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Writes reasoning to standard error, dimmed on a terminal.
    pub fn print_aside(&self, text: &str) {
        let is_terminal = io::stderr().is_terminal();
        let [dim, plain] = if is_terminal { ["\x1b[2m", "\x1b[0m"] } else { ["", ""] };
        write!(io::stderr(), "{dim}{}{plain}", harmless(text, is_terminal)).ok();
    }

    pub fn finish(self) -> io::Result<()> {
        self.outcome
    }
}

/// A model's text must not be able to send a terminal commands.
fn harmless(text: &str, is_terminal: bool) -> String {
    text.replace(|c: char| is_terminal && c.is_control() && !c.is_ascii_whitespace(), "\u{fffd}")
}
