//! The chat page, in Chromium.

use serde_json::{Value, json};
use sinter_browser::{Browser, NARROW};
use sinter_runtime::Limits;
use sinter_server::{Config, Listener};

use crate::parrot::{BREAKS_THE_DEVICE, Running, Setup, TURNS};
use crate::plans;

const SCREENSHOTS: &str = env!("CARGO_TARGET_TMPDIR");

/// The model sees only the last message, and so answers each with that one's script.
const LAST_MESSAGE: &str = "{{ messages[-1].content }}^";

const MARKDOWN: &str = "<think>They want *examples*.</think># Sums

Use **`sum`**, as [the manual](https://example.com/sum) says:

```rust
let total: u32 = sizes.iter().filter(|&&size| size < limit).map(|size| size * 2).sum();
```

1. Filter
   - by size
2. Add

| Type | Bytes |
|---|--:|
| `u32` | 4 |

> Mind an overflow.";

const HOSTILE: &str = "<img src=x onerror=alert(1)><script>alert(2)</script> &lt;b&gt;";

fn setup() -> Setup {
    Setup { template: LAST_MESSAGE.into(), markers: vec!["<think>", "</think>"], ..Setup::default() }
}

fn address(server: &Running) -> String {
    format!("http://{}/", server.client.0)
}

fn send(browser: &mut Browser, text: &str) {
    browser.type_text(text);
    browser.press("Enter");
}

fn ask(browser: &mut Browser, text: &str) {
    send(browser, text);
    wait_for_end(browser);
}

fn wait_for_end(browser: &mut Browser) {
    browser.wait_for("document.querySelector('#stop').hidden");
}

fn draft(browser: &mut Browser) -> Value {
    browser.with("#prompt", "it.value")
}

/// From now on, `sent` holds the body of the page's latest request.
fn record_requests(browser: &mut Browser) {
    browser.evaluate(
        "{ const real = fetch;
           fetch = (path, options) => { window.sent = JSON.parse(options.body ?? null); return real(path, options) } }",
    );
}

#[test]
fn the_page_alone_needs_no_key_and_can_be_turned_off() {
    let mut with_key = setup();
    with_key.config.api_keys = vec!["secret".into()];
    let server = with_key.start();
    let page = server.client.get("/?from=bookmark");
    assert_eq!(page.status, 200);
    assert!(page.headers.contains("text/html") && page.headers.contains("default-src 'none'"), "{page:?}");
    assert!(!page.body.contains("parrot") && !page.body.contains("secret"));
    for path in ["/v1/models", "//", "/index.html"] {
        server.client.get(path).error(401);
    }

    let mut without_page = setup();
    without_page.config.chat_page = false;
    without_page.start().client.get("/").error(404);
}

#[test]
fn a_conversation_by_keyboard_has_markdown_folded_reasoning_and_speed() {
    let server = setup().start();
    let mut browser = Browser::open(&address(&server));
    record_requests(&mut browser);
    browser.type_text("Show me");
    browser.press("Shift+Enter");
    assert_eq!(draft(&mut browser), "Show me\n");
    ask(&mut browser, &format!("@@{MARKDOWN}@@"));
    for (selector, text) in [
        ("h2", "Sums"),
        ("strong > code", "sum"),
        ("a[href='https://example.com/sum']", "the manual"),
        ("ol > li > ul > li", "by size"),
        ("td.right", "4"),
        ("blockquote", "Mind an overflow."),
    ] {
        assert_eq!(browser.text(&format!(".answer {selector}")), text);
    }
    let facts = browser.text(".facts");
    let speed =
        facts.strip_suffix(" tokens/s").and_then(|start| start.rsplit(' ').next()?.parse::<f64>().ok());
    assert!(facts.starts_with("parrot · ") && speed > Some(0.0), "{facts}");
    assert_eq!(browser.text(".reasoning"), "Reasoning");

    browser.evaluate(
        "addEventListener('copy', (event) => (window.copied = event.clipboardData.getData('text/plain')))",
    );
    browser.reach(".code .copy", "Shift+Tab");
    browser.press("Enter");
    assert_eq!(browser.evaluate("copied"), MARKDOWN.lines().nth(5).unwrap());
    browser.reach("summary", "Shift+Tab");
    browser.press("Enter");
    assert_eq!(browser.text(".reasoning .markdown"), "They want examples.");
    browser.look(SCREENSHOTS, "chat");
    browser.resize(NARROW);
    browser.with("#log", "it.scrollTop = it.scrollHeight");
    browser.look(SCREENSHOTS, "chat-narrow");
    assert_eq!(browser.with("#log", "it.scrollWidth - it.clientWidth"), 0);
    assert!(["#model", "#clear", ".retry", "#prompt", "#send"].iter().all(|each| browser.is_in_view(each)));

    browser.reach("#prompt", "Tab");
    ask(&mut browser, "@@Second@@");
    let messages = browser.evaluate("sent.messages");
    assert_eq!(messages[1]["reasoning_content"], "They want *examples*.");
    assert_eq!(messages[1]["content"], MARKDOWN.split_once("</think>").unwrap().1);
    assert_eq!(messages[2], json!({ "role": "user", "content": "@@Second@@" }));

    browser.type_text("unsent");
    browser.reload();
    assert_eq!(
        (browser.text(".turn:last-child .answer"), draft(&mut browser)),
        ("Second".into(), json!("unsent"))
    );
    browser.reach("#clear", "Shift+Tab");
    browser.press("Enter");
    assert_eq!((browser.count(".turn"), draft(&mut browser)), (0, json!("unsent")));
    browser.assert_quiet(&address(&server));
}

