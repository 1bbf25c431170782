"""The guard as the command sets it up: keys, quotas, fair turns, bodies, CORS, metrics and the log."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from fastapi.responses import JSONResponse
from prometheus_client.parser import text_string_to_metric_families

from holdback import InputError
from holdback.guarding import asgi
from holdback.guarding.app import guarding
from holdback.guarding.asgi import BodyReader, Refusal
from holdback.guarding.keys import Keys
from holdback.guarding.options import GuardOptions
from tests.guard.servers import commanded, running, spent_by, stream_of

COMPLETIONS = "/v1/completions"
ANN, BOB = ({"authorization": f"Bearer {name}-0123456789abcdef"} for name in ("ann", "bob"))
KEYS = """
ann = {key = "ann-0123456789abcdef", quota = 100}
bob = {key = "bob-0123456789abcdef", quota = 1_000_000}
"e\\u001b\\nve" = {key = "eve-0123456789abcdef", quota = 100, requests_per_minute = 2}
"""


@pytest.fixture
def start(upstream, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    with contextlib.ExitStack() as stack:

        def client(**flags):
            notes, settings = [], GuardOptions.of(dict(upstream=upstream.url, keys=str(keys), **flags))
            app = stack.enter_context(guarding(settings, SimpleNamespace(note=notes.append)))
            http = httpx.Client(base_url=stack.enter_context(running(app)), trust_env=False, timeout=30)
            http.notes = notes
            return stack.enter_context(http)

        yield client


def spent(client, key=ANN):
    return client.get("/v1/usage", headers=key).json()["spent"]


def test_the_server_gets_the_owners_key_and_never_the_callers(start, upstream, monkeypatch):
    monkeypatch.setenv("HOLDBACK_UPSTREAM_KEY", "owner")
    client = start()
    assert [client.post(COMPLETIONS, json={}).status_code, client.get("/api/tags").status_code] == [401, 401]
    assert client.post(COMPLETIONS, json={}, headers={"x-api-key": "bob-0123456789abcdef"}).status_code == 200
    (got,) = upstream.got
    assert (got.headers["authorization"], "x-api-key" in got.headers) == ("Bearer owner", False)
    assert client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("route", "events"),
    [
        (COMPLETIONS, [{"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}, "[DONE]"]),
        (
            "/v1/responses",
            [{"type": "response.completed", "response": {"usage": {"input_tokens": 5, "output_tokens": 2}}}],
        ),
        (
            "/v1/messages",
            [
                {"type": "message_start", "message": {"usage": {"input_tokens": 5, "output_tokens": 1}}},
                {"type": "message_delta", "usage": {"output_tokens": 2}},
                {"type": "message_stop"},
            ],
        ),
        ("/api/chat", [{"done": True, "prompt_eval_count": 5, "eval_count": 2}]),
    ],
)
def test_a_stream_costs_what_the_server_counted(start, upstream, route, events):
    lines = [f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode() for event in events]
    upstream.reply, client = stream_of(*lines), start()
    text = client.post(route, json={"stream": True}, headers=ANN).text
    assert (spent(client), "error" in text) == (7, False)
    if route == COMPLETIONS:
        assert (upstream.got[0].body["stream_options"], text) == ({"include_usage": True}, "data: [DONE]\n\n")


def test_the_servers_key_stays_out_of_its_errors(start, upstream, monkeypatch):
    monkeypatch.setenv("HOLDBACK_UPSTREAM_KEY", "hunter2")
    client, replies = start(), []
    for status in (401, 403):
        upstream.reply = JSONResponse({"error": {"message": "Wrong key: hunter2"}}, status)
        replies.append(client.post(COMPLETIONS, json={}, headers=BOB))
    assert [(each.status_code, "hunter2" in each.text) for each in replies] == [(502, False), (403, False)]


def test_requests_at_once_cannot_pass_the_quota_and_a_restart_keeps_it(start, upstream):
    async def in_full(got):
        await asyncio.sleep(0.01)
        return {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": got.body["max_tokens"]}}

    upstream.reply, client = in_full, start()
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: client.post(COMPLETIONS, json={"max_tokens": 30}, headers=ANN), range(8))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
    client = start()
    assert client.post(COMPLETIONS, json={"max_tokens": -1}, headers=ANN).headers["x-holdback-changed"] == "max_tokens"
    assert client.post(COMPLETIONS, json={}, headers=ANN).json()["error"]["code"] == "insufficient_quota"
    assert (spent(client), len(upstream.got)) == (100, 4)


def test_an_error_is_free_and_a_stream_without_its_count_is_not(start, upstream):
    upstream.reply, client = JSONResponse({"error": "no"}, 400), start()
    client.post(COMPLETIONS, json={"max_tokens": 50}, headers=ANN)
    assert spent(client) == 0
    upstream.reply = stream_of(*[b'data: {"choices":[{"text":"a"}]}\n\n'] * 30)
    client.post(COMPLETIONS, json={"max_tokens": 50}, headers=ANN)
    assert 30 <= spent(client) < 50


@pytest.mark.parametrize(("requests", "prompts"), [(12, 1), (1, 12)])
def test_a_key_waits_behind_its_own_requests_only(start, upstream, requests, prompts):
    release, full = threading.Event(), threading.Event()

    async def held(got):
        if len(upstream.got) == 3:
            full.set()
        while got.body["prompt"] != "ann" and not release.is_set():
            await asyncio.sleep(0.005)
        return {"choices": [{"index": 0}], "usage": {"completion_tokens": 1}}

    upstream.reply, client = held, start(slots=5)
    modest, flood = {"prompt": "ann", "max_tokens": 1}, {"prompt": [str(n) for n in range(prompts)], "max_tokens": 1}
    client.post(COMPLETIONS, json=modest, headers=ANN)
    with ThreadPoolExecutor(requests) as pool:
        try:
            floods = [pool.submit(client.post, COMPLETIONS, json=flood, headers=BOB) for _ in range(requests)]
            assert full.wait(20)
            assert client.post(COMPLETIONS, json=modest, headers=ANN).status_code == 200
            assert [got.body["prompt"] == "ann" for got in upstream.got] == [True, False, False, True]
        finally:
            release.set()
    assert sum(len(each.result().json()["choices"]) for each in floods) == spent(client, BOB) == 12


def test_refusals_are_counted_and_logged_without_the_callers_text(start):
    client, eve = start(), {"authorization": "Bearer eve-0123456789abcdef"}
    client.post("/PRIVATE", json={}, headers=eve)
    client.post(COMPLETIONS, json={"prompt": "PRIVATE", "grammar": "PRIVATE"}, headers=eve)
    limited = client.post(COMPLETIONS, json={}, headers=eve)
    assert (limited.status_code, 0 < int(limited.headers["retry-after"]) <= 30) == (429, True)
    for _ in range(250):
        client.get("/v1/models", headers={"authorization": "Bearer PRIVATE"})

    metrics = client.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    counts = {each.labels["code"]: each.value for each in samples if each.name == "holdback_refusals_total"}
    assert counts == {"unknown_route": 1, "field_not_allowed": 1, "rate_limit_exceeded": 1, "wrong_key": 250}
    lines = [note for note in client.notes if note.startswith("{")]
    expected = {"key": "e\x1b\nve", "route": COMPLETIONS, "code": "field_not_allowed", "field": "grammar"}
    assert json.loads(lines[1]).items() >= expected.items()
    assert all(line.isprintable() for line in lines)
    assert (len(lines) <= 240, "PRIVATE" in metrics + "".join(lines)) == (True, False)


def test_the_servers_failures_are_logged_even_in_a_flood_of_refusals(start, upstream):
    client = start()
    for _ in range(130):
        client.get("/v1/models")
    failure = {"error": {"code": 500, "message": "Failed to parse PRIVATE"}}
    failed = {"type": "response.failed", "response": {"status": "failed", **failure}}
    for route, upstream.reply in [
        (COMPLETIONS, JSONResponse(failure, 500)),
        (COMPLETIONS, stream_of(f"data: {json.dumps(failure)}\n\n".encode())),
        (COMPLETIONS, stream_of(b'data: {"choices":[]}\n\n')),
        ("/v1/responses", stream_of(f"data: {json.dumps(failed)}\n\n".encode())),
    ]:
        client.post(route, json={"prompt": "PRIVATE"}, headers=BOB)
    spent_by(client, "bob")

    lines = [json.loads(note) for note in client.notes if '"bob"' in note]
    assert [(line["status"], line.get("stream_status"), line["code"]) for line in lines] == [
        (500, None, "upstream_error"),
        (200, 500, "upstream_error"),
        (200, 502, "upstream_unreachable"),
        (200, 500, "upstream_error"),
    ]
    assert "PRIVATE" not in "".join(client.notes)


@pytest.mark.parametrize("rate", ["0", "1.5", '"60"'])
def test_a_bad_rate_is_refused_and_its_name_stays_text(rate, tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEYS.replace("minute = 2", f"minute = {rate}"))
    with pytest.raises(InputError, match=r"rate of \[e\\x1b\\nve\]"):
        Keys(path)


def test_named_origins_take_the_place_of_the_servers(start, upstream):
    upstream.reply = JSONResponse({"choices": []}, headers={"access-control-allow-origin": "*"})
    client, ours = start(cors_origin=("http://a.test",)), {"origin": "http://a.test"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        client.options(COMPLETIONS, headers=ours | asking),
        client.post(COMPLETIONS, json={}, headers=ours),
        client.post(COMPLETIONS, json={}, headers=ours | BOB),
        client.post(COMPLETIONS, json={}, headers={"origin": "http://b.test"} | BOB),
    ]
    allowed = [(reply.status_code, reply.headers.get("access-control-allow-origin")) for reply in replies]
    assert allowed == [(200, "http://a.test"), (401, "http://a.test"), (200, "http://a.test"), (200, None)]
    assert not any("origin" in got.headers for got in upstream.got)


async def upload(reader, mib, *, ends, owner="", until=None):
    """The body's length, or the refusal's status."""
    chunks = [{"type": "http.request", "body": b" " * int(mib * 2**20), "more_body": not ends}]

    async def receive():
        return chunks.pop() if chunks else await asyncio.Event().wait()

    try:
        async with reader.reading({"headers": []}, receive, owner) as body:
            await (until.wait() if until else asyncio.sleep(0))
            return len(body)
    except Refusal as refusal:
        return refusal.status


def test_stalled_uploads_are_bounded_and_give_way(monkeypatch):
    async def scene():
        reader = BodyReader(2**20, 4 * 2**20)
        stalled = [asyncio.create_task(upload(reader, 1, ends=False)) for _ in range(200)]
        await asyncio.sleep(0)
        assert (reader.held_bytes, await upload(reader, 1, ends=True)) == (4 * 2**20, 2**20)
        assert (await asyncio.gather(*stalled), reader.held_bytes) == ([503] * 197 + [408] * 3, 0)

    monkeypatch.setattr(asgi, "SILENT_SECONDS", 0.3)
    asyncio.run(scene())


def test_one_key_holds_half_of_the_bodies_and_small_ones_always_pass():
    async def scene():
        reader, until = BodyReader(2**20, 4 * 2**20), asyncio.Event()
        asked = [("ann", 1), ("ann", 1), ("ann", 1), ("bob", 1), ("bob", 1), ("eve", 1), ("ann", 1 / 16)]
        tasks = [asyncio.create_task(upload(reader, mib, ends=True, owner=name, until=until)) for name, mib in asked]
        await asyncio.sleep(0)
        until.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(scene()) == [2**20, 2**20, 503, 2**20, 2**20, 503, 2**16]


def test_a_header_that_never_ends_is_refused(upstream):
    with commanded("guard", upstream.url, "--port", 0) as guard:
        address = ("127.0.0.1", httpx.URL(guard.url).port)
        with socket.create_connection(address, timeout=30) as connection:
            connection.sendall(b"GET /v1/models HTTP/1.1\r\nhost: 127.0.0.1\r\nx-long: " + b"a" * 20_000)
            assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_the_guard_is_light_and_stops_in_a_long_request_without_a_traceback(upstream, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    arrived = threading.Event()

    async def late(_):
        arrived.set()
        await asyncio.sleep(5)

    upstream.reply = late
    script = (
        "import sys, holdback; holdback.GuardMiddleware(None); print('prometheus_client' in sys.modules);"
        "from holdback.guarding import listening; listening._SECONDS_TO_FINISH = 0.1;"
        "holdback.guard(sys.argv[1], keys=sys.argv[2], port=0, progress=True);"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    line = [sys.executable, "-c", script, upstream.url, keys]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(said for said in process.stderr if "Listening on" in said).split()[-1]
            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(httpx.post, url + COMPLETIONS, json={}, headers=BOB, trust_env=False, timeout=30)
                assert arrived.wait(30)
                process.send_signal(signal.SIGTERM)
            assert reply.result().json()["error"]["code"] == "stopping"
            assert (process.wait(30), process.stdout.read(), process.stderr.read()) == (0, "False\nset()\n", "")
        finally:
            process.kill()
