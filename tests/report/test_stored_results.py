"""A stored result opens whole, however it was saved since, or is refused in one line."""

import json
import random

import pytest

import holdback
from holdback.core.codec import to_json
from holdback.core.results import FORMAT_VERSION
from tests.support.refusals import assert_refused
from tests.support.stored import RESULTS, STORED, label

PLAN = STORED / "format-1" / "plan" / "result.json"


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


def in_todays_words(kind, place, leaf):
    renamed = {"copiers": "attacks", "copier": "attack", "relative": "base", "no_relative": "no_base"}
    place = tuple(renamed.get(key, key) for key in place)
    if place[-1] == "name" and leaf == "relative" and kind == "plan":
        return place, "align"
    if place[-2:] == ("settings", "base"):
        return (*place, 0), leaf
    if place[-3:-1] == ("settings", "other_bases"):
        return (*place[:-2], "base", place[-1] + 1), leaf
    return place, leaf


@pytest.mark.parametrize("path", RESULTS, ids=label)
def test_every_stored_value_is_read(path):
    read = leaves(json.loads(to_json(holdback.load_result(path))))
    stored = json.loads(path.read_text())
    expected = dict(
        in_todays_words(stored["kind"], *leaf) for leaf in leaves(stored).items() if leaf[0][-1] != "format_version"
    )
    if stored["format_version"] == 1:
        # No base is an empty list now, which has no leaf.
        expected = {place: leaf for place, leaf in expected.items() if place[-3:] != ("settings", "base", 0) or leaf}
    assert expected.items() <= read.items()


def test_an_old_requirement_that_is_no_attack_is_not_read_as_one():
    assessment = holdback.load_result(STORED / "format-1" / "split-hardened").assessment
    kinds = {each.name: each.kind for each in assessment.requirements}
    assert (kinds["base-equality"], kinds["boundary"]) == ("base", "attack")


def test_each_kind_of_this_format_has_a_sample():
    stored = {type(holdback.load_result(path)).__name__ for path in RESULTS if f"format-{FORMAT_VERSION}" in path.parts}
    assert stored == {name for name in holdback.__all__ if name.endswith("Result")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_a_windows_shell_saved(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(PLAN.read_text(), encoding=encoding, newline="\r\n")
    assert holdback.load_result(tmp_path / "plan.json") == holdback.load_result(PLAN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "not JSON"),
        (lambda _: "[" * 100_000, "not JSON"),
        (lambda _: "[1]", "not a holdback result"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "format 99.*Upgrade"),
        (lambda text: text.replace('"victim_loss"', '"loss_of_victim"'), "victim_loss is missing"),
        (lambda text: text.replace('"decision": "', '"decision": "un'), "decision has the wrong"),
    ],
)
def test_a_damaged_result(command, tmp_path, change, message):
    (tmp_path / "result.json").write_text(change(PLAN.read_text()))
    assert_refused(command("report ."), message)


def test_any_one_value_of_the_wrong_type_is_refused_by_name(tmp_path):
    for place in random.Random(0).sample(list(leaves(json.loads(PLAN.read_text()))), 40):
        content = holder = json.loads(PLAN.read_text())
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = {"not": "this"}
        (tmp_path / "result.json").write_text(json.dumps(content))
        with pytest.raises(holdback.InputError):
            holdback.load_result(tmp_path)


def test_todays_rules_for_options_are_not_run_on_stored_ones(tmp_path):
    content = json.loads((STORED / "format-1" / "audit-model" / "result.json").read_text())
    content["settings"]["target"] = "ckpt:100"
    (tmp_path / "result.json").write_text(json.dumps(content))
    assert holdback.load_result(tmp_path).settings.target == "ckpt:100"
    assert "ckpt:100" in holdback.report(tmp_path).read_text()


def test_the_bases_of_a_merge_become_one_list(tmp_path):
    content = json.loads(PLAN.read_text())
    content["settings"] |= {"base": "first", "other_bases": ["second", "third"]}
    (tmp_path / "result.json").write_text(json.dumps(content))
    assert holdback.load_result(tmp_path).settings.base == ("first", "second", "third")
