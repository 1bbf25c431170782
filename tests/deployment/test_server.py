"""The private half's server as an owner runs it: keys, quotas, restarts, TLS and many customers."""

import concurrent.futures
import contextlib
import gc
import json
import signal
import subprocess

import httpx
import pytest
import torch
from fastapi import FastAPI, Response

import holdback
from holdback import InputError, RunError
from holdback.ship.halves.private import PrivateHalf
from holdback.ship.serve import wire
from holdback.ship.serve.states import Conversations
from tests.deployment import deployed
from tests.deployment.deployed import ACME, BOLT, assert_same, generate, prompts, served, tokens_left, write_keys
from tests.guard.servers import commanded, running
from tests.support import plain

PROMPT_COST, STEP_COST = 2 * 9, 2


def load(halves, url, key=ACME, **options):
    return holdback.load(halves / "public", url, api_key=key, device="cpu", **options)


def at_step(step, action):
    """Options for `generate` that call `action` once, in mid-generation."""

    def act(ids, scores):
        if ids.shape[1] == 9 + step:
            action()
        return scores

    return {"logits_processor": [act]}


def port_of(url):
    return httpx.URL(url).port


def test_a_killed_server_is_survived_and_keeps_its_counts(halves, whole, tmp_path):
    keys = write_keys(tmp_path, quota=1000)
    words = ["serve", halves() / "private", "--accept-leak", "--keys", keys, "--device", "cpu", "--port"]
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor() as pool:
        first, started = stack.enter_context(commanded(*words, 0)), []

        def kill_and_restart():
            first.kill()
            first.wait()
            started.append(pool.submit(stack.enter_context, commanded(*words, port_of(first.url))))

        model = load(halves(), first.url, wait=300)
        found = generate(model, prompts(), tokens=6, num_beams=2, **at_step(2, kill_and_restart))

        assert_same(found, generate(whole, prompts(), tokens=6, num_beams=2))
        # Four rows: 11 tokens before the kill, those and one more after it, and then two steps.
        assert tokens_left(halves(), first.url) == 1000 - 4 * (11 + 12 + 2)
        (second := started[0].result()).send_signal(signal.SIGTERM)
        assert second.wait(60) == 0
        assert first.stdout.read() == ""
        assert [json.loads(line)["code"] for line in second.stdout] == ["unknown_conversation"]
    assert first.said.splitlines()[:2] == [
        "Cost to copy the private layers: not measured; `holdback verify` measures it.",
        "Sum of all keys' quotas: 1,001,000 tokens.",
    ]


def test_a_server_that_stays_away_gives_a_clear_error(halves):
    with contextlib.ExitStack() as server:
        model = load(halves(), url := server.enter_context(served(halves())), wait=0.2)

        with pytest.raises(RunError, match=r"did not answer for 0\.2 s"):
            generate(model, prompts(), **at_step(2, server.close))
    with pytest.raises(RunError, match="did not answer"):
        load(halves(), url, wait=1000)


def test_a_restart_with_another_model_is_noticed(halves):
    with contextlib.ExitStack() as server:
        model = load(halves(), url := server.enter_context(served(halves())))

        def swap():
            server.close()
            server.enter_context(served(halves("qwen2", 2), port_of(url)))

        with pytest.raises(InputError, match="private half of another model"):
            generate(model, prompts(), **at_step(1, swap))
        with pytest.raises(InputError, match="private half of another model"):
            load(halves(), url)


@pytest.mark.parametrize("family", ["llama", "mamba", "opt"])
def test_a_conversation_that_expires_at_every_step_goes_on(family, halves, tiny_folder):
    with served(halves(family, 2), expiry=1e-9) as url:
        deployed.assert_generates_alike(load(halves(family, 2), url), plain.load(tiny_folder(family)), prompts())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_past_with_and_without_positions_is_sent_again(halves, whole):
    ids, positions = prompts(padding=(0,))["input_ids"], torch.tensor([[0, 1, 2, 3, 20, 21, 22, 7, 8]])
    with served(halves(), cache_mib=1) as url:
        model = load(halves(), url)
        cache = model(ids[:, :4]).past_key_values
        model(ids[:, 4:7], position_ids=positions[:, 4:7], past_key_values=cache)
        crowd = [model(ids).past_key_values for _ in range(16)]

        found = model(ids[:, 7:], past_key_values=cache).logits

    assert len({other.conversation.name for other in crowd}) == 16
    torch.testing.assert_close(found, whole(ids, position_ids=positions).logits[:, 7:], atol=1e-4, rtol=0)


