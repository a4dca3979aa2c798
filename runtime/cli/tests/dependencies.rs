//! The runner must stay free of the compiler.

use std::process::Command;

const COMPILER_CRATES: [&str; 12] = [
    "cranelift",
    "regalloc2",
    "inkwell",
    "llvm-sys",
    "petgraph",
    "sinter-ir",
    "sinter-kernels",
    "sinter-codegen",
    "sinter-compiler",
    "sinter-gguf",
    "sinter-hub",
    "hf-hub",
];

#[test]
#[cfg(all(target_arch = "x86_64", target_env = "gnu"))]
fn the_runner_needs_only_the_c_library() {
    let output = Command::new("ldd").arg(env!("CARGO_BIN_EXE_sinter-run")).output().unwrap();
    let libraries = String::from_utf8(output.stdout).unwrap();
    let parts = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "ld-linux", "linux-vdso"];
    let is_part = |line: &str| parts.iter().any(|part| line.contains(part));
    assert!(libraries.contains("libc.so") && libraries.lines().all(is_part), "{libraries}");
}

#[test]
fn the_runner_depends_on_no_compiler_crate() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "tree",
        "--offline",
        "--package=sinter-run",
        "--all-features",
        "--edges=normal,build",
        "--prefix=none",
    ]);
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    assert!(tree.lines().any(|line| line.starts_with("sinter-plan ")), "{tree}");
    let strays: Vec<_> =
        tree.lines().filter(|line| COMPILER_CRATES.iter().any(|name| line.starts_with(name))).collect();
    assert!(strays.is_empty(), "sinter-run depends on {strays:#?}");
}
