"""What reaches the server behind the guard."""

import random

import pydantic
import pytest

from holdback import GuardPolicy, InputError
from holdback.dialects.fields import DANGEROUS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "héllo"}]}
BODIES = {CHAT: HELLO, COMPLETIONS: {"model": "m", "prompt": [1, 2, 3]}}
LOGPROBS = {CHAT: {"logprobs": True, "top_logprobs": 1}, COMPLETIONS: {"logprobs": 1}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
INCLUDE = "message.output_text.logprobs"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["a"]}}}


def test_ordinary_chat_arrives_unchanged(guarded, upstream):
    body = HELLO | {"temperature": 0.7, "top_p": 0.9, "stop": ["\n"], "max_tokens": 9, "tools": TOOLS}
    body |= {"tool_choice": "auto", "presence_penalty": 0.5, "response_format": {"type": "json_object"}}
    assert guarded().post(CHAT, json=body, headers={"authorization": "Bearer k"}).status_code == 200
    assert upstream.got[0].body == body
    assert upstream.got[0].headers["authorization"] == "Bearer k"


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    "field",
    [
        {"logit_bias": {"7": 100}},
        {"logit_bias": [[7, False]]},
        {"n_probs": 500},
        {"post_sampling_probs": True},
        {"logprob_token_ids": [1, 2]},
        {"token_ids_logprob": [1, 2]},
        {"prompt_logprobs": 3},
        {"grammar": 'root ::= "a"'},
        {"json_schema": {"const": "a"}},
        {"allowed_token_ids": [7]},
        {"structured_outputs": {"choice": ["a"]}},
        {"response_format": SCHEMA},
        {"response_format": {"type": "json_object", "schema": {"const": "a"}}},
        {"temperature": 1e6},
        {"logprobs": "5"},
        {"logprobs": -1},
    ],
    ids=str,
)
def test_a_channel_is_refused_by_name(guarded, upstream, route, field):
    reply = guarded().post(route, json=BODIES[route] | field)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)
    assert not upstream.got


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"logit_bias": {"7": 1}}),
        (COMPLETIONS, {"frequency_penalty": -2}),
        (CHAT, {"logit_bias": {"7": 1}}),
        (CHAT, {"response_format": SCHEMA}),
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"tools": TOOLS}),
    ],
    ids=str,
)
def test_a_request_steers_or_reads_but_not_both(guarded, upstream, route, field):
    client = guarded(bias_tokens=2, bias_limit=10, allow_schemas=True)
    assert client.post(route, json=BODIES[route] | field | LOGPROBS[route]).status_code == 400
    assert client.post(route, json=BODIES[route] | field).status_code == 200
    assert [got.body for got in upstream.got] == [BODIES[route] | field]


@pytest.mark.parametrize(
    "bias", [{"1": 1, "2": 1, "3": 1}, {"1": 10.5}, {"1": False}, {"a phrase": 1}, {"1": 9, "01": 9}, [[1, 1]]], ids=str
)
def test_bias_keeps_to_its_limits(guarded, bias):
    client = guarded(bias_tokens=2, bias_limit=10, allow_schemas=True)
    assert client.post(CHAT, json=HELLO | {"logit_bias": bias}).json()["error"]["param"] == "logit_bias"


@pytest.mark.parametrize("tools", [TOOLS * 2, [{"function": {"name": "f", "parameters": {"enum": ["a", "b"]}}}]])
def test_a_forced_call_that_offers_a_choice_needs_schemas_allowed(guarded, tools):
    assert guarded().post(CHAT, json=HELLO | {"tools": TOOLS, "tool_choice": "required"}).status_code == 200
    body = HELLO | {"tools": tools, "tool_choice": "required"}
    assert guarded().post(CHAT, json=body).status_code == 400
    assert guarded(bias_tokens=2, bias_limit=10, allow_schemas=True).post(CHAT, json=body).status_code == 200


