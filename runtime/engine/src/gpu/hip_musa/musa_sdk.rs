//! Turns a plan's LLVM IR into MUSA machine code with the vendor's tools.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::gpu::driver::DriverResult;
use crate::{Error, Result};

/// The machine code for an architecture such as 22, or `None` where the SDK is not installed.
pub fn finish_musa_code(ir: &[u8], capability: u32) -> Result<Option<Vec<u8>>> {
    let finished = Sdk::find().map(|sdk| sdk.finish(ir, capability));
    finished.transpose().map_err(Error::Unsupported)
}

pub(super) fn root() -> PathBuf {
    let named = ["MUSA_PATH", "MUSA_HOME"].into_iter().filter_map(env::var_os).find(|path| !path.is_empty());
    named.map_or_else(|| "/usr/local/musa".into(), PathBuf::from)
}

/// Keeps the result in the user's cache, under a hash of the input and followed by its own.
pub(super) fn finish_once(ir: &[u8], capability: u32) -> DriverResult<Vec<u8>> {
    let path = sinter_files::cache_folder()
        .map(|folder| folder.join(format!("musa/mp_{capability}-{}", blake3::hash(ir))));
    let kept = path.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
    if let Some((code, hash)) = kept.split_last_chunk()
        && blake3::hash(code) == *hash
    {
        return Ok(code.to_vec());
    }
    let Some(sdk) = Sdk::find() else {
        return Err(format!(
            "this plan's code still has to be finished by the MUSA SDK, and there is no {}; install the SDK, \
             set MUSA_PATH to its folder, or compile the plan on a machine that has it",
            root().join("bin/llc").display()
        ));
    };
    let code = sdk.finish(ir, capability)?;
    // Without a cache the next load is only slower.
    if let Some(path) = path
        && path.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok())
    {
        sinter_files::write_whole(&path, &[&code[..], blake3::hash(&code).as_bytes()].concat()).ok();
    }
    Ok(code)
}

struct Sdk {
    tools: PathBuf,
}

impl Sdk {
    fn find() -> Option<Self> {
        let tools = std::path::absolute(root().join("bin")).ok()?;
        tools.join("llc").exists().then_some(Self { tools })
    }

    fn finish(&self, ir: &[u8], capability: u32) -> DriverResult<Vec<u8>> {
        let files = |error: io::Error| format!("cannot use a temporary folder for the MUSA SDK: {error}");
        let folder = tempfile::tempdir().map_err(files)?;
        let folder = folder.path();
        fs::write(folder.join("plan.ll"), ir).map_err(files)?;
        let processor = format!("-mcpu=mp_{capability}");
        let mut arguments =
            vec!["plan.ll", "-march=mtgpu", &processor, "-filetype=obj", "-O2", "-o", "plan.o"];
        // Later releases of LLVM have no other kind of pointer, and no such option.
        if self.run(folder, "llc", &["--version"])?.contains("version 14.") {
            arguments.push("--opaque-pointers");
        }
        self.run(folder, "llc", &arguments)?;
        self.run(folder, "ld.lld", &["-flavor", "gnu", "-shared", "plan.o", "-o", "plan.mubin"])?;
        fs::read(folder.join("plan.mubin")).map_err(files)
    }

    /// Gives the tool's standard output.
    fn run(&self, folder: &Path, tool: &str, arguments: &[&str]) -> DriverResult<String> {
        let tool = self.tools.join(tool);
        let output = (Command::new(&tool).current_dir(folder).args(arguments).output())
            .map_err(|error| format!("cannot run the MUSA SDK's {}: {error}", tool.display()))?;
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            let first: Vec<&str> = errors.lines().take(10).collect();
            return Err(format!(
                "the MUSA SDK's {} failed ({}): {}",
                tool.display(),
                output.status,
                first.join("\n")
            ));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