#[test]
fn an_answer_streams_stops_and_is_tried_again() {
    let (server, mut gate) = setup().start_gated();
    let mut browser = Browser::open(&address(&server));
    record_requests(&mut browser);
    send(&mut browser, "@@```\nabcdef\n```@@");
    // The eighth step has begun, so seven tokens are out.
    (0..8).for_each(|_| drop(gate.next_step()));
    browser.wait_for("document.querySelector('.answer pre')?.textContent.startsWith('ab')");
    browser.press("Escape");
    wait_for_end(&mut browser);
    server.wait_for_log("not finished");
    assert_eq!(browser.text(".facts"), "parrot · stopped");
    assert!(browser.text(".answer pre").len() < 6 && browser.count("#error:empty") == 1);

    drop(gate);
    browser.reach(".retry", "Shift+Tab");
    browser.press("Enter");
    wait_for_end(&mut browser);
    assert_eq!((browser.count(".turn"), browser.text(".answer pre")), (1, "abcdef".into()));
    assert_eq!(browser.evaluate("sent.messages.length"), 1);
    assert!(browser.has_focus("#prompt"));
    browser.assert_quiet(&address(&server));
}

#[test]
fn each_answer_comes_from_the_chosen_model() {
    let ((a, first, gate), (b, second, _)) = (plans::model("a", "one"), plans::model("<b>", "two"));
    let (listener, workers) = Listener::open("127.0.0.1:0", vec![a, b], Config::default()).unwrap();
    let _threads: Vec<_> =
        workers.into_iter().zip([first, second]).map(|(worker, model)| plans::run(worker, model)).collect();
    let address = format!("http://{}/", listener.address());
    let mut browser = Browser::open(&address);
    // Stopped before its first token, a message returns to the box.
    send(&mut browser, "Which?");
    browser.click("#stop");
    wait_for_end(&mut browser);
    assert_eq!((draft(&mut browser), browser.count(".turn")), (json!("Which?"), 0));
    drop(gate);
    browser.click("#send");
    wait_for_end(&mut browser);
    assert_eq!(browser.text(".answer"), "one");

    browser.reach("#model", "Shift+Tab");
    browser.press("ArrowDown");
    browser.reload();
    browser.wait_for("document.querySelector('#model').value === '<b>'");
    browser.click(".retry");
    wait_for_end(&mut browser);
    assert!(browser.text(".answer") == "two" && browser.text(".facts").starts_with("<b> · "));
    browser.assert_quiet(&address);
}

#[test]
fn the_key_is_asked_for_and_errors_keep_what_was_typed() {
    let mut setup = setup();
    setup.config.api_keys = vec!["secret".into()];
    setup.limits = Limits { context: 128, ..setup.limits };
    let server = setup.start();
    let mut unkeyed = Setup { template: TURNS.into(), ..Setup::default() };
    unkeyed.config.max_tokens = Some(3);
    let unkeyed = unkeyed.start();
    let mut browser = Browser::open(&address(&unkeyed));
    ask(&mut browser, "@@abcdef@@");
    assert!(browser.text(".facts").ends_with("cut off at the limit on tokens or context"));

    browser.resize(NARROW);
    browser.visit(&address(&server));
    let wait_for_dialog = |browser: &mut Browser| browser.wait_for("document.querySelector('dialog').open");
    wait_for_dialog(&mut browser);
    browser.look(SCREENSHOTS, "chat-key");
    browser.press("Escape");
    browser.wait_for("document.querySelector('#error').textContent.includes('401')");
    browser.click("#prompt");
    send(&mut browser, "@@Hello@@");
    wait_for_dialog(&mut browser);
    send(&mut browser, "wrong");
    browser.wait_for("document.querySelector('dialog').innerText.includes('refused')");
    ask(&mut browser, " secret ");
    assert_eq!(browser.text(".answer"), "Hello");
    browser.reload();

    let fails = |browser: &mut Browser, typed: &str, cause: &str| {
        browser.with("#prompt", "it.select()");
        ask(browser, typed);
        assert!(browser.text("#error").contains(cause), "{}", browser.text("#error"));
        assert_eq!((draft(browser), browser.count(".turn")), (json!(typed), 1));
    };
    fails(&mut browser, &"too long ".repeat(20), "the context holds 128");
    browser.look(SCREENSHOTS, "chat-error");
    browser.set_offline(true);
    fails(&mut browser, "Anyone there?", "cannot be reached");
    browser.click(".retry");
    wait_for_end(&mut browser);
    assert_eq!(browser.text(".answer"), "Hello");
    browser.set_offline(false);
    fails(&mut browser, BREAKS_THE_DEVICE, "The answer failed");
    browser.assert_quiet("http://127.0.0.1:");
}

