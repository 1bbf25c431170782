"""Files of an earlier format, rewritten as they are loaded. No other code knows an old shape.

Each step takes the parsed JSON of one format to that of the next. It touches only what it finds in the expected form,
and leaves a damaged file for the decoder to refuse by the name of its field.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

Content = dict[str, Any]

_ADDED_SETTINGS: dict[str, Content] = {
    "plan": {"need": "answers"},
    "sweep": {"baselines": False},
    "audit": {"base": []},
    "mark": {"base": [], "text": False, "keys": None},
    "split": {"base": [], "no_base": False},
}
"""Options that a page speaks of and some results of format 1 lack, with the values that those runs had."""
_REQUIREMENT_KINDS = {
    "base-equality": "base",
    "public-base": "base",
    "server-audit": "audit",
    "model-audit": "audit",
    "weights": "weights",
}
"""By name. All other requirements of format 1 are attacks."""


def migrate_result(content: Content) -> Content:
    """Changes `content` in place."""
    if content["format_version"] == 1:
        _result_to_2(content)
    return content


def migrate_config(entries: Iterable[tuple[str, Any]], version: int) -> list[tuple[str, Any]]:
    """The keys and values of a `holdback.toml`."""
    renamed = {"no_relative": "no_base", "no-relative": "no-base"} if version == 1 else {}
    return [(renamed.get(key, key), value) for key, value in entries]


def _result_to_2(result: Content) -> None:
    result["format_version"] = 2
    kind = result.get("kind")
    for settings in _records(result, "settings"):
        _settings_to_2(settings, kind)
    _rename(result, "copiers", "attacks")
    _rename(result, "relative", "base")
    for trial in _records(result, "search", "sets"):
        _rename(trial, "copiers", "attacks")
    for correlation in _records(result, "correlations"):
        _rename(correlation, "copier", "attack")
    for findings in _records(result, "model_findings"):
        for defence in _records(findings, "defences", "recommended"):
            for attempt in _records(defence, "attempts"):
                _rename(attempt, "copier", "attack")
    for holder in (result, *_records(result, "previous")):
        for assessment in _records(holder, "assessment", "hosted_assessment"):
            for requirement in _records(assessment, "requirements"):
                requirement.setdefault("kind", _REQUIREMENT_KINDS.get(str(requirement.get("name")), "attack"))

    settings = next(_records(result, "settings"), {})
    if kind == "plan":
        _plan_to_2(result, settings)
    if kind in ("verify", "sweep"):
        _evaluation_to_2(result, settings)
    if kind == "check":
        result["outputs"] = settings.get("outputs")
        for run in _records(result, "plan", "verification", "audit"):
            _result_to_2(run)
    _bases_to_2(result)


def _plan_to_2(plan: Content, settings: Content) -> None:
    for attack in _records(plan, "attacks", "base_curve", "boundary_fit"):
        if attack.get("name") == "relative":
            attack["name"] = "align"
            attack.setdefault("base", plan.get("base"))
        attack["layers"] = attack.get("layers") or plan.get("private_layers") or []
        with suppress(KeyError, TypeError):
            _add_verdict(attack, settings["epsilon"], plan["full_score"])


def _add_verdict(attack: Content, epsilon: float, fresh_loss: float) -> None:
    """Format 1 did not store which attacks of a plan leak. This is the rule by which it was read."""
    tolerance = 0.9 if attack.get("query_tokens") else min(epsilon, 0.25)
    recovery, stderr = attack["recovery"], attack["stderr"]
    if recovery is None or recovery <= tolerance or attack["loss"] >= (attack["victim_loss"] + fresh_loss) / 2:
        return
    if stderr is not None and recovery - 2 * stderr > tolerance:
        attack["verdict"] = "leaks"
    else:
        attack["check"] = "few-rows"


def _evaluation_to_2(result: Content, settings: Content) -> None:
    result["conditions"] = {
        "deployment": settings.get("deployment"),
        "outputs": settings.get("outputs"),
        "epsilon": settings.get("epsilon"),
        "rates_searched": settings.get("learning_rate") is None and settings.get("preset") != "paper",
        "is_control": settings.get("private") == "everything",
        "chosen_attacks": settings.get("attacks"),
    }
    for holder in (result, *_records(result, "search", "sets")):
        for attack in _records(holder, "attacks"):
            _add_traits(attack, settings.get("deployment") == "split")


def _bases_to_2(result: Content) -> None:
    """The first release never asked the hub, so a base is known to be public only if the owner named it."""
    kind = result.get("kind")
    given = _given_bases(result)
    for plan in _records(result, "plan"):
        given = given or _given_bases(plan)

    if kind in ("plan", "verify", "sweep") and result.get("base_status") is None:
        result["base_status"] = "named" if result.get("base") else "unknown"
    for equality in _records(result, "base_equality", "equality"):
        if "public" not in equality and equality.get("base") in given:
            equality.update(public="yes", ground="owner")
    for base in _records(result, "bases"):
        base.setdefault("public", base.get("name") in given)
    if kind in ("verify", "sweep") and result.get("base"):
        stated = [{"name": name, "named_by": "owner", "public": "yes", "ground": "owner"} for name in given]
        inferred = {"name": result["base"], "named_by": "card", "public": "unknown", "ground": "unrecorded"}
        result.setdefault("ancestry", {"ancestors": stated or [inferred]})
    for findings in _records(result, "server_findings"):
        if findings.get("head_is_public") and given:
            weights = result["settings"].get("weights")
            is_the_model_itself = isinstance(weights, str) and PurePath(weights) == PurePath(given[0])
            result.setdefault("public_base", None if is_the_model_itself else given[0])


def _given_bases(result: Content) -> list[str]:
    names = next(_records(result, "settings"), {}).get("base")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _add_traits(attack: Content, is_split: bool) -> None:
    """Format 1 left most traits of the built-in attacks to be known from their names."""
    name = attack.get("name")
    if name in ("align", "boundary-relative", "relative", "relative-lora", "relative-full"):
        attack["base_use"] = "needed"
    if name in ("boundary-distil", "adaptive"):
        attack["base_use"] = "optional"
    if name in ("boundary", "boundary-relative", "boundary-distil") or (name == "adaptive" and is_split):
        attack["needs_boundary"] = True
    attack["adapts_to_boundary"] = name == "adaptive"


def _settings_to_2(settings: Content, kind: object) -> None:
    _rename(settings, "copiers", "attacks")
    _rename(settings, "no_relative", "no_base")
    later_bases = settings.pop("other_bases", [])
    if "base" in settings and isinstance(later_bases, list):
        if settings["base"] is None:
            settings["base"] = []
        elif isinstance(settings["base"], str):
            settings["base"] = [settings["base"], *later_bases]
    for name, value in _ADDED_SETTINGS.get(str(kind), {}).items():
        settings.setdefault(name, value)


def _records(holder: Content, *names: str) -> Iterator[Content]:
    """The objects in these fields, each of which may hold one, a list of them, or nothing."""
    for name in names:
        value = holder.get(name)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield item


def _rename(record: Content, old: str, new: str) -> None:
    if old in record:
        record[new] = record.pop(old)
