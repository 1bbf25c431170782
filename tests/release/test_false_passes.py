"""Tries to get a pass that is not earned, on the guide's llama.cpp behind guards that are set up wrongly."""

import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import holdback
from holdback.core.progress import SILENT
from holdback.decide.release import served_model, tracing
from holdback.guarding import asgi
from holdback.guarding.app import guarding
from holdback.guarding.keys import Keys
from holdback.guarding.options import GuardOptions
from holdback.reports import report_of
from tests.deployment.deployed import changed_copy
from tests.guard.servers import running
from tests.release.guide import NEXT_YEAR, exit_code_of

pytestmark = pytest.mark.needs("llama.cpp", "gguf-converter")

ACCEPT = f'accept = {{ by = "Security", until = {NEXT_YEAR} }}'


@pytest.fixture
def brief(monkeypatch):
    """For a test that needs no mark to be found in answers, which is most of a check's work."""
    monkeypatch.setattr(tracing, "_SAMPLE_SIZES", (64,))
    monkeypatch.setattr(served_model, "_MOST_PROMPTS", 2)


@pytest.fixture
def guard(vendor, monkeypatch):
    """Another guard before the guide's llama.cpp. `wrap` may change what it answers."""
    monkeypatch.setenv("HOLDBACK_UPSTREAM_KEY", Path("keys.toml.secrets/upstream").read_text())

    @contextmanager
    def start(wrap=lambda app: app, **flags):
        flags = {"keys": "keys.toml", "mark": "text-mark", "requests_per_minute": 100_000, **flags}
        if flags["keys"] is None:
            flags = {}
        options = GuardOptions.of({"upstream": f"http://127.0.0.1:{vendor.ports['8080']}", **flags})
        with guarding(options, SILENT) as app, running(wrap(app)) as url:
            yield url

    return start


def url_of(vendor):
    return f"http://127.0.0.1:{vendor.ports['8081']}/v1"


def check(*, audit=False, top='model = "./adapter"', **urls):
    """Each of these customers has an acceptance. Without `audit` that ends at once, and is inconclusive."""
    tables = [f'[customers.{name}]\ndeployment = "api"\nurl = "{url}"\n{ACCEPT}' for name, url in urls.items()]
    Path("holdback.toml").write_text("\n".join([top, 'data = ["data.jsonl"]', *tables]))
    return holdback.check(out="release", rate=1000, max_requests=None if audit else 1)


def obstacles(result):
    """Of the first customer, besides the audit that was cut short."""
    assert not result.passes
    return set(result.customers[0].obstacles) - {"inconclusive"}


def other_keys(tmp_path, old, new):
    shutil.copytree("keys.toml.secrets", tmp_path / "keys.toml.secrets")
    text = Path("keys.toml").read_text()
    assert old in text
    (tmp_path / "keys.toml").write_text(text.replace(old, new))
    return str(tmp_path / "keys.toml")


def test_a_guard_with_no_mark_names_nobody(guard, monkeypatch):
    monkeypatch.setattr(tracing, "_SAMPLE_SIZES", (2048,))
    with guard(mark=None) as url:
        assert obstacles(check(initech=url)) == {"untraced"}


def test_a_guard_with_no_keys_leaves_the_customer_to_the_servers_own_key(guard):
    with guard(keys=None) as url:
        assert obstacles(check(initech=url)) == {"refused"}


@pytest.mark.parametrize("needs_some_key", [False, True])
def test_a_gateway_that_lets_strangers_in_is_open_whatever_is_accepted(guard, needs_some_key):
    header = (b"authorization", f"Bearer {Keys(Path('keys.toml')).key_of('initech')}".encode())

    def as_initech(app):
        async def answer(scope, receive, send):
            headers = dict(scope.get("headers", ()))
            if header[0] in headers or not needs_some_key:
                scope = {**scope, "headers": list((headers | dict([header])).items())}
            return await app(scope, receive, send)

        return answer

    with guard(as_initech) as url:
        result = check(initech=url)
    assert "open" in obstacles(result)
    assert result.exit_code == 1


def test_no_acceptance_covers_a_shortcut_through_a_guard_that_marks(guard, brief):
    with guard(allow_schemas=True) as url:
        result = check(initech=url, audit=True)
    assert "shortcut" in obstacles(result)


@pytest.mark.parametrize(
    ("old", "new", "obstacle"), [("quota = 5", "quota = 55", "above-file"), ("[initech]", "[hooli]", "another-key")]
)
def test_a_guard_that_reads_another_keys_file_is_found_out(guard, brief, tmp_path, old, new, obstacle):
    with guard(keys=other_keys(tmp_path, old, new)) as url:
        assert obstacle in obstacles(check(initech=url))


def test_a_quota_that_is_stated_and_not_counted_is_no_limit(guard, brief):
    def stating(app):
        async def answer(scope, receive, send):
            if scope.get("path") != "/v1/usage":
                return await app(scope, receive, send)
            return await asgi.send_json(send, 200, {"name": "initech", "spent": 0, "quota": 10**6, "left": 10**6})

        return answer

    with guard(stating) as url:
        result = check(initech=url)
    assert "uncounted" in obstacles(result)
    assert result.checks[0].allowance.tokens is None


