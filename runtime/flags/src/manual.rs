//! Shell completions and manual pages. `sinter` compiles this file too.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap_complete::Shell;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the completion script for a shell
    Completions { shell: Shell },
    /// Write the manual pages to a folder
    Manual { folder: PathBuf },
}

impl Command {
    pub fn run(&self, mut program: clap::Command) -> Result<()> {
        match self {
            Self::Completions { shell } => {
                // The generator would panic on a failed write.
                let (name, mut script) = (program.get_name().to_owned(), Vec::new());
                clap_complete::generate(*shell, &mut program, name, &mut script);
                match io::stdout().write_all(&script) {
                    Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                    _ => Ok(()),
                }
            }
            Self::Manual { folder } => fs::create_dir_all(folder)
                .and_then(|()| clap_mangen::generate_to(program, folder))
                .map_err(|error| anyhow!("cannot write to {}: {error}", folder.display())),
        }
    }
}
