//! Replies as models really write them, slips included.

use rand::prelude::*;
use serde_json::{Value, json};

use super::model::{Model, calling, parse, said, tool, with_tools};
use super::properties::{check, parse_in_pieces};
use super::templates::{FAMILIES, text_model};
use crate::{Conversation, Part, ToolChoice, Tools};

const JSON: &str = "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}\n</tool_call>";
const TAGGED: &str =
    "<tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>";

fn tools() -> [Value; 1] {
    [tool("read", json!({"properties": {"path": {"type": "string"}}, "required": ["path"]}))]
}

fn the_call() -> Value {
    json!([["read", {"path": "a"}]])
}

/// Each case is a reply, its reasoning and content, and whether it makes the call. `#` stands for `call`.
#[track_caller]
fn expect(family: &str, call: &str, cases: &[(&str, [&str; 2], bool)]) {
    let model = Model::named(family);
    let prompt = model.ask(&tools());
    for (reply, prose, calls) in cases {
        let read = model.hear(&prompt, &reply.replace('#', call));
        assert_eq!(read.prose(), prose.map(|text| text.replace('#', call)), "{reply:?}");
        assert_eq!(read.calls(), if *calls { the_call() } else { json!([]) }, "{reply:?}");
    }
}

#[test]
fn a_call_in_a_thought_counts_only_if_the_reply_ends_with_it() {
    let cases = [
        ("Need it.\n\n#", ["Need it.", ""], true),
        ("Like so: #\nBut no.\n</think>\n\nNo need.", ["Like so: #\nBut no.", "No need."], false),
        ("#\n</think>#", ["#", ""], true),
        ("#\nAgain, then.\n#\n", ["#\nAgain, then.", ""], true),
        (
            "<tool_call>\n<function=NAME>\nis the form.</think>Yes.",
            ["<tool_call>\n<function=NAME>\nis the form.", "Yes."],
            false,
        ),
    ];
    expect("tagged", TAGGED, &cases);
    expect(
        "key and value tags",
        "<tool_call>read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        &cases,
    );
    let call = "<|tool_call>call:read{path:<|\"|>a<|\"|>}<tool_call|>";
    expect("marked quotes", call, &[("<|channel>thought\nNeed it.#", ["Need it.", ""], true)]);

    // The grammar holds such a call as it holds any.
    let model = Model::named("tagged");
    let masked = model.masks(&model.ask(&tools()), "Hm.\n<tool_call>\n<function=read>\n</function>");
    assert_eq!(masked.unwrap(), "Hm.\n<tool_call>\n<function=read>\n");
}

#[test]
fn a_call_without_its_opening_tag_is_a_call() {
    for (family, call, start) in [("json", JSON, ""), ("tagged", TAGGED, "</think>")] {
        let (bare, reply) =
            (call.strip_prefix("<tool_call>\n").unwrap(), format!("{start}Let me look.\n\n#"));
        expect(family, bare, &[(&reply, ["", "Let me look."], true), (&format!("{start}#"), ["", ""], true)]);
    }
    expect("json", "{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}", &[("#", ["", ""], true)]);
    let bare = "read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>";
    expect(
        "key and value tags",
        bare,
        &[("</think>#", ["", ""], true), ("</think>read it", ["", "read it"], false)],
    );
    let unwrapped = "<invoke name=\"read\">\n<arg name=\"path\" text=\"yes\">a</arg>\n</invoke>";
    expect("typed tags", unwrapped, &[("Well.\n#", ["", "Well."], true)]);
}

