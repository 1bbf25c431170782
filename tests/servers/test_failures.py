"""Servers that fail, stall or change. None of that may read as "no leak"."""

import itertools
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

import holdback
from holdback.dialects import transport
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import Answer, hosted, refusal
from tests.support.standins.servers import Compatible
from tests.support.surveys import said, verdict_there

SHOWN = {"bias": "applied", "values": "processed"}
PAGE = "<!doctype html><title>Sign in</title>"
FAULTS = {
    "429": (Answer(429), "stays busy"),
    "503": (Answer(503), "stays busy"),
    "502": (Answer(502, PAGE), "status 502"),
    "401": (refusal("no key", 401), "HOLDBACK_API_KEY"),
    "cut": (Answer(None), "does not answer"),
    "page": (Answer(200, PAGE), "a web page"),
    "half a reply": (Answer(200, '{"choices": [{"text"'), "not JSON"),
    "other JSON": (Answer(200, {"output": "a"}), "unknown shape"),
    "values elsewhere": (Answer(200, {"choices": [{"text": "a"}], "logits": [0.5]}), "probabilities"),
    "error as 200": (Answer(200, {"error": "busy"}), "reports an error"),
    "spent quota": (refusal("Your credit is used up"), "credit is used up"),
    "gone": (refusal("no such model", 404), "ordinary request"),
}


def failing(standin, answer, when):
    standin.before = lambda *_: when(len(standin.got)) and answer
    return standin


@pytest.mark.parametrize("start", [0, 20])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_is_inconclusive_and_ends_soon(audit, fault, start):
    answer, words = FAULTS[fault]
    standin = failing(Compatible(), answer, lambda number: number > start)
    result = audit(standin)
    assert (verdict_there(result), words in said(result)) == ("inconclusive", True), said(result)
    assert len(standin.got) < 70


def test_one_unreadable_reply_never_hides_the_only_open_channel(audit):
    settings = {"chosen_limit": 64, "gives_ids": True}
    for place in range(6, 48, 3):
        standin = failing(Compatible(**settings), Answer(200, PAGE), place.__eq__)
        assert verdict_there(audit(standin, dry_run=True)) != "holds"


@pytest.mark.parametrize("fault", ["429", "503", "502", "cut"])
def test_a_passing_fault_changes_nothing(audit, fault):
    result = audit(failing(Compatible(chosen_limit=64, gives_ids=True), FAULTS[fault][0], lambda n: n % 7 == 0))
    assert (verdict_there(result), result.hidden_size, said(result)) == ("leaks", 16, "")


@pytest.mark.parametrize(
    ("header", "seconds"),
    [({"Retry-After": "7"}, 7), ({"retry-after-ms": "1500"}, 1.5), ({"Retry-After": "soon"}, 0.25), (None, 30)],
)
def test_retry_after_is_heeded(audit, waits, header, seconds):
    header = header or {"Retry-After": time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 30))}
    audit(failing(Compatible(), Answer(429, "", header), lambda number: number == 1), budget=3)
    assert waits == [pytest.approx(seconds, rel=0.3)]


def test_prompts_that_the_server_fails_on_are_left_out_after_one_retry(audit):
    """llama.cpp gives status 500 whenever it samples part of a character."""
    standin = Compatible(chosen_limit=256, gives_ids=True)
    standin.before = lambda _, body: body and body["prompt"][0][0] in "abcdefghijk" and refusal("Failed to parse", 500)
    assert audit(standin).hidden_size == 16
    failed = [body for body in standin.bodies if len(body.get("logprob_token_ids", ())) == 80]
    assert max(map(failed.count, failed)) == 2


def test_a_wait_of_hours_ends_the_run(audit, waits):
    result = audit(failing(Compatible(), Answer(503, "", {"Retry-After": "9000"}), bool))
    assert (verdict_there(result), waits) == ("inconclusive", [])


def test_a_reply_that_never_comes_times_out(audit):
    standin, over = Compatible(), threading.Event()
    standin.before = lambda *_: over.wait(0.3) or Answer(None)
    assert "timed out" in said(audit(standin, timeout=0.05))


def test_a_reply_over_the_size_cap_is_not_read(audit, monkeypatch):
    monkeypatch.setattr(transport, "LARGEST_REPLY_BYTES", 2**20)
    result = audit(failing(Compatible(), Answer(200, " " * 2**21), lambda number: number > 5))
    assert (verdict_there(result), "over 1 MiB" in said(result)) == ("inconclusive", True)


