//! `sinter run` and `sinter serve`, and their cache of plans.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use sinter_tests::cases::LLAMA;
use sinter_tests::{File, Shape, talking};

use crate::folder::{Folder, outcome};
use crate::server::{Server, body, response};

/// These keep a compile short, and leave any GPU of the machine alone.
const QUICK: &str = "--target cpu --cpu-codegen cranelift --spec-type none -ub 1 -t 1";
const ASK: &str = "-p a -n 8 --temp 0";

fn model(layers: u32) -> File {
    let mut file = talking(Shape { layers, ..LLAMA });
    file.set("context_length", 1024u32);
    file
}

fn command(folder: &Folder, line: &str) -> Command {
    let mut command = folder.command(line);
    command.env("XDG_CACHE_HOME", folder.path("cache"));
    command
}

/// The answer, and whether it took a compile.
#[track_caller]
fn ask(folder: &Folder, model_and_flags: &str) -> (String, bool) {
    let [answer, notes] =
        outcome(&mut command(folder, &format!("sinter run {QUICK} {ASK} {model_and_flags}")), 0);
    assert!(notes.contains("compiling into") != notes.contains("from the cache"), "{notes}");
    (answer, notes.contains("compiling into"))
}

fn cached(folder: &Folder, extension: &str) -> Vec<PathBuf> {
    let shelves = folder.path("cache/sinter/plans").read_dir().unwrap();
    let files =
        shelves.flat_map(|shelf| shelf.unwrap().path().read_dir().unwrap()).map(|file| file.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn counts(folder: &Folder) -> [usize; 2] {
    ["weights", "plan"].map(|extension| cached(folder, extension).len())
}

fn props(server: &Server, key: &str) -> Value {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    write!(stream, "GET /props HTTP/1.0\r\nauthorization: Bearer {key}\r\n\r\n").unwrap();
    body(stream)
}

#[test]
fn run_answers_as_a_compiled_plan_does_and_keeps_one_copy_of_the_weights() {
    let folder = Folder::with(&model(1));
    folder.succeeds("sinter compile model.gguf -o model.plan --cpu-codegen cranelift -ub 1");
    let [expected, _] = folder.succeeds(&format!("sinter-run generate model.plan --chat {ASK}"));
    assert_eq!(expected.len(), 8);
    assert_eq!(ask(&folder, "model.gguf"), (expected.clone(), true));
    assert_eq!(ask(&folder, "-m model.gguf --top-k 5"), (expected.clone(), false));
    assert_eq!(ask(&folder, "model.gguf -c 256 -np 2"), (expected.clone(), true));
    assert_eq!(counts(&folder), [1, 2]);
    folder.succeeds(&format!("sinter-run check {}", cached(&folder, "plan")[0].display()));

    assert_eq!(outcome(&mut command(&folder, &format!("sinter run model.plan {ASK} -c 64")), 0)[0], expected);
    let [_, refusal] = outcome(&mut command(&folder, "sinter run model.plan -p a -ngl 9"), 2);
    assert!(refusal.contains("-ngl is fixed in model.plan"), "{refusal}");
    let [_, refusal] = outcome(&mut command(&folder, "sinter run model.plan -p a -c 2048"), 1);
    assert!(refusal.contains("(-c)") && refusal.contains("recompile"), "{refusal}");

    // A fine-tune has the same header and the same size.
    let mut tuned = model(1);
    tuned.tensor("output_norm.weight").map(|_, gain| -gain);
    tuned.write(&folder.path(""));
    let (answer, has_compiled) = ask(&folder, "model.gguf");
    assert!(has_compiled && answer != expected);
}

#[test]
fn the_cache_survives_two_starts_at_once_damage_and_a_full_disk() {
    let folder = Folder::with(&model(1));
    let line = format!("sinter run model.gguf {QUICK} {ASK}");
    let [_, refusal] = outcome(&mut command(&folder, &format!("prlimit --fsize=100000 {line}")), 1);
    assert!(refusal.contains("cannot write") && refusal.contains("sinter cache clear"), "{refusal}");
    assert_eq!(counts(&folder), [0, 0]);

    let start = |()| command(&folder, &line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let outputs = [(); 2].map(start).map(|child| child.wait_with_output().unwrap());
    let compiles =
        outputs.iter().filter(|output| String::from_utf8_lossy(&output.stderr).contains("compiling into"));
    assert_eq!((compiles.count(), &outputs[0].stdout), (1, &outputs[1].stdout));
    let expected = (String::from_utf8(outputs[0].stdout.clone()).unwrap(), true);
    assert_eq!(expected.0.len(), 8);

    for extension in ["weights", "plan"] {
        let file = fs::File::options().write(true).open(&cached(&folder, extension)[0]).unwrap();
        file.set_len(5000).unwrap();
        assert_eq!(ask(&folder, "model.gguf"), expected);
    }
    assert_eq!(counts(&folder), [1, 1]);
}

#[test]
fn the_limit_and_clear_spare_a_running_plan() {
    let folder = Folder::with(&model(1));
    folder.write("second.gguf", model(1).bytes());
    folder.write("third.gguf", model(1).bytes());
    let server = Server::start(&mut command(&folder, &format!("sinter serve model.gguf --port 0 {QUICK}")));
    ask(&folder, "second.gguf");
    ask(&folder, "third.gguf --cache-limit 1KiB");
    let names = || {
        let [list, _] = outcome(&mut command(&folder, "sinter cache list"), 0);
        let models = list.lines().filter(|line| !line.starts_with(' '));
        models.map(|line| line.split(' ').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(names(), ["third", "model"]);

    outcome(&mut command(&folder, "sinter cache clear second"), 1);
    outcome(&mut command(&folder, "sinter cache clear"), 0);
    assert_eq!((names(), counts(&folder)), (vec!["model".to_owned()], [1, 1]));
    body(server.post(&json!({"prompt": "a", "max_tokens": 1}), ""));
    drop(server);
    outcome(&mut command(&folder, "sinter cache clear MODEL"), 0);
    assert_eq!(folder.path("cache/sinter/plans").read_dir().unwrap().count(), 0);
}

#[test]
fn serve_takes_llama_servers_flags_and_variables() {
    let folder = Folder::with(&model(1));
    folder.write("keys", "filed\n");
    let line = format!("sinter serve {QUICK} -ub 2 -np 2 --jinja -fa -cb -tb 2 --top_k 7 --api-key typed");
    let mut serve = command(&folder, &line);
    let variables = [
        ("MODEL", "model.gguf"),
        ("PORT", "0"),
        ("CTX_SIZE", "256"),
        ("TOP_K", "9"),
        ("API_KEY_FILE", "keys"),
    ];
    let server =
        Server::start(serve.envs(variables.map(|(name, value)| (format!("LLAMA_ARG_{name}"), value))));

    let props = props(&server, "filed");
    let settings = &props["default_generation_settings"];
    assert_eq!([&props["total_slots"], &settings["n_ctx"], &settings["params"]["top_k"]], [2, 128, 7]);
    let request = json!({"prompt": "a", "max_tokens": 1});
    assert_eq!(body(server.post(&request, "typed"))["model"], "model.gguf");
    assert_eq!(&response(server.post(&request, ""))[9..12], "401");
}

#[test]
fn bad_usage_is_refused_before_the_model_is_opened() {
    let folder = Folder::empty();
    let cases = [
        ("serve -m missing --rpc a --video b", "--video is not supported"),
        ("serve -m missing --chat-template llama3", "--chat-template-file"),
        ("run missing -jf schema", "-jf needs a prompt"),
        ("run missing -p a -f b", "cannot be used with"),
        ("compile missing --dry-run -hx", "-hx is not a flag"),
    ];
    for (line, cause) in cases {
        let [_, refusal] = outcome(&mut command(&folder, &format!("sinter {line}")), 2);
        assert!(refusal.contains(cause), "{line}: {refusal}");
    }
}

#[test]
fn the_runner_says_to_recompile_for_every_flag_that_only_compile_has() {
    let folder = Folder::empty();
    let [[compile, _], [runner, _]] =
        ["sinter compile -h", "sinter-run generate -h"].map(|line| folder.succeeds(line));
    let choices = compile.split_once("What to compile for:").unwrap().1.lines();
    let flags =
        choices.filter_map(|line| line.get(6..)?.split(' ').next()).filter(|word| word.starts_with("--"));
    let flags: Vec<&str> = flags.filter(|flag| !runner.contains(&format!("{flag} "))).collect();
    let [_, refusals] =
        outcome(&mut folder.command(&format!("sinter-run generate {} 1", flags.join(" 1 "))), 2);
    let unexplained: Vec<_> = flags
        .iter()
        .filter(|flag| !refusals.contains(&format!("{flag} is fixed in a plan; to recompile")))
        .collect();
    assert!(flags.len() > 15 && unexplained.is_empty(), "llama_cpp/table.rs lacks {unexplained:?}");
}

#[test]
fn an_open_context_is_the_largest_that_keeps_the_model_on_its_gpu() {
    let mut file = model(2);
    file.set("context_length", 1u32 << 17);
    let folder = Folder::with(&file);
    // A token takes 1 KiB of KV cache.
    let line = "sinter run model.gguf --target sim:sm_90=24MiB --spec-type none -ub 1 -p a -n 0";
    let [_, notes] = outcome(&mut command(&folder, line), 0);
    assert!(notes.contains("on SIM0\nplan   a context of 16384 tokens"), "{notes}");
}
