"""The audit is for one's own server: where it may go, how fast, and what it keeps."""

import json
import sqlite3
import zlib

import httpx
import pytest

import holdback
from holdback.dialects.transport import parse_address
from tests.support.refusals import assert_refused
from tests.support.standins.hosting import Answer, hosted, refusal
from tests.support.standins.servers import Compatible
from tests.support.surveys import findings, said, verdict_there

KEY = "sk-0123456789abcdef"


@pytest.fixture
def offline(monkeypatch):
    """Answers every request in this process with `reply`, so that no socket is opened."""

    def answer(_, request):
        answer.got.append(request)
        return answer.reply()

    answer.got, answer.reply = [], lambda: httpx.Response(404)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    return answer


@pytest.mark.parametrize("host", ["192.0.2.1", "0.0.0.0", "[2001:db8::1]", "localhost.example", "127.0.0.1.example"])
def test_only_loopback_is_asked_without_the_users_word(host):
    with pytest.raises(holdback.InputError, match="--authorized"):
        parse_address(f"http://{host}/v1", authorized=False)
    assert not parse_address(f"http://{host}/v1", authorized=True).loopback


@pytest.mark.parametrize(
    ("path", "root", "api"),
    [("", "", "/v1"), ("/v1/", "", "/v1"), ("/v1/chat/completions", "", "/v1"), ("/llm/v2", "/llm", "/llm/v2")],
)
def test_an_address_may_be_given_as_people_copy_it(path, root, api):
    for host in ("localhost:8080", "127.0.0.2", "[::1]:8080"):
        address = parse_address(f"http://{host}{path}", authorized=False)
        assert (address.origin, address.root, address.api) == (f"http://{host}", root, api)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit", "Missing argument"),
        ("audit https://server.example/v1", "--authorized"),
        ("match absent.gguf https://server.example/v1", "--authorized"),
        ("audit ftp://127.0.0.1", "not an http or https address"),
        ("audit http://127.0.0.1:99999", "address"),
        ("audit localhost:8080/v1", "http://localhost:8080/v1"),
        (f"audit http://me:{KEY}@127.0.0.1", "HOLDBACK_API_KEY"),
        (f"audit http://127.0.0.1/v1?key={KEY}", "HOLDBACK_API_KEY"),
        ("audit http://127.0.0.1 --budget 0", "--budget is 0"),
        ("audit http://127.0.0.1 --rate nan", "--rate is nan"),
        ("audit http://127.0.0.1 --price -1", "--price is -1"),
        ("audit http://127.0.0.1 --route /other", "not a route"),
        ("audit http://127.0.0.1 --defences", "--defences is for the audit of a model"),
        ("audit http://127.0.0.1 --weights absent.gguf", "There is no file"),
        ("audit some/model --dry-run", "--dry-run is for the audit of a server"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(command, offline, tmp_path, line, message):
    done = command(f"{line} --quiet")
    assert_refused(done, message)
    assert offline.got == []
    assert KEY not in done.err + str(list(tmp_path.rglob("*")))


def test_with_the_users_word_the_address_is_asked(offline):
    result = holdback.audit("https://server.example/v1", authorized=True)
    assert (result.verdict, "--authorized" in result.command) == ("inconclusive", True)
    assert {request.url.host for request in offline.got} == {"server.example"}


@pytest.mark.parametrize("target", ["http://other.example/", "//other.example/", "http://127.0.0.1:2/", "http://["])
def test_no_redirect_to_another_server_is_followed(offline, target):
    offline.reply = lambda: httpx.Response(307, headers={"Location": target})
    result = holdback.audit("http://127.0.0.1:1/v1")
    assert result.verdict == "inconclusive"
    assert {request.url.netloc for request in offline.got} == {b"127.0.0.1:1"}


def test_a_redirect_within_the_server_is_followed(audit):
    standin = Compatible()
    standin.before = lambda path, body: (
        Answer(200, standin.answer(path[:-1], body)) if path[-1] == "/" else Answer(307, "", {"Location": f"{path}/"})
    )
    assert verdict_there(audit(standin)) == "holds"


def test_it_names_itself_and_keeps_to_the_default_rate(waits):
    with hosted(standin := Compatible()) as url:
        holdback.audit(url, budget=40)
    assert {headers["User-Agent"].split()[0] for *_, headers in standin.got} == {f"holdback/{holdback.__version__}"}
    assert len(waits) > 20
    assert 0.04 < max(waits) <= 0.05


def test_a_proxy_in_the_environment_is_not_used_for_loopback(audit, monkeypatch):
    with hosted(proxy := Compatible()) as address:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, address.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert verdict_there(audit(Compatible())) == "holds"
    assert proxy.got == []


def test_a_dry_run_sends_only_the_probes_and_foresees_the_cost(audit):
    settings = {"bias": "applied", "values": "processed", "meta": {"n_embd": 16}}
    dry, real = audit(probed := Compatible(**settings), dry_run=True), audit(asked := Compatible(**settings))
    assert (dry.verdict, dry.hidden_size, dry.span) == ("leaks", None, None)
    assert asked.bodies[: len(probed.bodies)] == probed.bodies
    assert len(asked.got) - len(probed.got) == real.server_findings.measurement.cost.requests
    assert dry.server_findings.forecast.cost.requests == pytest.approx(len(asked.got) - len(probed.got), rel=0.25)


def test_the_key_is_sent_and_reaches_no_file_or_output(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOLDBACK_API_KEY", KEY)
    standin = Compatible(bias="applied", values="processed")
    standin.before = lambda _, body: body and "echo" in body and refusal(f"Bearer {KEY} may not echo")
    standin.edit = lambda reply, _: reply.update(user=KEY)
    with hosted(standin) as url:
        done = command(f"audit {url} --budget 400 --out run")
    assert {headers["Authorization"] for *_, headers in standin.got} == {f"Bearer {KEY}"}
    database = sqlite3.connect(tmp_path / "run/holdback-state/server/journal.sqlite")
    kept = [zlib.decompress(body) for (body,) in database.execute("SELECT body FROM answers")]
    database.close()
    kept += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert KEY not in done.out + done.err + b"".join(kept).decode(errors="replace")
    assert "$HOLDBACK_API_KEY" in findings(holdback.load_result(tmp_path / "run"))["top_k_bias"].curl


def test_a_server_with_several_models_needs_one_named(audit):
    standin = Compatible()
    standin.before = lambda path, _: path == "/v1/models" and Answer(200, {"data": [{"id": "a"}, {"id": "b"}]})
    with pytest.raises(holdback.InputError, match=r"2 models \(a, b\).*--served-model"):
        audit(standin)
    assert verdict_there(audit(standin, served_model="b")) == "holds"
    assert {body["model"] for body in standin.bodies} == {"b"}


def test_a_servers_words_stay_text_on_the_page_and_the_terminal(command, tmp_path):
    standin = Compatible()
    standin.model = "<script>'$(x)'\x1b[2J"
    standin.before = lambda _, body: body and "echo" in body and refusal(standin.model, 500)
    with hosted(standin) as url:
        done = command(f"audit {url} --route /v1/completions --out run")
    assert (done.code, "\x1b" in done.out) == (3, False)
    assert "<script>" not in (tmp_path / "run/report.html").read_text()
    assert "<script>" in said(holdback.load_result(tmp_path / "run"))
    assert json.loads((tmp_path / "run/result.json").read_text())["server_findings"]["served_model"] == standin.model
