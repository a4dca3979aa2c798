//! `serve` and `chat` on the real engine.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::Duration;

use serde_json::{Value, json};
use sinter_tests::{Random, talking_model};

use crate::folder::Folder;
use crate::server::{Server, body, response};

#[test]
fn a_greedy_answer_is_the_same_alone_among_eight_and_from_a_reused_prefix() {
    let folder = folder_with_plan();
    let server = Server::start(&mut folder.command(SERVE));
    let mut random = Random::new(8);
    let prefix = random.tokens(150, 97);
    let prompts: Vec<_> =
        (0..8).map(|index| [&prefix[..], &random.tokens(1 + 13 * index, 97)].concat()).collect();
    // Log-probabilities show a difference that is too small to change a token.
    let ask = |prompt: &Vec<u32>, reuse: bool| {
        let request = json!({"prompt": prompt, "cache_prompt": reuse, "temperature": 0, "max_tokens": 70, "logprobs": 3});
        server.post(&request, "")
    };
    let choices = |stream| body(stream)["choices"].take();
    let alone: Vec<Value> = prompts.iter().map(|prompt| choices(ask(prompt, false))).collect();
    assert_eq!(alone[0][0]["text"].as_str().unwrap().len(), 70);

    for reuse in [false, true] {
        let open: Vec<TcpStream> = prompts.iter().map(|prompt| ask(prompt, reuse)).collect();
        assert_eq!(open.into_iter().map(choices).collect::<Vec<_>>(), alone);
    }
    let identical = [(); 8].map(|()| ask(&prompts[7], true));
    assert!(identical.into_iter().all(|stream| choices(stream) == alone[7]));
    let reused = body(ask(&prompts[3], true));
    assert!(reused["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(128));
    assert_eq!(reused["choices"], alone[3]);
}

#[test]
fn compiling_another_model_over_a_served_plan_changes_no_answer() {
    let folder = folder_with_plan();
    let server = Server::start(&mut folder.command(SERVE));
    let request =
        json!({"prompt": "a", "cache_prompt": false, "temperature": 0, "max_tokens": 20, "logprobs": 3});
    let before = body(server.post(&request, ""))["choices"].take();
    folder.write("model.gguf", sinter_tests::cases::named("Q4_0").file().bytes());
    folder.succeeds("sinter compile model.gguf -o model.plan --cpu-codegen cranelift -ub 1");
    assert_eq!(body(server.post(&request, ""))["choices"], before);
}

#[test]
fn sigterm_lets_open_requests_finish() {
    let folder = folder_with_plan();
    let mut server = Server::start(&mut folder.command(&format!("{SERVE} -np 1")));
    let open = [(); 4].map(|()| server.post(&json!({"prompt": "a", "temperature": 0, "stream": true}), ""));
    open.iter().for_each(|stream| assert_eq!(stream.peek(&mut [0]).unwrap(), 1));
    server.signal("TERM");
    for response in open.map(response) {
        assert!(response.contains("\"finish_reason\":\"length\"") && response.ends_with("data: [DONE]\n\n"));
    }
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn sighup_loads_each_plan_again_and_keeps_one_whose_new_file_is_bad() {
    let folder = folder_with_plan();
    folder.succeeds("cp model.plan other.plan");
    folder.succeeds("sinter compile model.gguf -o short.plan --cpu-codegen cranelift -c 64 -ub 1");
    let mut server =
        Server::start(&mut folder.command("sinter-run serve model.plan other.plan --port 0 -t 1"));
    let log = BufReader::new(server.process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let ask = |name, streams| {
        server.post(&json!({"model": name, "prompt": "a", "temperature": 0, "stream": streams}), "")
    };
    let length = |name| body(ask(name, false))["usage"]["total_tokens"].take();
    assert!(response(ask("short", false)).starts_with("HTTP/1.0 404"));

    let open = ask("model", true);
    open.peek(&mut [0]).unwrap();
    folder.write("bad.plan", "no plan");
    folder.succeeds("mv short.plan model.plan");
    folder.succeeds("mv bad.plan other.plan");
    server.signal("HUP");
    let lines: Vec<String> = log.filter(|line| line.contains("reload")).take(2).collect();
    assert!(
        lines[0].starts_with("reloaded model (-c 64") && lines[1].contains("cannot reload other"),
        "{lines:?}"
    );
    assert!(response(open).contains("\"predicted_n\":399"));
    assert_eq!(["model", "other"].map(length), [64, 400]);

    folder.refuses("sinter-run serve model.plan model.plan --port 0", &["two plans have the name model"]);
    folder.refuses("sinter-run serve model.plan model.plan -a one", &["--alias", "each plan"]);
}

#[test]
fn keys_come_from_a_flag_a_file_and_the_environment() {
    let folder = folder_with_plan();
    folder.write("keys", "# for the tests\r\nfiled\r\n\r\n");
    let mut command = folder.command(&format!("{SERVE} --api-key first,second --api-key-file keys"));
    let server = Server::start(command.env("SINTER_API_KEY", "set").env("LLAMA_API_KEY", "inherited"));
    let status = |key| response(server.post(&json!({"prompt": "a", "max_tokens": 1}), key))[9..12].to_owned();
    assert_eq!(["first", "second", "filed", "set", "inherited"].map(status), ["200"; 5]);
    assert_eq!(["", "first,second", "# for the tests"].map(status), ["401"; 3]);

    folder.write("empty", "\n");
    folder.refuses(&format!("{SERVE} --api-key-file empty"), &["empty has no keys"]);
    folder.refuses(&format!("{SERVE} --api-key="), &["API key"]);
    let (_, port) = server.address.split_once(':').unwrap();
    folder.refuses(&format!("sinter-run serve model.plan --port {port}"), &["cannot listen", port]);
}

#[test]
fn chat_keeps_its_cache_between_turns_and_can_take_one_back() {
    let folder = folder_with_plan();
    let mut chat = folder.command("sinter-run chat model.plan --temp 0 -n 10 -t 1 -sys be");
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"one\ntwo\n/undo\ntwo\n/clear\none\n/exit\nunread\n").unwrap();
    let output = chat.wait_with_output().unwrap();
    let [answers, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{notes}");
    let [one, two, two_again, one_again] = answers.lines().collect::<Vec<_>>()[..] else {
        panic!("{answers}")
    };
    assert_eq!((one, two, one.len()), (one_again, two_again, 10));
    // `system:be.user:one.assistant:` has 29 tokens, and nine of its answer's ten entered the KV cache.
    assert!(
        notes.contains("prefill 29 tokens (0 cached)") && notes.contains("prefill 21 tokens (38 cached)"),
        "{notes}"
    );
}

#[test]
fn chat_parses_reasoning_out_as_the_server_does() {
    let folder = folder_with_plan();
    folder.write("thinks.jinja", "{% for message in messages %}{{ message.content }}.{% endfor %}<think>");
    let mut chat =
        folder.command("sinter-run chat model.plan --temp 0 -n 10 -t 1 --chat-template-file thinks.jinja");
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    let output = chat.wait_with_output().unwrap();
    let [answers, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let [thought, _] = folder.succeeds("sinter-run generate model.plan --temp 0 -n 10 -t 1 -p one.<think>");
    assert_eq!((answers.trim(), &notes[..10]), ("", &*thought));
    // The second prompt is `one..two.<think>`, and its answer has ten tokens.
    assert!(notes.contains("context 26 of"), "{notes}");
}

#[test]
fn generate_and_serve_end_alike_at_a_full_context_and_a_full_pool() {
    let folder = folder_with_plan();
    for (flags, room) in [("-c 16", 16), ("--kv-tokens 64", 64)] {
        let server = Server::start(&mut folder.command(&format!("{SERVE} {flags}")));
        let served =
            body(server.post(&json!({"prompt": "abcdefghi", "temperature": 0}), ""))["choices"][0].take();
        let generate = format!("sinter-run generate model.plan -p abcdefghi --temp 0 -t 1 {flags}");
        let [generated, _] = folder.succeeds(&generate);
        assert_eq!((&served["text"], &served["finish_reason"]), (&json!(generated), &json!("length")));
        assert_eq!(generated.len(), room - 9);
    }
}

#[test]
fn a_server_without_the_memory_for_its_requests_does_not_start() {
    let folder = folder_with_plan();
    folder.refuses(&format!("prlimit --data={} {SERVE}", 300 << 20), &["serving can take", "ulimit", "-np"]);
    let server = Server::start(&mut folder.command(&format!("prlimit --data={} {SERVE}", 700 << 20)));
    body(server.post(&json!({"prompt": "a", "max_tokens": 3, "n": 128, "top_k": 0}), ""));
}

#[test]
fn a_server_tells_systemd_when_it_is_ready() {
    let (folder, sockets) = (folder_with_plan(), tempfile::tempdir().unwrap());
    let path = sockets.path().join("notify");
    let (manager, mut message) = (UnixDatagram::bind(&path).unwrap(), [0; 16]);
    manager.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let server = Server::start(folder.command(SERVE).env("NOTIFY_SOCKET", path));
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
    body(server.post(&json!({"prompt": "a", "max_tokens": 1}), ""));
}

const SERVE: &str = "sinter-run serve model.plan --port 0 -t 2 --log-disable";

/// The plan takes seconds to compile, so the tests share its bytes.
fn folder_with_plan() -> Folder {
    static PLAN: OnceLock<Vec<u8>> = OnceLock::new();
    let folder = Folder::with(&talking_model());
    let plan = PLAN.get_or_init(|| {
        folder.succeeds("sinter compile model.gguf -o model.plan -c 400 -np 8 -ub 96");
        folder.read("model.plan")
    });
    folder.write("model.plan", plan);
    folder
}
