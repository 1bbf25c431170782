"""Tries to hold the sampler's draw while something else varies, or to set a number finely."""

import json

import httpx
import pytest
from fastapi.responses import JSONResponse

from holdback import GuardMiddleware
from holdback.guarding.forwarding import Forwarder
from tests.guard.servers import running, stream_of

COMPLETIONS = "/v1/completions"
ASKED = {"prompt": "a", "seed": 7, "temperature": 1, "min_p": 0.05}


def seeds_of(client, upstream, bodies, route=COMPLETIONS):
    upstream.got.clear()
    for body in bodies:
        client.post(route, json=body)
    assert len(upstream.got) == len(bodies)
    return [got.seed for got in upstream.got]


def test_equal_requests_share_a_draw_however_they_are_written(guarded, upstream):
    forms = [
        {},
        {"temperature": 1.0, "top_p": None},
        {"stream": True, "stream_options": {"include_usage": True}},
        {"logprobs": 3, "user": "ann"},
        {"never_passed": 0.123},
    ]
    bodies = [ASKED | form for form in forms] + [dict(reversed(ASKED.items()))]
    (seed,) = set(seeds_of(guarded(), upstream, bodies))
    assert seed != 7
    assert 0 <= seed < 2**31


def test_any_change_that_reaches_the_server_is_a_new_draw(guarded, upstream):
    changes = [
        *({name: value} for name in ("min_p", "top_p", "temperature") for value in (0.5, 0.500001, 0.51)),
        *({name: 1.1} for name in ("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty")),
        *({name: value} for name in ("top_k", "n", "max_tokens", "min_tokens", "repeat_last_n") for value in (1, 2)),
        *({"seed": seed} for seed in (0, 8, 7 + 2**32, 2**32 - 1)),
        *({"prompt": prompt} for prompt in ("b", [1], [2])),
        *({name: "x"} for name in ("model", "stop", "suffix", "lora_path", "cache_salt")),
        *({"typical_p": value} for value in (0.5, 0.500001)),
        *({"logit_bias": {"1": value}} for value in (1, 1.000001)),
        {"top_p": 1},
        {"stop_token_ids": [1]},
        {"ignore_eos": True},
        {"response_format": {"type": "json_object"}},
        {},
    ]
    client = guarded(allow_field=["typical_p"], bias_tokens=1)
    assert len(set(seeds_of(client, upstream, [ASKED | change for change in changes]))) == len(changes)


@pytest.mark.parametrize("route", ["/api/generate", "/api/chat"])
def test_ollamas_nested_seed_is_replaced(guarded, upstream, route):
    options = [{"seed": 7, "min_p": value} for value in (0.1, 0.1, 0.2)]
    first, again, other = seeds_of(guarded(), upstream, [{"options": each} for each in options], route)
    assert 7 != first == again != other


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *((route, {}) for route in (COMPLETIONS, "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")),
        (COMPLETIONS, {"seed": -1}),
        (COMPLETIONS, {"seed": None}),
        (COMPLETIONS, {"Seed": 7, "ſeed": 7, "options": {"seed": 7}}),
        ("/api/generate", {"seed": 7, "Options": {"seed": 7}, "options": {"SEED": 7}}),
    ],
    ids=str,
)
def test_without_a_seed_in_its_place_each_request_gets_a_fresh_one(guarded, upstream, route, body):
    assert len(set(seeds_of(guarded(), upstream, [body] * 3, route)) - {None, 7}) == 3
    assert "7" not in json.dumps(upstream.got[0].body)


@pytest.mark.parametrize(
    "field",
    [
        {"sampling_seed": 7},
        {"sampling_params": {"sampling_seed": 7}},
        {"generation_config": '{"seed": 7}'},
        {"extra_body": {"seed": 7}},
        {"best_of": 20},
        {"use_beam_search": True},
        {"typical_p": 0.5},
        {"samplers": []},
        {"top_n_sigma": 1.5},
        {"dry_multiplier": 0.5},
        {"lora": [{"id": 0, "scale": 0.123}]},
        {"seed": "7"},
    ],
    ids=str,
)
def test_other_seeds_and_samplers_are_refused_by_name(guarded, upstream, field):
    assert guarded().post(COMPLETIONS, json=ASKED | field).json()["error"]["param"] == next(iter(field))
    assert not upstream.got


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"temperature": 0, "presence_penalty": 0.123456}, {"presence_penalty": 0.12}),
        ({"temperature": 0.699999988, "top_p": 1e-9}, {"temperature": 0.7, "top_p": 0.01}),
        ({"repeat_penalty": 1.07, "frequency_penalty": -0.33}, {"frequency_penalty": -0.35, "repeat_penalty": 1.05}),
        ({"repeat_penalty": 1.07, "frequency_penalty": 0}, {}),
    ],
    ids=str,
)
def test_settings_are_rounded_and_the_caller_told(guarded, upstream, asked, sent):
    reply = guarded().post(COMPLETIONS, json=asked)
    assert (upstream.got[0].body, reply.headers.get("x-holdback-changed", "")) == (asked | sent, ", ".join(sent))


