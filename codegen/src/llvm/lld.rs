//! Links GPU object files with LLVM's linker, whose output is what drivers are tested with.

use std::io::ErrorKind;
use std::process::Command;
use std::{fs, io};

/// In order of preference.
const PROGRAMS: [&str; 4] =
    ["ld.lld-22", "/usr/lib/llvm-22/bin/ld.lld", "ld.lld", "/opt/rocm/llvm/bin/ld.lld"];

/// A shared object with no undefined symbol.
pub fn link_shared(objects: &[Vec<u8>]) -> Result<Vec<u8>, String> {
    let files = |error: io::Error| format!("cannot use a temporary folder for linking: {error}");
    let folder = tempfile::tempdir().map_err(files)?;
    let names: Vec<String> = (0..objects.len()).map(|index| format!("{index}.o")).collect();
    for (name, object) in names.iter().zip(objects) {
        fs::write(folder.path().join(name), object).map_err(files)?;
    }
    for program in PROGRAMS {
        let mut linker = Command::new(program);
        linker.current_dir(&folder).args(["-shared", "--no-undefined", "-o", "linked"]).args(&names);
        return match linker.output() {
            Ok(output) if output.status.success() => fs::read(folder.path().join("linked")).map_err(files),
            Ok(output) => {
                Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim_end()))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => Err(format!("cannot run {program}: {error}")),
        };
    }
    Err("its code is linked by ld.lld, which is not installed; on Debian or Ubuntu, install lld-22"
        .to_owned())
}
