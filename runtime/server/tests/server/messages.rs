//! Anthropic's Messages API.

use serde_json::{Value, json};

use crate::agents::*;
use crate::client::*;
use crate::parrot::Running;

const COUNT: &str = "/v1/messages/count_tokens";

fn request(text: &str, fields: Value) -> Value {
    with(
        json!({"max_tokens": 500, "temperature": 0, "messages": [{"role": "user", "content": text}]}),
        fields,
    )
}

fn with_tools(text: &str) -> Value {
    let system = json!([{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]);
    request(text, json!({"system": system, "tools": [{"name": "weather", "input_schema": parameters()}]}))
}

/// The message that a client builds from the stream, which must be well nested.
fn accumulate(events: &[Value]) -> Value {
    let [start, blocks @ .., delta, stop] = events else { panic!("{events:?}") };
    assert_eq!(
        [start, delta, stop].map(|event| &event["type"]),
        ["message_start", "message_delta", "message_stop"]
    );
    let mut message =
        with(with(start["message"].clone(), delta["delta"].clone()), json!({"usage": delta["usage"]}));
    for (index, events) in blocks.split_inclusive(|event| event["type"] == "content_block_stop").enumerate() {
        assert!(
            events.iter().all(|event| event["index"] == index) && events[0]["type"] == "content_block_start"
        );
        assert_eq!(events[events.len() - 1]["type"], "content_block_stop");
        let mut block = events[0]["content_block"].clone();
        for (name, value) in block.as_object_mut().unwrap() {
            match name.as_str() {
                "text" | "thinking" | "signature" => {
                    *value = text_at(events, &format!("/delta/{name}")).into()
                }
                "input" => {
                    *value =
                        serde_json::from_str(&text_at(events, "/delta/partial_json")).unwrap_or(json!({}))
                }
                _ => {}
            }
        }
        message["content"].as_array_mut().unwrap().push(block);
    }
    message
}

/// The reply, once it is known to be the same when streamed.
#[track_caller]
fn answer(server: &Running, request: &Value) -> Value {
    let request = with(request.clone(), json!({"cache_prompt": false}));
    let (whole, mut streamed) =
        (server.client.post(MESSAGES, &request), accumulate(&server.client.events(MESSAGES, &request)));
    streamed["id"] = whole["id"].clone();
    for (block, other) in
        streamed["content"].as_array_mut().unwrap().iter_mut().zip(whole["content"].as_array().unwrap())
    {
        block.get_mut("id").into_iter().for_each(|id| *id = other["id"].clone());
    }
    assert_eq!(whole, streamed);
    whole
}

#[test]
fn a_tool_loop_has_its_blocks_and_reuses_its_prefix() {
    let (server, mut request) = (model(), with_tools(&busy_script()));
    let first = answer(&server, &request);
    let blocks = first["content"].as_array().unwrap();
    assert_eq!(each(blocks, "/type"), json!(["thinking", "text", "tool_use", "tool_use"]));
    assert_eq!(
        [&blocks[0]["thinking"], &blocks[1]["text"], &first["stop_reason"]],
        ["Hm.", "Wait.", "tool_use"]
    );
    assert_eq!(
        each(blocks, "/input"),
        json!([serde_json::from_str::<Value>(ARGUMENTS).unwrap(), {"city": "Oslo"}])
    );
    assert_eq!(first["usage"]["input_tokens"], server.client.post(COUNT, &request)["input_tokens"]);

    let results = json!([
        {"type": "tool_result", "tool_use_id": blocks[2]["id"], "content": "Snow."},
        {"type": "tool_result", "tool_use_id": blocks[3]["id"], "content": [{"type": "text", "text": "Rain."}]},
    ]);
    let turns =
        [json!({"role": "assistant", "content": blocks}), json!({"role": "user", "content": results})];
    request["messages"].as_array_mut().unwrap().extend(turns);
    let usage = server.client.post(MESSAGES, &request)["usage"].take();
    let [new, cached] = ["input_tokens", "cache_read_input_tokens"].map(|name| usage[name].as_u64().unwrap());
    assert_eq!(new + cached, tokens_of_the_next_turn(&server));
    assert!(cached >= first["usage"]["input_tokens"].as_u64().unwrap() / 64 * 64);
}

#[test]
fn each_ending_has_its_reason_and_a_cut_call_can_come_back() {
    let server = model();
    for (fields, text, reason, sequence) in [
        (json!({}), "abc", "end_turn", None),
        (json!({"max_tokens": 2}), "ab", "max_tokens", None),
        (json!({"stop_sequences": ["x", "bc"]}), "a", "stop_sequence", Some("bc")),
    ] {
        let reply = answer(&server, &request("@@abc@@", fields));
        assert_eq!(reply["content"], json!([{"type": "text", "text": text}]));
        assert_eq!((&reply["stop_reason"], reply["stop_sequence"].as_str()), (&json!(reason), sequence));
    }
    let long = request(&format!("@@{}@@", "a".repeat(2000)), json!({}));
    assert_eq!(answer(&server, &long)["stop_reason"], "model_context_window_exceeded");

    let mut request =
        with(with_tools(&format!("@@{}@@", call("weather", ARGUMENTS))), json!({"max_tokens": 45}));
    let cut = answer(&server, &request);
    assert_eq!((&cut["stop_reason"], &cut["content"][0]["input"]), (&json!("max_tokens"), &json!({})));
    let turns = [
        json!({"role": "assistant", "content": cut["content"]}),
        json!({"role": "user", "content": "Go on."}),
    ];
    request["messages"].as_array_mut().unwrap().extend(turns);
    server.client.post(MESSAGES, &request);
}

#[test]
fn tool_choice_thinking_and_a_format_are_honoured() {
    let server = model();
    let kinds = |fields| {
        let reply = answer(&server, &with(with_tools(&busy_script()), fields));
        each(reply["content"].as_array().unwrap(), "/type")
    };
    let single = json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}});
    assert_eq!(kinds(single), json!(["thinking", "text", "tool_use"]));
    assert_eq!(kinds(json!({"tool_choice": {"type": "none"}})), json!(["thinking", "text"]));
    for choice in [json!({"type": "any"}), json!({"type": "tool", "name": "weather"})] {
        let reply =
            answer(&server, &with(with_tools("@@<think>Hm.</think>No.@@"), json!({"tool_choice": choice})));
        assert_eq!(reply["content"][1]["name"], "weather");
    }

    let count = |kind| {
        server.client.post(COUNT, &request("a", json!({"thinking": {"type": kind}})))["input_tokens"].as_u64()
    };
    assert_eq!(count("disabled"), count("enabled").map(|tokens| tokens + 2));
    let format = json!({"output_config": {"format": {"type": "json_schema", "schema": {"enum": [7]}}}});
    assert_eq!(answer(&server, &request("@@78@@", format))["content"][0]["text"], "7");
}

