//! Keys, limits, the log, starting and stopping.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use sinter_runtime::Limits;
use sinter_server::Config;

use crate::client::*;
use crate::parrot::Setup;

fn setup(configure: impl FnOnce(&mut Config)) -> Setup {
    let mut config = Config::default();
    configure(&mut config);
    Setup { limits: Limits { sequences: 1, ..Setup::default().limits }, config, ..Setup::default() }
}

#[test]
fn every_route_but_health_needs_a_key() {
    let server = setup(|config| config.api_keys = vec!["first".into(), "second".into()]).start();
    let status = |header: &str| {
        server.client.raw(&format!("GET /props HTTP/1.0\r\n{header}\r\n\r\n")).response().status
    };
    assert_eq!(
        ["authorization: Bearer first", "Authorization: bearer second", "x-api-key: first"].map(status),
        [200; 3]
    );
    let wrong = ["Bearer firs", "Bearer firstx", "Bearer ", "Basic first", "first", "Bearer é"];
    assert_eq!(wrong.map(|value| status(&format!("authorization: {value}"))), [401; 6]);
    for path in ["/metrics", "/v1/models", "/tokenize", CHAT, TEXT, "/health/", "/nowhere"] {
        assert_eq!(server.client.get(path).error(401)["code"], "invalid_api_key");
    }
    assert_eq!(server.client.get("/health").status, 200);
}

#[test]
fn a_large_body_gets_413_whether_it_is_announced_sent_or_chunked() {
    let server = setup(|config| config.max_body_bytes = 100).start();
    let announced = format!("POST {CHAT} HTTP/1.1\r\ncontent-length: 1000000000000\r\n\r\n");
    server.client.raw(&announced).response().error(413);
    server.client.send(CHAT, &chat(&"x".repeat(8 << 20), json!({}))).response().error(413);
    let chunked =
        format!("POST {CHAT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n80\r\n{}\r\n", "x".repeat(128));
    server.client.raw(&chunked).response().error(413);
    server.client.post(TEXT, &text("a", json!({})));
}

#[test]
fn a_refusal_that_leaves_the_body_unread_says_that_the_connection_closes() {
    let server = Setup::default().start();
    let response = server.client.raw("POST /nowhere HTTP/1.1\r\ncontent-length: 2\r\n\r\n").response();
    assert!(response.status == 404 && response.headers.contains("connection: close"), "{response:?}");
}

#[test]
fn values_are_limited_and_commas_in_text_are_not() {
    let server = Setup::default().start();
    server.client.send("/detokenize", &json!({"tokens": vec![0; 300_000]})).response().error(413);
    let call = json!({"function": {"name": "f", "arguments": json!({"a": vec![0; 300_000]}).to_string()}});
    server
        .client
        .send(CHAT, &json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}))
        .response()
        .error(413);
    server.client.post(TEXT, &text("a", json!({"user": "\",".repeat(600_000)})));
}

/// Comparing each tool with each allowed one would take billions of steps.
#[test]
fn a_long_list_of_allowed_tools_is_searched_once() {
    let named = json!({"function": {"name": "f"}});
    let choice = json!({"allowed_tools": {"mode": "auto", "tools": vec![&named; 30_000]}});
    let tools = [vec![json!(0); 100_000], vec![named; 257]].concat();
    let server = Setup::default().start();
    let error = server.client.refusal(CHAT, &chat("", json!({"tools": tools, "tool_choice": choice})));
    assert_eq!(error["message"], "257 tools are over the limit of 256");
}

