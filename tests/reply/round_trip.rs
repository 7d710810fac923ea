//! A call that a template writes is allowed by the masks, and parses back to the same arguments.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tramline::chat::{Chat, ChatTemplate};
use tramline::grammar::Matcher;
use tramline::reply::{CALL_FORMATS, ReplySpec};
use tramline::vocab::Vocabulary;

use crate::random_tools::{choose, create_object};
use crate::support::Random;
use crate::{create_matcher, create_spec, create_vocabulary, parse_reply, read_reply};

const USER_TEXT: &str = "The user's question";
const TOOL_NAMES: [&str; 2] = ["get", "get_tide"];

/// The body of a turn with `calls`, for each format that CI has a template for.
const CALL_TEMPLATES: [(&str, &str); 9] = [
    (
        "hermes",
        "{% for c in calls %}<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}",
    ),
    ("llama-3", "{{ {'name': calls[0].function.name, 'parameters': calls[0].function.arguments} | tojson }}"),
    (
        "cohere",
        "<|START_ACTION|>[{% for c in calls %}{{ ',' if not loop.first }}\n  \
        {{ {'tool_call_id': loop.index0 | string, 'tool_name': c.function.name, 'parameters': c.function.arguments} | tojson }}\
        {% endfor %} ]<|END_ACTION|>",
    ),
    (
        "kimi-k2",
        "<|tool_calls_section_begin|>{% for c in calls %}<|tool_call_begin|>functions.{{ c.function.name }}:{{ loop.index0 }}\
        <|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>",
    ),
    (
        "gemma-4",
        "{% for c in calls %}<|tool_call>call:{{ c.function.name }}{{ write(c.function.arguments) }}<tool_call|>{% endfor %}",
    ),
    (
        "lfm2",
        "<|tool_call_start|>[{% for c in calls %}{{ ', ' if not loop.first }}{{ c.function.name }}(\
        {% for k, v in c.function.arguments | items %}{{ ', ' if not loop.first }}{{ k }}={{ ([v] | string)[1:-1] }}{% endfor %})\
        {% endfor %}]<|tool_call_end|>",
    ),
    (
        "qwen-coder",
        "{% for c in calls %}{{ '<tool_call>\\n<function=' + c.function.name + '>\\n' }}{% for k, v in c.function.arguments | items %}\
        {{ '<parameter=' + k + '>\\n' }}{{ v | tojson if v is iterable and v is not string else v }}{{ '\\n</parameter>\\n' }}\
        {% endfor %}{{ '</function>\\n</tool_call>' }}{% endfor %}",
    ),
    (
        "seed",
        "{% for c in calls %}<seed:tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}\
        <parameter={{ k }}>{{ v }}</parameter>{{ '\\n' }}{% endfor %}</function></seed:tool_call>{% endfor %}",
    ),
    (
        "glm-4.7",
        "{% for c in calls %}<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}\
        <arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>{% endfor %}",
    ),
];

/// Writes a value as Gemma does.
const WRITE_MACRO: &str = "{% macro write(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>\
    {% elif v is mapping %}{{ '{' }}{% for k in v %}{{ ',' if not loop.first }}{{ k }}:{{ write(v[k]) }}{% endfor %}}\
    {% elif v is iterable and v is not none %}[{% for item in v %}{{ ',' if not loop.first }}{{ write(item) }}{% endfor %}]\
    {% else %}{{ v | tojson }}{% endif %}{% endmacro %}";

fn compile_template(source: &str) -> Result<ChatTemplate, String> {
    ChatTemplate::new(source, None, "<s>", "</s>", ["<s>", "</s>"]).map_err(|error| error.to_string())
}

/// Random tools, and one call to each.
fn create_calls(random: &mut Random) -> (Value, Vec<(String, Value)>) {
    let (tools, calls): (Vec<_>, Vec<_>) = TOOL_NAMES
        .map(|name| {
            let (parameters, arguments) = create_object(0, random);
            (json!({ "name": name, "description": "A tool.", "parameters": parameters }), (name.to_owned(), arguments))
        })
        .into_iter()
        .unzip();
    (tools.into(), calls)
}