#[test]
fn a_request_overrides_the_servers_effort() {
    let mut setup = setup();
    setup.config.effort = sinter_chat::Effort::Off;
    let server = setup.start();
    let count = |fields| server.client.post(COUNT, &request("a", fields))["input_tokens"].as_u64().unwrap();
    let wishes = [json!({"thinking": {"type": "adaptive"}}), json!({"output_config": {"effort": "low"}})];
    assert_eq!(wishes.map(count), [count(json!({})) - 2; 2]);
}

#[test]
fn a_billing_header_is_no_part_of_the_prompt() {
    let server = model();
    let count = |system| server.client.post(COUNT, &request("a", json!({"system": system})));
    let header = "x-anthropic-billing-header: version=2.1; stamp=a5145;";
    let blocks = json!([{"type": "text", "text": header}, {"type": "text", "text": "Set a=1; stop."}]);
    assert_eq!(
        [count(blocks), count(json!(format!("{header}Set a=1; stop.")))],
        [(); 2].map(|()| count(json!("Set a=1; stop.")))
    );
}

#[test]
fn refusals_have_anthropics_shape_and_name_their_cause() {
    let server = model();
    let block = |block| json!({"messages": [{"role": "user", "content": [block]}]});
    for (fields, cause) in [
        (json!({"messages": []}), "must not be empty"),
        (json!({"messages": [7]}), "messages[0] needs the role"),
        (block(json!({"type": "image", "source": {}})), "--mmproj"),
        (block(json!({"type": "tool_use"})), "lacks the string name"),
        (block(json!({"type": "tool_result", "content": 1})), "neither a text nor a list"),
        (json!({"system": 1}), "system has"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "input_schema"),
        (json!({"tool_choice": "auto"}), "tool_choice.type"),
        (json!({"thinking": true}), "thinking.type"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
        (json!({"system": "a".repeat(3000)}), "tokens > 2047 maximum"),
    ] {
        let response = server.client.send(MESSAGES, &request("a", fields)).response();
        assert!(response.body.starts_with(r#"{"type":"error","error":{"type":"invalid_request_error""#));
        assert!(response.error(400)["message"].as_str().unwrap().contains(cause), "{response:?}");
    }
}