@pytest.mark.parametrize(
    ("owner", "asked", "top_k"),
    [
        ("llamacpp", {"temperature": 2, "top_k": 5000}, 100),
        ("llamacpp", {"temperature": 2, "top_k": 0, "top_p": 0.99}, 100),
        ("llamacpp", {"temperature": 2, "top_k": 20}, 20),
        ("llamacpp", {"temperature": 1, "top_k": 5000}, 5000),
        ("llamacpp", {"temperature": 2, "min_p": 0.01}, None),
        ("vllm", {"temperature": 2, "min_p": 0.01}, 100),
        ("holdback", {"temperature": 2, "top_p": 0.99}, 100),
        ("vllm", {"temperature": 2}, None),
    ],
)
def test_a_hot_request_cannot_place_its_cut_far_down_the_tail(upstream, owner, asked, top_k):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": owner}]}
    with running(GuardMiddleware(Forwarder(upstream.url))) as url:
        httpx.post(url + COMPLETIONS, json=asked, trust_env=False, verify=False)
    assert upstream.got[0].body.get("top_k") == top_k


def test_a_setting_that_the_owner_allows_is_rounded_too(guarded, upstream):
    reply = guarded(allow_field=["typical_p"], bias_tokens=1).post(COMPLETIONS, json={"typical_p": 0.500001})
    assert (upstream.got[0].body, reply.headers["x-holdback-changed"]) == ({"typical_p": 0.5}, "typical_p")


@pytest.mark.parametrize(("fixed_seed", "status"), [(False, 200), (True, 403)])
def test_sglangs_ollama_routes_get_no_seed_and_hold_no_draw(upstream, fixed_seed, status):
    async def sglang(got):
        if got.seed is not None:
            return JSONResponse({"error": "unexpected keyword argument 'seed'"}, 500)
        draw = 0 if fixed_seed else len(upstream.got)
        return {"done": True, "response": str(got.body["options"]["temperature"] * (1 + draw))}

    upstream.reply, upstream.pages["/v1/models"] = sglang, {"data": [{"id": "m", "owned_by": "sglang"}]}
    body = {"model": "m", "prompt": "a", "options": {"temperature": 1, "seed": 7}}
    with running(GuardMiddleware(Forwarder(upstream.url))) as url:
        assert httpx.post(url + "/api/generate", json=body, trust_env=False).status_code == status


def test_a_route_stays_closed_while_its_seed_cannot_be_checked(guarded, upstream):
    upstream.reply = JSONResponse({"error": "busy"}, 503)
    body = {"model": "unchecked", "messages": [{"role": "user", "content": "PRIVATE"}]}
    assert guarded().post("/v1/messages", json=body).status_code == 503
    assert "PRIVATE" not in str([got.body for got in upstream.got])
    upstream.reply = {"type": "message", "content": [{"type": "text", "text": "always the same"}]}
    assert guarded().post("/v1/messages", json=body).status_code == 200


def test_the_draw_is_the_owners_secret(upstream, monkeypatch):
    def seed(key):
        monkeypatch.setenv("HOLDBACK_NOISE_KEY", key)
        with (
            running(GuardMiddleware(Forwarder(upstream.url))) as url,
            httpx.Client(base_url=url, trust_env=False) as client,
        ):
            return seeds_of(client, upstream, [ASKED])[0]

    first, again, *others = map(seed, ["a", "a", "", ""])
    assert first == again
    assert len({first, *others}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_listed_twice_still_gets_two_samples(guarded, upstream, stream):
    async def by_seed(got):
        reply = {"choices": [{"index": n, "text": f"{got.body['prompt'][0]}{got.seed + n}"} for n in range(2)]}
        usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 2}}
        events = (json.dumps(reply), json.dumps({"choices": []} | usage), "[DONE]")
        return stream_of(*(f"data: {event}\n\n".encode() for event in events)) if stream else reply | usage

    upstream.reply = by_seed
    text = guarded().post(COMPLETIONS, json={"prompt": ["a", "b", "a"], "n": 2}).text
    replies = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]
    texts = {choice["index"]: choice["text"] for reply in replies for choice in reply["choices"]}
    assert ("".join(texts[index][0] for index in range(6)), len(set(texts.values()))) == ("aabbaa", 6)
    assert replies[-1]["usage"] == {"prompt_tokens": 3, "completion_tokens": 6, "total_tokens": 9}
    assert text.count("[DONE]") == stream