def test_unknown_fields_and_queries_are_dropped_and_named(guarded, upstream):
    extra = {"Logit_Bias": {"1": 5}, "options": {"n_probs": 9}, "a\r\nb: c": 1, "prompt_logprobs": 0, "cache_prompt": 0}
    reply = guarded(allow_field=["cache_prompt"]).post(CHAT + "?n_probs=9", json=HELLO | extra, headers={"x-a": "b"})
    assert reply.headers["x-holdback-dropped"] == "Logit_Bias, options, a%0D%0Ab%3A%20c, prompt_logprobs"
    (got,) = upstream.got
    assert (got.body, got.url.query, "x-a" in got.headers) == (HELLO | {"cache_prompt": 0}, "", False)


@pytest.mark.parametrize(
    "route",
    [
        "POST /completion",
        "POST /generate",
        "POST /v1/embeddings",
        "POST /api/embed",
        "POST /api/push",
        "POST /api/copy",
        "DELETE /api/delete",
        "POST /v1/chat/completions/batch",
        "POST /",
        "OPTIONS /props",
        "POST /v1/completions/",
        "POST /v1/completions%2F..%2F..%2Fcompletion",
        "GET /props",
        "GET /models",
        "GET /v1/completions",
    ],
)
def test_other_routes_do_not_exist(guarded, upstream, route):
    assert guarded().request(*route.split(), json=HELLO).status_code == 404
    assert not upstream.got


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt":"a","logprobs":50000,"logprobs":1}',
        b'{"prompt":"a","logit_bias":{"1":9},"logit\\u005fbias":null}',
        b'{"prompt":"a","temperature":NaN}',
        b'{"prompt":{"prompt_string":"a","n_probs":9}}',
        b'{"prompt":"a"}{"n_probs":9}',
        b"[" * 100_000,
        b"\xff",
        b"",
    ],
    ids=lambda body: repr(body[:50]),
)
def test_malformed_bodies_are_refused(guarded, upstream, body):
    assert guarded().post(COMPLETIONS, content=body).status_code == 400
    assert not upstream.got


def test_an_oversized_body_is_refused_with_or_without_a_length(guarded):
    body = b" " * (16 * 2**20 + 1)
    assert [guarded().post(CHAT, content=content).status_code for content in (body, iter([body]))] == [413, 413]


def test_no_mix_of_values_crashes_it_or_widens_the_top_k(guarded, upstream):
    names = ["logprobs", "top_logprobs", "logit_bias", "response_format", "tool_choice", "stream_options", "stop", "n"]
    values = [None, True, False, 0, 3, 10**30, -1, 2.5, "", "auto", [], [[]], {}, {"type": []}, {"5": 1}]
    draw = random.Random(0)
    for _ in range(200):
        route = draw.choice(list(BODIES))
        body = BODIES[route] | {name: draw.choice(values) for name in draw.sample(names, draw.choice([1, 2]))}
        assert guarded().post(route, json=body).status_code in (200, 400), body
    assert len(upstream.got) > 20
    assert all(got.body.get(name, 0) <= 6 for got in upstream.got for name in ("logprobs", "top_logprobs"))
    assert not any("logit_bias" in got.body for got in upstream.got)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"])
def test_no_route_passes_a_dangerous_field_at_any_level(guarded, upstream, route):
    client = guarded(bias_tokens=2, bias_limit=10, allow_schemas=True)
    for name in DANGEROUS:
        reply = client.post(route, json={name: 1} if "/v1/" in route else {"options": {name: 1}})
        assert (reply.status_code, name in reply.text, "field_not_allowed" in reply.text) == (400, True, True)
    assert not upstream.got


