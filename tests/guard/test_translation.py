"""Anthropic's client before a marked guard, which answers it from the chat route. llama.cpp's own is the truth."""

import json

import anthropic

from tests.guard.asking import MESSAGES
from tests.guard.marks import ANN, make_obedient, mark_of, marked
from tests.guard.models import FIRST_PAIR, write_pair_writer
from tests.guard.servers import key_of, spent_by, stream_of
from tests.support.llama_server import llama_server, needs_llama_cpp
from tests.support.tool_calling import WHOLE_SCHEMA, write_tool_caller

FAINT = mark_of(range(FIRST_PAIR, FIRST_PAIR + 8), scale=1e-4)
"""It changes no greedy answer."""
ARGUMENTS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
ARGUMENTS["additionalProperties"] = False
LAMP = {"name": "lamp", "description": "A lamp.", "input_schema": ARGUMENTS}
HELLO = [{"role": "user", "content": "hello"}]
CALL = {"type": "tool_use", "id": "1", "name": "lamp", "input": {"on": True}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "hello"}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": ""}, CALL]},
    {"role": "user", "content": [RESULT]},
]


def gist(message):
    usage = message.usage
    blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
    return blocks, message.stop_reason, usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens


def compare(served, folder, cases):
    """Returns the blocks' types of each case."""
    kinds = []
    with llama_server(served, "--ctx-size", "1024") as url, marked(url, folder, FAINT) as http:
        direct, guarded = (
            anthropic.Anthropic(base_url=address, api_key="ann-0123456789abcdef", max_retries=0)
            for address in (url, str(http.base_url))
        )
        spent = 0
        for case in cases:
            asked = {"model": "tiny", "messages": HELLO, "max_tokens": 60} | case
            asked["extra_body"] = {"temperature": 0} | case.get("extra_body", {})
            truth = gist(direct.messages.create(**asked))
            assert gist(guarded.messages.create(**asked)) == truth
            with guarded.messages.stream(**asked) as stream:
                assert gist(stream.get_final_message()) == truth
            spent += 2 * (truth[2] + truth[3])
            kinds.append(([block["type"] for block in truth[0]], truth[1]))
        assert spent_by(http, "ann") == spent
    return kinds


@needs_llama_cpp
def test_text_and_thinking_are_as_on_the_servers_own_route(tmp_path):
    cases = [
        {"system": [{"type": "text", "text": "Be brief."}]},
        {"messages": HISTORY},
        {"extra_body": {"chat_template_kwargs": {"reasons": True}}},
        {"stop_sequences": list("aeioustn")},
    ]
    kinds = compare(write_pair_writer(tmp_path), tmp_path, cases)
    assert kinds[:3] == [(["text"], "max_tokens"), (["text"], "max_tokens"), (["thinking"], "max_tokens")]
    assert kinds[3][1] == "end_turn"


@needs_llama_cpp
def test_tool_calls_are_as_on_the_servers_own_route(tmp_path):
    once = {"tools": [LAMP], "max_tokens": 200}
    cases = [once, once | {"messages": HISTORY, "tool_choice": {"type": "tool", "name": "lamp"}}]
    kinds = compare(write_tool_caller(tmp_path / "caller.gguf", WHOLE_SCHEMA), tmp_path, cases)
    assert [blocks[0] for blocks, _ in kinds] == ["tool_use", "tool_use"]


def test_media_and_a_format_reach_the_chat_route(upstream, tmp_path):
    obedient = make_obedient(upstream)
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    paper = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "words"}}
    body = {"messages": [{"role": "user", "content": [picture, paper]}], "max_tokens": 9}
    body["output_config"] = {"format": {"type": "json_schema", "schema": ARGUMENTS}}
    said = {"message": {"content": "a"}, "finish_reason": "stop", "stop_reason": "END"}
    obedient.otherwise = lambda got: {"choices": [said]}
    with marked(obedient.url, tmp_path) as client:
        reply = client.post(MESSAGES, json=body, headers=ANN).json()
    got = obedient.asked[-1]
    assert got.body["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "text", "text": "words"},
    ]
    assert got.body["response_format"]["json_schema"]["schema"] == ARGUMENTS
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


def test_errors_come_in_anthropics_shape(upstream, tmp_path):
    obedient = make_obedient(upstream)
    chunk = {"choices": [{"delta": {"content": "a"}}]}
    obedient.otherwise = lambda got: stream_of(f"data: {json.dumps(chunk)}\n\n".encode())
    malformed = [
        {},
        {"messages": [{"role": "user", "content": 5}]},
        {"messages": [{"role": "user", "content": [None, {"type": "image"}]}]},
        {"messages": HELLO, "tools": [LAMP], "tool_choice": "any"},
        {"messages": HELLO, "tools": [LAMP], "tool_choice": {"type": "tool", "name": "other"}},
    ]
    with marked(obedient.url, tmp_path) as client:
        for body in malformed:
            reply = client.post(MESSAGES, json=body, headers=key_of("bob"))
            assert (reply.status_code, reply.json()["type"]) == (400, "error")
        cut = client.post(MESSAGES, json={"messages": HELLO, "stream": True}, headers=ANN).text
    names = [line.removeprefix("event: ") for line in cut.splitlines() if line.startswith("event: ")]
    assert names == ["message_start", "content_block_start", "content_block_delta", "error"]