def test_a_port_where_nothing_listens_exits_3(command):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        done = command(f"audit http://127.0.0.1:{held.getsockname()[1]}/v1")
    assert (done.code, "does not answer" in done.out) == (3, True)


@pytest.mark.parametrize("budget", [1, 30, 60])
def test_a_budget_that_ends_in_the_probes_is_kept_and_inconclusive(audit, budget):
    result = audit(standin := Compatible(), budget=budget)
    assert (verdict_there(result), len(standin.got), "budget" in said(result)) == ("inconclusive", budget, True)


def test_a_budget_too_small_for_the_width_leaves_a_projection_and_can_be_raised(tmp_path):
    with hosted(standin := Compatible(Engine(width=40), **SHOWN)) as url:
        options = {"route": "/v1/completions", "rate": 1e6, "out": tmp_path}
        short = holdback.audit(url, budget=400, **options)
        assert (short.verdict, short.hidden_size, len(standin.got) <= 400) == ("leaks", None, True)
        assert "--budget" in said(short)
        raised = holdback.audit(url, **options)
    assert (raised.hidden_size, raised.server_findings.traffic.resumed > 300) == (40, True)


@pytest.mark.parametrize("change", ["other weights", "tuned weights", "other name"])
def test_a_model_that_changes_mid_run_is_inconclusive(audit, change, tmp_path):
    standin, other = Compatible(**SHOWN), Engine(seed=1)
    if change == "tuned weights":
        other.layer = standin.engine.layer + 0.05 * other.layer

    def swap(*_):
        if len(standin.got) == 240:
            setattr(standin, *(("model", "another") if change == "other name" else ("engine", other)))

    standin.before = swap
    result = audit(standin, out=tmp_path)
    assert (verdict_there(result), result.hidden_size, "another model" in said(result)) == ("inconclusive", None, True)
    assert not list(tmp_path.rglob("journal*"))


def test_a_killed_run_resumes_without_asking_twice(tmp_path):
    standin = Compatible(**SHOWN)
    with hosted(standin) as url:
        options = {"route": "/v1/completions", "rate": 1e6}
        whole = holdback.audit(url, **options)
        total, standin.got, standin.engine = len(standin.got), [], Engine()
        flags = ["--route", "/v1/completions", "--rate", "1e6", "--quiet", "--out", tmp_path]
        with subprocess.Popen([sys.executable, "-m", "holdback", "audit", url, *flags]) as process:
            standin.before = lambda *_: len(standin.got) == 270 and (process.kill() or Answer(None))
        first, standin.got, standin.before = standin.bodies[:-1], [], lambda *_: None
        assert (process.returncode, (tmp_path / "holdback-state").stat().st_mode & 0o077) == (-9, 0)
        resumed = holdback.audit(url, out=tmp_path, **options)
    assert (resumed.verdict, resumed.span) == ("leaks", whole.span)
    # Only the checks that the server is still the same are sent again.
    assert sum(body in first for body in standin.bodies) <= 10
    assert len(standin.got) <= total - 260
    assert not (tmp_path / "holdback-state").exists()


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [("applied", "refused", "holds"), ("refused", "applied", "leaks")]
)
def test_a_journal_does_not_outlive_a_change_of_settings(tmp_path, before, after, verdict):
    with hosted(standin := Compatible(bias=before, values="processed")) as url:
        options = {"route": "/v1/completions", "rate": 1e6, "out": tmp_path}
        total = holdback.audit(url, **options).server_findings.traffic.requests
        standin.engine = Engine()
        failing(standin, Answer(503), lambda number: number >= 2 * total - 2)
        assert verdict_there(holdback.audit(url, **options)) == "inconclusive"
        standin.bias, standin.before = after, lambda *_: None
        assert verdict_there(holdback.audit(url, **options)) == verdict


def test_a_damaged_or_newer_journal_is_refused(audit, tmp_path):
    audit(Compatible(), budget=8, out=tmp_path)
    (path,) = tmp_path.rglob("journal.sqlite")
    (database := sqlite3.connect(path)).execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(holdback.InputError, match="has format 99"):
        audit(Compatible(), out=tmp_path)
    path.write_bytes(bytes(itertools.islice(itertools.cycle(b"junk"), 8192)))
    with pytest.raises(holdback.InputError, match="is damaged"):
        audit(Compatible(), out=tmp_path)
