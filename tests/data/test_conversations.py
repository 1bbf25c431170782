"""One conversation in each of its dialects reaches the chat template whole."""

import json

import pytest

from tests.support import tiny

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"town": "Ely"}
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
SYSTEM, ASK = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Rain?"}
ANSWER = {"role": "assistant", "content": "No"}
OPENAI = {
    "messages": [
        SYSTEM,
        ASK,
        {"role": "assistant", "content": None, "reasoning_content": "Look", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"mm": 0}'},
        ANSWER,
    ],
    "tools": TOOLS,
}
DIALECTS = {
    "openai": OPENAI,
    "in cells": {key: json.dumps(value) for key, value in OPENAI.items()},
    "functions": {
        "messages": [
            SYSTEM,
            ASK,
            {"role": "assistant", "reasoning": "Look", "function_call": CALL},
            {"role": "function", "name": "weather", "content": {"mm": 0}},
            ANSWER,
        ],
        "functions": [FUNCTION],
    },
    "responses": {
        "messages": [
            SYSTEM,
            ASK,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look"}]},
            {"type": "function_call", "call_id": "c1", **CALL},
            {"type": "function_call_output", "call_id": "c1", "output": '{"mm": 0}'},
            ANSWER,
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": "<think>Look</think>\n" + json.dumps({**CALL, "arguments": ARGUMENTS})},
            {"from": "observation", "value": '{"mm": 0}'},
            {"from": "gpt", "value": "No"},
        ],
        "system": "Be brief",
        "tools": json.dumps([FUNCTION]),
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief"}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look"},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"mm": 0}'}]},
            ANSWER,
        ],
        "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}],
    },
    "a log, with the answer in its own column": {
        "messages": [
            SYSTEM,
            ASK,
            {
                "role": "assistant",
                "reasoning_details": [{"type": "reasoning.summary", "summary": "Look"}],
                "tool_calls": [{"type": "custom", "custom": {"name": "weather", "input": CALL["arguments"]}}],
            },
            OPENAI["messages"][3],
        ],
        "response": "No",
        "tools": TOOLS,
    },
    "bedrock": {
        "system": [{"text": "Be brief"}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "thinking": "Look",
                "content": [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": ARGUMENTS}}],
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": '{"mm": 0}'}]}}]},
            ANSWER,
        ],
        "tools": TOOLS,
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {
                "role": "model",
                "parts": [{"text": "Look", "thought": True}, {"functionCall": {"name": "weather", "args": ARGUMENTS}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"mm": 0}}}]},
            {"role": "model", "parts": [{"text": "No"}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "preference": {"prompt": OPENAI["messages"][:-1], "chosen": [ANSWER], "tools": TOOLS},
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.thinking }}~{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}:{{ c.function.arguments.town }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>~{% endif %}"
)


def tokenizer(template):
    made = tiny.byte_tokenizer()
    made.chat_template = template
    return made


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_part_reaches_the_template(dialect, save, load):
    corpus = load(save("a.jsonl", [DIALECTS[dialect]]), tokenizer=(used := tokenizer(TEMPLATE)))
    (example,) = corpus.examples
    assert used.decode(example.ids) == json.dumps(TOOLS) + (
        '<system>~Be brief<user>~Rain?<assistant>Look~weather:Ely<tool>~{"mm": 0}<assistant>~No'
    )
    assert used.decode(example.ids[example.answer_start :]) == "No"
    assert corpus.summaries[0].notes == ()


def test_what_a_template_drops_is_counted(save, load):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content.split('</think>')[-1] }} {% endfor %}"
    rows = [OPENAI, {"messages": [ASK, {**ANSWER, "content": "<think>Rain?</think>No"}]}, {"messages": [ASK, ANSWER]}]
    assert sorted(load(save("a.jsonl", rows), tokenizer=tokenizer(template)).summaries[0].notes) == [
        "the chat template left out reasoning in 2 rows",
        "the chat template left out tool calls in 1 row",
        "the chat template left out tool results in 1 row",
        "the chat template left out tools in 1 row",
    ]


def test_a_template_that_wants_arguments_as_json_gets_them(save, load):
    used = tokenizer(
        "{% for m in messages %}{% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    (example,) = load(save("a.jsonl", [OPENAI]), tokenizer=used).examples
    assert used.decode(example.ids) == '={"town": "Ely"}'


def test_without_a_template_every_part_is_laid_out(save, texts):
    assert texts(save("a.jsonl", [OPENAI])) == [
        f"Tools: {json.dumps(TOOLS)}\nSystem: Be brief\nUser: Rain?\n"
        'Assistant: <think>Look</think>\nweather({"town": "Ely"})\nTool: {"mm": 0}\nAssistant:| No'
    ]


def test_no_value_in_any_place_gives_a_traceback(save, load):
    def damaged(value):
        yield from (None, 7, "", "x", "{", [], [None], [[1]], {}, {"text": [1]}, True)
        if isinstance(value, dict):
            yield from ({**value, key: other} for key, item in value.items() for other in damaged(item))
        elif isinstance(value, list):
            yield from ([*value[:n], other, *value[n + 1 :]] for n, item in enumerate(value) for other in damaged(item))

    for dialect in DIALECTS.values():
        rows = [dialect, *damaged(dialect)]
        summary = load(save("a.jsonl", rows), tokenizer=tokenizer(TEMPLATE), max_tokens=4).summaries[0]
        assert summary.sampled + summary.skipped == summary.rows
