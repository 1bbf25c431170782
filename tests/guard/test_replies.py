"""What reaches the caller, from servers that say more than they were asked."""

import asyncio
import json
import signal
import socket
import statistics
import threading

import httpx
import numpy as np
import openai
import pytest
import scipy.special
import scipy.stats
from fastapi import FastAPI
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, StreamingResponse

from holdback import GuardMiddleware, GuardPolicy
from holdback.guarding.forwarding import Forwarder
from holdback.guarding.logprobs import Dither
from tests.guard.servers import commanded, running, stream_of
from tests.support.standins.hosting import Answer, Standin, hosted

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
SECRET = -17.123456


def entry(rank, value=None):
    return {"id": rank, "token": f"t{rank}", "bytes": [116], "logprob": value or -1.0123 - rank}


def chat_reply(sampled, listed, part="message"):
    choice = {"index": 0, part: {"role": "assistant", "content": "hi"}, "finish_reason": "stop"}
    return {"id": "c", "choices": [choice | {"logprobs": {"content": [sampled | {"top_logprobs": listed}]}}]}


def position(client, top=5, **more):
    reply = client.post(CHAT, json=HELLO | {"logprobs": True, "top_logprobs": top} | more)
    return reply.json()["choices"][0]["logprobs"]["content"][0]


@pytest.mark.parametrize(("asked", "shown"), [(50_000, 5), (2, 2), (0, 0)])
def test_the_top_k_is_capped_whatever_the_server_sends(guarded, upstream, asked, shown):
    upstream.reply = chat_reply(entry(1), [entry(rank) for rank in range(100)])
    assert position(guarded(), asked) == entry(1) | {"top_logprobs": [entry(rank) for rank in range(shown)]}


@pytest.mark.parametrize(
    "listed",
    [
        [entry(rank) for rank in range(6)],
        [entry(900, SECRET), *(entry(rank) for rank in range(5))],
        [entry(0), entry(1), entry(900, SECRET)],
        [entry(900, SECRET), entry(900, SECRET), entry(0), entry(7, -3.4e38)],
        [entry(900, SECRET)],
        [],
    ],
    ids=["unlisted", "listed first", "after merged entries", "listed twice", "listed alone", "no list"],
)
def test_an_unlikely_sampled_token_keeps_its_value_to_itself(guarded, upstream, listed):
    upstream.reply = chat_reply(entry(900, SECRET), listed)
    got = position(guarded())
    assert (got["token"], got["logprob"]) == ("t900", -9999.0)
    assert str(SECRET) not in json.dumps(got)


def test_the_legacy_shape_is_cut_too(guarded, upstream):
    tops = [{"z": SECRET, "a": -1.0, "b": -2.0, "c": -3.0}, {"a": -1.0, "b": -2.0, "c": -3.0}]
    logprobs = {"tokens": ["z", "b"], "token_logprobs": [SECRET, -2.0], "top_logprobs": tops, "text_offset": [0, 1]}
    upstream.reply = {"choices": [{"text": "zb", "logprobs": logprobs, "prompt_logprobs": [SECRET]}]}
    cut = logprobs | {"token_logprobs": [-9999.0, -2.0], "top_logprobs": [{"a": -1.0, "b": -2.0}] * 2}
    reply = guarded().post("/v1/completions", json={"prompt": "a", "logprobs": 2})
    assert reply.json() == {"choices": [{"text": "zb", "logprobs": cut}]}


def test_nothing_unasked_gets_out(guarded, upstream):
    upstream.reply = chat_reply(entry(0, SECRET), [entry(0, SECRET)]) | {"completion_probabilities": [SECRET]}
    upstream.reply["choices"][0]["message"]["hidden_states"] = [SECRET]
    for reply in (
        guarded().post(CHAT, json=HELLO),
        guarded(top_logprobs=0).post(CHAT, json=HELLO | {"logprobs": True}),
    ):
        assert reply.json()["choices"][0]["message"] == {"role": "assistant", "content": "hi"}
        assert str(SECRET) not in reply.text


