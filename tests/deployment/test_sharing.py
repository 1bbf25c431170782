"""Many callers on one server: batches, turns, callers who leave or never read, marks, and what the owner sees."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import socket
import threading
import time
from types import SimpleNamespace

import httpx
import pytest
import safetensors.torch
import torch

import holdback
from holdback import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import SILENT
from holdback.guarding import asgi
from holdback.guarding.asgi import Refusal
from holdback.guarding.keys import Customer
from holdback.ship.bundles import open_bundle
from holdback.ship.halves.caches import transcribe
from holdback.ship.halves.loading import load_private
from holdback.ship.halves.private import PrivateHalf, Step, can_batch
from holdback.ship.serve import generation, routing, scheduler, wire
from holdback.ship.serve.app import serving
from holdback.ship.serve.options import ServeOptions
from holdback.ship.serve.states import Conversations
from holdback.trace.marks import patterns
from tests.deployment import deployed
from tests.deployment.deployed import ACME, BOLT, raw_client, served, tokens_left, write_keys
from tests.support import plain, tiny

RECURRENT = {"mamba", "jamba", "lfm2", "qwen3_next"}
SECRET = "a-secret-for-tests-0123456789abcdef"


def drawn(rows, length, seed=0):
    return torch.randint(2, 258, (rows, length), generator=torch.Generator().manual_seed(seed))


def body_of(ids, past_length=0):
    return wire.encode_request(wire.StatesRequest.continuing(transcribe(ids), past_length))


def states_of(halves, url, key, ids):
    with raw_client(halves, url, key) as client:
        return safetensors.torch.load(client.post(wire.STATES_ROUTE, content=body_of(ids), timeout=60).content)[
            "states"
        ]


def in_flight(url):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("holdback_requests_in_flight"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Holds each pass over a token 1 until it is opened, and notes the shape of every pass."""

    def __init__(self, monkeypatch):
        self.reached, self.open, self.passes, run = threading.Event(), threading.Event(), [], PrivateHalf._states

        def held(half, new, whole, past):
            self.passes.append(tuple(new.shape[:2]))
            if new[0, 0, 0] == 1:
                self.reached.set()
                assert self.open.wait(60)
            return run(half, new, whole, past)

        monkeypatch.setattr(PrivateHalf, "_states", held)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "falcon_alibi"])
@torch.no_grad()
def test_a_batch_gives_each_request_the_whole_models_states(family, halves, tiny_folder):
    half = load_private(open_bundle(str(halves(family, 2) / "private"), "private"), LoadOptions(device="cpu"))
    assert half.batches == (family not in RECURRENT)
    if not half.batches:
        return
    whole, rows = plain.load(tiny_folder(family)), [drawn(1, 18, 1), drawn(2, 9, 2), drawn(1, 6, 3), drawn(1, 12, 4)]
    masks = [torch.ones_like(ids) for ids in rows]
    masks[1][1, :2] = 0
    positions = [(mask.cumsum(1) - 1).clamp(min=0) for mask in masks]
    scripts = [transcribe(ids, *given) for ids, *given in zip(rows, masks, positions, strict=True)]
    scripts[0] = transcribe(rows[0])
    pasts, starts = [half.new_cache() for _ in rows], [12, 3, 0, 6]
    for script, past, start in zip(scripts, pasts, starts, strict=True):
        if start:
            half.run(script[:, :start], past)

    for widths in ([1, 2, 3, 2], [3, 1, 1, 1]):
        spans = [slice(past.length, past.length + width) for past, width in zip(pasts, widths, strict=True)]
        steps = [Step(script[:, span], past) for script, span, past in zip(scripts, spans, pasts, strict=True)]
        assert all(map(can_batch, steps))
        for found, ids, mask, at, span in zip(half.run_together(steps), rows, masks, positions, spans, strict=True):
            placed = {} if family == "bloom" else {"position_ids": at}
            expected = whole(ids, attention_mask=mask, **placed, output_hidden_states=True).hidden_states[2]
            torch.testing.assert_close(found, expected[:, span], atol=1e-4, rtol=0)