def said(*parts, **more):
    return [{"role": "user", "content": list(parts), **more}]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {"messages": [{"role": "system", "content": "", "tools": TOOLS}]}, "messages.tools"),
        (CHAT, {"messages": said({"type": "prompt_embeds", "data": "AA"})}, "messages.content"),
        (CHAT, {"messages": said({"image_embeds": "AA"})}, "messages.content"),
        (
            CHAT,
            {"messages": said({"type": "text", "text": "", "prompt_embeds": "A"})},
            "messages.content.prompt_embeds",
        ),
        (CHAT, {"messages": said({"type": "text", "text": {"prompt_embeds": "AA"}})}, "messages.content.text"),
        (CHAT, {"messages": [{"role": "user", "content": {"type": "prompt_embeds"}}]}, "messages.content"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"format": {"type": "grammar"}}}]}, "tools"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"enum": [1]}}}, "response_format"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"extra": [TOOLS]}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"custom_tools": None}}, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": [1, [2], [3]]}, "prompt"),
        (CHAT, {"watermarking": False}, "watermarking"),
        (CHAT, {"task": "title"}, "task"),
        (CHAT, {"min_tokens": 1, "stop_token_ids": [5, 6]}, "min_tokens"),
        (CHAT, {"ignore_eos": True, "logprobs": True}, "ignore_eos"),
        ("/v1/responses", {"input": said({"type": "prompt_embeds"})}, "input.content"),
        ("/v1/responses", {"input": said(tools=TOOLS)}, "input.tools"),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": {"const": 1}}}}, "text.format"),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}, "include": [INCLUDE]}, "text.format"),
        ("/v1/responses", {"include": ["hidden_states"]}, "include"),
        ("/v1/responses", {"tools": [{"type": "mcp"}]}, "tools"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/messages", {"messages": said({"type": "tool_result", "content": [{}]})}, "messages.content.content"),
        ("/v1/messages", {"logprobs": True}, "logprobs"),
        ("/v1/messages", {"tools": [{"input_schema": {"const": 1}}], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            "/v1/messages",
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}},
            "output_config.format",
        ),
        ("/api/chat", {"format": {"enum": ["a", "b"]}}, "format"),
        ("/api/chat", {"format": '{"enum": ["a", "b"]}'}, "format"),
        ("/api/chat", {"format": "json", "logprobs": True}, "format"),
        ("/api/chat", {"options": {"repeat_penalty": 2}, "logprobs": True}, "repeat_penalty"),
        ("/api/generate", {"options": {"temperature": 100}}, "options.temperature"),
        ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
    ],
)
def test_what_is_nested_passes_by_allow_list(guarded, upstream, route, body, param):
    reply = guarded().post(route, json=body)
    error = reply.json() if route.startswith("/api/") else reply.json()["error"]
    assert (reply.status_code, error["param"], upstream.got) == (400, param, [])


def test_a_conversation_with_pictures_and_tools_arrives_whole(guarded, upstream):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *said({"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}, name="Ann"),
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]
    reply = guarded().post(CHAT, json={"messages": [*messages[:2], messages[2] | {"parsed": 3, "audio": None}]})
    assert (upstream.got[0].body, reply.headers["x-holdback-dropped"]) == ({"messages": messages}, "messages.parsed")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"cache_salt": "tenant", "lora_path": "a", "stop_token_ids": [7], "store": False, "metadata": {"a": 1}}),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}, "continue_final_message": True}),
        (CHAT, {"thinking": {"type": "disabled"}, "truncation_side": "right", "extra_key": "tenant"}),
        (CHAT, {"reasoning_budget_tokens": 0, "thinking_budget_tokens": 9, "thinking_token_budget": 9}),
        (COMPLETIONS, {"suffix": "}", "min_tokens": 2, "ignore_eos": True, "add_special_tokens": False}),
    ],
)
def test_fields_that_shape_the_answer_pass(guarded, upstream, route, fields):
    reply = guarded().post(route, json=BODIES[route] | fields)
    assert upstream.got[0].body == BODIES[route] | fields
    assert not any(name.startswith("x-holdback") for name in reply.headers)


class Pet(pydantic.BaseModel):
    name: str
    age: int | None = pydantic.Field(ge=0)


