//! Builds and loads the stand-ins for the vendors' libraries, whose sources are in `tests/stand_in`.

use std::path::Path;
use std::process::Command;

use libloading::Library;

/// From now on the library has this `name` in the process, so the runtime finds it in place of a driver.
pub fn load(source: &str, name: &str, flags: &[&str]) -> &'static Library {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join(name);
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", &format!("-Clink-arg=-Wl,-soname,{name}")]);
    rustc.args(flags).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in").join(source));
    assert!(rustc.arg("-o").arg(&path).status().unwrap().success());
    // SAFETY: a stand-in has no initializers of its own.
    Box::leak(Box::new(unsafe { Library::new(&path) }.unwrap()))
}