/// The longest part of a rendered turn that is a whole reply of calls.
fn find_calls<'a>(spec: &ReplySpec, turn: &'a str) -> Option<&'a str> {
    let matcher = create_matcher(spec, &Arc::new(Vocabulary::from_bytes()));
    let match_from = |(start, _)| {
        let (mut matcher, mut end) = (matcher.clone(), None);
        for (offset, byte) in turn.bytes().enumerate().skip(start) {
            if !matcher.consume_token(byte.into()).unwrap() {
                break;
            }
            end = matcher.is_complete().unwrap().then_some(offset + 1).or(end);
        }
        Some(&turn[start..end?])
    };
    turn.char_indices().find_map(match_from)
}

/// Returns the template's format, or `None` if it renders no calls of its own.
fn check_template(source: &str, seed: u64) -> Result<Option<&'static str>, String> {
    let (template, chat) = (compile_template(source)?, Chat::new(compile_template(source)?, source));
    let Some(native) = chat.get_capabilities().calls.filter(|native| native.renders_calls) else { return Ok(None) };
    let mut random = Random::new(seed);
    let (tools, mut calls) = create_calls(&mut random);
    calls.truncate(if native.format.between.is_some() { random.next_in_range(1, 2) } else { 1 });
    let mut spec = create_spec(native.format.name, &tools, Value::Null);
    spec.calls.as_mut().unwrap().required = true;

    let user = json!({ "role": "user", "content": USER_TEXT });
    let render_turn = |as_text: bool| {
        let tool_calls = calls.iter().enumerate().map(|(index, (name, arguments))| {
            let id = native.format.write_id(name, index).unwrap_or(format!("abcdefgh{index}"));
            let arguments = if as_text { arguments.to_string().into() } else { arguments.clone() };
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        });
        let content = (!native.null_content).then_some("");
        let turn = json!({ "role": "assistant", "content": content, "reasoning_content": "", "tool_calls": Vec::from_iter(tool_calls) });
        // The tool list is left out, since some templates fail on a schema that is unrelated to the call's text.
        let variables = Map::from_iter([("add_generation_prompt".into(), false.into()), ("tools".into(), json!([]))]);
        template.render_text(&[user.clone(), turn], &variables).map_err(|error| error.to_string())
    };
    let text = render_turn(native.arguments_as_text)?;
    let turn = text.rsplit(USER_TEXT).next().unwrap();
    let reply = find_calls(&spec, turn).ok_or_else(|| format!("no call in {turn:?}"))?;
    let controls = ["<|\"|>", "<tool_call>", "<|tool_call_start|>", "[TOOL_CALLS]", "<|tool_call_end|>"];
    let vocabulary = create_vocabulary(reply, &controls[..controls.len() * (seed % 2) as usize], &mut random);
    match parse_reply(&spec, reply, &vocabulary)?.calls {
        parsed if parsed == calls => Ok(Some(native.format.name)),
        parsed => Err(format!("{turn:?} was parsed as {parsed:?}")),
    }
}

#[test]
fn calls_written_by_a_template_parse_back() {
    for (format, calls) in CALL_TEMPLATES {
        let source = format!(
            "{WRITE_MACRO}{{% for m in messages %}}<s>{{{{ m.content }}}}{{% set calls = m.tool_calls %}}\
            {{% if calls %}}{calls}{{% endif %}}</s>{{% endfor %}}{{{{ '<s>' if add_generation_prompt }}}}"
        );
        for seed in 0..24 {
            assert_eq!(check_template(&source, seed), Ok(Some(format)), "seed {seed}");
        }
    }
}

#[test]
fn calls_in_each_canonical_spelling_parse_back() {
    let mut random = Random::new(1);
    for format in CALL_FORMATS.iter().cycle().take(4 * CALL_FORMATS.len()) {
        let (tools, mut calls) = create_calls(&mut random);
        calls.truncate(1 + usize::from(format.between.is_some()));
        let borrowed = Vec::from_iter(calls.iter().map(|(name, arguments)| (name.as_str(), arguments)));
        let text = format.write_calls(&borrowed, Value::to_string);
        let vocabulary = create_vocabulary(&text, &[], &mut random);
        let reply = parse_reply(&create_spec(format.name, &tools, Value::Null), &text, &vocabulary);
        assert_eq!(reply.map(|reply| (reply.calls, reply.content)), Ok((calls, String::new())), "{text}");
    }
}