class Owner(pydantic.BaseModel):
    """Named like keywords, which a property may be."""

    enum: list[Pet]
    pattern: Pet | None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (Owner.model_json_schema(), None),
        ({"properties": {"a": {}, "b": {}}, "required": ["a"]}, "not required"),
        ({"properties": {"a": {"const": "x"}}, "required": ["a"]}, "const"),
        ({"items": {"type": "string", "pattern": "a|b"}}, "pattern"),
        ({"anyOf": [{"properties": {name: {}}, "required": [name]} for name in "ab"]}, "anyOf"),
        ({"oneOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}]}, "enum"),
        ({"$defs": {"a": {"enum": ["a"]}}, "$ref": "#/$defs/a"}, "enum"),
        ({"default": {"enum": ["a"]}, "$ref": "#/default"}, "$ref"),
        ({"$defs": {"a": {"default": {"enum": ["a"]}}}, "$ref": "#/$defs/a%2Fdefault"}, "$ref"),
        ({"type": [{"enum": ["a"]}]}, "type"),
        ({"additionalProperties": {"enum": ["a"]}}, "enum"),
        ({"propertyNames": {"enum": ["a"]}}, "propertyNames"),
        ({"items": [{"enum": ["a"]}]}, "not an object"),
        ('{"enum": ["a"]}', "not an object"),
    ],
)
def test_a_schema_passes_if_it_offers_no_choice_of_texts(guarded, upstream, schema, cause):
    body = HELLO | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    reply = guarded().post(CHAT, json=body)
    assert [got.body for got in upstream.got] == ([] if cause else [body])
    assert cause is None or cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("options", "body", "sent"),
    [
        ({}, {"max_tokens": 10**9}, {"max_tokens": 131_072}),
        ({}, {"n": 64, "max_tokens": -1}, {"max_tokens": 2048}),
        ({}, {"n": 2, "max_tokens": 5, "max_completion_tokens": 10**9}, {"max_completion_tokens": 65_536}),
        ({"max_output_tokens": 100}, {"n": 4}, {"max_tokens": 25}),
        ({"max_output_tokens": 100}, {"max_tokens": 0}, {"max_tokens": 1}),
        ({}, {"max_completion_tokens": 0}, {"max_completion_tokens": 1}),
        ({}, {"max_tokens": 7, "max_completion_tokens": -1}, {"max_completion_tokens": 7}),
        ({}, {"max_tokens": -1, "max_completion_tokens": 7}, {"max_tokens": 7}),
    ],
)
def test_the_work_of_a_request_is_capped_and_the_caller_told(guarded, upstream, options, body, sent):
    reply = guarded(**options).post(CHAT, json=HELLO | body)
    assert (upstream.got[0].body, reply.headers["x-holdback-changed"]) == (HELLO | body | sent, *sent)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"prompt":["a","b"],"n":128}', 400),
        (b'{"prompt":[' + b'"",' * 5_000_000 + b'""]}', 413),
        (b'{"prompt":[' + b"[]," * 100_000 + b"[]]}", 413),
        (b'{"prompt":[' + b"1," * 1_000_000 + b"1]}", 413),
        (b'{"prompt":"a","metadata":' + b"[" * 955 + b"]" * 955 + b"}", 400),
        (b'{"prompt":"' + b'[\\",{\\\\' * 600_000 + b'"}', 200),
    ],
    ids=["choices", "strings", "lists", "numbers", "depth", "the same signs as text"],
)
def test_a_body_is_bounded_in_values_and_depth(guarded, body, status):
    assert guarded().post(COMPLETIONS, content=body).status_code == status


def test_a_limit_of_zero_is_no_limit_on_ollamas_own_routes(guarded, upstream):
    guarded(max_output_tokens=100).post("/api/generate", json={"options": {"num_predict": 0}})
    assert upstream.got[0].body == {"options": {"num_predict": 100}}


def test_the_owners_cap_goes_under_the_name_that_every_server_knows(guarded, upstream):
    guarded(max_output_tokens=100).post(CHAT, json={"max_completion_tokens": 5})
    assert upstream.got[0].body == {"max_completion_tokens": 5, "max_tokens": 5}


def test_embeddings_and_routes_are_the_owners_choice(guarded, upstream):
    client = guarded(allow_embeddings=True, close_route=["/v1/messages"])
    upstream.reply = {"data": [{"index": 0, "embedding": [0.5, 1]}], "hidden_states": [1.5]}
    assert client.post("/v1/embeddings", json={"input": ["a"]}).json() == {"data": upstream.reply["data"]}
    assert client.post("/v1/messages", json=HELLO).status_code == 404
    assert [got.body for got in upstream.got] == [{"input": ["a"]}]


@pytest.mark.parametrize(
    "options",
    [
        {"close_route": "/v2"},
        {"allow_field": "ſeed"},
        {"allow_field": "generation_config"},
        {"top_logprobs": -1},
        {"noise": 0},
        {"decimals": 0.5},
        {"allow_field": "N_Probs"},
        {"allow_field": "xtc_threshold"},
        {"allow_field": ["echo"]},
    ],
    ids=str,
)
def test_a_bad_policy_names_its_flag(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        GuardPolicy(**options)
