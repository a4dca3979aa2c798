//! What a file says beside its architecture, and what is wrong with a file that still opens.

use serde_json::json;
use sinter_tests::talking_model;

use crate::folder::Folder;
use crate::server::{Server, body};

const COMPILE: &str = "sinter compile model.gguf -o model.plan --cpu-codegen cranelift -c 64 -ub 1";

#[test]
fn the_files_sampling_keys_are_defaults_and_its_suppressed_tokens_are_never_drawn() {
    // Only `a`, `b` and `c` are left.
    let suppressed: Vec<i32> = (-1..200).filter(|token| !(67..70).contains(token)).collect();
    let mut file = talking_model();
    file.metadata.insert("tokenizer.ggml.suppress_tokens", suppressed);
    file.metadata.insert("general.sampling.temp", 100f32);
    file.metadata.insert("general.sampling.top_k", 1i32);
    let folder = Folder::with(&file);
    folder.succeeds(COMPILE);
    let generate = |flags: &str| {
        folder.succeeds(&format!("sinter-run generate model.plan -p a -n 40 {flags}"))[0].clone()
    };
    let (greedy, free) = (generate("--temp 0"), generate("--top-k 0 --seed 1"));
    assert_eq!(generate("--seed 1"), greedy);
    assert!(
        free != greedy && free.len() == 40 && free.chars().all(|letter| "abc".contains(letter)),
        "{free}"
    );

    let server = Server::start(&mut folder.command("sinter-run serve model.plan --port 0 -t 1"));
    let text = |request| body(server.post(&request, ""))["choices"][0]["text"].take();
    assert_eq!(text(json!({"prompt": "a", "max_tokens": 40, "logit_bias": {"5": 100}})), greedy);
    assert_eq!(text(json!({"prompt": "a", "max_tokens": 40, "top_k": 0, "seed": 1})), free);
}

#[test]
fn a_file_whose_download_stopped_halfway_gets_a_warning() {
    let mut bytes = talking_model().bytes();
    let folder = Folder::empty();
    folder.write("model.gguf", &bytes);
    assert!(!folder.succeeds(COMPILE)[1].contains("all zeros"));
    let half = bytes.len() / 2;
    bytes[half..].fill(0);
    folder.write("model.gguf", bytes);
    assert!(folder.succeeds(COMPILE)[1].contains("warning: model.gguf has tensors that are all zeros"));
}
