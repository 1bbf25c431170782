"""`check` on a tiny fine-tune: its verdicts, its file of settings, and what it writes for CI."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import torch

import holdback
from tests.support import plain, tiny
from tests.support.refusals import assert_refused
from tests.support.students import write_keys

QUICK = "--budget 3000 --scoring-rows 12 --batch-tokens 256 --device cpu"


@pytest.fixture(scope="module")
def hardened(trained, tmp_path_factory):
    """The base with the victim's first layer, and the same with one public value changed."""
    network, root = plain.load(trained.base), tmp_path_factory.mktemp("hardened")
    network.model.layers[0].load_state_dict(plain.load(trained.victim).model.layers[0].state_dict())
    tiny.save(network, root / "equal")
    with torch.no_grad():
        network.model.layers[3].mlp.up_proj.weight[0, 0] += 1e-4
    tiny.save(network, root / "changed")
    return root


@pytest.fixture(scope="module")
def leaking(trained, tmp_path_factory):
    root = tmp_path_factory.mktemp("leaking")
    flags = {"budget": 3000, "scoring_rows": 12, "data": trained.data, "base": trained.base, "device": "cpu"}
    files = {"junit": root / "check.xml", "sarif": root / "check.sarif", "out": root / "run"}
    return root, holdback.check(trained.victim, deployment="split", private=0, **flags, **files)


def test_it_stops_at_the_first_leak_which_costs_no_query(leaking):
    root, result = leaking
    assert result.verdict == "leaks"
    assert [(attack.name, attack.query_tokens) for attack in result.verification.attacks] == [("align", 0)]
    assert holdback.load_result(root / "run") == result
    page = (root / "run" / "report.html").read_text()
    assert re.search(
        "<h1>A split with layer 0 private leaks: in the attack align, a copy recovers .* with no query", page
    )
    assert re.search("holdback plan .*--base .* --data .* --need tuning", page)
    assert sum("known without it" in line for line in result.not_tried) == 1
    assert result.date in page
    assert (root / "run" / ".gitignore").read_text() == "*\n"


def test_junit_and_sarif_name_the_leak(leaking):
    root, _ = leaking
    failed = [case.get("name") for case in ElementTree.parse(root / "check.xml").iterfind(".//failure/..")]
    findings = json.loads((root / "check.sarif").read_text())["runs"][0]["results"]
    assert failed == ["align", "distil"]
    assert ElementTree.parse(root / "check.xml").find(".//error") is None
    assert [(finding["ruleId"], finding["level"]) for finding in findings] == [
        ("split/align", "error"),
        ("split/distil", "error"),
    ]


@pytest.mark.needs("sarif-schema")
def test_sarif_fits_its_schema(leaking, trained, tmp_path):
    schema = os.environ["HOLDBACK_SARIF_SCHEMA"]
    holdback.check(trained.victim, deployment="whole", sarif=tmp_path / "whole.sarif")
    for path in (leaking[0] / "check.sarif", tmp_path / "whole.sarif"):
        jsonschema.validate(json.loads(path.read_text()), json.loads(Path(schema).read_text()))
    assert "AISVS C11.3" in (tmp_path / "whole.sarif").read_text()


def test_a_hardened_model_gives_nothing_away_by_its_layers_until_one_value_changes(
    hardened, trained, command, tmp_path
):
    line = f"--deployment hosted --base {trained.base} --data {trained.data} {QUICK} --json"
    unlimited = json.loads(command(f"check {hardened / 'equal'} {line}").out)["assessment"]["requirements"]
    assert [(each["name"], each["verdict"]) for each in unlimited] == [("base-equality", "holds"), ("distil", "leaks")]
    line += f" --keys {write_keys(tmp_path)}"
    for layers in ("--private 0", "--private 0-1", ""):
        done = command(f"check {hardened / 'equal'} {layers} {line}")
        assert (done.code, json.loads(done.out)["verification"]) == (0, None)
    changed = json.loads(command(f"check {hardened / 'changed'} --private 0 {line} --budget 200").out)
    assert changed["base_equality"]["differing"] == 1
    assert "base-equality" not in [each["name"] for each in changed["assessment"]["requirements"]]
    assert changed["verification"] is not None


def test_a_customer_of_a_hardened_split_still_copies_it(hardened, trained, command, tmp_path):
    flags = f"--base {trained.base} --data {trained.data} --outputs text --keys {write_keys(tmp_path)} {QUICK}"
    done = command(f"check {hardened / 'equal'} --deployment split {flags}")
    assert done.code == 1
    assert "boundary" in done.out


def test_the_file_gives_the_flags_and_the_command_line_wins(hardened, trained, command, tmp_path):
    shutil.copytree(hardened / "equal", tmp_path / "ci" / "model")
    write_keys(tmp_path / "ci")
    lines = ['model = "model"', f"base = ['{trained.base}']", 'deployment = "whole"', "private = [0]", "epsilon = 0.1"]
    (tmp_path / "ci" / "holdback.toml").write_text(
        "\r\n".join([*lines, 'keys = "keys.toml"', 'out = "run"', "keep-going = false"]), "utf-8-sig"
    )
    assert command("check --config ci/holdback.toml").code == 1
    assert command("check --config ci/holdback.toml --deployment hosted --epsilon 0.2").code == 0
    assert holdback.load_result(tmp_path / "ci" / "run").settings.epsilon == 0.2
    (tmp_path / "holdback.toml").write_text('[check]\nmodel = "ci/model"\ndeployment = "whole"\njson = true\n')
    assert json.loads(command("check").out)["verdict"] == "leaks"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('deploymnet = "api"', "no flag of.*Did you mean deployment"),
        ("deployment = split", "not valid TOML"),
        ('budget = "many"', "budget to 'many'. Give a whole number"),
        ('keep_going = "no"', "true or false"),
        ("no-base = true\nno_base = true", "twice"),
        ("trust_remote_code = true", "needs your own word"),
        ("format_version = 99", "Upgrade"),
        ('format_version = "1"', "without quotes"),
        ('deployment = "whole"', "No model is named"),
        ('model = "m"', "No deployment is named"),
        ('model = "m"\ndeployment = "cloud"', "one of: whole, split, hosted, api"),
        ('model = "m"\ndeployment = "api"', "Give --url"),
    ],
)
def test_a_bad_file(command, tmp_path, text, message):
    (tmp_path / "holdback.toml").write_text(text)
    assert_refused(command("check"), message)


def test_it_compares_with_the_last_version(leaking, hardened, trained, command, tmp_path):
    line = f"check {hardened / 'equal'} --private 0 --base {trained.base} --data {trained.data} {QUICK}"
    line += f" --keys {write_keys(tmp_path)}"
    assert command(f"{line} --deployment hosted --out run").code == 0
    assert_refused(command(f"{line} --deployment hosted --previous {leaking[0] / 'run'}"), "check of the split")
    done = command(
        f"{line} --deployment hosted --out run --previous run".replace(str(hardened / "equal"), str(trained.victim))
    )
    assert done.code == 1
    assert "worse than the previous check" in done.out
    assert holdback.load_result(tmp_path / "run" / "earlier" / "result-1.json").verdict == "holds"


def test_other_files_are_not_overwritten(trained, command, tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    assert_refused(command(f"check {trained.victim} --deployment whole --sarif notes.json"), "would be overwritten")
    assert_refused(command(f"check {trained.victim} --deployment whole --sarif a --junit ./a"), "the same file")


@pytest.mark.needs("actionlint")
def test_the_workflow_in_the_docs_passes_actionlint(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    (tmp_path / "release.yml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    done = subprocess.run(["actionlint", "release.yml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