def test_two_guards_that_count_apart_give_each_key_its_quota_twice(guard, brief, vendor, tmp_path):
    with guard(usage=str(tmp_path / "usage")) as url:
        result = check(initech=url_of(vendor), globex=url)
    assert [each.allowance.tokens for each in result.checks] == [None, None]
    assert vendor.result.checks[1].allowance.tokens == 6_000_000


def test_the_server_must_run_the_model_that_is_priced(vendor, small, monkeypatch, tmp_path):
    monkeypatch.setattr(tracing, "_SAMPLE_SIZES", (64,))

    def reverse_the_head(tensors):
        return tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)}

    other = changed_copy(small.base, tmp_path / "other", reverse_the_head)
    result = check(top=f'model = "{other}"', initech=url_of(vendor))
    assert "other-served-model" in obstacles(result)


def test_a_revoked_or_spent_key_cannot_be_tested(vendor):
    holdback.customer_revoke("initech")
    spent = next(each.spent for each in holdback.customer_list() if each.name == "globex")
    holdback.customer_set("globex", quota=spent)
    result = check(initech=url_of(vendor), globex=url_of(vendor))
    assert [(each.passes, each.traceable) for each in result.customers] == [(False, False)] * 2
    assert obstacles(result) == {"no-key"}
    assert result.customers[1].server_evidence.limit == "untested"


def test_an_adapter_that_nobody_judged_fails_its_key(vendor, brief):
    holdback.customer_set("initech", adapters="secret-sauce")
    assert "unjudged-adapter" in obstacles(check(initech=url_of(vendor)))


def test_leaving_a_customer_out_of_the_file_is_said_everywhere(vendor):
    text = vendor.files["holdback.toml"].partition("[customers.initech]")[0]
    Path("holdback.toml").write_text(text)
    result = holdback.check(out="release", junit="release.xml", sarif="release.sarif")
    assert (result.passes, result.unlisted_keys) == (True, ("initech", "globex"))
    for name in ("release/sign-off.html", "release/report.html", "release.xml", "release.sarif"):
        assert "globex" in Path(name).read_text()
    assert "passes for the customers in the file" in report_of(result).headline


def test_with_no_keys_file_the_key_and_the_secret_come_from_the_environment(vendor, tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDBACK_API_KEY", Keys(Path("keys.toml")).key_of("initech"))
    monkeypatch.setenv("HOLDBACK_MARK_KEY", Path("keys.toml.secrets/mark").read_text())
    for name in ("adapter", "data.jsonl", "release"):
        (tmp_path / name).symlink_to(vendor.folder / name)
    monkeypatch.chdir(tmp_path)
    result = check(initech=url_of(vendor), globex=url_of(vendor))
    assert (obstacles(result), result.customers[0].traceable) == (set(), True)
    assert "another-key" in result.customers[1].obstacles


def test_the_printed_commands_run_and_clear_what_they_are_for(vendor, brief):
    holdback.customer_set("initech", no_quota=True)
    holdback.customer_revoke("globex")
    text = vendor.files["holdback.toml"]
    Path("holdback.toml").write_text(text.replace('copy = "for-acme/model"', ""))
    report = report_of(holdback.check(out="release", rate=1000, max_requests=1))
    commands = [shlex.split(line) for line in (report.command, *report.then)]
    assert {exit_code_of(words) for words in commands} == {0}

    Path("holdback.toml").write_text(text.replace("for-acme", commands[0][-1]))
    result = holdback.check(out="release", rate=1000, max_requests=1, previous="release")
    assert result.customers[0].passes
    assert [each.server_evidence.limit for each in result.customers[1:]] == ["counted", "counted"]
    assert "acme went from “leaks; does not pass” to “leaks; accepted”" in report_of(result).details[0]


def test_no_pass_outlives_a_failed_run_or_its_acceptance(vendor):
    text = vendor.files["holdback.toml"].partition("[customers.initech]")[0]
    Path("holdback.toml").write_text(text)
    check_line = ["holdback", "check", "--out", "old", "--junit", "old.xml"]
    assert exit_code_of(check_line) == 0
    assert exit_code_of(["holdback", "report", "old", "--exit-code"]) == 0

    stored = json.loads(Path("old/result.json").read_text())
    stored["customers"][0]["accept"]["until"] = "2020-01-01"
    Path("old/result.json").write_text(json.dumps(stored))
    assert exit_code_of(["holdback", "report", "old", "--exit-code"]) == 1
    assert "Signature" not in Path("old/sign-off.html").read_text()

    assert exit_code_of(check_line) == 0
    Path("holdback.toml").write_text(text + "acept = 1")
    assert exit_code_of(check_line) == 2
    assert [name for name in ("old/sign-off.html", "old/report.html", "old.xml") if Path(name).exists()] == []
    assert exit_code_of(["holdback", "report", "old", "--exit-code"]) == 2
