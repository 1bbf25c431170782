"""Coding agents' tools pass, and no schema makes tokens compete unseen by the prompt."""

import copy
import json
import random

import jsonschema
import pytest

from holdback.guarding.schemas import choice_in, loosen_tools
from tests.support.llama_server import guarded as guard_before
from tests.support.llama_server import llama_server, needs_llama_cpp
from tests.support.tool_calling import WITHOUT_DEFS, write_tool_caller

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ARGUMENTS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "parameters": ARGUMENTS}


def test_tools_that_a_server_would_run_are_dropped_and_the_callers_own_pass(guarded, upstream):
    group = {"type": "namespace", "name": "files", "description": "", "tools": [READ]}
    patch = {"type": "custom", "name": "patch"}
    grammar = {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a" | "b"'}}
    history = [
        {"type": "function_call", "call_id": "1", "name": "read", "namespace": "files", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "done"},
    ]
    upstream.reply = {"output": history[:2]}
    body = {"temperature": 0, "input": history, "tools": [READ, {"type": "web_search"}, group, patch | grammar]}
    reply = guarded().post(RESPONSES, json=body)
    assert upstream.got[0].body == body | {"tools": [READ, group, patch]}
    assert (reply.json(), reply.headers["x-holdback-dropped"]) == (upstream.reply, "tools.web_search, tools.format")

    guarded().post(RESPONSES, json={"tools": [{"type": "web_search_preview"}], "tool_choice": "auto"})
    assert upstream.got[1].body == {}
    assert guarded().post(RESPONSES, json={"tools": [group], "tool_choice": "required"}).status_code == 400


def test_anthropics_tool_search_passes(guarded, upstream):
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    tool = {"name": "read", "input_schema": ARGUMENTS}
    body = {"temperature": 0, "messages": [{"role": "user", "content": [found]}]}
    upstream.reply = {"type": "message"}
    tools = [tool | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
    assert guarded().post(MESSAGES, json=body | {"tools": tools}).status_code == 200
    # A deferred tool would be enforced without being in the prompt.
    assert upstream.got[0].body == body | {"tools": [tool]}


def test_earlier_calls_of_anthropics_own_tools_are_dropped_from_the_history(guarded, upstream):
    call = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "a"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"type": "web_search_result"}]}
    said = {"type": "text", "text": "Found."}
    upstream.reply = {"type": "message"}
    body = {"temperature": 0, "messages": [{"role": "assistant", "content": [call, result, said]}]}
    reply = guarded().post(MESSAGES, json=body)
    assert upstream.got[0].body["messages"] == [{"role": "assistant", "content": [said]}]
    dropped = "messages.content.server_tool_use, messages.content.web_search_tool_result"
    assert (reply.status_code, reply.headers["x-holdback-dropped"]) == (200, dropped)


def test_an_ordinary_tool_is_unchanged(guarded, upstream):
    arguments = {"path": {"type": "string"}, "mode": {"enum": ["r", "w"], "type": "string", "description": "How"}}
    schema = {"type": "object", "properties": arguments, "required": ["path"], "additionalProperties": False}
    body = {"tools": [{"type": "function", "function": {"name": "open", "parameters": schema}}]}
    assert "x-holdback-changed" not in guarded().post(CHAT, json=body).headers
    assert json.dumps(upstream.got[0].body) == json.dumps(body)


def random_schema(draw, depth):
    def inner():
        return random_schema(draw, depth - 1)

    leaves = [
        {"type": "string"},
        {"enum": ["SECRET", 1]},
        {"const": "SECRET"},
        {"pattern": "SECRET"},
        {"$ref": "#/$defs/a"},
    ]
    if not depth:
        return draw.choice(leaves)
    return draw.choice(
        [
            lambda: {"type": "array", "items": inner()},
            lambda: {"type": "array", "prefixItems": [inner()]},
            lambda: {draw.choice(["anyOf", "oneOf", "allOf"]): [inner(), draw.choice([{"type": "null"}, inner()])]},
            lambda: {"type": "object", "properties": {"a": inner()}, "required": ["a"]},
            lambda: {"type": "object", "properties": {"SECRET": inner()}, "additionalProperties": False},
            lambda: {"type": "object", "additionalProperties": inner()},
        ]
    )()


