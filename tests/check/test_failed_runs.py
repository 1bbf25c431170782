"""No pass of an earlier run survives a failed one, and a server's requests have a limit of their own."""

import pytest

import holdback
from tests.release.made_up import release, with_weights
from tests.support import made_up
from tests.support.refusals import assert_refused
from tests.support.students import write_keys

OUTPUTS = ("run/result.json", "run/report.html", "run.xml", "run.sarif")
FILE = 'deployment = "hosted"\nkeys = "keys.toml"\nout = "run"\njunit = "run.xml"\nsarif = "run.sarif"\n'


@pytest.fixture
def line(tuned, tiny_folder, command, tmp_path):
    """A check that has passed, with its outputs named in holdback.toml."""
    (tmp_path / "holdback.toml").write_text(FILE)
    write_keys(tmp_path)
    passing = f"check {tuned(tiny_folder(), 'model', [0])} --base {tiny_folder()} --quiet"
    assert command(passing).code == 0
    assert left(tmp_path) == list(OUTPUTS)
    return passing


def left(folder):
    return [name for name in OUTPUTS if (folder / name).exists()]


@pytest.mark.parametrize(
    ("flags", "in_file"),
    [("--data absent.jsonl", ""), ("--epsilon 7", ""), ("--no-such-flag", ""), ("", "not toml"), ("", "sede = 1")],
)
def test_a_failed_check_leaves_no_pass(line, command, tmp_path, flags, in_file):
    (tmp_path / "holdback.toml").write_text(FILE + in_file)

    assert command(f"{line} {flags}").code == 2

    assert left(tmp_path) == []
    assert command("report run --exit-code").code != 0
    assert holdback.load_result(tmp_path / "run" / "earlier" / "result-1.json").verdict == "holds"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("--junit", "--junt"), ("--out ", "--otu="), ("--sarif", "-sarif"), ("check", "chek"), ("--config", "--confg")],
)
def test_nor_does_a_mistake_in_the_word_that_names_the_outputs(line, command, tmp_path, right, wrong):
    (tmp_path / "holdback.toml").rename(tmp_path / "ci.toml")
    outputs = "--config ci.toml" if right == "--config" else "--out run --junit run.xml --sarif run.sarif"

    assert command(f"check model {outputs}".replace(right, wrong)).code == 2

    assert left(tmp_path) == []


@pytest.mark.parametrize("broken", [FILE.encode("utf-16"), FILE.replace('"', "").encode()], ids=["utf-16", "unquoted"])
def test_nor_does_a_mistake_in_the_lines_that_name_the_outputs(line, command, tmp_path, broken):
    (tmp_path / "holdback.toml").write_bytes(broken)
    assert (command(line).code, left(tmp_path)) == (2, [])


@pytest.mark.parametrize("edit", [("]", ""), ("./one", "./absent"), ("\n", "\nepsilon = 7\n"), ("model", "modle")])
def test_without_out_an_edit_that_breaks_the_file_leaves_no_sign_off(command, monkeypatch, tmp_path, edit):
    text = 'model = "./one"\n[customers.acme]\ndeployment = "whole"'
    with monkeypatch.context() as patch:
        patch.setattr("holdback.decide.release.run.run_release", lambda *_, **__: release(with_weights()))
        for name, flags in (("holdback.toml", ""), ("other.toml", "--config other.toml")):
            (tmp_path / name).write_text(text)
            assert command(f"check {flags}").code == 0
            if not flags:
                (folder,) = (tmp_path / "holdback-runs").glob("check-one-*")
    (tmp_path / "holdback.toml").write_text(text.replace(*edit, 1))

    assert command("check").code == 2

    assert [name for name in ("sign-off.html", "report.html", "result.json") if (folder / name).exists()] == []
    # That of the other file stays.
    assert len(list(tmp_path.glob("holdback-runs/*/sign-off.html"))) == 1


def test_nor_does_a_mistyped_keyword(line, tmp_path):
    with pytest.raises(TypeError, match="sede"):
        holdback.check("model", sede=1)
    assert left(tmp_path) == []


def test_the_pass_is_gone_before_the_run_starts_so_a_kill_cannot_keep_it(line, monkeypatch, tmp_path):
    def killed(*_, **__):
        assert left(tmp_path) == []
        raise KeyboardInterrupt

    monkeypatch.setattr("holdback.decide.check.run.run_check", killed)
    with pytest.raises(KeyboardInterrupt):
        holdback.check("model")


def test_the_next_check_still_compares_with_it_and_an_equal_result_is_kept_once(line, command, tmp_path):
    assert command(line).code == 0
    assert not (tmp_path / "run" / "earlier").exists()
    assert command(f"{line} --data absent.jsonl").code == 2

    assert command(f"{line} --previous run").code == 0

    assert holdback.load_result(tmp_path / "run").previous.assessment.verdict == "holds"


@pytest.mark.parametrize(
    "failing",
    [
        "verify ./absent --private 0 --junit run.xml",
        "sweep ./absent",
        "audit ./absent",
        "split ./absent --private 0",
        "match ./absent ./gone",
    ],
)
def test_every_command_with_a_verdict_does_the_same(line, command, tmp_path, failing):
    assert command(f"{failing} --out run").code == 2
    assert left(tmp_path) == (["run.sarif"] if "--junit" in failing else ["run.xml", "run.sarif"])


def test_a_failed_report_leaves_no_old_decision(line, command, tmp_path):
    assert command("report run --deployment hosted --exit-code").code == 0
    assert command("report run absent --exit-code").code == 2
    assert not (tmp_path / "release.html").exists()


def test_inputs_and_others_files_are_left_alone(line, command, tmp_path):
    (tmp_path / "pytest.xml").write_text('<testsuite name="pytest"/>')
    assert_refused(command("split model --private 0 --verified run --out run"), "own folder")
    assert command("split model --private 0 --verifed run --out run").code == 2
    assert command("verify ./absent --private 0 --junit pytest.xml").code == 2
    assert (left(tmp_path), (tmp_path / "pytest.xml").exists()) == (list(OUTPUTS), True)


def test_a_budget_of_tokens_is_no_limit_on_requests(command, monkeypatch, tmp_path):
    limits = []

    def audit(settings, *_):
        limits.append(settings.server.budget)
        return made_up.audit("leaks")

    monkeypatch.setattr("holdback.decide.check.run.audit_server", audit)
    (tmp_path / "holdback.toml").write_text('model = "m"\nbudget = 1_000_000\nurl = "http://127.0.0.1:1"\n')

    command("check --deployment api")
    command("check --deployment api --max-requests 70")

    command("check --deployment api --budget 70")

    assert limits == [5000, 70, 5000]