#[test]
fn granites_marker_opens_a_call_without_its_bars() {
    let model = Model::new(
        "{{ tools | tojson }} Call with <|tool_call|>.{% for message in messages %}<|start_of_role|>{{ message.role }}\
         <|end_of_role|>{{ message.content }}<eos>{% endfor %}\
         {% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}",
    );
    let prompt = model.ask(&tools());
    let read = model.hear(&prompt, r#"<tool_call>[{"name": "read", "arguments": {"path": "a"}}]"#);
    assert_eq!((read.content.as_str(), read.calls()), ("", the_call()));
    assert_eq!(model.masks(&prompt, r#"<tool_call>[{"arguments": {}}]"#).unwrap(), "<tool_call>[{\"");
}

#[test]
fn markup_that_prose_quotes_is_text() {
    for family in &FAMILIES {
        let model = Model::new(&family.source());
        let prompt = model.ask(&tools());
        let patterns = model.dialect.form.patterns();
        for marker in patterns
            .iter()
            .find_map(|pattern| pattern.markers().next())
            .into_iter()
            .filter(|it| *it != "<|eom|>")
        {
            for text in [
                "The marker # opens a call.",
                "Write `#`.",
                "# is a marker, and so is \"#\".",
                "So:\n```\n#\n```\nSee?",
            ] {
                if text.contains("```") && model.dialect.form.has_fence() {
                    continue;
                }
                let text = format!("Well.\n{}", text.replace('#', marker));
                let reply = model
                    .write(&prompt, &tools(), said("assistant", "ANSWER"))
                    .unwrap()
                    .replace("ANSWER", &text);
                let read = model.hear(&prompt, &reply);
                assert_eq!(
                    (read.content.as_str(), read.calls()),
                    (text.as_str(), json!([])),
                    "{}",
                    family.name
                );
            }
        }
    }
    let texts = [
        " a < b <tool <tool_cal",
        "Use #include <functional> or <function=other> here.\n\n",
        "Put it within <tool_call></tool_call> tags, after <think>a thought</think>",
        "{\"name\": \"Ada\", \"arguments\": 3}",
        "Write {\"name\": \"read\", \"arguments\": {}} to call it.",
    ];
    let call_in_a_fence = format!("Like this:\n```xml\n{JSON}\n```\nShall I?");
    for text in texts.into_iter().chain([call_in_a_fence.as_str()]) {
        expect("json", "#", &[(text, ["", text], false)]);
    }
    expect(
        "json",
        JSON,
        &[("See `a`#", ["", "See `a`"], true), ("```\nnever closed\n#", ["", "```\nnever closed"], true)],
    );
}

#[test]
fn stray_markup_never_reaches_the_content() {
    let cases = [
        ("<think>Hm.</think>\n</think>\n\nYes.", ["Hm.", "Yes."], false),
        ("<think>\n<think>Hm.</think>Yes.", ["Hm.", "Yes."], false),
        ("</think>Yes.", ["", "Yes."], false),
        ("One.\n</tool_call>\nTwo.</think>", ["", "One.\nTwo."], false),
        ("<think>A</think>One.\n<think>B</think>Two.", ["A\nB", "One.\nTwo."], false),
        ("Done.\n<tool_call>\n", ["", "Done."], false),
        ("All done </tool_call>\n", ["", "All done"], false),
        ("Well. <tool_call>\n#", ["", "Well."], true),
    ];
    expect("json", JSON, &cases);
    let prompt = Model::named("json").ask(&tools());
    let read = parse(&prompt, &format!("{JSON}</tool_call>\n<tool_call>\nDone."));
    assert_eq!((read.prose(), read.calls()), (["", "Done."], the_call()));
    let mut vocabulary = text_model(&FAMILIES[0].source());
    vocabulary.token_types[256..].fill(4);
    assert_eq!(parse(&Model::of(&vocabulary).ask(&[]), "Done.\n<|turn|>").prose(), ["", "Done."]);
    // A client that offers no tools may have prompted for calls, to parse them itself.
    assert_eq!(parse(&Model::named("json").ask(&[]), JSON).prose(), ["", JSON]);
}

#[test]
fn gpt_oss_may_write_any_header() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    for header in [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read<|constrain|> json",
        "<|channel|>analysis to=functions.read code",
        "<|channel|>commentary to=functions.read<|channel|>commentary",
        "<|channel|>commentary<|channel|>commentary to=functions.read",
        "<|channel|>commentary to=read json",
        " to=functions.read<|channel|>commentary",
        " to=functions.read<|channel|>analysis <|constrain|>json",
    ] {
        let call = format!("{header}<|message|>{{\"path\":\"a\"}}");
        let (once, twice) = (format!("{thought}#"), format!("{thought}{thought}#"));
        let remark = format!("{thought}<|channel|>commentary<|message|>Well <|end|><|start|>assistant#");
        let unclosed = "<|channel|>analysis<|message|>Hm.<|start|>assistant#";
        let cases = [
            ("#", ["", ""], true),
            (&once, ["Hm.", ""], true),
            (&twice, ["Hm.\nHm.", ""], true),
            (&remark, ["Hm.", "Well"], true),
            (unclosed, ["Hm.", ""], true),
        ];
        expect("harmony", &call, &cases);
    }
    let model = Model::named("harmony");
    for header in [
        "<|channel|>final",
        "<|channel|>commentary<|channel|>final",
        "<|channel|>final <|constrain|>json",
        "",
    ] {
        for prompt in [model.ask(&tools()), model.ask(&[])] {
            assert_eq!(
                model.hear(&prompt, &format!("{thought}{header}<|message|>Done.")).prose(),
                ["Hm.", "Done."]
            );
        }
    }
}

#[test]
fn a_reply_that_is_cut_off_anywhere_leaks_no_marker_and_is_taken_back() {
    for family in &FAMILIES {
        let model = Model::new(&family.source());
        let prompt = model.ask(&tools());
        let reply =
            model.write(&prompt, &tools(), calling("", &[("read", json!({"path": "a b c"}))])).unwrap();
        let tokenizer = model.codec.tokenizer();
        let tokens = tokenizer.encode(&reply, sinter_text::EncodeOptions::default());
        for end in 0..tokens.len() {
            let read = parse_in_pieces(prompt.parser(), &tokenizer.decode(&tokens[..end], true), []);
            let mut markers =
                model.dialect.markup_tokens().to_vec().into_iter().map(|it| tokenizer.decode(&[it], true));
            assert!(!markers.any(|marker| read.content.contains(&marker)), "{}: {read:?}", family.name);
            let calls = Vec::from_iter(
                read.calls.iter().map(|(name, arguments)| (name.as_str(), arguments.as_str().into())),
            );
            let history = vec![said("user", "Go."), calling(&read.content, &calls), said("user", "Again.")];
            let text = model.render(with_tools(history, &tools())).text;
            assert_eq!(text.contains("a b"), read.calls.iter().any(|call| call.1.contains("a b")), "{text}");
        }
    }
}

#[test]
fn the_grammar_allows_no_other_tool_and_no_talk_in_place_of_a_required_call() {
    for family in &FAMILIES {
        let model = Model::new(&family.source());
        let prompt = model.ask(&tools());
        let other = model.write(&prompt, &tools(), calling("", &[("wipe", json!({"path": "a"}))])).unwrap();
        // Without a marker, it is text.
        assert!(model.masks(&prompt, &other).is_some() || parse(&prompt, &other).calls.is_empty(), "{other}");
        let lacking = model.write(&prompt, &tools(), calling("", &[("read", json!({}))])).unwrap();
        assert!(model.masks(&prompt, &lacking).is_some(), "{lacking}");

        let tools_of_request = Tools::new(tools().into(), ToolChoice::Required, Some(false)).unwrap();
        let prompt = model
            .render(Conversation { tools: tools_of_request, ..Conversation::new(vec![said("user", "Go.")]) });
        let call = ("read", json!({"path": "a"}));
        for message in [said("assistant", "No."), calling("", &[call.clone(), call])] {
            let reply = model.write(&prompt, &tools(), message).unwrap();
            assert!(model.masks(&prompt, &reply).is_some() || model.dialect.habits.takes_one_call, "{reply}");
        }
    }
    let model = Model::named("json");
    let masked = model.masks(&model.ask(&tools()), "So.\n<tool_call>\n<function=read>");
    assert_eq!(masked.unwrap(), "So.\n<tool_call>\n<");
}

#[test]
fn an_answer_of_a_schema_is_passed_on_as_it_stands() {
    let answer = r#"{"a": "x\n</think> <tool_call>"}"#;
    for family in &FAMILIES {
        let model = Model::new(&family.source());
        for tools in [&tools()[..], &[]] {
            let conversation = with_tools(vec![said("user", "Go.")], tools);
            let prompt =
                model.render(Conversation { schema: Some(json!({"type": "object"})), ..conversation });
            let message = json!({"role": "assistant", "content": "ANSWER", "reasoning_content": "Hm."});
            let reply = model.write(&prompt, tools, message).unwrap().replace("ANSWER", answer);
            assert_eq!(model.hear(&prompt, &reply).content, answer, "{}", family.name);
            assert_eq!(parse(&prompt, &reply.replace(answer, "\n\n7")).content, "7", "{}", family.name);
        }
    }
}

#[test]
fn an_answer_may_have_the_bounds_of_64_bits_and_a_thousand_optional_properties() {
    let model = Model::named("name first");
    let bounded = |kind, least: Value, most: Value| json!({"type": kind, "minimum": least, "maximum": most});
    let wide = Value::from_iter((0..1000).map(|number| (format!("p{number}"), json!({"type": "integer"}))));
    for (schema, good, bad) in [
        (bounded("integer", i64::MIN.into(), i64::MAX.into()), "9223372036854775807", "9223372036854775808"),
        (bounded("integer", 0.into(), u64::MAX.into()), "5", "-5"),
        (bounded("number", f64::MIN.into(), f64::MAX.into()), "-1.5", "true"),
        (json!({"type": "object", "properties": wide}), r#"{"p3": 1, "p999": 2}"#, r#"{"p3": ""}"#),
    ] {
        let prompt = model
            .render(Conversation { schema: Some(schema), ..Conversation::new(vec![said("user", "Go.")]) });
        assert_eq!((model.masks(&prompt, good), model.masks(&prompt, bad).is_some()), (None, true), "{good}");
    }
}

#[test]
fn nothing_is_held_longer_than_it_must_be() {
    let mut parser = Model::named("tagged").ask(&tools()).parser();
    assert_eq!(parser.push("Hm <"), [Part::Reasoning("Hm".into())]);
    assert_eq!(parser.push("/think>Well <b"), [Part::Content("Well <b".into())]);
    let arguments = |json: &str| Part::Arguments(json.into());
    let start = ".<tool_call>\n<function=read>\n<parameter=path>\nab\n";
    assert_eq!(
        parser.push(start),
        [Part::Content(".".into()), Part::Call("read".into()), arguments("{\"path\":\"ab")]
    );
    assert_eq!(parser.push("c\n</parameter>\n</function>"), [arguments("\\nc\"}")]);
}

/// A parser that read its held text again for each byte would not finish.
#[test]
fn long_text_is_read_once() {
    let long = |text: &str| text.repeat(300_000);
    for (family, text) in [
        ("json", format!("a{}b", long(" "))),
        ("json", format!("<think>{}", long("<"))),
        ("tagged", format!("<tool_call><function=read><parameter=path>{}", long("\n"))),
        ("tagged", format!("</think><tool_call><function=read><parameter=n>[{}", long("1,"))),
        ("marked quotes", format!("<|tool_call>call:read{{path:<|\"|>{}", long("}"))),
    ] {
        let read = parse_in_pieces(Model::named(family).ask(&tools()).parser(), &text, 0..text.len());
        assert!(format!("{read:?}").len() > 299_000, "{family}");
    }
}

#[test]
fn any_mix_of_markup_and_text_parses_alike_in_any_pieces() {
    let mut random = StdRng::seed_from_u64(11);
    for _ in 0..10_000 {
        let mut bytes = vec![random.random(), random.random(), random.random_range(0..9)];
        for _ in 0..random.random_range(0..14) {
            let text = *b" \n{}[]\",:\\<>a1`=()'".choose(&mut random).unwrap();
            bytes.push(if random.random_bool(0.3) { text } else { random.random_range(128..=255) });
        }
        check(&bytes);
    }
}
