//! Shell completions and manual pages.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::files;

/// The page of `sinter run`, whose usual name is the runner's.
const RUN_PAGE: &str = "sinter_run";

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
                    Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                        Err(anyhow!("cannot write to standard output: {error}"))
                    }
                    _ => Ok(()),
                }
            }
            Self::Manual { folder } => {
                fs::create_dir_all(folder).map_err(files::cannot_write(folder))?;
                let mut program = program.disable_help_subcommand(true);
                if program.find_subcommand("run").is_some() {
                    program = program.mut_subcommand("run", |run| run.display_name(RUN_PAGE));
                }
                program.build();
                files::write_all(&pages(&program, folder)?)
            }
        }
    }
}

/// Those of a command and of all below it.
fn pages(command: &clap::Command, folder: &Path) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    let (page, mut text) = (Man::new(command.clone()), Vec::new());
    page.render(&mut text)?;
    // The list of subcommands spells their pages by itself.
    let text = String::from_utf8_lossy(&text).replace(r"sinter\-run(1)", &format!("{RUN_PAGE}(1)"));
    let mut all = vec![(folder.join(page.get_filename()), text.into_bytes())];
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        all.extend(pages(subcommand, folder)?);
    }
    Ok(all)
}