def test_the_width_is_hidden(guarded, upstream):
    model = {"id": "m", "object": "model", "created": 1, "owned_by": "me"}
    upstream.pages["/v1/models"] = {"models": [{"embedding_length": 576}], "data": [model | {"meta": {"n_embd": 576}}]}
    assert guarded().get("/v1/models").json() == {"object": "list", "data": [model]}
    assert guarded().get("/health").json() == {"status": "ok"}
    upstream.reply = JSONResponse({"error": {"message": "bad shape [1, 576]"}}, 500, {"x-width": "576"})
    reply = guarded().post(CHAT, json=HELLO)
    assert (reply.status_code, "576" in reply.text, "x-width" in reply.headers) == (500, False, False)


def test_what_clients_size_and_stop_their_prompts_by_is_kept(guarded, upstream):
    models = [{"id": "a", "max_model_len": 8192}, {"id": "b", "meta": {"n_ctx": 2048, "n_ctx_train": 4096}}]
    upstream.pages["/v1/models"] = {
        "data": [models[0] | {"root": "/home/me"}, {"id": "b", "meta": models[1]["meta"] | {"n_embd": 32}}]
    }
    assert guarded().get("/v1/models").json()["data"] == models
    assert guarded().get("/v1/models/a").json() == models[0]

    upstream.reply = {"choices": [{"index": 0, "text": "", "stop_reason": "END", "matched_stop": 7}]}
    assert guarded().post("/v1/completions", json={}).json() == upstream.reply

    upstream.reply = {"parameters": 'seed    7\nstop    "<end>"\nnum_ctx 512', "system": "private"}
    assert guarded().post("/api/show", json={"model": "a"}).json() == {"parameters": 'stop    "<end>"\nnum_ctx 512'}

    error = {"message": "Too long", "type": "exceed_context_size_error", "n_prompt_tokens": 300, "n_ctx": 256}
    upstream.reply = JSONResponse({"error": error}, 400)
    assert guarded().post(CHAT, json=HELLO).json()["error"].items() >= error.items()


def test_rounding(guarded, upstream):
    upstream.reply = chat_reply(entry(0), [entry(rank) for rank in range(3)])
    got = position(guarded(decimals=2), 2)
    assert [got["logprob"], *(top["logprob"] for top in got["top_logprobs"])] == [-1.01, -1.01, -2.01]


def test_noise_has_its_size_and_cannot_be_averaged_away(guarded, upstream):
    client, truth = guarded(noise=0.01, top_logprobs=1000), [entry(rank) for rank in range(1001)]
    upstream.reply = chat_reply(entry(0), truth)
    got = position(client, 1000)
    errors = [top["logprob"] - true["logprob"] for top, true in zip(got["top_logprobs"], truth, strict=False)]
    assert statistics.stdev(errors) == pytest.approx(0.01, rel=0.1)
    assert got["logprob"] == got["top_logprobs"][0]["logprob"]
    jittered = [entry(rank, -1.0124 - rank) for rank in range(1001)]
    upstream.reply = chat_reply(jittered[0], jittered)
    assert position(client, 1000, seed=5, user="another") == got


@pytest.mark.parametrize("tempered", [True, False])
def test_noise_keeps_its_size_at_any_temperature(guarded, upstream, tempered):
    """SGLang takes log-probabilities after the temperature, and llama.cpp before it."""
    logits = np.sort(np.random.default_rng(0).uniform(-20, 0, 301))[::-1]

    async def answer(got):
        values = scipy.special.log_softmax(logits / (got.body["temperature"] if tempered else 1))
        listed = [entry(rank, min(value, -1e-30)) for rank, value in enumerate(values.tolist())]
        return chat_reply(listed[0], listed)

    def errors(temperature):
        tops = position(client, 300, model=str(tempered), temperature=temperature)["top_logprobs"]
        values = np.array([top["logprob"] for top in sorted(tops, key=lambda top: top["id"])])
        return (values * (temperature if tempered else 1) - logits[:300])[30:]

    upstream.reply, client = answer, guarded(noise=0.5, top_logprobs=300)
    at_each = [errors(temperature) for temperature in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2)]
    for each in (*at_each, np.mean(at_each, axis=0)):
        assert np.std(each) == pytest.approx(0.52, rel=0.15)


