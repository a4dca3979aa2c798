//! A stand-in for NVIDIA's driver. It runs no PTX, and writes down each launch of it.

use std::process::Command;
use std::sync::OnceLock;

use crate::folder::Folder;

/// A folder with its `libcuda.so`, for `LD_LIBRARY_PATH`.
pub fn cuda_driver() -> Folder {
    static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();
    let folder = Folder::empty();
    let library = LIBRARY.get_or_init(|| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../runtime/engine/tests/stand_in/cuda.rs");
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(folder.path("libcuda.so"));
        assert!(rustc.status().unwrap().success());
        folder.read("libcuda.so")
    });
    folder.write("libcuda.so", library);
    folder
}
