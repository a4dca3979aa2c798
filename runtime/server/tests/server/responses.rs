//! OpenAI's Responses API.

use serde_json::{Value, json};

use crate::agents::*;
use crate::client::*;
use crate::parrot::Running;

const COUNT: &str = "/v1/responses/input_tokens";

fn request(text: &str, fields: Value) -> Value {
    with(
        json!({"temperature": 0, "max_output_tokens": 500, "input": [{"role": "user", "content": text}]}),
        fields,
    )
}

fn with_tools(text: &str) -> Value {
    let tools = json!([{"type": "function", "name": "weather", "parameters": parameters()}]);
    request(text, json!({"instructions": "Be brief.", "tools": tools}))
}

/// The reply, once its stream is known to be well nested and to build the same output.
#[track_caller]
fn answer(server: &Running, request: &Value) -> Value {
    let (whole, events) = (server.client.post(RESPONSES, request), server.client.events(RESPONSES, request));
    assert_eq!(each(&events, "/sequence_number"), Value::from_iter(0..events.len()));
    let [created, running, items @ .., last] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&created["type"], &running["type"]], ["response.created", "response.in_progress"]);
    assert_eq!(last["type"], format!("response.{}", whole["status"].as_str().unwrap()));

    let items: Vec<_> = items.split_inclusive(|event| event["type"] == "response.output_item.done").collect();
    assert_eq!(items.len(), whole["output"].as_array().unwrap().len());
    for (index, events) in items.into_iter().enumerate() {
        let [added, inner @ .., done] = events else { panic!("{events:?}") };
        let item = &done["item"];
        assert_eq!(
            (&added["type"], &added["item"]["id"]),
            (&json!("response.output_item.added"), &item["id"])
        );
        assert!(inner.iter().all(|event| event["item_id"] == item["id"] && event["output_index"] == index));
        let text = ["/content/0/text", "/arguments", "/input"].iter().find_map(|path| item.pointer(path));
        assert_eq!(text, Some(&text_at(inner, "/delta").into()));
        assert_eq!(*item, last["response"]["output"][index]);
        let without_ids = |item: &Value| with(item.clone(), json!({"id": null, "call_id": null}));
        assert_eq!(without_ids(item), without_ids(&whole["output"][index]));
    }
    whole
}

fn go_on(request: &mut Value, reply: &Value, results: &[&str]) {
    let (input, output) = (request["input"].as_array_mut().unwrap(), reply["output"].as_array().unwrap());
    input.extend_from_slice(output);
    for (call, result) in output.iter().filter(|item| item["call_id"].is_string()).zip(results) {
        let kind = format!("{}_output", call["type"].as_str().unwrap());
        input.push(json!({"type": kind, "call_id": call["call_id"], "output": result}));
    }
}

