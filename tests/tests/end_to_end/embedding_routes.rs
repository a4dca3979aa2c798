//! `sinter-run embed`, and the routes for embeddings and reranking, on the real engine.

use serde_json::{Value, json};
use sinter_tests::{embedding, talking_model};

use crate::folder::Folder;
use crate::server::{Server, body, response};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

/// With `embedder.plan`, `ranker.plan` and `chat.plan`.
fn folder_with_plans() -> Folder {
    let folder = Folder::empty();
    let [embedder, ranker] = ["bert", "bert-rank"].map(|name| embedding::named(name).file());
    for (name, file) in [("embedder", embedder), ("ranker", ranker), ("chat", talking_model())] {
        folder.write(&format!("{name}.gguf"), file.bytes());
        folder.succeeds(&format!(
            "sinter compile {name}.gguf -o {name}.plan --cpu-codegen cranelift -c 64 -ub 1"
        ));
    }
    folder
}

fn serve(folder: &Folder) -> Server {
    let line = "sinter-run serve embedder.plan ranker.plan chat.plan --port 0 -t 1 --log-disable";
    Server::start(&mut folder.command(line))
}

fn floats(list: &Value) -> Vec<f32> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap() as f32).collect()
}

fn vectors(reply: &Value) -> Vec<f32> {
    reply["data"].as_array().unwrap().iter().flat_map(|item| floats(&item["embedding"])).collect()
}

#[test]
fn the_command_and_every_form_of_request_give_the_same_vectors() {
    let folder = folder_with_plans();
    let texts = Vec::from_iter((1..=20).map(|words| format!("{}{words}", "ab ".repeat(words))));
    folder.write("lines", format!("\u{feff}{}\r\n\r\n", texts.join("\r\n")));
    folder.succeeds("sinter-run embed embedder.plan -f lines -o out.npy");
    let expected = folder.floats("out.npy");
    assert_eq!(expected.len(), 20 * 128);

    let server = serve(&folder);
    let ask = |request| body(server.post_to(EMBEDDINGS, &request, ""));
    let reply = ask(json!({"model": "embedder", "input": texts}));
    assert_eq!((vectors(&reply), &reply["data"][19]["index"]), (expected.clone(), &json!(19)));
    assert_eq!((&reply["model"], &reply["usage"]["prompt_tokens"]), (&json!("embedder"), &json!(480)));
    let open =
        Vec::from_iter(texts.iter().map(|text| server.post_to(EMBEDDINGS, &json!({"input": text}), "")));
    assert_eq!(Vec::from_iter(open.into_iter().flat_map(|stream| vectors(&body(stream)))), expected);

    let first = &expected[..128];
    let request = json!({"model": "embedder", "content": texts[0], "add_special": true});
    let ids = body(server.post_to("/tokenize", &request, ""))["tokens"].take();
    assert_eq!(vectors(&ask(json!({"input": ids}))), first);
    assert_eq!(vectors(&ask(json!({"input": [ids, texts[0]]}))), first.repeat(2));
    assert_eq!(floats(&body(server.post_to("/embedding", &request, ""))[0]["embedding"][0]), first);
    // One number of length one is 1 or -1.
    let encoded = ask(json!({"input": texts[0], "dimensions": 1, "encoding_format": "base64"}));
    assert_eq!(encoded["data"][0]["embedding"], if first[0] > 0.0 { "AACAPw==" } else { "AACAvw==" });

    let truncated = ask(json!({"input": "a ".repeat(100), "truncate": true}));
    assert_eq!(vectors(&truncated), vectors(&ask(json!({"input": "a ".repeat(62)}))));
    assert_eq!(ask(json!({"input": texts[9], "truncate_prompt_tokens": 5}))["usage"]["total_tokens"], 5);
}

#[test]
fn documents_come_back_best_first() {
    let folder = folder_with_plans();
    let (server, documents) = (serve(&folder), ["one", "two words", "", "a fourth"]);
    let ask = |request| body(server.post_to(RERANK, &request, ""));
    let alone = |document| {
        ask(json!({"query": "q", "documents": [document]}))["results"][0]["relevance_score"].take()
    };
    let mut scores = Vec::from_iter(documents.map(alone).into_iter().enumerate());
    scores.sort_by(|a, b| b.1.as_f64().unwrap().total_cmp(&a.1.as_f64().unwrap()));
    assert!(scores[0].1 != scores[3].1);

    let results = scores.iter().map(|(index, score)| json!({"index": index, "relevance_score": score}));
    let reply = ask(json!({"query": "q", "documents": documents, "top_n": 3}));
    assert_eq!(reply["results"], Value::from_iter(results.take(3)));
    let bare = ask(json!({"query": "q", "texts": documents, "return_text": true}));
    assert_eq!(bare[0], json!({"index": scores[0].0, "score": scores[0].1, "text": documents[scores[0].0]}));
}

#[test]
fn bad_input_and_the_wrong_kind_of_plan_get_clear_errors() {
    let folder = folder_with_plans();
    let (server, long) = (serve(&folder), "a ".repeat(70));
    for (route, request, cause) in [
        (EMBEDDINGS, json!({"input": ["a", long]}), "index 1 has 72 tokens, and the context holds 64"),
        (EMBEDDINGS, json!({"input": ["a", ""]}), "index 1 is empty"),
        (EMBEDDINGS, json!({"input": [[]]}), "index 0 is empty"),
        (EMBEDDINGS, json!({"input": []}), "input is empty"),
        (EMBEDDINGS, json!({}), "input is required"),
        (EMBEDDINGS, json!({"input": [[125]]}), "token id 125"),
        (EMBEDDINGS, json!({"input": ["a", 1]}), "neither a text nor token ids"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), "the limit is 2048"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 129}), "from 1 to this model's 128"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "hex"}), "float or base64"),
        (EMBEDDINGS, json!({"input": "a", "model": "chat"}), "chat cannot embed texts"),
        (RERANK, json!({"query": "q", "documents": ["a", long]}), "index 1 has 74 tokens"),
        (RERANK, json!({"query": "", "documents": ["a"]}), "the query is empty"),
        (RERANK, json!({"query": "q", "documents": []}), "documents is empty"),
        (RERANK, json!({"query": "q", "documents": [{"text": "a", "image": "b"}]}), "no media"),
        (RERANK, json!({"query": "q", "documents": ["a"], "model": "embedder"}), "cannot rerank"),
        ("/v1/completions", json!({"prompt": "a", "model": "ranker"}), "cannot generate text"),
    ] {
        let reply = response(server.post_to(route, &request, ""));
        assert!(reply.starts_with("HTTP/1.0 400") && reply.contains(cause), "{cause}: {reply}");
    }

    let embed = "sinter-run embed embedder.plan -f lines -o out.npy";
    for (lines, cause) in
        [("\n", "it is empty"), ("a\n\nb", "line 2 is empty"), (&long, "line 1 has 72 tokens")]
    {
        folder.write("lines", lines);
        folder.refuses(embed, &[cause]);
    }
    assert!(!folder.path("out.npy").exists());
    folder.succeeds(&format!("{embed} --truncate"));
    folder.refuses("sinter-run embed chat.plan -f lines -o out.npy", &["generates text", "--pooling"]);
    folder.refuses("sinter-run generate embedder.plan -p a", &["embeds texts", "sinter-run embed"]);
    folder.refuses("sinter compile embedder.gguf --dry-run --pooling rank", &["no classifier"]);
    folder.refuses("sinter compile chat.gguf --dry-run --embeddings", &["--pooling"]);
}
