//! The plans of each release, in `tests/frozen/VERSION`, which every later build must run alike.
//!
//! Each line of a folder's `commands` is a file's name and the command that must make its contents.
//! Its `gpu-commands` are of the same form, and need a real GPU.
//! Each line of its `flags` is a command and the flags that it must still know.

mod freeze;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use sinter_inspect::Inspection;
use sinter_runtime::PlanFile;

use crate::folder::Folder;
use crate::judge::relative_error;
use crate::server::{Server, body};
use crate::stand_in::cuda_driver;

/// The folder of 0.1.0 has no such file.
const GPU_COMMANDS_OF_0_1_0: &str = "\
sliding.npy sinter-run logits cuda.plan --ids ids --last 10 --step 1 -o out
sliding.npy sinter-run logits cuda.plan --ids ids --last 10 --step 4 -o out
";

#[test]
fn every_frozen_plan_gives_its_recorded_results() {
    for release in releases() {
        let folder = copy_of(&release);
        for line in fs::read_to_string(release.join("commands")).unwrap().lines() {
            let (expected, command) = line.split_once(' ').unwrap();
            let is_same = result(&folder, expected, command) == folder.read(expected);
            assert!(is_same, "{}: `{command}` no longer gives {expected}", release.display());
        }
        for plan in folder.names().iter().filter(|name| name.ends_with(".plan")) {
            folder.succeeds(&format!("sinter-run check {plan}"));
            for view in ["", "--stage imported", "--stage placed --format json", "--format html"] {
                folder.succeeds(&format!("sinter inspect {plan} {view}"));
            }
            let summary = Inspection::of_plan(&PlanFile::open(folder.path(plan)).unwrap()).unwrap().summary();
            let exports = ["exports  logits(ids: u32[tokens, 1]) -> logits: f32[", "exports  embed(ids: "];
            assert!(exports.iter().any(|line| summary.contains(line)), "{summary}");
        }
    }
}

#[test]
fn every_released_flag_is_still_known() {
    let folder = Folder::empty();
    // No line names a model or a plan, so none gets further than its usage.
    let is_known = |line: &str| {
        let message = String::from_utf8(folder.command(line).output().unwrap().stderr).unwrap();
        let ours = ["this command", "is not supported", "is fixed in a plan", "needs a value"];
        !["unexpected argument", "unrecognized subcommand"]
            .iter()
            .chain(&ours)
            .any(|part| message.contains(part))
    };
    assert!(!is_known("sinter compile --zebra") && !is_known("sinter-run zebra --threads"));
    let each_flag = |text: String| -> BTreeSet<String> {
        let lines = text.lines().map(|line| Vec::from_iter(line.split(' ')));
        lines
            .flat_map(|words| {
                Vec::from_iter(words[2..].iter().map(|flag| [words[0], words[1], flag].join(" ")))
            })
            .collect()
    };
    // Only those that have left the help need a run of their own.
    let in_help = each_flag(flags(&folder));
    for release in releases() {
        for line in each_flag(fs::read_to_string(release.join("flags")).unwrap()).difference(&in_help) {
            assert!(is_known(line), "{line}");
        }
    }
}

/// The stand-in runs no PTX. A GPU must give the texts of a CPU's plan for the same model, and come close to its numbers.
#[test]
#[ignore = "needs an sm_90 GPU"]
fn with_sm_90_frozen_ptx_gives_its_results() {
    for release in releases() {
        let folder = copy_of(&release);
        let commands =
            fs::read_to_string(release.join("gpu-commands")).unwrap_or(GPU_COMMANDS_OF_0_1_0.into());
        for (expected, command) in commands.lines().filter_map(|line| line.split_once(' ')) {
            let actual = result(&folder, expected, command);
            let [actual, expected] = match expected.rsplit('.').next() {
                Some("npy") => ["out", expected].map(|name| folder.floats(name)),
                Some("scores") => {
                    [actual, folder.read(expected)].map(|text| serde_json::from_slice(&text).unwrap())
                }
                _ => {
                    assert_eq!(
                        String::from_utf8(actual),
                        String::from_utf8(folder.read(expected)),
                        "{command}"
                    );
                    continue;
                }
            };
            let error = relative_error(&actual, &expected);
            assert!(error < 0.05, "{command}: an error of {error}");
        }
    }
}

/// A line for each command, with the flags that its help names.
fn flags(folder: &Folder) -> String {
    let help = |command: &str| folder.succeeds(&format!("{command} --help"))[0].clone();
    let mut text = String::new();
    for program in ["sinter", "sinter-run"] {
        let overview = help(program);
        let commands = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
        for name in commands.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
            let command = format!("{program} {name}");
            let help = help(&command);
            let entries = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
            let flags =
                entries.flat_map(|line| line.split([' ', ',']).filter(|word| !word.is_empty()).take(2));
            let flags = flags.map(|word| word.split('[').next().unwrap_or(word));
            text += &command;
            text.extend(
                flags.filter(|word| word.starts_with('-') && word.len() > 1).flat_map(|flag| [" ", flag]),
            );
            text += "\n";
        }
    }
    text
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("frozen")
}

fn releases() -> Vec<PathBuf> {
    let releases: Vec<_> = root().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    releases
}

/// With its compressed plans unpacked.
fn copy_of(release: &Path) -> Folder {
    let folder = Folder::empty();
    for entry in release.read_dir().unwrap().map(Result::unwrap) {
        folder.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    for name in folder.names().iter().filter(|name| name.ends_with(".gz")) {
        folder.succeeds(&format!("gzip --decompress {name}"));
    }
    folder
}

/// By the kind of file that is expected: an array, a reranker's scores, the launches that the stand-in saw, text
/// with its counts of drafts, or text alone.
fn result(folder: &Folder, expected: &str, line: &str) -> Vec<u8> {
    let (mut command, kind) = (folder.command(line), expected.rsplit('.').next().unwrap());
    if kind == "scores" {
        return scores(folder, &Server::start(&mut command));
    }
    let driver = (kind == "launches").then(cuda_driver);
    if let Some(driver) = &driver {
        let plan = PlanFile::open(folder.path("cuda.plan")).unwrap();
        let answer = &plan.manifest().devices[1].self_test.as_ref().unwrap().expected;
        folder.write("launches", "");
        command.env("LD_LIBRARY_PATH", driver.path("")).env("STAND_IN_LOG", "launches");
        command.env("STAND_IN_SELF_TEST", format!("{answer:?}"));
    }
    let output = command.output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{line}: {notes}");
    match kind {
        "npy" => folder.read("out"),
        "launches" => folder.read("launches"),
        // No text depends on a drafter, so only these counts show that it guesses as it did.
        "drafts" => {
            let counts = notes.split_once("accepted ").and_then(|(_, rest)| rest.split_once(" drafts"));
            let (counts, _) = counts.unwrap_or_else(|| panic!("{line} drafted nothing: {notes}"));
            [&output.stdout[..], b"\n", counts.as_bytes()].concat()
        }
        _ => output.stdout,
    }
}

/// A JSON list of the scores of `rerank.json`, in the order of its documents.
fn scores(folder: &Folder, server: &Server) -> Vec<u8> {
    let request: Value = serde_json::from_slice(&folder.read("rerank.json")).unwrap();
    let mut results = body(server.post_to("/v1/rerank", &request, ""))["results"].as_array().unwrap().clone();
    results.sort_by_key(|result| result["index"].as_u64());
    Value::from_iter(results.iter().map(|result| result["relevance_score"].clone())).to_string().into()
}