#[test]
fn a_tool_loop_has_its_items_and_reuses_its_prefix() {
    let (server, mut request) = (model(), with_tools(&busy_script()));
    request["include"] = json!(["reasoning.encrypted_content"]);
    let first = answer(&server, &request);
    let items = first["output"].as_array().unwrap();
    assert_eq!(each(items, "/type"), json!(["reasoning", "message", "function_call", "function_call"]));
    assert_eq!(each(items, "/content/0/text"), json!(["Hm.", "Wait."]));
    assert_eq!(each(items, "/arguments"), json!([ARGUMENTS, r#"{"city": "Oslo"}"#]));
    assert_eq!(first["usage"]["output_tokens_details"]["reasoning_tokens"], 4);

    go_on(&mut request, &first, &["Snow.", "Rain."]);
    let (usage, expected) =
        (server.client.post(RESPONSES, &request)["usage"].take(), tokens_of_the_next_turn(&server));
    assert_eq!(usage["input_tokens"], expected);
    assert!(
        usage["input_tokens_details"]["cached_tokens"].as_u64().unwrap()
            >= first["usage"]["input_tokens"].as_u64().unwrap() / 64 * 64
    );
    request["input"][1]["content"] = Value::Null;
    assert_eq!(server.client.post(COUNT, &request)["input_tokens"], expected, "the reasoning was lost");
}

#[test]
fn custom_and_namespaced_tools_keep_their_own_forms() {
    let server = model();
    let tools = json!([
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "look"}]},
        {"type": "web_search", "external_web_access": false},
    ]);
    let script = format!("@@{}\n{}@@", call("patch", r#"{"input": "a\n\"b\""}"#), call("sky__look", "{}"));
    let mut request = request(&script, json!({"tools": tools}));
    let reply = answer(&server, &request);
    let [patch, look] = [0, 1].map(|index| &reply["output"][index]);
    assert_eq!([&patch["type"], &patch["name"], &patch["input"]], ["custom_tool_call", "patch", "a\n\"b\""]);
    assert_eq!([&look["type"], &look["namespace"], &look["name"]], ["function_call", "sky", "look"]);
    assert_eq!(each(reply["tools"].as_array().unwrap(), "/type"), json!(["custom", "namespace"]));
    go_on(&mut request, &reply, &["Done.", "Blue."]);
    server.client.post(RESPONSES, &request);

    request["tool_choice"] =
        json!({"type": "allowed_tools", "mode": "required", "tools": [{"name": "sky__look"}]});
    assert_eq!(answer(&server, &request)["output"][0]["name"], "look");
}

#[test]
fn a_cut_reply_is_incomplete_and_can_come_back() {
    let server = model();
    let mut request = with_tools(&format!("@@{}@@", call("weather", ARGUMENTS)));
    request["max_output_tokens"] = 45.into();
    let reply = answer(&server, &request);
    assert_eq!([&reply["status"], &reply["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(reply["incomplete_details"]["reason"], "max_output_tokens");
    go_on(&mut request, &reply, &["That is no JSON."]);
    server.client.post(RESPONSES, &request);
}

#[test]
fn a_format_an_effort_and_log_probabilities_are_honoured() {
    let server = model();
    let part = |fields| answer(&server, &request("@@78@@", fields))["output"][0]["content"][0].take();
    assert_eq!(
        part(json!({"text": {"format": {"type": "json_schema", "name": "n", "schema": {"enum": [7]}}}}))["text"],
        "7"
    );
    let logprobs = part(json!({"top_logprobs": 2}))["logprobs"].take();
    assert_eq!(each(logprobs.as_array().unwrap(), "/token"), json!(["7", "8"]));
    assert_eq!(each(logprobs.as_array().unwrap(), "/top_logprobs/1/logprob"), json!([-42.0, -42.0]));

    let count = |effort| {
        server.client.post(COUNT, &json!({"input": "a", "reasoning": {"effort": effort}}))["input_tokens"]
            .as_u64()
    };
    assert_eq!(count("none"), count("high").map(|tokens| tokens + 2));
}

#[test]
fn what_needs_stored_state_or_is_unknown_is_refused_by_name() {
    let server = model();
    let faults = json!([
        ["previous_response_id", "resp_1", "stored state"], ["conversation", {"id": "conv_1"}, "stored state"],
        ["store", true, "set it to false"], ["background", true, "stored state"], ["prompt", {"id": "p"}, "stored state"],
        ["input", [{"type": "item_reference", "id": "msg_1"}], "stored item"], ["input", [{"id": "msg_1"}], "stored item"],
        ["input", null, "required"], ["input", [], "empty"], ["input", 1, "list of items"], ["input", [1], "role"],
        ["input", [{"role": "user", "content": [{"type": "input_image"}]}], "--mmproj"],
        ["input", [{"type": "web_search_call"}], "web_search_call"], ["input", "a".repeat(3000), "context"],
        ["tools", [{"type": "web_search"}], "built-in"], ["tools", [{"type": "function"}], "name"],
        ["tools", [{"type": "namespace", "name": "a".repeat(129), "tools": []}], "128 bytes"],
        ["reasoning", "high", "expected a map"], ["reasoning", {"effort": 1}, "expected a string"],
        ["tool_choice", {"type": "file_search"}, "must be"], ["text", {"format": {"type": "json_schema"}}, "schema"],
    ]);
    for fault in faults.as_array().unwrap() {
        let error =
            server.client.refusal(RESPONSES, &request("a", json!({fault[0].as_str().unwrap(): fault[1]})));
        assert_eq!(error["param"], fault[0]);
        assert!(error["message"].as_str().unwrap().contains(fault[2].as_str().unwrap()), "{error}");
    }
    let reply =
        server.client.post(RESPONSES, &request("@@a@@", json!({"store": false, "background": false})));
    let error = server.client.get(&format!("{RESPONSES}/{}", reply["id"].as_str().unwrap())).error(404);
    assert_eq!(error["message"], "this server stores no responses");
}
