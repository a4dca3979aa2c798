//! The server reuses prefixes of models whose state lies outside the KV cache pages.

use std::thread;

use serde_json::json;
use sinter_tests::{Random, cases};

use crate::folder::Folder;
use crate::server::{Server, body};

const NEW_TOKENS: usize = 6;

#[test]
fn with_a_sliding_window() {
    reuses_prefixes("gemma3");
}

#[test]
fn with_recurrent_state() {
    reuses_prefixes("qwen35");
}

fn reuses_prefixes(name: &str) {
    let server = Served::start(name);
    let noise =
        |seed, count| -> Vec<u32> { Random::new(seed).tokens(count, 61).iter().map(|id| id + 3).collect() };
    let skipped = |parts: &[&[u32]]| {
        let (answer, skipped) = server.complete(&parts.concat(), true);
        assert_eq!(server.complete(&parts.concat(), false), (answer.clone(), 0));
        (answer, skipped)
    };
    let (system, question) = (noise(1, 140), noise(2, 70));
    let (answer, first) = skipped(&[&system, &question]);
    assert_eq!(first, 0);
    // The last token of an answer is never fed back.
    assert_eq!(skipped(&[&system, &question, &answer, &noise(3, 9)]).1, 210 + NEW_TOKENS as u64 - 1);
    assert_eq!(skipped(&[&system, &question[..66], &noise(4, 30)]).1, 192);
    assert_eq!(skipped(&[&system, &noise(5, 70)]).1, 0);
    assert_eq!(skipped(&[&system, &noise(6, 70)]).1, 128);

    let prompts: Vec<_> = (0..6).map(|index| noise(7 + index % 4, 100 + 30 * (index as u32 % 4))).collect();
    let together: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> =
            prompts.iter().map(|prompt| scope.spawn(|| server.complete(prompt, true).0)).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(together, prompts.iter().map(|prompt| server.complete(prompt, false).0).collect::<Vec<_>>());
}

struct Served {
    server: Server,
    _folder: Folder,
}

impl Served {
    /// Each token is spelled as its id and a comma.
    fn start(name: &str) -> Self {
        let mut file = cases::named(name).file();
        file.metadata.insert("tokenizer.ggml.model", "llama");
        file.metadata.insert("tokenizer.ggml.tokens", (0..64).map(|id| format!("{id},")).collect::<Vec<_>>());
        let folder = Folder::with(&file);
        folder
            .succeeds("sinter compile model.gguf -o model.plan --cpu-codegen cranelift -c 320 -ub 64 -np 3");

        let server =
            Server::start(&mut folder.command("sinter-run serve model.plan --port 0 -t 1 --log-disable"));
        Self { server, _folder: folder }
    }

    /// The greedy answer, and how many tokens of the prompt were skipped.
    fn complete(&self, prompt: &[u32], reuses_cache: bool) -> (Vec<u32>, u64) {
        let request = json!({
            "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "cache_prompt": reuses_cache,
            "logit_bias": {"0": -100, "1": -100, "2": -100},
        });
        let reply = body(self.server.post(&request, ""));
        let text = reply["choices"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}"));
        let answer = text.split_terminator(',').map(|id| id.parse().unwrap()).collect();
        (answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
    }
}