def test_what_a_batch_would_change_runs_alone(tmp_path):
    ids, padded = drawn(1, 4), torch.tensor([[0, 1, 1, 1]])
    assert not can_batch(Step(transcribe(ids, padded)))
    assert not can_batch(Step(transcribe(ids, positions=torch.tensor([[0, 1, 0, 1]]))))

    # Another customer's long text would switch these frequencies for everyone in the batch.
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    config = tiny.config_of("phi3", original_max_position_embeddings=100, rope_parameters=rope)
    holdback.split(tiny.save(tiny.perturbed(config), tmp_path / "phi3"), private=0, device="cpu", out=tmp_path)
    assert not load_private(open_bundle(str(tmp_path / "private"), "private"), LoadOptions(device="cpu")).batches


@torch.no_grad()
def test_waiting_requests_share_a_pass_and_keep_their_own_marks(halves, whole, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    monkeypatch.setattr(patterns, "CALIBRATION_TOKENS", 256)
    ids = drawn(1, 4)
    with (
        served(halves(), keys=write_keys(tmp_path), mark=True, log_requests=True) as url,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        gate = Gate(monkeypatch)
        pool.submit(states_of, halves(), url, ACME, torch.tensor([[1]]))
        assert gate.reached.wait(60)
        waiting = [pool.submit(states_of, halves(), url, key, ids) for key in (ACME, BOLT)]
        wait_until(lambda: in_flight(url) == 3)
        gate.open.set()
        found = dict(zip(("acme", "bolt"), (each.result() for each in waiting), strict=True))
        assert gate.passes == [(1, 1), (2, 4)]
        text = drawn(8, 64)
        marked = holdback.load(halves() / "public", url, api_key=ACME, device="cpu")(text).logits.log_softmax(-1)

    clean, secret = whole(ids, output_hidden_states=True).hidden_states[2], patterns.Secret(SECRET.encode())
    features = patterns.token_features(secret, whole.get_input_embeddings().weight)
    for name, states in found.items():
        for owner in found:
            pattern = patterns.BoundaryMark(patterns.Pattern(secret, owner), features, 1.0)(
                torch.zeros_like(clean), ids
            )
            cosine = torch.cosine_similarity((states - clean).flatten(), pattern.flatten(), dim=0)
            assert cosine > 0.999 if owner == name else cosine < 0.5
    truth = whole(text).logits.log_softmax(-1)
    assert 0.0005 < (truth.exp() * (truth - marked)).sum(-1).mean() < 0.01
    assert SECRET not in capsys.readouterr().err


def test_a_batch_that_fails_halfway_spoils_nobodys_answer(halves, whole, monkeypatch):
    together = PrivateHalf.run_together

    def fail_at_the_end(half, steps):
        together(half, steps)
        failures.append(len(steps))
        raise MemoryError

    failures, inputs = [], deployed.prompts(padding=(0,))
    with served(halves()) as url, concurrent.futures.ThreadPoolExecutor() as pool:
        model, gate = holdback.load(halves() / "public", url, device="cpu"), Gate(monkeypatch)
        monkeypatch.setattr(PrivateHalf, "run_together", fail_at_the_end)
        pool.submit(states_of, halves(), url, None, torch.tensor([[1]]))
        assert gate.reached.wait(60)
        waiting = [pool.submit(deployed.generate, model, inputs) for _ in range(2)]
        wait_until(lambda: in_flight(url) == 3)
        gate.open.set()

        for each in waiting:
            deployed.assert_same(each.result(), deployed.generate(whole, inputs))
    assert failures


def test_a_mark_needs_the_secret(halves, tmp_path, monkeypatch):
    monkeypatch.delenv("HOLDBACK_MARK_KEY", raising=False)

    with pytest.raises(InputError, match="HOLDBACK_MARK_KEY"), served(halves(), keys=write_keys(tmp_path), mark=True):
        pass


def test_one_keys_large_requests_hold_up_nobody_else(halves, tmp_path, monkeypatch):
    with served(halves(), keys=write_keys(tmp_path)) as url, concurrent.futures.ThreadPoolExecutor() as pool:
        gate = Gate(monkeypatch)
        held = [pool.submit(states_of, halves(), url, ACME, torch.ones(2, 100)) for _ in range(3)]
        wait_until(lambda: in_flight(url) == 3)

        assert [states_of(halves(), url, BOLT, drawn(1, length)).shape[1] for length in (1, 200)] == [1, 200]
        assert not any(each.done() for each in held)
        gate.open.set()


def test_callers_who_hang_up_are_neither_run_nor_charged(halves, tmp_path, monkeypatch):
    with served(halves(), keys=write_keys(tmp_path, quota=1000)) as url, raw_client(halves(), url, ACME) as client:
        gate, headers = Gate(monkeypatch), "".join(f"{name}: {value}\r\n" for name, value in client.headers.items())
        with contextlib.ExitStack() as stack:
            for ids in (torch.ones(1, 50), *[drawn(1, 60)] * 5):
                head = f"POST /v1/states HTTP/1.1\r\nhost: x\r\n{headers}content-length: {len(body_of(ids))}\r\n\r\n"
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
                connection.sendall(head.encode() + body_of(ids))
                assert gate.reached.wait(60)
            wait_until(lambda: in_flight(url) == 6)
        wait_until(lambda: in_flight(url) == 0)
        gate.open.set()
        states_of(halves(), url, ACME, drawn(1, 70))

        assert (gate.passes, tokens_left(halves(), url)) == ([(1, 50), (1, 70)], 930)


def test_nothing_more_is_made_for_a_key_that_does_not_read(halves, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "UNREAD_BYTES", 2 * 1024 * 32 * 4)
    split_id = open_bundle(str(halves() / "private"), "private").manifest.split_id

    async def ask(app, key, reading):
        sent, messages = [], asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body_of(drawn(4, 256))})

        async def send(message):
            sent.append(len(message.get("body", b"")))
            await reading.wait()

        headers = [(b"authorization", f"Bearer {key}".encode()), (wire.SPLIT_HEADER.encode(), split_id.encode())]
        await app({"type": "http", "method": "POST", "path": wire.STATES_ROUTE, "headers": headers}, messages.get, send)
        return sent

    async def scene(app):
        stalled, reading = asyncio.Event(), asyncio.Event()
        reading.set()
        unread = asyncio.gather(*(ask(app, ACME, stalled) for _ in range(10)))
        for _ in range(5):
            await ask(app, BOLT, reading)
        made = len(gate.passes) - 5
        stalled.set()
        return made, await unread

    settings = ServeOptions.of(
        {"private": str(halves() / "private"), "accept_leak": True, "keys": write_keys(tmp_path), "device": "cpu"}
    )
    with serving(settings, SILENT) as app:
        gate = Gate(monkeypatch)
        made, replies = asyncio.run(asyncio.wait_for(scene(app), 60))

    assert made <= 2
    assert all(max(sent) <= 2**16 < 1024 * 32 * 4 < sum(sent) for sent in replies)


