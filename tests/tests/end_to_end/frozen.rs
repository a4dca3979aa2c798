//! The plans of each release, in `tests/frozen/VERSION`, which every later build must run alike.
//!
//! Each line of a folder's `commands` is a file's name and the command that must make its contents.
//! Each line of its `flags` is a command and the flags that it must still know.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sinter_inspect::Inspection;
use sinter_runtime::PlanFile;
use sinter_tests::cases::{self, LLAMA};
use sinter_tests::{Experts, Random, Shape, Storage, talking};

use crate::commands::Folder;

const COMMANDS: &str = "\
sliding.npy sinter-run logits sliding.plan --trust signer.pub --ids ids --last 10 -o out
sliding.npy sinter-run logits sliding.plan --ids ids --last 10 --step 1 -o out
sliding.txt sinter-run generate sliding.plan --chat -p hello --temp 0 -n 40
recurrent.npy sinter-run logits recurrent.plan --ids ids --last 10 -o out
recurrent.npy sinter-run logits recurrent.plan --gguf recurrent.gguf --ids ids --last 10 --step 1 -o out
experts.npy sinter-run logits experts.plan --ids ids --last 10 -o out
cuda.launches sinter-run logits cuda.plan --trust signer.pub --ids few-ids --step 3 -o out
";

