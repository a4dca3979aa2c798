//! The plans of `sinter run` and `sinter serve`.
//!
//! ```text
//! $XDG_CACHE_HOME/sinter/plans/NAME-KEY/       a shelf: for one model's files and one build of the compiler
//!                               KEY.weights    one device's repacked weights, which plans share
//!                               KEY.plan       all else, for one set of options and one placement
//!                               KEY.choice     the plan that some flags led to, with that much memory free
//!                               lock           held while files are added or removed
//! ```
//!
//! Every file appears whole or not at all. A process holds a shared lock on the plan that it runs, and
//! nothing removes such a plan or its weights.

mod command;
mod contents;
mod shelf;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

pub use command::Command;
use contents::{Contents, Entry};
pub use shelf::{Choice, InUse, Key};
use shelf::{Lock, Shelf};

const MOST_NAME_CHARACTERS: usize = 80;

#[derive(Args)]
pub struct Limit {
    /// Past this size, the cache drops the plans that were used longest ago
    #[arg(long = "cache-limit", env = "SINTER_CACHE_LIMIT", value_name = "SIZE", default_value = "100GiB")]
    #[arg(value_parser = |text: &str| sinter_compiler::parse_bytes(text).ok_or("expected a size, such as 50GiB"))]
    pub bytes: u64,
}

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn of_user() -> Result<Self> {
        let caches = sinter_files::cache_folder()
            .context("there is no folder for the cache of plans: set XDG_CACHE_HOME or HOME")?;
        Ok(Self { folder: caches.join("plans") })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// `files` tells the models' files from all others, and from what they were before a change.
    pub fn shelf(&self, file_name: &str, files: &impl std::fmt::Debug) -> Result<Shelf> {
        // Builds from source share a version, and may not share a layout of weights.
        let program = fs::metadata("/proc/self/exe").context("cannot identify this program")?;
        let key = Key::of(&(files, env!("CARGO_PKG_VERSION"), program.len(), program.modified()?));
        let plain = file_name
            .trim_end_matches(".gguf")
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c));
        let name: String = plain.take(MOST_NAME_CHARACTERS).collect();
        Ok(Shelf::at(self.folder.join(format!("{name}-{key}"))))
    }

    /// Removes what was used longest ago, until the rest is within the limit, running or being compiled.
    /// Trimming is no reason to fail a start, so what cannot be removed stays.
    pub fn trim(&self, limit: u64) {
        let shelves = self.shelves();
        let mut excess = shelves.iter().map(Shelf::bytes).sum::<u64>().saturating_sub(limit);
        if excess == 0 {
            return;
        }
        let locks: Vec<Lock> = shelves.iter().filter_map(Shelf::try_lock).collect();
        let mut contents: Vec<Contents> = locks.iter().map(|lock| Contents::of(&lock.shelf)).collect();
        let mut entries: Vec<(usize, Entry)> = Vec::new();
        for (index, shelf) in contents.iter().enumerate() {
            entries.extend(shelf.entries.iter().map(|entry| (index, entry.clone())));
        }
        entries.sort_by_key(|(_, entry)| entry.last_used);
        for (index, entry) in entries {
            if excess > 0 {
                excess = excess.saturating_sub(contents[index].remove(&entry).unwrap_or(0));
            }
        }
        locks.into_iter().for_each(Lock::remove_empty_shelf);
    }

    fn shelves(&self) -> Vec<Shelf> {
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| Shelf::at(entry.path())).collect()
    }
}