def test_every_other_choice_moves_from_the_schema_into_the_description():
    draw = random.Random(0)
    values = [None, 1, "SECRET", "b", ["SECRET"], [1], {"a": "SECRET"}, {"SECRET": "SECRET"}, {"a": ["SECRET"]}, {}]
    for _ in range(200):
        argument = random_schema(draw, draw.randrange(4))
        schema = {"properties": {"x": argument}, "required": ["x"], "$defs": {"a": {"enum": ["SECRET"]}}}
        tool = {"name": "f", "description": "Does it.", "parameters": copy.deepcopy(schema)}
        assert loosen_tools([tool])
        assert choice_in(tool["parameters"]) is None
        assert "SECRET" not in json.dumps(tool["parameters"])
        assert tool["description"].count("SECRET") == json.dumps(schema).count("SECRET")
        # Servers read oneOf as anyOf.
        loosened = json.loads(json.dumps(tool["parameters"]).replace("oneOf", "anyOf"))
        before, after = map(jsonschema.Draft202012Validator, (schema, loosened))
        assert all(after.is_valid({"x": value}) for value in values if before.is_valid({"x": value}))


@pytest.mark.parametrize(
    "tools", [[{"parameters": 1}], [{"parameters": {"properties": []}}], [{"function": None}], [None]]
)
def test_an_odd_tool_does_not_crash_the_guard(guarded, tools):
    for route in (CHAT, RESPONSES, "/api/chat"):
        for listed in (tools, [{"type": "function", "function": tools[0]}], [{"type": "namespace", "tools": tools}]):
            for choice in ("auto", "required"):
                assert guarded().post(route, json={"tools": listed, "tool_choice": choice}).status_code != 500


ARGUMENT_NAMES = WITHOUT_DEFS.replace(
    "{{ tool.function.parameters.properties | tojson }}",
    "{% for name in tool.function.parameters.properties %}{{ name }}{% endfor %}",
)
TOOL_NAMES = WITHOUT_DEFS.replace("{{ tool.function.parameters.properties | tojson }}", "")
NO_TOOLS = WITHOUT_DEFS[WITHOUT_DEFS.index("{%- for message") :]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("template", "under_defs", "in_prompt"),
    [(WITHOUT_DEFS, True, True), (ARGUMENT_NAMES, False, True), (TOOL_NAMES, False, True), (NO_TOOLS, False, False)],
    ids=["no $defs", "no enums", "no arguments", "no tools"],
)
def test_an_enum_that_the_template_hides_is_not_enforced(tmp_path, guarded, template, under_defs, in_prompt):
    def call(url, names):
        """Whether the call's argument is from the enum, and the prompt's length."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "enum": names}}, "required": ["x"]}
        if under_defs:
            schema |= {"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": schema["properties"]}
        function = {"name": "f", "description": "", "parameters": schema}
        body = {"messages": [{"role": "user", "content": "a"}], "tools": [{"type": "function", "function": function}]}
        body |= {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        events = guarded().post(url + CHAT, json=body, headers={"connection": "close"}).text.splitlines()
        chunks = [json.loads(line.removeprefix("data: ")) for line in events if '"choices"' in line]
        calls = [call for chunk in chunks for each in chunk["choices"] for call in each["delta"].get("tool_calls", [])]
        written = "".join(call["function"].get("arguments", "") for call in calls)
        return any(name in written for name in names), chunks[-1]["usage"]["prompt_tokens"]

    pairs = [["qwrt", "zxcv"], ["qwrtplkm", "zxcvmnbh"]]
    served = write_tool_caller(tmp_path / "caller.gguf", template)
    with llama_server(served, "--ctx-size", "1024") as url, guard_before(url) as guard:
        bare, through = ([call(address, names) for names in pairs] for address in (url, guard))
    assert bare[0] == bare[1] == (True, bare[0][1])
    assert [obeyed for obeyed, _ in through] == [False, False]
    assert (through[0][1] < through[1][1]) == in_prompt
