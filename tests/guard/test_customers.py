"""A running guard takes up changes to the keys, renews monthly quotas, and raises alerts."""

import asyncio
import contextlib
import datetime
import errno
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from fastapi.responses import StreamingResponse

import holdback
from holdback.guarding import accounts, alerts, usage
from holdback.guarding.app import guarding
from holdback.guarding.options import GuardOptions
from tests.guard.servers import running
from tests.guard.test_charging import until, waiting

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def answer(read, written):
    return {"choices": [{"text": "a"}], "usage": {"prompt_tokens": read, "completion_tokens": written}}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def keys(tmp_path, monkeypatch):
    for variable in ("HOLDBACK_UPSTREAM_KEY", "HOLDBACK_API_KEY", "HOLDBACK_NOISE_KEY"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "keys.toml"


@pytest.fixture
def add(keys):
    return lambda name, **limits: bearer(holdback.customer_add(name, keys=keys, **limits))


@pytest.fixture
def start(upstream, keys):
    upstream.reply = answer(1, 9)

    @contextlib.contextmanager
    def client(**flags):
        notes = []
        options = GuardOptions.of({"upstream": upstream.url, "keys": keys, "requests_per_minute": 10**6, **flags})
        with (
            guarding(options, SimpleNamespace(note=notes.append)) as app,
            running(app) as url,
            httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
        ):
            http.notes = notes
            yield http

    return client


def ask(client, headers, **body):
    return client.post(COMPLETIONS, json={"max_tokens": 9, **body}, headers=headers)


def events(client, kind):
    until(lambda: "holdback_requests_in_flight 0.0" in client.get("/metrics").text)
    lines = [json.loads(note) for note in client.notes if note.startswith("{")]
    return [line for line in lines if line.get("event") == kind]


def test_a_revoked_key_is_refused_at_once_and_no_other_request_fails(start, add, keys):
    ann, bob, stop = add("ann"), add("bob"), threading.Event()

    def load():
        statuses = [ask(client, bob).status_code]
        while not stop.is_set():
            statuses.append(ask(client, bob).status_code)
        return statuses

    with start() as client, ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for _ in range(3):
                assert ask(client, ann).status_code == 200
                rotated = bearer(holdback.customer_rotate("ann", keys=keys))
                assert [ask(client, key).status_code for key in (ann, rotated)] == [401, 200]
                holdback.customer_revoke("ann", keys=keys)
                assert ask(client, rotated).status_code == 401
                ann = add("ann")
        finally:
            stop.set()
        assert {status for each in loads for status in each.result()} == {200}
        assert client.get("/v1/usage", headers=ann).json()["spent"] == 60


def test_revoking_ends_a_stream_and_what_waits_behind_it(start, add, keys, upstream):
    async def endless():
        while True:
            yield 'data: {"choices":[{"text":"a"}]}\n\n'
            await asyncio.sleep(0.01)

    ann = add("ann")
    upstream.reply = StreamingResponse(endless(), media_type="text/event-stream")
    with start(slots=1) as client, ThreadPoolExecutor(2) as pool:
        stream = pool.submit(ask, client, ann, stream=True, max_tokens=4000)
        until(lambda: upstream.got)
        queued = pool.submit(ask, client, ann)
        until(lambda: waiting(client, 1))
        holdback.customer_revoke("ann", keys=keys)
        assert ("wrong_key" in stream.result().text, queued.result().status_code, len(upstream.got)) == (True, 401, 1)


@pytest.mark.parametrize("damage", [b"", b"[ann\n", b"\xff\xfe", b'[ann]\nkey = "PRIVATE"\n', None])
def test_a_damaged_file_leaves_the_old_keys_until_it_is_mended(start, add, keys, damage):
    ann = add("ann")
    whole = keys.read_bytes()
    with start() as client:
        keys.unlink() if damage is None else keys.write_bytes(damage)
        assert [ask(client, ann).status_code for _ in range(2)] == [200, 200]
        assert (len(events(client, "keys_damaged")), "PRIVATE" in "".join(client.notes)) == (1, False)
        assert "holdback_keys_damaged 1.0" in client.get("/metrics").text
        keys.write_bytes(whole)
        assert ask(client, add("bob")).status_code == 200
        assert "holdback_keys_damaged 0.0" in client.get("/metrics").text


def test_a_revocation_is_not_lost_if_the_file_cannot_be_opened_at_first(start, add, keys, monkeypatch):
    def out_of_descriptors(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    ann = add("ann")
    with start() as client:
        holdback.customer_revoke("ann", keys=keys)
        with monkeypatch.context() as patch:
            patch.setattr(type(keys), "read_text", out_of_descriptors)
            assert [ask(client, ann).status_code for _ in range(2)] == [200, 200]
        assert ask(client, ann).status_code == 401
        assert len(events(client, "keys_damaged")) == 1


def test_an_adapter_is_closed_to_others_once_assigned_and_stays_so_after_a_revocation(start, add, keys):
    bob = add("bob")
    with start() as client:
        assert ask(client, bob, model="anns").status_code == 200
        add("ann", adapters="anns")
        assert ask(client, bob, model="anns").status_code == 404
        holdback.customer_revoke("ann", keys=keys)
        assert ask(client, bob, model="anns").status_code == 404


def test_the_guard_finds_the_secrets_beside_the_keys(start, add, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDBACK_API_KEY", "a-customers-key-for-an-audit")
    ann = add("ann")
    for _ in range(2):
        with start() as client:
            ask(client, ann, seed=1)
    first, second = upstream.got
    assert first.seed == second.seed
    assert first.headers["authorization"] == "Bearer " + (tmp_path / "keys.toml.secrets/upstream").read_text().strip()


def test_a_monthly_quota_renews_and_the_quota_for_all_time_does_not(start, add, keys, monkeypatch):
    ann, statuses = add("ann", quota=50, monthly_quota=20), []
    days = [datetime.date(2027, 1, 1), datetime.date(2027, 1, 31), datetime.date(2027, 2, 1), datetime.date(2028, 1, 1)]
    with start() as client:
        for day in days:
            for module in (accounts, usage):
                monkeypatch.setattr(module, "today", lambda day=day: day)
            statuses.append([ask(client, ann).status_code for _ in range(3)])
        assert statuses == [[200, 200, 429], [429] * 3, [200, 200, 429], [200, 429, 429]]
        assert "month" not in ask(client, ann).text
    assert holdback.customer_list(keys=keys)[0].by_day == {days[0]: 20, days[2]: 20, days[3]: 10}


def test_a_request_that_ends_in_the_next_month_is_settled_in_its_own(start, add, keys, upstream, monkeypatch):
    def set_day(day):
        for module in (accounts, usage):
            monkeypatch.setattr(module, "today", lambda: day)

    async def after_midnight(_):
        set_day(datetime.date(2027, 2, 1))
        return answer(1, 9)

    ann = add("ann", monthly_quota=5000)
    set_day(datetime.date(2027, 1, 31))
    with start() as client:
        upstream.reply = after_midnight
        ask(client, ann, max_tokens=4000)
    assert holdback.customer_list(keys=keys)[0].by_day == {datetime.date(2027, 1, 31): 10}


def test_a_key_with_no_quota_is_still_counted(start, add):
    ann = add("ann", no_quota=True)
    with start() as client:
        assert client.post(CHAT, json={}, headers=ann).status_code == 200
        counts = client.get("/v1/usage", headers=ann).json()
    assert (counts["quota"], counts["spent"], counts["left"]) == (None, 10, None)


def test_passing_the_price_raises_one_alert_even_across_a_restart(start, add, keys):
    ann, raised = add("ann"), []
    for requests in (2, 3, 1):
        with start(alert_tokens=30) as client:
            for _ in range(requests):
                ask(client, ann, max_tokens=4000)
            raised.append([(line["key"], line["spent"]) for line in events(client, "alert")])
            assert f'holdback_alerts_total{{code="price_passed"}} {len(raised[-1])}.0' in client.get("/metrics").text
    assert raised == [[], [("ann", 30)], []]
    assert list(holdback.customer_list(keys=keys)[0].alerts) == ["price_passed"]


def test_what_is_charged_in_advance_raises_no_alert(start, add, upstream):
    async def slow(_):
        await asyncio.sleep(0.02)
        return answer(1, 9)

    ann = add("ann")
    with start(alert_tokens=1000) as client, ThreadPoolExecutor(4) as pool:
        upstream.reply = slow
        list(pool.map(lambda _: ask(client, ann, max_tokens=4000), range(12)))
        assert events(client, "alert") == []


def test_harvesting_raises_alerts_and_leaves_no_prompt_behind(start, add, upstream, tmp_path):
    ann, bob = add("ann"), add("bob")
    with start() as client:
        upstream.reply = answer(10, 64)
        ask(client, ann, prompt=[f"PRIVATE {number}" for number in range(128)], max_tokens=64, logprobs=5)
        ask(client, bob, prompt="PRIVATE", n=128, max_tokens=64)
        ask(client, bob, prompt="PRIVATE", max_tokens=64)
        assert [(line["key"], line["code"]) for line in events(client, "alert")] == [
            ("ann", "bulk_answers"),
            ("ann", "log_probabilities"),
            ("bob", "bulk_answers"),
            ("bob", "resampling"),
        ]
        told = "".join(client.notes) + client.get("/metrics").text
    with contextlib.closing(sqlite3.connect(tmp_path / "keys.toml.usage")) as database:
        assert "PRIVATE" not in told + "".join(database.iterdump())


@pytest.mark.parametrize(
    ("change", "signs"),
    [
        ({}, ["bulk_answers"]),
        ({"pace": 30}, []),
        ({"follows_up": True}, []),
        ({"read": 500}, []),
        ({"written": 1, "read": 1, "has_log_probabilities": True}, []),
        ({"pace": 30, "has_log_probabilities": True}, ["log_probabilities"]),
        ({"written": 1, "prompt_digest": b"same"}, ["resampling"]),
        ({"written": 1, "prompt_digest": b"same", "pace": 60}, []),
    ],
    ids=["a harvest", "a person", "chats", "summaries", "a classifier", "a slow harvest", "a sampler", "a probe"],
)
def test_only_some_traffic_looks_like_harvesting(change, signs):
    fields = {"read": 20, "written": 64, "follows_up": False, "sampled": True, "has_log_probabilities": False}
    fields |= change
    pace = fields.pop("pace", 1)
    answers = [
        alerts.AnswerShape(**{"seconds": number * pace, "prompt_digest": bytes([number]), **fields})
        for number in range(alerts.WINDOW)
    ]
    assert alerts.harvesting_signs(answers) == signs
