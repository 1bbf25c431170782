"""A key reaches only the server that it was given for, and a suspect does not learn who is asking."""

import json
from urllib.parse import quote

import httpx
import pytest

import holdback
from holdback.auditing.server.session import checked_address, suspect_server
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.dialects.credentials import upstream_key
from holdback.ship.serve.client import SplitClient
from holdback.trace.match.texts import open_generator
from holdback.trace.options import MatchOptions
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import Answer, hosted, refusal
from tests.support.standins.servers import Compatible
from tests.support.surveys import said

KEYS = {f"HOLDBACK_{name}_KEY": f"{name.lower()}/0123456789+abcdef" for name in ("API", "UPSTREAM", "SUSPECT", "MARK")}
CALLER, UPSTREAM, SUSPECT, _ = KEYS.values()
FAR = "http://server.example/v1"


@pytest.fixture(autouse=True)
def keys(monkeypatch, tmp_path):
    for variable, key in KEYS.items():
        monkeypatch.setenv(variable, key)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    (netrc := tmp_path / ".netrc").write_text("default login owner password from-netrc\n")
    monkeypatch.setenv("NETRC", str(netrc))


@pytest.fixture
def far(monkeypatch):
    """A stand-in that answers for every host in this process, so that no socket is opened."""
    standin = Compatible()
    standin.proxied = []

    def answer(transport, request):
        standin.proxied.append("Proxy" in type(transport._pool).__name__)
        path, body = request.url.path, json.loads(request.content or "null")
        standin.got.append((path, body, dict(request.headers)))
        try:
            return httpx.Response(200, json=standin.answer(path, body))
        except Answer as refused:
            return httpx.Response(refused.status, json=refused.body)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    return standin


def keys_sent(standin):
    return {httpx.Headers(headers).get("Authorization") for *_, headers in standin.got}


def ask_suspect(url):
    settings = MatchOptions.of({"model": "mine", "url": url, "authorized": True, "rate": 1e6})
    with suspect_server(checked_address(url, settings.server), settings.server, Vocabulary(), 0) as server:
        open_generator(server, settings.server).generate("A", tokens=1, temperature=1)


def test_an_audit_sends_the_callers_key_and_no_other():
    with hosted(standin := Compatible()) as url:
        holdback.audit(url, budget=30, rate=1e6)
    assert keys_sent(standin) == {f"Bearer {CALLER}"}


@pytest.mark.parametrize("has_key", [False, True])
def test_a_suspect_gets_only_its_own_key_and_nothing_that_names_holdback(model, monkeypatch, has_key):
    if not has_key:
        monkeypatch.delenv("HOLDBACK_SUSPECT_KEY")
    with hosted(standin := Compatible(Engine(32, 934), gives_ids=True, cap=10**6)) as url:
        assert holdback.match(model.file, url, rate=1e6).relation == "different"
    assert keys_sent(standin) == {f"Bearer {SUSPECT}" if has_key else None}
    assert "holdback" not in str(standin.got).lower()
    with httpx.Client() as plain:
        usual = {*plain.headers, "host", "content-type", "content-length", "authorization"}
        assert {name.lower() for *_, headers in standin.got for name in headers} <= usual
        assert {headers["User-Agent"] for *_, headers in standin.got} == {plain.headers["user-agent"]}


def test_a_suspect_that_wants_a_key_is_not_blamed_on_the_callers(model):
    standin = Compatible()
    standin.before = lambda *_: refusal("no key", 401)
    with hosted(standin) as url:
        reasons = " ".join(holdback.match(model.file, url, rate=1e6).reasons)
    assert ("HOLDBACK_SUSPECT_KEY" in reasons, "HOLDBACK_API_KEY" in reasons) == (True, False)


def test_a_suspect_elsewhere_cannot_know_the_prompts_or_seeds_in_advance(far):
    runs = []
    for _ in range(2):
        far.got.clear()
        ask_suspect(FAR)
        runs.append({*(body["prompt"] for body in far.bodies[:-1]), far.bodies[-1]["seed"]})
    assert not runs[0] & runs[1]


def test_the_built_in_text_is_not_sent_to_a_suspect_elsewhere(model, far):
    with pytest.raises(holdback.InputError, match="Give --data"):
        holdback.match(model.checkpoint, FAR, authorized=True, no_base=True)
    assert far.got == []


@pytest.mark.parametrize(
    ("scheme", "key", "proxied"), [("http", CALLER, False), ("http", "", True), ("https", CALLER, True)]
)
def test_a_proxy_is_used_only_where_it_cannot_read_a_key(far, monkeypatch, scheme, key, proxied):
    monkeypatch.setenv("HOLDBACK_API_KEY", key)
    monkeypatch.setenv("ALL_PROXY", "http://proxy.example")
    holdback.audit(url := f"{scheme}://server.example", authorized=True, budget=3, rate=1e6)
    with pytest.raises(holdback.InputError):
        SplitClient(url, "split").about()
    assert far.proxied == [proxied] * 4


def test_a_suspect_is_never_asked_around_the_proxy_that_may_hide_the_owner(far, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://proxy.example")
    with pytest.raises(holdback.InputError, match="could read HOLDBACK_SUSPECT_KEY"):
        ask_suspect(FAR)
    ask_suspect(FAR.replace("http", "https"))
    assert set(far.proxied) == {True}


@pytest.mark.parametrize("spelling", [CALLER, CALLER.replace("/", "\\/"), quote(CALLER, safe="")])
def test_a_key_that_a_server_quotes_reaches_no_message(spelling):
    standin = Compatible()
    standin.before = lambda *_: Answer(400, f'{{"error": {{"code": "no", "message": "Not {spelling}"}}}}')
    with hosted(standin) as url:
        reasons = said(holdback.audit(url, route="/v1/completions", rate=1e6))
        with pytest.raises(holdback.InputError) as raised:
            SplitClient(url, "split").about()
    for message in (reasons, str(raised.value)):
        assert ("Not [key]" in message, "0123456789" in message) == (True, False)


def test_the_client_of_a_split_follows_no_redirect():
    with hosted(other := Compatible()) as elsewhere, hosted(standin := Compatible()) as url:
        standin.before = lambda path, _: Answer(307, "", {"Location": elsewhere + path})
        with pytest.raises(holdback.InputError, match="307"):
            SplitClient(url, "split").about()
    assert (keys_sent(standin), other.got) == ({f"Bearer {CALLER}"}, [])


def test_a_callers_key_is_not_sent_to_an_upstream_elsewhere(monkeypatch):
    assert upstream_key(loopback=True) == upstream_key(loopback=False) == UPSTREAM
    monkeypatch.delenv("HOLDBACK_UPSTREAM_KEY")
    assert upstream_key(loopback=True) == CALLER
    with pytest.raises(holdback.InputError, match="HOLDBACK_UPSTREAM_KEY"):
        upstream_key(loopback=False)
