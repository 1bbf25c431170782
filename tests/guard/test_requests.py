"""What reaches the server behind the guard."""

import random

import pytest

from holdback import GuardPolicy, InputError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "héllo"}]}
BODIES = {CHAT: HELLO, COMPLETIONS: {"model": "m", "prompt": [1, 2, 3]}}
LOGPROBS = {CHAT: {"logprobs": True, "top_logprobs": 1}, COMPLETIONS: {"logprobs": 1}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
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


@pytest.mark.parametrize(
    "options",
    [{"top_logprobs": -1}, {"noise": 0}, {"decimals": 0.5}, {"allow_field": "N_Probs"}, {"allow_field": ["echo"]}],
    ids=str,
)
def test_a_bad_policy_names_its_flag(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        GuardPolicy(**options)
