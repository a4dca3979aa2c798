//! Models and plans that are cut or overwritten while in use.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Once;
use std::time::{Duration, SystemTime};

use serde_json::json;
use sinter_compiler::{Model, compile, verify};
use sinter_runtime::{Engine, Options, PlanFile, Span};
use sinter_tests::cases::LLAMA;
use sinter_tests::{Shape, talking};

use crate::folder::Folder;
use crate::plan::{BackEnd, run};
use crate::server::{Server, body, response};

const COMPILE: &str = "sinter compile model.gguf --cpu-codegen cranelift -c 64 -ub 1";
const COMPLAINT: &str = "cut or overwritten while in use";

/// Each spoils the weights of a plan and of a GGUF.
const DAMAGES: [fn(&Path); 4] = [
    |path| open(path).set_len(0).unwrap(),
    |path| open(path).set_len(middle_of_weights(path)).unwrap(),
    |path| open(path).write_all_at(b"patched", middle_of_weights(path)).unwrap(),
    |path| fs::write(path, vec![0xff; path.metadata().unwrap().len() as usize]).unwrap(),
];

fn open(path: &Path) -> fs::File {
    fs::File::options().write(true).open(path).unwrap()
}

/// Those of a plan's last device.
fn middle_of_weights(path: &Path) -> u64 {
    let Ok(plan) = PlanFile::open(path) else { return path.metadata().unwrap().len() / 2 };
    let weights = plan.manifest().devices.last().unwrap().weights.as_ref().unwrap();
    weights.offset + weights.bytes / 2
}

/// An old file, so that a write shows however coarse the file system's clock is.
fn restore(path: &Path, bytes: &[u8]) {
    fs::write(path, bytes).unwrap();
    open(path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

fn folder_with_plan(choices: &str) -> Folder {
    let folder = Folder::with(&talking(Shape { layers: 1, hidden: 256, ..LLAMA }));
    folder.succeeds(&format!("{COMPILE} -o model.plan {choices}"));
    folder
}

fn load(path: &Path) -> Engine {
    Engine::load(&PlanFile::open(path).unwrap(), &Options { threads: Some(2), ..Options::default() }).unwrap()
}

fn error_of_a_step(engine: &mut Engine) -> String {
    let span = Span { tokens: &[5], position: 0, pages: &[0], seat: None, outputs: 1 };
    engine.step(&[span]).map(drop).unwrap_err().to_string()
}

#[test]
fn an_engine_fails_every_step_once_its_mapped_plan_is_spoiled() {
    let folder = folder_with_plan("");
    let (path, sound) = (folder.path("model.plan"), folder.read("model.plan"));
    for damage in DAMAGES {
        restore(&path, &sound);
        let mut engine = load(&path);
        run(&mut engine, &[5], 0, 1);
        damage(&path);
        let message = error_of_a_step(&mut engine);
        assert!(message.contains("model.plan") && message.contains(COMPLAINT), "{message}");
        // The KV cache is spoiled too.
        restore(&path, &sound);
        assert_eq!(error_of_a_step(&mut engine), message);
    }
}

#[test]
fn another_plan_of_the_same_size_and_time_is_noticed() {
    let folder = folder_with_plan("");
    let (path, mut other) = (folder.path("model.plan"), folder.read("model.plan"));
    restore(&path, &other);
    let mut engine = load(&path);
    // Any other plan has another hash of its manifest here.
    other[40] ^= 1;
    std::thread::sleep(Duration::from_millis(20));
    restore(&path, &other);
    assert!(error_of_a_step(&mut engine).contains(COMPLAINT));
}

#[test]
fn what_leaves_the_weights_alone_changes_no_answer() {
    let folder = folder_with_plan("");
    let mut engine = load(&folder.path("model.plan"));
    let logits = run(&mut engine, &[5, 6], 0, 1);
    folder.succeeds("cp model.plan copy");
    folder.make_key("ours");
    let sign = ["sinter sign model.plan --key ours.key"];
    let harmless =
        ["touch model.plan", "cp copy model.plan", "chmod 400 model.plan", "mv model.gguf model.plan"];
    for line in sign.into_iter().chain(harmless) {
        folder.succeeds(line);
        assert_eq!(run(&mut engine, &[5, 6], 0, 1), logits, "{line}");
    }
}

#[test]
fn a_load_fails_if_the_file_of_its_weights_is_spoiled() {
    for (choices, file, copy_weights) in [
        ("", "model.plan", false),
        ("", "model.plan", true),
        ("--target sim:sm_80", "model.plan", false),
        ("--weights external", "model.gguf", false),
    ] {
        let folder = folder_with_plan(choices);
        let (path, sound) = (folder.path(file), folder.read(file));
        let options = Options { threads: Some(1), copy_weights, ..Options::default() };
        for damage in DAMAGES {
            restore(&path, &sound);
            let (plan, once) = (PlanFile::open(folder.path("model.plan")).unwrap(), Once::new());
            // A plan is in use once it is open, and a GGUF once the load has begun.
            if file == "model.plan" {
                once.call_once(|| damage(&path));
            }
            let loaded =
                Engine::load_with_progress(&plan, &options, &|_, _| once.call_once(|| damage(&path)));
            let message = loaded.map(drop).unwrap_err().to_string();
            assert!(message.contains(file) && message.contains(COMPLAINT), "{choices}: {message}");
        }
    }
}

#[test]
fn a_model_that_is_spoiled_compiles_to_no_plan_and_verifies_none() {
    let folder = folder_with_plan("");
    let (path, sound, earlier) =
        (folder.path("model.gguf"), folder.read("model.gguf"), folder.read("model.plan"));
    let plan = PlanFile::open(folder.path("model.plan")).unwrap();
    let options = sinter_compiler::Options { step_tokens: 1, ..BackEnd::Cranelift.options(64) };
    for damage in DAMAGES {
        restore(&path, &sound);
        let model = Model::open(&path).unwrap();
        damage(&path);
        let compiled = compile(&model, &options, folder.path("model.plan")).map(drop);
        for result in [compiled, verify(&plan, &model, &Options::default()).map(drop)] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains("model.gguf") && message.contains(COMPLAINT), "{message}");
        }
        assert!(folder.read("model.plan") == earlier);
    }
}

#[test]
fn serve_and_chat_end_with_a_message_and_status_1() {
    let folder = folder_with_plan("");
    let (path, sound) = (folder.path("model.plan"), folder.read("model.plan"));
    let assert_ends = |process: &mut Child| {
        let mut errors = String::new();
        process.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        assert!(process.wait().unwrap().code() == Some(1) && errors.contains(COMPLAINT), "{errors}");
    };
    for damage in [DAMAGES[0], DAMAGES[2]] {
        restore(&path, &sound);
        let mut server = Server::start(&mut folder.command("sinter-run serve model.plan --port 0 -t 2"));
        let request = json!({"prompt": "a", "max_tokens": 2});
        body(server.post(&request, ""));
        damage(&path);
        assert!(response(server.post(&request, "")).starts_with("HTTP/1.0 500"));
        assert_ends(&mut server.process);

        restore(&path, &sound);
        let mut chat = folder.command("sinter-run chat model.plan --temp 0 -n 2 -t 2");
        let mut chat =
            chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut input = chat.stdin.take().unwrap();
        input.write_all(b"one\n").unwrap();
        BufReader::new(chat.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        damage(&path);
        input.write_all(b"two\n").unwrap();
        drop(input);
        assert_ends(&mut chat);
    }
}