def test_the_audits_noise_is_the_guards():
    dither, values = Dither(0.1, b"key"), np.random.default_rng(0).uniform(-30, 0, (4, 500))
    one_by_one = [[dither.value(token, value) for token, value in enumerate(row)] for row in values.tolist()]
    np.testing.assert_allclose(dither.array(values), one_by_one, rtol=1e-12)
    draws = (dither.array(values) / 0.1 - np.rint(values / 0.1))[values < -1]
    assert scipy.stats.kstest(draws, "norm").pvalue > 0.01


def test_a_noise_key_repeats_the_noise_after_a_restart(upstream, monkeypatch):
    upstream.reply = chat_reply(entry(0), [entry(0), entry(1)])

    def value(key):
        monkeypatch.setenv("HOLDBACK_NOISE_KEY", key)
        app = GuardMiddleware(Forwarder(upstream.url), GuardPolicy(noise=0.01))
        with running(app) as url, httpx.Client(base_url=url, trust_env=False) as client:
            return position(client)["logprob"]

    assert value("a") == value("a") != value("b")


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_streams_are_cut_wherever_their_chunks_end(guarded, upstream, size):
    chunk = json.dumps(chat_reply(entry(900, SECRET), [entry(rank) for rank in range(9)], "delta"))
    raw = f": {SECRET}\r\n\r\ndata: {chunk}\r\n\r\nid: {SECRET}\ndata:{chunk}\n\ndata: [DONE]".encode()
    upstream.reply = stream_of(*(raw[start : start + size] for start in range(0, len(raw), size)))
    client = openai.OpenAI(base_url=str(guarded().base_url.join("/v1")), api_key="k")
    chunks = list(client.chat.completions.create(**HELLO, stream=True, logprobs=True, top_logprobs=20))
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["hi", "hi"]
    assert [len(chunk.choices[0].logprobs.content[0].top_logprobs) for chunk in chunks] == [5, 5]
    assert str(SECRET) not in guarded().post(CHAT, json=HELLO | {"stream": True, "logprobs": True}).text


@pytest.mark.parametrize(
    "rest",
    [(f"data: [{SECRET}\n\n".encode(), b"data: [DONE]\n\n"), (RuntimeError(),), ()],
    ids=["not JSON", "cut", "ended early"],
)
def test_a_broken_stream_ends_in_an_error(guarded, upstream, rest):
    upstream.reply = stream_of(b'data: {"choices":[]}\n\n', *rest)
    first, last = guarded().post(CHAT, json=HELLO).text.strip().split("\n\n")
    assert first == 'data: {"choices":[]}'
    assert "behind the guard" in json.loads(last.removeprefix("data: "))["error"]["message"]


@pytest.mark.parametrize(
    ("route", "line"),
    [
        ("/v1/responses", b'data: {"type":"response.created"}\n\n'),
        ("/v1/messages", b'data: {"type":"ping"}\n\n'),
        ("/api/chat", b'{"done":false}\n'),
    ],
)
def test_every_apis_stream_says_when_it_was_cut(guarded, upstream, route, line):
    upstream.reply = stream_of(line, kind="application/x-ndjson" if "api" in route else "text/event-stream")
    last = json.loads(guarded().post(route, json={}).text.strip().splitlines()[-1].removeprefix("data: "))
    assert "did not finish" in (last["error"] if "api" in route else last["error"]["message"])


