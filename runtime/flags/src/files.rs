//! Tells models and plans from other files, so that a mistyped output path costs neither.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

pub fn is_plan(path: &Path) -> bool {
    starts_with(path, &sinter_plan::MAGIC)
}

pub fn refuse_to_overwrite(path: &Path) -> Result<()> {
    let is_precious = is_plan(path) || starts_with(path, b"GGUF");
    ensure!(!is_precious, "{} is a model or a plan, and would be overwritten", path.display());
    Ok(())
}

/// An empty file for a command's result.
pub fn create(path: &Path) -> Result<File> {
    refuse_to_overwrite(path)?;
    File::create(path).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}

fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
}