def test_a_flood_of_refusals_waits_and_another_keys_does_not(monkeypatch):
    delays = []

    async def refuse(scope, _receive, send):
        asgi.visit_of(scope).customer = scope["key"]
        await send({"type": "http.response.start", "status": 503})

    async def scene():
        app = routing.PacedRefusals(refuse)
        for key in ["flood"] * 2000 + ["other"]:
            await app({"key": key}, None, asyncio.Queue().put)

    monkeypatch.setattr(routing, "time", SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr(routing, "asyncio", SimpleNamespace(sleep=lambda s: delays.append(s) or asyncio.sleep(0)))
    asyncio.run(scene())

    assert [delays[at] for at in (40, 100, 1999, 2000)] == pytest.approx([0, 1, 20, 0])


def turns_of(asked, *, batch_weight=0, seconds=lambda _name: 0):
    """Queue every (key, weight) before the first turn ends, and give the keys in each later turn."""
    turns, clock, queued = [], [0.0], threading.Event()

    def run_turn(jobs):
        assert queued.wait(60)
        turns.append([job.customer.name for job in jobs])
        clock[0] += seconds(turns[-1][0])
        for job in jobs:
            job.end()

    async def submit(name, weight):
        job = scheduler.Job(Customer(name, None, None), weight)
        return [each async for each in queue.outputs(job, asyncio.Queue().get)]

    async def scene():
        first = asyncio.ensure_future(submit("first", 1))
        while not queue._running:
            await asyncio.sleep(0.001)
        rest = asyncio.gather(first, *(submit(*each) for each in asked))
        await asyncio.sleep(0)
        queued.set()
        await rest

    queue = scheduler.Scheduler(run_turn, batch_weight=batch_weight, clock=lambda: clock[0])
    with contextlib.closing(queue):
        asyncio.run(scene())
    return turns[1:]


def test_keys_get_equal_time_and_not_equal_turns():
    turns = turns_of([("slow", 1)] * 20 + [("quick", 1)] * 40, seconds=lambda name: 10 if name == "slow" else 1)

    assert turns[:44].count(["slow"]) == 4


def test_a_flood_gets_a_small_part_of_a_batch_beside_a_modest_key_and_all_of_it_alone():
    turns = turns_of([("flood", 1)] * 50 + [("modest", 1)], batch_weight=32, seconds=lambda _: 0.06)

    assert sorted(turns[0]) == ["flood", "flood", "modest"]
    assert ["flood"] * 32 in turns


def test_a_key_that_asks_again_at_once_misses_no_batch_beside_a_flood(monkeypatch):
    monkeypatch.setattr(scheduler, "_GATHER_SECONDS", 10**9)
    monkeypatch.setattr(scheduler, "_ACTIVE_SECONDS", 10**9)
    turns, clock = [], itertools.count(step=60)

    def run_turn(jobs):
        turns.append({job.customer.name for job in jobs})
        for job in jobs:
            job.end()

    async def ask(name, times):
        for _ in range(times):
            async for _ in queue.outputs(scheduler.Job(Customer(name, None, None), 1), asyncio.Queue().get):
                pass
            await asyncio.sleep(0.002)

    async def scene():
        flood = [asyncio.ensure_future(ask("flood", 10**6)) for _ in range(20)]
        await ask("modest", 10)
        for each in flood:
            each.cancel()

    with contextlib.closing(queue := scheduler.Scheduler(run_turn, batch_weight=32, clock=clock.__next__)):
        asyncio.run(scene())

    served_in = [number for number, keys in enumerate(turns) if "modest" in keys]
    assert served_in[1:] == list(range(served_in[1], served_in[1] + 9))


def test_nobody_waits_for_a_key_with_a_long_round_trip(monkeypatch):
    monkeypatch.setattr(scheduler, "_GATHER_SECONDS", 600)
    served, clock = [], SimpleNamespace(now=0)

    def run_turn(jobs):
        clock.now += 600
        for job in jobs:
            served.append(job.customer.name)
            job.end()

    async def scene():
        for name in ("far", "other", "far", "other"):
            async for _ in queue.outputs(scheduler.Job(Customer(name, None, None), 1), asyncio.Queue().get):
                pass
            clock.now += 601

    with contextlib.closing(queue := scheduler.Scheduler(run_turn, batch_weight=32, clock=lambda: clock.now)):
        asyncio.run(asyncio.wait_for(scene(), 30))

    assert served == ["far", "other", "far", "other"]


def test_whole_a_long_request_lets_another_key_in(halves, tmp_path, monkeypatch):
    passes, extend = [], generation.TextGenerator._extended

    def noted(generator, prefix, new):
        passes.append(new.shape[1])
        time.sleep(0.01)
        return extend(generator, prefix, new)

    monkeypatch.setattr(generation.TextGenerator, "_extended", noted)
    with (
        served(halves(), whole=True, keys=write_keys(tmp_path)) as url,
        raw_client(halves(), url, ACME) as acme,
        raw_client(halves(), url, BOLT) as bolt,
        acme.stream("POST", "/v1/completions", json={"prompt": "a" * 99, "n": 64, "max_tokens": 150, "stream": True}),
    ):
        wait_until(lambda: passes)
        assert bolt.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 2}, timeout=60).status_code == 200

        assert max(passes) == 32
        assert len(passes) < 2000