def test_a_stream_whose_choices_have_finished_needs_no_done(guarded, upstream):
    upstream.reply = stream_of(b'data: {"choices":[{"index":0,"finish_reason":"stop"}]}\n\n')
    reply = guarded().post(CHAT, json=HELLO)
    assert (reply.text.endswith("}\n\ndata: [DONE]\n\n"), reply.headers["x-accel-buffering"]) == (True, "no")


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        ({"code": 400, "message": "Too long", "type": "exceed_context_size_error"}, True),
        ({"code": "insufficient_quota", "message": "Spent", "type": "invalid_request_error", "param": None}, True),
        ({"code": 500, "message": "bad shape [1, 576]", "type": "invalid_request_error"}, False),
        ({"message": "bad shape [1, 576]", "type": "InternalServerError"}, False),
        ("bad shape [1, 576]", False),
    ],
)
def test_an_error_in_a_stream_is_treated_as_a_plain_one(guarded, upstream, error, kept):
    upstream.reply = stream_of(f"data: {json.dumps({'error': error})}\n\ndata: [DONE]\n\n".encode())
    text = guarded().post(CHAT, json=HELLO).text
    assert (json.loads(text.removeprefix("data: "))["error"] == {"param": None} | error) if kept else "576" not in text


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_and_the_responses_apis_values_are_cut_too(guarded, upstream, stream):
    values = [entry(900, SECRET) | {"top_logprobs": [entry(rank) for rank in range(9)]}]
    cut = [entry(900, -9999.0) | {"top_logprobs": [entry(0), entry(1)]}]
    part = {"type": "output_text", "text": "a", "logprobs": values}
    response = {"output": [{"type": "message", "content": [part], "hidden_states": [SECRET]}], "raw": SECRET}
    events = [
        {"type": "response.output_text.delta", "logprobs": values},
        {"type": "response.content_part.done", "part": part},
        {"type": "response.output_item.done", "item": response["output"][0]},
        {"type": "response.completed", "response": response},
    ]
    upstream.reply = stream_of(*(f"data: {json.dumps(each)}\n\n".encode() for each in events)) if stream else response
    text = guarded().post("/v1/responses", json={"include": ["message.output_text.logprobs"], "top_logprobs": 2}).text
    assert (text.count(json.dumps(cut, separators=(",", ":"))), str(SECRET) in text) == (4 if stream else 1, False)

    done = {"done": True, "logprobs": values, "_debug_info": {"logits": [SECRET]}}
    for asked, shown in [({"logprobs": True, "top_logprobs": 2}, cut), ({}, [])]:
        upstream.reply = stream_of(json.dumps(done).encode(), kind="application/x-ndjson") if stream else done
        assert guarded().post("/api/generate", json=asked).json() == {"done": True, "logprobs": shown}


def test_a_cut_request_is_not_sent_again():
    standin = Standin()
    standin.before = lambda path, body: Answer(None)
    with hosted(standin) as url, running(GuardMiddleware(Forwarder(url))) as guard:
        assert httpx.post(guard + CHAT, json=HELLO, trust_env=False).status_code == 502
    assert [headers["connection"] for _, _, headers in standin.got] == ["close"]


def test_a_reply_has_a_deadline(guarded, upstream):
    async def late(_):
        await asyncio.sleep(1)

    upstream.reply = late
    assert guarded(timeout=0.05).post(CHAT, json=HELLO).json()["error"]["code"] == "reply_too_slow"


@pytest.mark.parametrize(("status", "ours"), [(200, 200), (404, 200), (503, 503)])
def test_health_needs_no_such_route_behind_it(guarded, upstream, status, ours):
    upstream.reply = HTMLResponse("no JSON", status)
    assert [guarded().get(route).status_code for route in ("/health", "/health/live")] == [ours, 200]