def test_keys_and_quotas(halves, whole, tmp_path, monkeypatch):
    keys = write_keys(tmp_path, quota=PROMPT_COST + 4 * STEP_COST + 5)
    with served(halves(), keys=keys) as url:
        for wrong in (None, "", ACME[:-1], ACME.upper()):
            with pytest.raises(InputError, match=r"key is missing or wrong.*HOLDBACK_API_KEY"):
                load(halves(), url, wrong)
        assert httpx.get(f"{url}/health", trust_env=False).json() == {"status": "ok"}
        monkeypatch.setenv("HOLDBACK_API_KEY", f"{ACME}\n")
        deployed.assert_generates_alike(load(halves(), url, None), whole, prompts())

    with served(halves(), keys=keys) as url:
        with pytest.raises(RunError, match="has 5 tokens left, and the request needs 18"):
            generate(load(halves(), url), prompts())
        assert (tokens_left(halves(), url), tokens_left(halves(), url, BOLT)) == (5, 1_000_000)
    assert ACME.encode() not in b"".join(path.read_bytes() for path in tmp_path.glob("*.usage*"))


@pytest.mark.parametrize(
    ("family", "options", "cost"),
    [("llama", {"num_beams": 3}, 3 * (9 + 7)), ("mamba", {"num_beams": 3}, 3 * (9 + 7)), ("gemma2", {}, 9 + 7)],
)
def test_each_token_is_paid_for_once(family, options, cost, halves, tmp_path):
    with served(halves(family, 2), keys=write_keys(tmp_path, quota=1000)) as url:
        generate(load(halves(family, 2), url), prompts(padding=(2,)), tokens=8, **options)

        assert tokens_left(halves(family, 2), url) == 1000 - cost


def test_32_customers_at_once_get_their_own_answers(halves, whole, tmp_path):
    asked = [prompts(padding=(0, seed % 5), length=6 + seed % 7, seed=seed) for seed in range(32)]
    with served(halves(), keys=write_keys(tmp_path), cache_mib=1) as url:
        models = [load(halves(), url, key) for key in (ACME, BOLT)]
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            found = list(pool.map(generate, models * 16, asked))

    for answer, inputs in zip(found, asked, strict=True):
        assert_same(answer, generate(whole, inputs))


def test_a_finished_conversation_is_dropped(halves, monkeypatch):
    stores = []
    monkeypatch.setattr(
        "holdback.ship.serve.app.Conversations",
        lambda *args: stores.append(Conversations(*args)) or stores[0],
    )
    with served(halves()) as url:
        model = load(halves(), url)
        kept = generate(model, prompts())
        assert stores[0].nbytes > 0

        del kept
        gc.collect()
        model(torch.tensor([[3]]), use_cache=False)

        assert stores[0].nbytes == 0


def test_a_failure_inside_the_model_shows_no_prompt(halves, url, monkeypatch, caplog):
    def fail(_half, transcript, _past):
        raise ValueError(f"cannot take {transcript.tolist()}")

    monkeypatch.setattr(PrivateHalf, "run", fail)
    with pytest.raises(RunError, match="could not run this request") as raised:
        load(halves(), url)(torch.tensor([[123, 234]]))

    assert "ValueError" in caplog.text
    assert "234" not in caplog.text + raised.value.cause.replace(url, "")


def test_tls(halves, whole, tmp_path, monkeypatch):
    files = {"ssl_certfile": tmp_path / "cert.pem", "ssl_keyfile": tmp_path / "key.pem"}
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    kind = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    outputs = ["-out", files["ssl_certfile"], "-keyout", files["ssl_keyfile"]]
    subprocess.run(["openssl", "req", *kind, *subject, *outputs], check=True, capture_output=True)

    with served(halves(), tls=files) as url:
        with pytest.raises(RunError, match=r"CERTIFICATE_VERIFY_FAILED.*SSL_CERT_FILE"):
            load(halves(), url)
        monkeypatch.setenv("SSL_CERT_FILE", str(files["ssl_certfile"]))
        deployed.assert_generates_alike(load(halves(), url), whole, prompts())


def test_a_server_without_keys_answers_only_under_a_loopback_name(halves, url):
    with deployed.raw_client(halves(), url) as client:
        statuses = [
            client.get(wire.ABOUT_ROUTE, headers={"host": name}).status_code for name in ("localhost:1", "a.test")
        ]

    assert statuses == [200, 403]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Response("<html>Sign in</html>"), "does not answer as a private half does"),
        (Response(status_code=302, headers={"location": "/elsewhere"}), r"status 302"),
        (Response('{"format_version": 99}'), "Upgrade holdback"),
    ],
)
def test_another_kind_of_server_is_named_as_such(reply, message, halves):
    app = FastAPI()
    app.get(wire.ABOUT_ROUTE)(lambda: reply)

    with running(app) as url, pytest.raises(InputError, match=message):
        load(halves(), url)