#[test]
fn a_models_text_never_runs_as_markup() {
    let server = setup().start();
    let mut browser = Browser::open(&address(&server));
    let links =
        "[a](javascript:alert(3)) [b](data:text/html,x) [c](/v1/models) ![d](https://example.com/d.png)";
    ask(&mut browser, &format!("@@<think>{HOSTILE}</think>{HOSTILE}\n\n{links}\n```<b>\n{HOSTILE}\n```@@"));
    for selector in [".reasoning p", ".answer p", ".answer pre"] {
        assert_eq!(browser.with(selector, "it.textContent"), HOSTILE);
    }
    assert_eq!(browser.count("#turns :is(img, script, b)"), 0);
    assert_eq!(
        browser.evaluate("[...document.links].map((link) => link.href)"),
        json!(["https://example.com/d.png"])
    );

    let html = |text: &str| {
        format!(
            "markdown({}).map((block) => block.outerHTML).join('').replaceAll(' dir=\"auto\"', '')",
            json!(text)
        )
    };
    for (text, expected) in [
        (
            "***a*** **b *c*** ~~d~~ _e_",
            "<p><em><strong>a</strong></em> <strong>b <em>c</em></strong> <del>d</del> <em>e</em></p>",
        ),
        ("a_b_c 2*3*4, 2 * 3, ~5 \\*d\\* \\(x\\) **open", "<p>a_b_c 2*3*4, 2 * 3, ~5 *d* \\(x\\) **open</p>"),
        ("``a`*b*`` `open", "<p><code>a`*b*</code> `open</p>"),
        ("**注意：**文本", "<p><strong>注意：</strong>文本</p>"),
        ("a\r\nb\r\n\r\n---\r\n#c", "<p>a\nb</p><hr><p>#c</p>"),
        (
            "3. a\n\n   b\n\n4. c\n- d",
            "<ol start=\"3\"><li><p>a</p><p>b</p></li><li><p>c</p></li></ol><ul><li><p>d</p></li></ul>",
        ),
    ] {
        assert_eq!(browser.evaluate(&html(text)), expected);
    }
    assert_eq!(
        browser.evaluate("inline('(see https://example.com/a_(b)).')[1].href"),
        "https://example.com/a_(b)"
    );
    // A model in a loop, and an answer that is cut anywhere.
    browser.evaluate(
        "for (const unit of ['> ', '- ', '*a ', '*', '[', '`a', '|-\\n']) markdown(unit.repeat(5000))",
    );
    let answer = json!(MARKDOWN);
    let streamed = format!(
        "{{ const [streamed, whole] = [element('div'), element('div', {{}}, markdown({answer}))];
            for (let end = 0; end <= {answer}.length; end++) setMarkdown(streamed, {answer}.slice(0, end));
            streamed.isEqualNode(whole) }}"
    );
    assert_eq!(browser.evaluate(&streamed), true);
    browser.assert_quiet(&address(&server));
}

#[test]
fn a_pasted_image_is_sent_before_the_text_and_comes_back_if_it_is_refused() {
    let server = setup().start();
    let mut browser = Browser::open(&address(&server));
    browser.wait_for("document.querySelector('#model').value");
    assert_eq!(browser.with("#attach", "it.hidden"), true);
    record_requests(&mut browser);
    browser.evaluate(
        "{ seeing = ['parrot'];
           offerImages();
           const clipboardData = new DataTransfer();
           ['a', 'b'].forEach((bytes) => clipboardData.items.add(new File([bytes], 'x', { type: 'image/png' })));
           byId('prompt').dispatchEvent(new ClipboardEvent('paste', { clipboardData })) }",
    );
    browser.wait_for("document.querySelectorAll('#images img').length === 2");
    browser.with("#images button", "it.click()");
    ask(&mut browser, "What?");
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,Yg=="}});
    assert_eq!(
        browser.evaluate("sent.messages[0].content"),
        json!([image, {"type": "text", "text": "What?"}])
    );
    assert!(browser.text("#error").contains("--mmproj"));
    assert_eq!((browser.count("#images img"), draft(&mut browser)), (1, json!("What?")));
}
