//! The command lines and the routes of each release, in `tests/released/VERSION`.
//!
//! Each has only what is new in it. `examples/tests/programs.rs` has its Rust and C programs.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;

use crate::folder::Folder;
use crate::server::{Server, response};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("released")
}

fn releases() -> Vec<PathBuf> {
    let releases: Vec<_> = root().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    releases
}

fn read(release: &Path, name: &str) -> String {
    fs::read_to_string(release.join(name)).unwrap()
}

#[test]
fn every_released_command_line_is_still_accepted() {
    let folder = Folder::empty();
    let complaint = |line: &String| {
        let mut command = folder.command(line);
        let output = command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", "hub")
            .env("XDG_CACHE_HOME", folder.path("cache"))
            .output()
            .unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        let got_to_its_files = output.status.code() == Some(1) && message.contains("missing");
        (!got_to_its_files).then(|| format!("{line}\n{message}"))
    };
    for release in releases() {
        let lines: Vec<String> = read(&release, "flags").split("\n\n").flat_map(command_lines).collect();
        let complaints: Vec<String> = lines.iter().filter_map(complaint).collect();
        assert!(!lines.is_empty() && complaints.is_empty(), "{}", complaints.join("\n"));
    }
}

/// Each command of a block, with each of its lines of flags.
fn command_lines(block: &str) -> Vec<String> {
    let lines = block.lines().filter(|line| !line.starts_with('#'));
    let (commands, flags): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with("sinter"));
    commands.iter().flat_map(|command| flags.iter().map(move |flags| format!("{command} {flags}"))).collect()
}

#[test]
fn every_released_route_still_has_its_status_and_fields() {
    for release in releases() {
        let (recorded, found) = (read(&release, "replies"), replies(&release));
        let [recorded, found] = [&recorded, &found].map(|text| text.split("\n\n").collect::<Vec<_>>());
        assert_eq!(recorded.len(), found.len());
        for (recorded, found) in recorded.into_iter().zip(found) {
            let lost: Vec<_> =
                recorded.lines().filter(|fact| !found.lines().any(|line| line == *fact)).collect();
            assert!(lost.is_empty(), "{}: {lost:#?} are not in\n{found}", release.display());
        }
    }
}

#[test]
#[ignore = "writes a release's `replies`; docs/testing.md says when"]
fn record_replies() {
    let release = root().join(env::var("SINTER_FREEZE").expect("SINTER_FREEZE names the release"));
    let mut file = fs::File::create_new(release.join("replies")).unwrap();
    file.write_all(replies(&release).as_bytes()).unwrap();
}

/// For each of a release's requests, a block with a line for each fact of the reply.
fn replies(release: &Path) -> String {
    let (folder, mut servers) = (Folder::empty(), HashMap::new());
    let block = |(number, request): (u32, &str)| {
        let words: Vec<&str> = request.splitn(3, ' ').collect();
        let (route, body) = (words[..2].join(" "), words.get(2).unwrap_or(&""));
        let model = [("embedding", "bert"), ("rerank", "bert-rank")]
            .into_iter()
            .find(|(part, _)| route.contains(part));
        let model = model.map_or("talking", |(_, model)| model);
        let server = servers.entry(model).or_insert_with(|| serve(&folder, model));
        let mut stream = TcpStream::connect(&server.address).unwrap();
        write!(stream, "{route} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        let facts: String = facts(&response(stream)).iter().map(|fact| format!("{fact}\n")).collect();
        format!("# {number}: {route}\n{facts}")
    };
    (1..).zip(read(release, "requests").lines()).map(block).collect::<Vec<_>>().join("\n")
}

fn serve(folder: &Folder, model: &str) -> Server {
    let (mut file, limits) = match model {
        "talking" => (sinter_tests::talking_model(), "-c 1024 -np 2 -ub 2"),
        _ => (sinter_tests::embedding::named(model).file(), "-c 16 -ub 16"),
    };
    for (token, part) in (0u32..).zip(["pre", "suf", "mid"]) {
        file.metadata.insert(format!("tokenizer.ggml.fim_{part}_token_id"), token);
    }
    folder.write("model.gguf", file.bytes());
    folder.succeeds(&format!("sinter compile model.gguf -o {model}.plan --cpu-codegen cranelift {limits}"));
    Server::start(
        &mut folder.command(&format!("sinter-run serve {model}.plan --port 0 -t 1 -a name --log-disable")),
    )
}

/// What a client may rely on: the status, the kind of body, and its fields or metrics with their types.
fn facts(response: &str) -> BTreeSet<String> {
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    let kind = head.lines().find_map(|line| line.strip_prefix("content-type: ")).unwrap_or_default();
    let mut facts = BTreeSet::from([format!("status {}", &head[9..12]), format!("content-type {kind}")]);
    let documents: Vec<&str> = match kind.split(';').next().unwrap() {
        "application/json" => vec![body],
        "text/event-stream" => body.lines().filter_map(|line| line.strip_prefix("data: ")).collect(),
        _ => {
            facts.extend(body.lines().filter_map(|line| line.strip_prefix("# TYPE ")).map(String::from));
            Vec::new()
        }
    };
    for document in documents {
        match serde_json::from_str(document) {
            Ok(value) => add_fields(&value, "", &mut facts),
            Err(_) => _ = facts.insert(format!("event {document}")),
        }
    }
    facts
}

fn add_fields(value: &Value, path: &str, facts: &mut BTreeSet<String>) {
    /// Their values are names that clients match on.
    const TAGS: [&str; 5] = [".object", ".role", ".type", ".code", ".status"];
    let ty = match value {
        // Its keys are tokens.
        Value::Object(_) if path.ends_with(".logprobs.top_logprobs[]") => "object",
        Value::Object(fields) => {
            return fields.iter().for_each(|(key, value)| add_fields(value, &format!("{path}.{key}"), facts));
        }
        Value::Array(items) => {
            return items.iter().for_each(|item| add_fields(item, &format!("{path}[]"), facts));
        }
        Value::String(_) if TAGS.iter().any(|tag| path.ends_with(tag)) => &value.to_string(),
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    facts.insert(format!("{path} {ty}"));
}