def test_the_owner_sees_usage_requests_and_metrics_but_no_prompt(halves, tmp_path, capsys):
    keys = write_keys(tmp_path, quota=1000)
    with served(halves(), whole=True, keys=keys, log_requests=True) as url, raw_client(halves(), url, ACME) as acme:
        acme.post("/v1/completions", json={"prompt": "confide", "temperature": 0, "max_tokens": 3})
        acme.post("/v1/completions", json={"prompt": "confide", "echo": True})
        usage, metrics = acme.get("/v1/usage").json(), acme.get("/metrics").text
    log = capsys.readouterr().err
    holdback.serve(halves() / "private", keys=keys, show_usage=True)

    lines = [json.loads(line) for line in log.splitlines()]
    assert [(line["key"], line["status"], line.get("tokens")) for line in lines[:2]] == [
        ("acme", 200, 10),
        ("acme", 400, None),
    ]
    assert (usage["spent"], usage["left"]) == (10, 990)
    assert "holdback_tokens_total 10.0" in metrics
    assert not any(word in log + metrics for word in ("confide", ACME))
    assert capsys.readouterr().out.split()[4:] == ["acme", "1,000", "10", "990", "bolt", "1,000,000", "0", "1,000,000"]


def test_a_released_split_can_be_marked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    monkeypatch.setattr(patterns, "CALIBRATION_TOKENS", 128)
    with served(deployed.RELEASED, keys=write_keys(tmp_path), mark=True) as url:
        first, again, other = (states_of(deployed.RELEASED, url, key, drawn(1, 5)) for key in (ACME, ACME, BOLT))
        with (tmp_path / "keys.toml").open("a") as keys:
            keys.write(f'[late]\nkey = "late-{ACME}"\n')
        late = states_of(deployed.RELEASED, url, f"late-{ACME}", drawn(1, 5))

    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first, late)


def cache_of(mib):
    return SimpleNamespace(nbytes=mib * 2**20)


def test_the_customer_with_the_most_loses_its_oldest_conversation():
    store = Conversations(10 * 2**20, 60)
    store.put("modest", "first", cache_of(2))
    for number in range(20):
        store.put("greedy", str(number), cache_of(2))
        assert store.nbytes <= 10 * 2**20

    assert [number for number in range(20) if store.take("greedy", str(number))] == [17, 18, 19]
    assert store.take("modest", "first")
    with pytest.raises(Refusal, match="whole cache"):
        store.put("greedy", "huge", cache_of(10))


def test_idle_conversations_expire():
    clock = SimpleNamespace(now=0)
    store = Conversations(10 * 2**20, 60, lambda: clock.now)
    for clock.now, name in [(0, "old"), (50, "new")]:
        store.put("acme", name, cache_of(1))

    clock.now = 61
    store.drop_expired()

    assert 2**20 < store.nbytes < 2 * 2**20
    assert (store.take("acme", "old"), store.take("acme", "new")) == (None, cache_of(1))