#[test]
fn schemas_past_a_limit_are_refused_and_the_longest_chain_of_references_is_not() {
    let server = Setup::default().start();
    let numbered = |count: usize, value: &dyn Fn(usize) -> Value| -> Value {
        (0..count).map(|number| (format!("p{number}"), value(number))).collect()
    };
    let chain = |count| {
        let link = |number| json!({"type": "array", "items": {"$ref": format!("#/$defs/p{}", (number + 1) % count)}});
        json!({"$ref": "#/$defs/p0", "$defs": numbered(count, &link)})
    };
    let object = |count| json!({"properties": numbered(count, &|_| json!({}))});
    for (schema, cause) in [
        (json!({"const": "a".repeat(600_000)}), "bytes, over"),
        (object(1001), "1001 properties in one object"),
        (json!({"anyOf": vec![object(1000); 11]}), "11000 properties"),
        (json!({"patternProperties": numbered(65, &|_| json!({}))}), "65 patternProperties"),
        (json!({"pattern": "a".repeat(40_000)}), "bytes of patterns"),
        (json!({"enum": [[vec![0; 1001]]]}), "1001 properties in one object"),
        (chain(1001), "levels of references"),
    ] {
        let error = server.client.refusal(TEXT, &text("[]", json!({"json_schema": schema})));
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    server.client.post(TEXT, &text("[[]]", json!({"json_schema": chain(1000)})));
}

#[test]
fn bodies_that_fill_the_memory_for_requests_get_429_until_it_is_free() {
    let server = setup(|config| config.max_body_bytes = 32 << 20).start();
    let start =
        format!("POST /tokenize HTTP/1.0\r\ncontent-length: {}\r\n\r\n{}", 32 << 20, " ".repeat(31 << 20));
    let unfinished = [(); 2].map(|()| server.client.raw(&start));
    let request = text("a", json!({"user": "a".repeat(16 << 20)}));
    assert_eq!(server.client.send(TEXT, &request).response().error(429)["code"], "memory_full");
    for pending in unfinished {
        pending.0.shutdown(Shutdown::Write).unwrap();
        pending.read_to_end();
    }
    server.client.post(TEXT, &request);
}

#[test]
fn a_body_may_be_a_file_as_an_editor_saved_it() {
    let server = Setup::default().start();
    let saved = "\u{feff}{\r\n  \"content\": \"é\"\r\n}\r\n";
    for body in [saved.as_bytes().to_vec(), saved.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let mut pending =
            server.client.raw(&format!("POST /tokenize HTTP/1.0\r\ncontent-length: {}\r\n\r\n", body.len()));
        pending.0.write_all(&body).unwrap();
        assert_eq!(pending.response().json()["tokens"], json!([0xc3, 0xa9]));
    }
}

#[test]
fn a_full_queue_gets_429_until_there_is_room() {
    let (server, gate) = setup(|config| config.max_queue = 2).start_gated();
    let request = text("a", json!({"stream": true}));
    let accepted = [(); 3].map(|()| server.client.send(TEXT, &request).accepted());
    let refused = server.client.send(TEXT, &request).response();
    assert!(refused.error(429)["code"] == "queue_full" && refused.headers.contains("retry-after"));
    drop(gate);
    assert_eq!(accepted.map(|pending| joined(&pending.response().chunks(), "/text")), ["a"; 3]);
    server.client.post(TEXT, &text("a", json!({"n": 3})));
    assert_eq!(server.client.refusal(TEXT, &text("a", json!({"n": 4})))["param"], "n");
}

#[test]
fn idle_connections_are_closed_and_a_slow_answer_is_not_idle() {
    let (server, mut gate) = setup(|config| config.idle_timeout = Duration::from_secs(2)).start_gated();
    let slow = server.client.send(TEXT, &text("a", json!({"stream": true})));
    gate.next_step();
    let starts = ["", "GET /health HTTP/1.1\r\nhost", "GET /health HTTP/1.1\r\n\r\n"];
    let stalled = server.client.raw("POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n{");
    let [silent, partial, kept_alive] =
        starts.map(|start| server.client.raw(start)).map(Pending::read_to_end);
    assert!(silent.is_empty() && partial.is_empty() && kept_alive.starts_with("HTTP/1.1 200"));
    stalled.response().error(408);
    drop(gate);
    assert_eq!(joined(&slow.response().chunks(), "/text"), "a");
}

#[test]
fn a_client_that_stops_reading_cannot_hold_up_a_shutdown() {
    let server = setup(|config| config.idle_timeout = Duration::from_secs(2)).start();
    let request = text(&"a".repeat(200), json!({"stream": true, "logprobs": 20, "n": 128}));
    let _unread = server.client.send(TEXT, &request).accepted();
    server.shutdown.begin();
    server.join().unwrap();
}

#[test]
fn a_shutdown_closes_the_port_and_answers_running_and_queued_requests() {
    let (server, gate) = setup(|_| ()).start_gated();
    let open = [(); 2].map(|()| server.client.send(TEXT, &text("done", json!({"stream": true}))).accepted());
    let idle = server.client.raw("GET /health HTTP/1.1\r\n\r\n").accepted();
    server.shutdown.begin();
    while TcpStream::connect(server.client.0).is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(idle.read_to_end().starts_with("HTTP/1.1 200"));
    drop(gate);
    assert_eq!(open.map(|pending| joined(&pending.response().chunks(), "/text")), ["done"; 2]);
    server.join().unwrap();
}

#[test]
fn a_server_without_its_engine_says_that_it_is_loading() {
    let (server, ..) = Setup::default().listen();
    let client = Client(server.address());
    assert_eq!(client.get("/health").error(503)["message"], "the model is loading");
    client.send(TEXT, &text("a", json!({}))).response().error(503);
}

#[test]
fn the_log_and_the_metrics_hold_no_text_of_a_client() {
    let server = Setup::default().start();
    server.client.post(CHAT, &chat("secret", json!({})));
    server.client.refusal(CHAT, &chat("", json!({"temperature": "secret"})));
    server.client.get("/secret?secret");
    let log: Vec<String> = (0..3).map(|_| server.log.recv_timeout(PATIENCE).unwrap()).collect();
    let metrics = server.client.get("/metrics").body;
    assert!(!log.concat().contains("secret") && !metrics.contains("secret"), "{log:?}");
    assert!(metrics.contains("sinter_responses_total{status=\"400\"} 1\n"));
    assert_eq!(
        ["generated_tokens_total", "first_token_seconds_count"].map(|name| server.client.metric(name)),
        [7, 1]
    );
}
