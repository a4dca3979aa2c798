//! A write that fails leaves the earlier file whole. `artifacts` has the same test of plans.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use sinter_tests::cases::LLAMA;
use sinter_tests::{Shape, talking};

use crate::folder::{Folder, outcome};

const COMPILE: &str = "sinter compile model.gguf --cpu-codegen cranelift -c 64 -ub 1 -o model.plan";

fn folder_with_plan() -> Folder {
    let folder = Folder::with(&talking(Shape { layers: 1, hidden: 256, ..LLAMA }));
    folder.succeeds(COMPILE);
    folder
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let of_entry = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => contents(&path),
        path => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    folder.read_dir().unwrap().flat_map(of_entry).collect()
}

/// Runs a command under a limit on the size of files.
#[track_caller]
fn assert_changes_nothing(folder: &Folder, limit: usize, line: &str, input: &str, cause: &str) {
    folder.write("input", input);
    let earlier = contents(&folder.path(""));
    let mut command = folder.command(&format!("prlimit --fsize={limit} {line}"));
    let [_, errors] = outcome(command.stdin(fs::File::open(folder.path("input")).unwrap()), 1);
    assert!(
        errors.contains(&format!("cannot write {cause}")) && errors.contains("too large"),
        "{line}: {errors}"
    );
    assert!(contents(&folder.path("")) == earlier, "{line} changed a file or left one behind");
}

#[test]
fn every_output_is_whole_or_as_it_was() {
    let folder = folder_with_plan();
    folder.write("ids", "1 2 3");
    for (line, output) in [
        ("sinter-run logits model.plan --ids ids -o out.npy", "out.npy"),
        ("sinter-run profile model.plan -p 2 -n 1 --no-ceilings --trace trace.json", "trace.json"),
        ("sinter inspect model.plan -o page.html", "page.html"),
        ("sinter manual pages", "pages/sinter"),
        ("sinter-run manual pages", "pages/sinter-run"),
    ] {
        folder.succeeds(line);
        assert_changes_nothing(&folder, 200, line, "", output);
    }
}

#[test]
fn emitted_code_is_replaced_only_all_together() {
    let folder = folder_with_plan();
    fs::create_dir_all(folder.path("code")).unwrap();
    folder.write("code/CPU.bin", "earlier");
    std::os::unix::fs::symlink("/dev/full", folder.path("code/CPU.map")).unwrap();
    folder.refuses(&format!("{COMPILE} --emit-code code"), &["cannot write code/CPU.map", "No space"]);
    assert_eq!(folder.read("code/CPU.bin"), b"earlier");
}

#[test]
fn a_signature_that_is_cut_short_is_taken_back() {
    let folder = folder_with_plan();
    folder.make_key("ours");
    // The signature takes bytes 96 to 196.
    assert_changes_nothing(&folder, 150, "sinter sign model.plan --key ours.key", "", "model.plan");
}

#[test]
fn a_chat_keeps_its_history() {
    let folder = folder_with_plan();
    let chat = "sinter-run chat model.plan -n 1 --history lines";
    for input in ["one\n", "two\n/exit\n"] {
        folder.write("input", input);
        outcome(folder.command(chat).stdin(fs::File::open(folder.path("input")).unwrap()), 0);
    }
    let lines = folder.read("lines");
    assert!(lines.ends_with(b"\none\ntwo\n/exit\n"));
    assert_changes_nothing(&folder, lines.len() + 2, chat, "three\n", "lines");
}
