//! Builds and runs each example on a small model.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

fn folder_with_plan() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let model = sinter_tests::talking_model().write(folder.path());
    let (report, _) =
        run(Command::new(env!("CARGO_BIN_EXE_example-compile")).arg(model).arg("plan"), &folder);
    assert!(report.starts_with("CPU needs "), "{report}");
    folder
}

/// Standard output and standard error.
#[track_caller]
fn run(command: &mut Command, folder: &TempDir) -> (String, String) {
    let output = command.current_dir(folder).output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {errors}");
    (text, errors)
}

fn build_c(source: &str, folder: &TempDir) -> PathBuf {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR"));
    // Cargo puts the shared library of a dependency beside the test.
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-o", "program"])
        .arg(examples.join(source));
    compiler
        .arg("-I")
        .arg(examples.join("../runtime/capi/include"))
        .arg("-L")
        .arg(&libraries)
        .arg("-lsinter");
    run(compiler.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(libraries), folder);
    folder.path().join("program")
}

/// Cargo's own search path may lead to the library of an earlier build.
fn c_program(source: &str, folder: &TempDir) -> Command {
    let mut command = Command::new(build_c(source, folder));
    command.env_remove("LD_LIBRARY_PATH");
    command
}

#[test]
fn rust_and_c_give_the_same_answer_and_a_second_turn_finds_the_first_in_the_cache() {
    let folder = folder_with_plan();
    let (answers, notes) =
        run(Command::new(env!("CARGO_BIN_EXE_example-chat")).args(["plan", "hello", "why"]), &folder);
    let [first, second] = answers.lines().collect::<Vec<_>>()[..] else { panic!("{answers}") };
    assert_eq!([first.len(), second.len()], [64, 64]);
    // The first prompt is `user:hello.assistant:`, and the last token of its answer never entered the cache.
    assert_eq!(notes, "0 of 21 prompt tokens were cached\n84 of 105 prompt tokens were cached\n");

    let (answer, _) = run(c_program("c/ask.c", &folder).args(["plan", "hello"]), &folder);
    assert_eq!(answer, format!("{first}\n"));
}

#[test]
fn the_c_library_keeps_the_promises_of_its_header() {
    let folder = folder_with_plan();
    let signed = ["sliding.plan", "signer.pub"]
        .map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/frozen/0.1.0").join(name));
    run(
        c_program("tests/contract.c", &folder).args(["plan", env!("CARGO_PKG_VERSION")]).args(signed),
        &folder,
    );
}
