//! The tool call format of each model family, in the patterns of `markup`.

use super::call_format::{ArgumentTags, BareCalls, CallFormat};
use super::markup::Spellings;
use super::value_syntax::{GEMMA, PYTHON, PYTHON_KEYWORDS};

const EMPTY: Spellings = &[""];

const BASE: CallFormat = CallFormat {
    name: "",
    open: &[],
    bare_calls: BareCalls::Never,
    after_open: EMPTY,
    before_name: EMPTY,
    after_name: EMPTY,
    tags: None,
    syntax: None,
    after_arguments: EMPTY,
    between: None,
    close: EMPTY,
    reserved: &[],
    signature: None,
    id_pattern: None,
};

/// A call is a JSON object.
const JSON_OBJECT: CallFormat = CallFormat {
    before_name: &["{~\"name\"~: \"", "{~\"type\": \"function\", \"name\": \""],
    after_name: &["\", \"arguments\"~: ", "\", \"parameters\": "],
    after_arguments: &["~}"],
    ..BASE
};

/// Hermes, Qwen 2.5 and 3, Granite 4, SmolLM3. Models without a format of their own are instructed to use it.
pub const GENERIC_CALL_FORMAT: CallFormat = CallFormat {
    name: "hermes",
    open: &["<tool_call>"],
    bare_calls: BareCalls::AtStart,
    after_open: &["\n", "~[~"],
    between: Some(&["\n</tool_call>\n<tool_call>\n", "~, "]),
    close: &["\n</tool_call>", "~]~</tool_call>", ""],
    reserved: &["<tool_response", "</tool_response", "</tool_call"],
    signature: Some("<tool_call>\n{\"name\""),
    ..JSON_OBJECT
};

const fn create_json_list(name: &'static str, open: Spellings, close: Spellings) -> CallFormat {
    CallFormat {
        name,
        open,
        after_open: &["~[~"],
        after_arguments: &["~}", ", \"id\": \"{id}\"~}"],
        between: Some(&[", "]),
        close,
        ..JSON_OBJECT
    }
}

const fn create_tags(
    before_key: Spellings,
    before_value: Spellings,
    after_value: &'static str,
) -> Option<ArgumentTags> {
    Some(ArgumentTags { before_key, before_literal: before_value, before_string: before_value, after_value })
}

const fn create_dsml(name: &'static str, open: Spellings, close: Spellings) -> CallFormat {
    CallFormat {
        name,
        open,
        before_name: &["\n<｜DSML｜invoke name=\""],
        after_name: &["\">\n"],
        tags: Some(ArgumentTags {
            before_key: &["<｜DSML｜parameter name=\""],
            before_literal: &["\" string=\"false\">"],
            before_string: &["\" string=\"true\">"],
            after_value: "</｜DSML｜parameter>\n",
        }),
        after_arguments: &["</｜DSML｜invoke>"],
        between: Some(EMPTY),
        close,
        ..BASE
    }
}

const QWEN_CODER: CallFormat = CallFormat {
    name: "qwen-coder",
    open: &["<tool_call>"],
    bare_calls: BareCalls::Anywhere,
    after_open: &["\n"],
    before_name: &["<function="],
    after_name: &[">\n"],
    tags: create_tags(&["<parameter="], &[">\n"], "\n</parameter>\n"),
    after_arguments: &["</function>"],
    between: Some(&["\n</tool_call>\n<tool_call>\n", "~"]),
    close: &["\n</tool_call>", ""],
    ..BASE
};

const GLM_4_7: CallFormat = CallFormat {
    name: "glm-4.7",
    open: &["<tool_call>"],
    after_name: &["~"],
    tags: create_tags(&["<arg_key>"], &["</arg_key>~<arg_value>"], "</arg_value>~"),
    after_arguments: &["</tool_call>"],
    between: Some(&["~<tool_call>"]),
    ..BASE
};

const DEEPSEEK_V3_1: CallFormat = CallFormat {
    name: "deepseek-v3.1",
    open: &["<｜tool▁calls▁begin｜>", "<｜tool_calls_begin｜>", "<｜tool calls begin｜>"],
    before_name: &["~<｜tool▁call▁begin｜>"],
    after_name: &["<｜tool▁sep｜>~"],
    after_arguments: &["~<｜tool▁call▁end｜>"],
    between: Some(EMPTY),
    close: &["~<｜tool▁calls▁end｜>"],
    ..BASE
};