#[test]
fn every_frozen_plan_gives_its_recorded_results() {
    let driver = StandIn::build();
    for release in releases() {
        let folder = copy_of(&release);
        for line in fs::read_to_string(release.join("commands")).unwrap().lines() {
            let (expected, command) = line.split_once(' ').unwrap();
            let is_same = result(&folder, &driver, expected, command) == folder.read(expected);
            assert!(is_same, "{}: `{command}` no longer gives {expected}", release.display());
        }
        for plan in folder.names().iter().filter(|name| name.ends_with(".plan")) {
            folder.succeeds(&format!("sinter-run check {plan}"));
            for view in ["", "--stage imported", "--stage placed --format json", "--format html"] {
                folder.succeeds(&format!("sinter inspect {plan} {view}"));
            }
            let summary =
                Inspection::of_plan(&PlanFile::open(release.join(plan)).unwrap()).unwrap().summary();
            assert!(summary.contains("exports  logits(ids: u32[tokens, 1]) -> logits: f32["), "{summary}");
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
    for release in releases() {
        for line in fs::read_to_string(release.join("flags")).unwrap().lines() {
            let words: Vec<&str> = line.split(' ').collect();
            for flag in &words[2..] {
                assert!(is_known(&format!("{} {} {flag}", words[0], words[1])), "{flag} of {line}");
            }
        }
    }
}

/// The stand-in runs no PTX. A GPU must come close to the CPU plan of the same model.
#[test]
#[ignore = "needs an sm_90 GPU"]
fn with_sm_90_frozen_ptx_gives_its_logits() {
    for (release, step) in releases().iter().flat_map(|release| [(release, 1), (release, 4)]) {
        let folder = copy_of(release);
        folder.succeeds(&format!("sinter-run logits cuda.plan --ids ids --last 10 --step {step} -o out"));
        let [actual, expected] = ["out", "sliding.npy"].map(|name| folder.floats(name));
        let error: f32 = actual.iter().zip(&expected).map(|(one, other)| (one - other).powi(2)).sum();
        let size: f32 = expected.iter().map(|value| value * value).sum();
        assert!(actual.len() == expected.len() && (error / size).sqrt() < 0.05, "{error} against {size}");
    }
}

#[test]
#[ignore = "writes this release's folder; scripts/freeze runs it"]
fn freeze() {
    let release = root().join(env::var("SINTER_FREEZE").expect("scripts/freeze names the release"));
    let small =
        Shape { storage: Storage::All("Q8_0"), width: 64, hidden: 64, heads: 2, key_heads: 1, ..LLAMA };
    let folder = Folder::with(&talking(Shape { architecture: "gemma3", ..small }));
    folder.write("recurrent.gguf", talking(Shape { architecture: "qwen35", ..small }).bytes());
    let experts = Some(Experts { count: 4, ..cases::EXPERTS });
    folder.write(
        "experts.gguf",
        Shape { architecture: "qwen3moe", experts, vocabulary: 97, ..small }.file().bytes(),
    );
    folder.write("flags", flags(&folder));
    let ids: Vec<String> = Random::new(5).tokens(200, 97).iter().map(u32::to_string).collect();
    folder.write("ids", ids.join(" "));
    folder.write("few-ids", ids[..4].join(" "));
    folder.write("commands", COMMANDS);
    for choices in [
        "model.gguf -o sliding.plan",
        "recurrent.gguf -o recurrent.plan --weights external --cpu-codegen cranelift",
        "model.gguf -o cuda.plan --target cuda:sm_90 -ngl 2",
        "experts.gguf -o experts.plan --target sim:gfx906 --n-cpu-moe 1 -ctk q8_0 --cpu-codegen cranelift",
    ] {
        folder.succeeds(&format!("sinter compile {choices} --target cpu:x86-64-v2 -c 256 -np 2 -ub 4"));
    }
    let vendors = "--target cpu:x86-64-v2,x86-64-v3 --target rocm:gfx906 --target musa:mp_22 -ts 1,1 -ngl 2";
    folder.succeeds(&format!("sinter compile model.gguf -o vendors.plan {vendors} -c 64 -ub 1"));
    for plan in ["sliding", "recurrent", "cuda", "experts"] {
        let manifest =
            format!("{:?}", PlanFile::open(folder.path(&format!("{plan}.plan"))).unwrap().manifest());
        assert!(!manifest.contains("\"avx"), "{plan}.plan would not run on every machine");
    }
    folder.make_key("signer");
    folder.succeeds("sinter sign sliding.plan --key signer.key");
    folder.succeeds("sinter sign cuda.plan --key signer.key");
    let driver = StandIn::build();
    for (expected, command) in COMMANDS.lines().filter_map(|line| line.split_once(' ')) {
        folder.write(expected, result(&folder, &driver, expected, command));
    }

    fs::create_dir_all(&release).unwrap();
    let is_kept =
        |name: &String| !["model.gguf", "experts.gguf", "signer.key", "out", "launches"].contains(&&**name);
    folder.names().into_iter().filter(is_kept).for_each(|name| {
        fs::write(release.join(&name), folder.read(&name)).unwrap();
    });
}

/// A line for each command, with the flags that its help names.
fn flags(folder: &Folder) -> String {
    let help = |command: &str| {
        String::from_utf8(folder.command(&format!("{command} --help")).output().unwrap().stdout).unwrap()
    };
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

fn copy_of(release: &Path) -> Folder {
    let folder = Folder::empty();
    for entry in release.read_dir().unwrap().map(Result::unwrap) {
        folder.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    folder
}

/// By the kind of file that is expected: logits, the launches that the driver saw, or text.
fn result(folder: &Folder, driver: &StandIn, expected: &str, line: &str) -> Vec<u8> {
    let mut command = folder.command(line);
    if expected.ends_with(".launches") {
        let plan = PlanFile::open(folder.path("cuda.plan")).unwrap();
        let answer = &plan.manifest().devices[1].self_test.as_ref().unwrap().expected;
        folder.write("launches", "");
        command.env("LD_LIBRARY_PATH", driver.0.path("")).env("STAND_IN_LOG", "launches");
        command.env("STAND_IN_SELF_TEST", format!("{answer:?}"));
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    match expected.rsplit('.').next() {
        Some("npy") => folder.read("out"),
        Some("launches") => folder.read("launches"),
        _ => output.stdout,
    }
}

/// A folder with a `libcuda.so` that runs no PTX, and writes down each launch of it.
pub struct StandIn(pub Folder);

impl StandIn {
    pub fn build() -> Self {
        let folder = Folder::empty();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../runtime/engine/tests/stand_in/cuda.rs");
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(folder.path("libcuda.so"));
        assert!(rustc.status().unwrap().success());
        Self(folder)
    }
}