/// Follows a valid call up to a random token, and random allowed tokens after it.
#[test]
fn masks_are_exact_and_every_prefix_can_be_completed_to_valid_calls() {
    let mut random = Random::new(2);
    for format in CALL_FORMATS.iter().cycle().take(3 * CALL_FORMATS.len()) {
        let (tools, calls) = create_calls(&mut random);
        let text = format.write(&calls[0].0, &calls[0].1, Value::to_string);
        let vocabulary = create_vocabulary(&text, &["<|\"|>"][..random.next_in_range(0, 1)], &mut random);
        let mut spec = create_spec(format.name, &tools, Value::Null);
        spec.calls.as_mut().unwrap().required = true;
        let (mut matcher, mut script) = (create_matcher(&spec, &vocabulary), crate::tokenize(&text, &vocabulary));
        script.truncate(random.next_in_range(script.len() / 2, script.len()));
        let mut output = Vec::new();
        for index in 0..script.len() + random.next_in_range(0, 12) {
            let mask = matcher.compute_mask().unwrap();
            let utf8_tokens =
                (1..vocabulary.size() as u32).filter(|&token| str::from_utf8(vocabulary.get_text(token)).is_ok());
            let mut allowed = Vec::new();
            for token in utf8_tokens {
                let is_accepted = matcher.consume_token(token).unwrap();
                matcher.rollback(is_accepted.into()).unwrap();
                let piece = String::from_utf8_lossy(vocabulary.get_piece(token));
                assert_eq!(
                    mask.is_allowed(token),
                    is_accepted,
                    "{piece:?} after {:?}",
                    String::from_utf8_lossy(&output)
                );
                allowed.extend(is_accepted.then_some(token));
            }
            let is_at_boundary = str::from_utf8(&output).is_ok();
            let Some(&token) = script
                .get(index)
                .or_else(|| (is_at_boundary && !allowed.is_empty()).then(|| choose(&allowed, &mut random)))
            else {
                break;
            };
            assert!(matcher.consume_token(token).unwrap());
            output.extend(vocabulary.get_piece(token));
        }
        let is_at_boundary = str::from_utf8(&output).is_ok();
        let output = String::from_utf8_lossy(&output);
        let suffix = matcher.find_completion_suffix().expect(&output);
        for token in vocabulary.trie().greedy_tokenize(&suffix) {
            assert!(matcher.consume_token(token).unwrap(), "{output} {}", String::from_utf8_lossy(&suffix));
        }
        assert!(matcher.is_complete().unwrap(), "{output}");
        let reply = read_reply(&mut matcher);
        assert!(!reply.calls.is_empty() || !is_at_boundary, "{output}");
        for (name, arguments) in reply.calls {
            let tool = tools.as_array().unwrap().iter().find(|tool| tool["name"] == name).unwrap();
            assert!(jsonschema::is_valid(&tool["parameters"], &arguments), "{output}: {arguments}");
        }
    }
}

#[test]
#[ignore = "set TEMPLATES to a directory of .jinja files"]
fn calls_written_by_external_templates_parse_back() {
    const SEED_COUNT: u64 = 50;
    let (mut passed_count, mut failures) = (0, Vec::new());
    let mut paths = Vec::from_iter(
        std::fs::read_dir(std::env::var("TEMPLATES").unwrap()).unwrap().map(|entry| entry.unwrap().path()),
    );
    paths.sort();
    for path in paths.iter().filter(|path| path.extension().is_some_and(|extension| extension == "jinja")) {
        let source = std::fs::read_to_string(path).unwrap();
        let results = Vec::from_iter((0..SEED_COUNT).map(|seed| check_template(&source, seed)));
        let errors = Vec::from_iter(results.iter().filter_map(|result| result.as_ref().err()));
        println!(
            "{:?}: {:?}, {} of {SEED_COUNT} fail",
            path.file_name().unwrap(),
            results.iter().flatten().next(),
            errors.len()
        );
        passed_count += usize::from(errors.is_empty() && results[0] != Ok(None));
        failures.extend(errors.first().map(|error| format!("{path:?}: {error}")));
    }
    assert!(failures.is_empty(), "{passed_count} pass, and these fail:\n{}", failures.join("\n"));
}
