//! Images from the command line and through each chat protocol, on the real engine.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use sinter_tests::vision::{self, picture};

use crate::folder::Folder;
use crate::server::{Server, body, response};

const CHAT: &str = "/v1/chat/completions";
const COMPILE: &str = "sinter compile model.gguf --cpu-codegen cranelift -c 128 -ub 8";

/// With `model.gguf`, `mmproj.gguf` and `a.png`.
fn folder() -> Folder {
    let (folder, case) = (Folder::empty(), vision::named("qwen3.5"));
    folder.write("model.gguf", case.model().bytes());
    folder.write("mmproj.gguf", case.projector().bytes());
    folder.write("a.png", picture([50, 50], 1));
    folder
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(file))
}

fn chat(urls: &[&str]) -> Value {
    let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    let content = Vec::from_iter(images.chain([json!({"type": "text", "text": "what?"})]));
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0})
}

#[test]
fn the_command_and_every_protocol_see_the_same_image() {
    let folder = folder();
    folder.succeeds(&format!("{COMPILE} --mmproj mmproj.gguf -o model.plan"));
    let [expected, _] =
        folder.succeeds("sinter-run generate model.plan --image a.png -p what? -n 12 --temp 0");
    let server =
        Server::start(&mut folder.command("sinter-run serve model.plan --port 0 -t 1 --log-disable"));
    let (file, ask) = (picture([50, 50], 1), |route, request| body(server.post_to(route, &request, "")));

    let reply = ask(CHAT, chat(&[&url(&file)]));
    assert_eq!(reply["choices"][0]["message"]["content"], expected.trim());
    // The text has 21 tokens, and the image two markers.
    assert_eq!(reply["usage"]["prompt_tokens"], 21 + 2 + 36);
    let prompt = ask("/apply-template", chat(&[&url(&file), &url(&file)]))["prompt"].take();
    assert_eq!(prompt, "user:<__media__><__media__>what?.assistant:");

    let content =
        json!([{"type": "input_image", "image_url": url(&file)}, {"type": "input_text", "text": "what?"}]);
    let request =
        json!({"input": [{"role": "user", "content": content}], "max_output_tokens": 12, "temperature": 0});
    assert_eq!(ask("/v1/responses", request)["output"][0]["content"][0]["text"], expected.trim());

    let image = json!({"type": "image", "source": {"type": "base64", "data": STANDARD.encode(&file)}});
    let messages = |content| json!({"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0});
    let reply = ask("/v1/messages", messages(json!([image, {"type": "text", "text": "what?"}])));
    assert_eq!(reply["content"][0]["text"], expected.trim());
    let [without, with] = [json!([]), json!([image])].map(|content| {
        let request = messages(json!([{"type": "tool_result", "tool_use_id": "a", "content": content}]));
        ask("/v1/messages/count_tokens", request)["input_tokens"].as_u64().unwrap()
    });
    assert!(with >= without + 38, "{with} {without}");

    let whole = url(&file);
    for (urls, cause) in [
        (vec!["https://example.invalid/a.png"], "fetches no URL"),
        (vec!["file://a.png"], "fetches no URL"),
        (vec!["data:image/png;base64,???"], "not valid base64"),
        (vec![&url(b"text")], "messages[0]: the image is no PNG, JPEG, WebP or GIF"),
        (vec![&url(&file[..file.len() / 2])], "it ends too early"),
        (vec![&whole; 4], "the images need 144 tokens, and the context holds 128"),
    ] {
        let reply = response(server.post_to(CHAT, &chat(&urls), ""));
        assert!(reply.starts_with("HTTP/1.0 400") && reply.contains(cause), "{cause}: {reply}");
    }
    // Ids cannot pass for an image's.
    let reply = response(server.post_to("/v1/completions", &json!({"prompt": [9, 1u32 << 31]}), ""));
    assert!(reply.starts_with("HTTP/1.0 400"), "{reply}");
}

#[test]
fn what_cannot_take_an_image_says_so() {
    let folder = folder();
    let [report, _] =
        folder.succeeds(&format!("{COMPILE} --mmproj mmproj.gguf --image-max-tokens 20 --dry-run"));
    assert!(report.contains("qwen3vl_merger, up to 20 tokens each"), "{report}");
    folder.succeeds(&format!("{COMPILE} -o text.plan"));
    folder.refuses("sinter-run generate text.plan --image a.png -p a", &["a.png", "--mmproj"]);
    folder.refuses(&format!("{COMPILE} --mmproj model.gguf --dry-run"), &["no projector"]);
    folder.refuses(
        &format!("{COMPILE} --mmproj mmproj.gguf --weights external --dry-run"),
        &["--weights external"],
    );

    let mut other = vision::named("qwen3-vl").projector();
    folder.write("other.gguf", other.bytes());
    folder.refuses(&format!("{COMPILE} --mmproj other.gguf --dry-run"), &["another model's"]);
    other.set("projector_type", "llava");
    folder.write("other.gguf", other.bytes());
    folder.refuses(&format!("{COMPILE} --mmproj other.gguf --dry-run"), &["llava", "idefics3"]);
}
