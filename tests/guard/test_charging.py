"""A key pays for what it got and no more, and its requests do not wait for each other without need."""

import asyncio
import contextlib
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.responses import JSONResponse, StreamingResponse

from tests.guard.models import write_pair_writer
from tests.guard.servers import key_of, keyed, spent_by
from tests.support.llama_server import llama_server, needs_llama_cpp

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ANN = key_of("ann")
ANSWER = {"choices": [{"text": "a"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
LLAMA_CPP = {"data": [{"id": "m", "meta": {"n_ctx": 4096}}]}


@pytest.fixture
def start(upstream, tmp_path):
    return lambda quota: keyed(upstream.url, tmp_path, {"ann": f"quota = {quota}"})


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def waiting(client, count):
    return f"holdback_requests_waiting {count}.0" in client.get("/metrics").text


@contextlib.contextmanager
def held_requests(client, upstream, bodies):
    """The server answers none of these until the block ends."""
    release = threading.Event()

    async def held(_):
        while not release.is_set():
            await asyncio.sleep(0.005)
        return ANSWER

    upstream.reply = held
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = [pool.submit(client.post, CHAT, json=body, headers=ANN) for body in bodies]
        try:
            yield
        finally:
            release.set()
    assert [reply.result().status_code for reply in replies] == [200] * len(bodies)


def on_disk(folder):
    """What a guard would find after a crash."""
    with contextlib.closing(sqlite3.connect(folder / "keys.toml.usage")) as database:
        return database.execute("SELECT sum(tokens) FROM spent").fetchone()[0]


@pytest.mark.parametrize("body", [{}, {"max_tokens": -1}, {"max_tokens": 90_000}])
def test_a_crash_would_not_take_the_whole_quota(start, upstream, tmp_path, body):
    with start(100_000) as client, held_requests(client, upstream, [body]):
        until(lambda: upstream.got)
        assert on_disk(tmp_path) == 32 + 4096


def test_a_long_stream_is_on_disk_before_it_is_sent(start, upstream, tmp_path):
    release = threading.Event()

    async def produce():
        yield f"data: {json.dumps({'choices': [{'text': 'a ' * 4500}]})}\n\n"
        while not release.is_set():
            await asyncio.sleep(0.005)

    upstream.reply = StreamingResponse(produce(), media_type="text/event-stream")
    body = {"max_tokens": 50_000, "stream": True}
    with start(100_000) as client, client.stream("POST", COMPLETIONS, json=body, headers=ANN) as reply:
        lines = reply.iter_lines()
        next(lines)
        paid = on_disk(tmp_path)
        release.set()
    assert 9000 <= paid <= 9000 + 1024


def test_what_is_held_in_memory_cannot_be_spent_twice(start, upstream):
    async def in_full(got):
        await asyncio.sleep(0.02)
        return {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": got.body["max_tokens"]}}

    upstream.reply = in_full
    with start(100_000) as client, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: client.post(COMPLETIONS, json={"max_tokens": 30_000}, headers=ANN), range(8))
        assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
        assert (len(upstream.got), spent_by(client, "ann")) == (3, 90_000)


@pytest.mark.parametrize("body", [{}, {"max_tokens": -1}])
def test_requests_with_no_limit_run_together_if_the_key_can_pay_for_each_context(start, upstream, body):
    upstream.pages["/v1/models"] = LLAMA_CPP
    with start(100_000) as client, held_requests(client, upstream, [body] * 4):
        until(lambda: len(upstream.got) == 4)


def test_a_stream_with_no_limit_is_not_refused_for_bytes_past_the_context(start, upstream):
    items = [{"choices": [{"text": "word " * 4000}]}, {"choices": [], "usage": {"completion_tokens": 4000}}]
    lines = [f"data: {json.dumps(item)}\n\n" for item in items]
    upstream.pages["/v1/models"] = LLAMA_CPP

    async def produce():
        for line in [*lines, "data: [DONE]\n\n"]:
            yield line
            await asyncio.sleep(0.02)

    upstream.reply = StreamingResponse(produce(), media_type="text/event-stream")
    with start(5000) as client:
        assert "error" not in client.post(COMPLETIONS, json={"stream": True}, headers=ANN).text
        assert spent_by(client, "ann") == 4000


@pytest.mark.parametrize("running", [[{}], [{"max_tokens": 1}] * 4], ids=["for tokens", "for a slot"])
def test_a_caller_who_leaves_while_waiting_pays_nothing(start, upstream, running):
    body = {"prompt": "a" * 6400, "max_tokens": 1}
    with start(100_000) as client:
        with held_requests(client, upstream, running):
            until(lambda: len(upstream.got) == len(running))
            with ThreadPoolExecutor(1) as pool:
                impatient = pool.submit(client.post, COMPLETIONS, json=body, headers=ANN, timeout=0.5)
                until(lambda: impatient.done() or waiting(client, 1))
            assert isinstance(impatient.exception(), httpx.TimeoutException)
            until(lambda: waiting(client, 0))
        assert (len(upstream.got), spent_by(client, "ann")) == (len(running), 2 * len(running))


def test_a_wait_for_tokens_shows_in_the_metrics(start, upstream):
    with start(100_000) as client, held_requests(client, upstream, [{}] * 3):
        until(lambda: waiting(client, 2))


@pytest.mark.parametrize("status", [400, 500])
def test_a_request_is_free_if_the_server_refuses_one_of_its_prompts(start, upstream, status):
    async def answer(got):
        return JSONResponse({"error": "no"}, status) if got.body["prompt"] == "bad" else ANSWER

    upstream.reply = answer
    with start(100_000) as client:
        reply = client.post(COMPLETIONS, json={"prompt": ["hi"] * 8 + ["bad"], "max_tokens": 50}, headers=ANN)
        assert (reply.status_code, spent_by(client, "ann")) == (status, 0)


def test_an_echoed_prompt_is_not_charged_as_written(start, upstream):
    prompt = "word " * 100
    upstream.reply = {"choices": [{"text": prompt + "a"}], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}
    with start(600) as client:
        reply = client.post(COMPLETIONS, json={"prompt": prompt, "echo": True, "max_tokens": 1}, headers=ANN)
        assert (reply.status_code, spent_by(client, "ann")) == (200, 101)


def test_a_prefill_hides_no_more_than_its_own_length(start, upstream):
    prefill = {"role": "assistant", "content": "word " * 20}
    said = {"content": "word " * 120}
    upstream.reply = {"choices": [{"message": said}], "usage": {"prompt_tokens": 20, "completion_tokens": 1}}
    with start(10_000) as client:
        client.post(CHAT, json={"messages": [prefill], "max_tokens": 100}, headers=ANN)
        assert spent_by(client, "ann") == 120


@needs_llama_cpp
def test_llama_cpp_charges_a_prefill_once_and_tells_its_context(tmp_path):
    messages = [{"role": "user", "content": "abcd"}, {"role": "assistant", "content": "ab cd " * 50 + "ab"}]
    with (
        llama_server(write_pair_writer(tmp_path), "--parallel", "2", "--ctx-size", "1024") as url,
        keyed(url, tmp_path, {"ann": "quota = 450", "bob": "quota = 450", "eve": "quota = 100_000"}) as client,
    ):
        for name, route in {"ann": CHAT, "bob": "/v1/messages"}.items():
            body = {"messages": messages, "max_tokens": 10, "temperature": 0}
            usage = client.post(route, json=body, headers=key_of(name)).json()["usage"]
            counts = [count for name, count in usage.items() if name.endswith("_tokens") and name != "total_tokens"]
            assert spent_by(client, name) == sum(counts)
        reply = client.post(CHAT, json={"messages": messages[:1]}, headers=key_of("eve"))
        assert "max_tokens" not in reply.headers.get("x-holdback-changed", "")
        assert spent_by(client, "eve") == reply.json()["usage"]["total_tokens"]
