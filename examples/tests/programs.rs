//! Builds and runs each example on a small model, as it is now and as each release had it.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// The check is that it compiles.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod api_of_0_1_0 {
    include!("../../tests/released/0.1.0/api.rs");
}

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod api_of_0_2_0 {
    include!("../../tests/released/0.2.0/api.rs");
}

const HEADERS: &str = "../runtime/capi/include";

/// The programs of one version. Paths of sources start from this crate's folder.
struct Programs {
    compile: &'static str,
    chat: &'static str,
    ask: &'static str,
    contract: &'static str,
}

const CURRENT: Programs = Programs {
    compile: env!("CARGO_BIN_EXE_example-compile"),
    chat: env!("CARGO_BIN_EXE_example-chat"),
    ask: "c/ask.c",
    contract: "tests/contract.c",
};

const OF_0_1_0: Programs = Programs {
    compile: env!("CARGO_BIN_EXE_example-compile-0-1-0"),
    chat: env!("CARGO_BIN_EXE_example-chat-0-1-0"),
    ask: "../tests/released/0.1.0/c/ask.c",
    contract: "../tests/released/0.1.0/c/contract.c",
};

fn folder_with_plan(programs: &Programs) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let model = sinter_tests::talking_model().write(folder.path());
    let (report, _) = run(Command::new(programs.compile).arg(model).arg("plan"), &folder);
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

fn build_c(source: &str, headers: &str, folder: &TempDir) -> PathBuf {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR"));
    // Cargo puts the shared library of a dependency beside the test.
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-o", "program"])
        .arg(examples.join(source));
    compiler.arg("-I").arg(examples.join(headers)).arg("-L").arg(&libraries).arg("-lsinter");
    run(compiler.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(libraries), folder);
    folder.path().join("program")
}

/// Cargo's own search path may lead to the library of an earlier build.
fn c_program(source: &str, headers: &str, folder: &TempDir) -> Command {
    let mut command = Command::new(build_c(source, headers, folder));
    command.env_remove("LD_LIBRARY_PATH");
    command
}

#[test]
fn the_examples_answer_alike_and_the_c_library_keeps_the_promises_of_its_header() {
    check(&CURRENT, &[HEADERS]);
}

#[test]
fn the_c_library_embeds_and_reranks() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["bert", "bert-rank"] {
        let model = sinter_tests::embedding::named(name).file().write(folder.path());
        let model = sinter_compiler::Model::open(model).unwrap();
        sinter_compiler::compile(&model, &Default::default(), folder.path().join(name)).unwrap();
    }
    let of_0_2_0 = ["../tests/released/0.2.0/c/embed.c", "../tests/released/0.2.0/c/reranking.c"];
    for ([embed, reranking], headers) in [
        (["c/embed.c", "tests/reranking.c"], HEADERS),
        (of_0_2_0, HEADERS),
        (of_0_2_0, "../tests/released/0.2.0/c/include"),
    ] {
        let (lines, _) = run(c_program(embed, headers, &folder).args(["bert", "one", "two", "ONE"]), &folder);
        let is_the_first = Vec::from_iter(lines.lines().map(|line| line.starts_with("1.0000 ")));
        assert_eq!(is_the_first, [true, false, true], "{lines}");
        run(c_program(reranking, headers, &folder).arg("bert-rank"), &folder);
    }
}

/// With their own header, the C programs stand for binaries that were built back then.
#[test]
fn the_programs_of_0_1_0_build_and_run_unchanged() {
    check(&OF_0_1_0, &["../tests/released/0.1.0/c/include", HEADERS]);
}

#[test]
fn the_header_keeps_the_types_and_layouts_of_each_release() {
    let folder = tempfile::tempdir().unwrap();
    let examples = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c11", "-fsyntax-only", "-I"]).arg(examples.join(HEADERS));
    let releases = examples.join("../tests/released").read_dir().unwrap();
    run(compiler.args(releases.map(|release| release.unwrap().path().join("c/interface.c"))), &folder);
}

fn check(programs: &Programs, folders_of_headers: &[&str]) {
    let folder = folder_with_plan(programs);
    let (answers, notes) = run(Command::new(programs.chat).args(["plan", "hello", "why"]), &folder);
    let [first, second] = answers.lines().collect::<Vec<_>>()[..] else { panic!("{answers}") };
    assert_eq!([first.len(), second.len()], [64, 64]);
    // The first prompt is `user:hello.assistant:`, and the last token of its answer never entered the KV cache.
    assert_eq!(notes, "0 of 21 prompt tokens were cached\n84 of 105 prompt tokens were cached\n");

    let signed = ["sliding.plan", "signer.pub"]
        .map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/frozen/0.1.0").join(name));
    for headers in folders_of_headers {
        let (answer, _) = run(c_program(programs.ask, headers, &folder).args(["plan", "hello"]), &folder);
        assert_eq!(answer, format!("{first}\n"));
        let mut contract = c_program(programs.contract, headers, &folder);
        run(contract.args(["plan", env!("CARGO_PKG_VERSION")]).args(&signed), &folder);
    }
}