def test_the_server_answers_a_preflight(guarded, upstream):
    upstream.reply = HTMLResponse(str(SECRET), 200, {"access-control-allow-origin": "http://a.test", "x-width": "576"})
    reply = guarded().options(CHAT, headers={"origin": "http://a.test", "access-control-request-method": "POST"})
    assert (reply.status_code, reply.text, reply.headers["access-control-allow-origin"]) == (200, "", "http://a.test")
    assert (upstream.got[0].headers["origin"], "x-width" in reply.headers) == ("http://a.test", False)


def test_chunks_pass_as_they_come_and_hanging_up_stops_the_server(guarded, upstream):
    stopped = threading.Event()

    async def endless():
        try:
            yield b'data: {"choices":[]}\n\n'
            await asyncio.Event().wait()
        finally:
            stopped.set()

    upstream.reply = StreamingResponse(endless(), media_type="text/event-stream")
    with guarded().stream("POST", CHAT, json=HELLO) as reply:
        assert next(reply.iter_lines()) == 'data: {"choices":[]}'
    assert stopped.wait(20)


@pytest.mark.parametrize(
    "reply",
    [HTMLResponse(f"<p>{SECRET}"), RedirectResponse("/props"), {"choices": [SECRET]}, {"content": SECRET}],
    ids=["HTML", "redirect", "odd choice", "odd reply"],
)
def test_what_it_cannot_read_it_does_not_pass(guarded, upstream, reply):
    upstream.reply = reply
    got = guarded().post(CHAT, json=HELLO)
    assert (got.status_code, got.json()["error"]["code"], len(upstream.got)) == (502, "unreadable_reply", 1)


def test_the_servers_refusals_keep_their_status_and_delay(guarded, upstream):
    upstream.reply = JSONResponse({"error": {"message": "Slow down", "n_embd": 576}}, 429, {"retry-after": "3"})
    reply = guarded().post(CHAT, json=HELLO)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "3")
    assert reply.json()["error"]["message"] == "Slow down"
    assert "576" not in reply.text


def test_as_middleware_of_a_mounted_app():
    inner, outer = FastAPI(), FastAPI()
    inner.post(CHAT)(lambda: chat_reply(entry(0), [entry(rank) for rank in range(9)]))
    inner.add_middleware(GuardMiddleware, policy=GuardPolicy(top_logprobs=2))
    outer.mount("/llm", inner)
    with running(outer) as url, httpx.Client(base_url=url + "/llm", trust_env=False) as client:
        assert len(position(client)["top_logprobs"]) == 2
        assert client.get("/openapi.json").status_code == 404


def test_the_command_reports_a_server_that_is_down_and_stops_cleanly():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with commanded("guard", f"http://127.0.0.1:{closed.getsockname()[1]}", "--port", 0) as process:
            reply = httpx.post(process.url + CHAT, json=HELLO, trust_env=False)
            assert (reply.status_code, reply.json()["error"]["code"]) == (502, "upstream_unreachable")
            process.send_signal(signal.SIGTERM)
            assert (process.wait(20), json.loads(process.stdout.read())["code"]) == (0, "upstream_unreachable")


def test_bad_flags_are_one_line(command, upstream):
    port = upstream.url.rpartition(":")[2]
    for flags, cause in [
        ("127.0.0.1", "address cannot be used"),
        (f"http://me:hunter2@127.0.0.1:{port}", "address cannot be used"),
        (f"{upstream.url} --port {port}", "Cannot listen"),
        (f"{upstream.url} --tls-cert missing.pem", "TLS certificate"),
        (f"{upstream.url} --slots 8", "there are none"),
        (f"{upstream.url} --port 0 --keys missing.toml", "no file of keys"),
        (f"{upstream.url} --cors-origin https://a.test/", "no path"),
    ]:
        done = command(f"guard {flags}")
        assert (done.code, done.err.count("\n"), cause in done.err, "hunter2" in done.err) == (2, 1, True, False)
