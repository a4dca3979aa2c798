//! Templates that would take all memory, all time or all of the stack.

use serde_json::json;
use sinter_text::ChatRequest;

use crate::chat::{render, said};

const PRELUDE: &str = "{% set s = 'a' * 1000000 %}{% set ns = namespace(x='a' * 30, list=[1]) %}";

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let error = render(&format!("{PRELUDE}{source}"), &said("")).map(drop).expect_err(source).to_string();
    assert!(error.contains(cause), "{source:.200}: {error}");
}

fn repeated(body: &str) -> String {
    format!("{{% for i in range(99999) %}}{body}{{% endfor %}}")
}

#[test]
fn values_that_grow_in_a_loop_are_refused() {
    for body in [
        "{{ s }}",
        "{% set ns.x = ns.x + ns.x %}",
        "{% set ns.x = ns.x ~ ns.x %}",
        "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}",
        "{% set ns.x = ns.x | tojson %}",
        "{% set ns.x = [ns.x, ns.x] %}",
        "{% set ns.x = {'a': ns.x, 'b': ns.x} %}",
        "{% set ns.x = dict(a=ns.x, b=ns.x) %}",
        "{% set ns.list = ns.list + ns.list %}",
        "{% set _ = ns.list.extend(ns.list) %}",
        "{% set _ = ns.list.append(s ~ i) %}",
        "{% macro m() %}{{ i }}{% endmacro %}",
    ] {
        assert_refused(&repeated(body), "16 MiB of memory");
    }
    let captured = format!("{{% set x %}}{}{{% endset %}}", repeated(&"text ".repeat(1000)));
    assert_refused(&captured, "16 MiB of memory");
    assert_refused("{% macro m(x) %}{{ m(x ~ 'a') }}{% endmacro %}{{ m(s) }}", "16 MiB of memory");
}

#[test]
fn one_step_cannot_make_a_huge_value() {
    for expression in [
        "'a' * 99999999 + 'a' * 99999999",
        "0 in [1] * 1000000000000",
        "s | replace('a', s)",
        "s.replace('', s)",
        "[s] | replace('a', s)",
        "range(99999) | join(s)",
        "s.join(range(99999))",
        "'a\\nb' | indent(width=1000000000000)",
        "'%1000000000000s' | format(1)",
        "('{0}' * 99999).format(s)",
        "[1] | batch(1000000000000)",
        "[1] | slice(1000000000000)",
        "s | list",
        "s.split('a')",
        "range(99999) | map('replace', '', s[:1000])",
        "range(99999) | map('indent', 1000000, true)",
    ] {
        assert_refused(&format!("{{{{ {expression} }}}}"), "16 MiB of memory");
    }
    assert_refused("{{ s.strip(s) }}", "1024 bytes in an option of strip");
}

#[test]
fn nothing_can_hold_itself_or_nest_without_end() {
    assert_refused(&repeated("{% set ns.x = [ns.x] %}"), "300 levels");
    assert_refused("{% set ns.x = ns %}", "cannot be used as data");
    assert_refused(&repeated("{% set ns.x = namespace(x=ns) %}"), "cannot be used as data");
    assert_refused(&repeated("{{ loop.changed(loop) }}"), "cannot be used as data");
    assert_refused("{{ ns.list.append(ns.list) }}", "in no other list");
    assert_refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion limit");
}

#[test]
fn a_source_cannot_exhaust_the_compiler() {
    assert_refused(&"a".repeat(1 << 20), "1 MiB of source");
    for (link, within_the_limit) in
        [("1 + ", 990), ("1 - ", 990), ("- ", 990), ("not ", 990), ("1 if 0 else ", 100)]
    {
        assert_refused(&format!("{{{{ {}1 }}}}", link.repeat(100_000 / link.len())), "names and operators");
        render(&format!("{{{{ {}1 }}}}", link.repeat(within_the_limit)), &said("")).unwrap();
    }
    let branches = |count| format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(count));
    assert_refused(&branches(1001), "1000 elif tags");
    render(&branches(1000), &said("")).unwrap();
    assert_refused(&(0..1000).map(|n| format!("{{% set v{n} = 1 %}}")).collect::<String>(), "1000 variables");
    assert_refused("{{ range(*[1]) }}", "cannot be parsed");
}

#[test]
fn an_endless_loop_ends() {
    assert_refused(
        &format!("{{% set r = range(99999) %}}{}", repeated("{% for j in r %}{% endfor %}")),
        "passed its limit",
    );
}

#[test]
fn dead_values_are_not_counted_and_the_limit_grows_with_the_request() {
    let messages = vec![json!({"role": "user", "content": "a".repeat(1000)}); 400];
    let source = "{% set ns = namespace(text='', seen=[]) %}{% for message in messages %}\
                  {% set ns.text = ns.text + message.content %}{% set ns.seen = ns.seen + [message] %}\
                  {% endfor %}{{ ns.text | length }} {{ ns.seen | length }}";
    assert_eq!(render(source, &ChatRequest::new(messages)).unwrap().text, "400000 400");
    let doubled = "{{ (messages[0].content * 3) | length }}";
    assert_eq!(render(doubled, &said(&"a".repeat(6_000_000))).unwrap().text, "18000000");
}
