//! The Jinja dialect, and the limits on a template.

use serde_json::json;
use tramline::error::ErrorCode;

use crate::rendering::{CHATML, create_user_messages, render, render_with_kwargs, try_render};

#[test]
fn jinja_behaves_as_in_transformers() {
    let data = json!({ "x": { "b": [1, 2.5, null, true], "a": "<é&'>", "c": {} } });
    let cases = [
        ("  {% if x %}\nyes\n  {% endif %}\n", "yes\n"),
        ("\u{FEFF}{% if x %}\r\na\r\nb{% endif %}\r\n", "a\nb"),
        ("{{ x | tojson }}", r#"{"b": [1, 2.5, null, true], "a": "<é&'>", "c": {}}"#),
        ("{{ x | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"a":"<é&'>","b":[1,2.5,null,true],"c":{}}"#),
        ("{{ {'k': [1], 'e': []} | tojson(indent=2) }}", "{\n  \"k\": [\n    1\n  ],\n  \"e\": []\n}"),
        ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
        ("{%- generation -%} a {%- endgeneration %}", "a"),
        ("{% for n in x.b %}{{ n }}{% break %}{% endfor %}{{ ' A '.strip().lower() }}", "1a"),
        ("{{ strftime_now('%Y') | int >= 2025 }}", "True"),
    ];
    for (source, expected) in cases {
        assert_eq!(render_with_kwargs(source, data.clone()), expected, "{source}");
    }
    assert!(!render_with_kwargs(CHATML, json!({ "add_generation_prompt": false })).contains("assistant"));
}

#[test]
fn invalid_templates_fail_with_a_reason() {
    let cases = [
        ("{% if %}".to_owned(), "syntax error"),
        ("{{ raise_exception('roles must alternate') }}".into(), "roles must alternate"),
        ("{% include 'Cargo.toml' %}".into(), "not found"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "fuel"),
        ("{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}".into(), "fuel"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        (format!("{{{{ {}1 }}}}", "(".repeat(1000)), "recursion"),
        (format!("{{{{ 1 }}}}{}", " ".repeat(200_000)), "the limit is"),
        (format!("{{{{ n{} }}}}", "*n".repeat(60_000)), "the limit is"),
        ("{% set s = namespace() %}{% set s.x = [{'a': s}] %}{{ s }}".into(), "namespace"),
        ("{% set s = namespace() %}{% set s.x | default(s, true) %}{% endset %}{{ s }}".into(), "namespace"),
        ("{% set s = namespace(x=1) %}{% for i in range(99999) %}{% set s.x = [s.x] %}{% endfor %}".into(), "deep"),
    ];
    for (source, expected) in cases {
        let error = try_render(&source, create_user_messages("hi"), json!({})).unwrap_err();
        assert_eq!(error.code(), "ERR_CHAT_TEMPLATE");
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn long_chains_do_not_overflow_the_stack() {
    let cases = [
        format!("{{{{ n{} }}}}", "*n".repeat(990)),
        format!("{{% if not n %}}{}{{% else %}}1{{% endif %}}", "{%elif 0%}".repeat(13_000)),
        "{% set s = namespace() %}{% set s.x = [n] if n else [] -%} {{ s.x | length }}".into(),
    ];
    for source in cases {
        assert_eq!(render_with_kwargs(&source, json!({ "n": 1 })), "1");
    }
}

#[test]
fn long_conversations_do_not_run_out_of_fuel() {
    let messages = vec![json!({ "role": "user", "content": "<" }); 100_000];
    assert_eq!(render(CHATML, messages.into(), json!({})).matches('«').count(), 2 * 100_000 + 2);
}