const COHERE: CallFormat = CallFormat {
    name: "cohere",
    open: &["<|START_ACTION|>"],
    after_open: &["~[\n    "],
    before_name: &["{~\"tool_call_id\": \"{id}\", \"tool_name\": \"", "{~\"tool_name\": \""],
    after_name: &["\", \"parameters\": "],
    between: Some(&[",\n    "]),
    close: &["\n]~<|END_ACTION|>"],
    ..JSON_OBJECT
};

pub const CALL_FORMATS: &[CallFormat] = &[
    GENERIC_CALL_FORMAT,
    CallFormat {
        name: "llama-3",
        after_open: &["", "<|python_tag|>"],
        after_name: &["\", \"parameters\"~: ", "\", \"arguments\": "],
        ..JSON_OBJECT
    },
    CallFormat {
        name: "mistral",
        open: &["[TOOL_CALLS]"],
        after_name: &["[ARGS]", "[CALL_ID]{id}[ARGS]"],
        between: Some(&["[TOOL_CALLS]"]),
        ..BASE
    },
    create_json_list("mistral-nemo", &["[TOOL_CALLS]"], &["~]"]),
    create_json_list("nemotron", &["<TOOLCALL>"], &["~]~</TOOLCALL>"]),
    create_json_list("apriel", &["<tool_calls>"], &["~]~</tool_calls>"]),
    CallFormat {
        signature: Some("<|tool_call|>"),
        ..create_json_list("granite-3.3", &["<|tool_call|>", "<tool_call>"], &["~]"])
    },
    CallFormat {
        name: "minimax-m1",
        open: &["<tool_calls>"],
        after_open: &["\n"],
        between: Some(&["\n"]),
        close: &["\n</tool_calls>"],
        ..JSON_OBJECT
    },
    CallFormat { name: "gigachat", open: &["<|function_call|>"], after_open: &["~"], ..JSON_OBJECT },
    CallFormat {
        before_name: &["{~\""],
        after_name: &["\": "],
        ..create_json_list("apertus", &["<|tools_prefix|>"], &["~]~<|tools_suffix|>"])
    },
    COHERE,
    CallFormat {
        name: "command-r",
        open: &["Action:\n```json", "Action: ```json"],
        after_open: &["\n[\n    "],
        before_name: &["{\n        \"tool_name\": \""],
        after_name: &["\",\n        \"parameters\": "],
        after_arguments: &["\n    }"],
        close: &["\n]~```"],
        ..COHERE
    },
    CallFormat {
        name: "deepseek-r1",
        before_name: &["~<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        after_name: &["\n```json\n"],
        after_arguments: &["\n```~<｜tool▁call▁end｜>"],
        between: Some(&["\n"]),
        ..DEEPSEEK_V3_1
    },
    DEEPSEEK_V3_1,
    create_dsml("deepseek-v3.2", &["<｜DSML｜function_calls>"], &["\n</｜DSML｜function_calls>"]),
    create_dsml("deepseek-v4", &["<｜DSML｜tool_calls>"], &["\n</｜DSML｜tool_calls>"]),
    CallFormat {
        name: "gpt-oss",
        before_name: &["<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."],
        after_name: &[
            " <|constrain|>~json<|message|>",
            " json<|message|>",
            " code<|message|>",
            "~<|message|>",
            "<|channel|>commentary <|constrain|>~json<|message|>",
            "<|channel|>commentary json<|message|>",
            "<|channel|>commentary<|message|>",
        ],
        ..BASE
    },
    CallFormat {
        name: "functionary",
        open: &["<function="],
        after_name: &[">"],
        after_arguments: &["</function>"],
        between: Some(&["~<function="]),
        ..BASE
    },
    CallFormat {
        name: "kimi-k2",
        open: &["<|tool_calls_section_begin|>"],
        bare_calls: BareCalls::Anywhere,
        after_open: &["~"],
        before_name: &["<|tool_call_begin|>~functions.", "<|tool_call_begin|>"],
        after_name: &[":{id}~<|tool_call_argument_begin|>~"],
        after_arguments: &["~<|tool_call_end|>"],
        between: Some(&["~"]),
        close: &["~<|tool_calls_section_end|>", ""],
        signature: Some("<|im_system|>tool_declare"),
        id_pattern: Some(&["functions.{name}:{id}"]),
        ..BASE
    },
    CallFormat {
        name: "kimi-k3",
        open: &["<|open|>tools<|sep|>"],
        before_name: &["<|open|>call tool=\""],
        after_name: &["\" index=\"{id}\"<|sep|>"],
        tags: Some(ArgumentTags {
            before_key: &["<|open|>argument key=\""],
            before_literal: &[
                "\" type=\"number\"<|sep|>",
                "\" type=\"boolean\"<|sep|>",
                "\" type=\"null\"<|sep|>",
                "\" type=\"object\"<|sep|>",
                "\" type=\"array\"<|sep|>",
            ],
            before_string: &["\" type=\"string\"<|sep|>"],
            after_value: "<|close|>argument<|sep|>",
        }),
        after_arguments: &["<|close|>call<|sep|>"],
        between: Some(EMPTY),
        close: &["<|close|>tools<|sep|>"],
        ..BASE
    },
    CallFormat {
        name: "solar",
        open: &["<|tool_calls|>"],
        before_name: &["<|tool_call:begin|>{id}<|tool_call:name|>"],
        after_name: &["<|tool_call:args|>"],
        after_arguments: &["<|tool_call:end|>"],
        between: Some(EMPTY),
        ..BASE
    },
    CallFormat {
        name: "gemma-4",
        open: &["<|tool_call>"],
        before_name: &["call:"],
        syntax: Some(&GEMMA),
        after_arguments: &["<tool_call|>"],
        between: Some(&["~<|tool_call>"]),
        ..BASE
    },
    CallFormat {
        name: "lfm2",
        open: &["<|tool_call_start|>"],
        after_open: &["~[~"],
        syntax: Some(&PYTHON_KEYWORDS),
        between: Some(&[", "]),
        close: &["~]~<|tool_call_end|>"],
        signature: Some("List of tools: "),
        ..BASE
    },
    QWEN_CODER,
    CallFormat {
        name: "seed",
        open: &["<seed:tool_call>"],
        tags: create_tags(&["<parameter="], &[">"], "</parameter>\n"),
        syntax: Some(&PYTHON),
        between: Some(&["\n</seed:tool_call>\n<seed:tool_call>\n", "~"]),
        close: &["\n</seed:tool_call>"],
        ..QWEN_CODER
    },
    CallFormat {
        name: "glm-4.5",
        after_name: &["\n"],
        tags: create_tags(&["<arg_key>"], &["</arg_key>\n<arg_value>"], "</arg_value>\n"),
        between: Some(&["\n<tool_call>"]),
        ..GLM_4_7
    },
    GLM_4_7,
    CallFormat {
        name: "hunyuan-3",
        open: &["<tool_calls:opensource>"],
        before_name: &["\n<tool_call:opensource>"],
        after_name: &["<tool_sep:opensource>\n"],
        tags: create_tags(
            &["<arg_key:opensource>"],
            &["</arg_key:opensource>\n<arg_value:opensource>"],
            "</arg_value:opensource>\n",
        ),
        after_arguments: &["</tool_call:opensource>"],
        between: Some(EMPTY),
        close: &["\n</tool_calls:opensource>"],
        ..BASE
    },
    CallFormat {
        name: "minimax",
        open: &["<minimax:tool_call>"],
        before_name: &["\n<invoke name=\""],
        after_name: &["\">\n"],
        tags: create_tags(&["<parameter name=\""], &["\">"], "</parameter>\n"),
        after_arguments: &["</invoke>"],
        between: Some(EMPTY),
        close: &["\n</minimax:tool_call>"],
        ..BASE
    },
    CallFormat {
        name: "muse",
        before_name: &[" to="],
        after_name: &["<|message|><atem:function_calls>\n<atem:invoke name=\"{name}\">\n"],
        tags: create_tags(&["<atem:parameter name=\""], &["\">"], "</atem:parameter>\n"),
        after_arguments: &["</atem:invoke>\n</atem:function_calls>"],
        between: Some(&["<|eom|><|start|>assistant"]),
        ..BASE
    },
];

impl CallFormat {
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        CALL_FORMATS.iter().find(|format| format.name == name)
    }
}
