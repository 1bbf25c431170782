"""Files of an earlier format, rewritten as they are loaded. No other code knows an old shape.

Each step takes the parsed JSON of one format to that of the next. It touches only what it finds in the expected form,
and leaves a damaged file for the decoder to refuse by the name of its field.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Content = dict[str, Any]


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
    if kind in ("verify", "sweep"):
        is_split = any(settings.get("deployment") == "split" for settings in _records(result, "settings"))
        for holder in (result, *_records(result, "search", "sets")):
            for attack in _records(holder, "attacks"):
                _add_traits(attack, is_split)
    for correlation in _records(result, "correlations"):
        _rename(correlation, "copier", "attack")
    for findings in _records(result, "model_findings"):
        for defence in _records(findings, "defences"):
            for attempt in _records(defence, "attempts"):
                _rename(attempt, "copier", "attack")
    if kind == "check":
        for run in _records(result, "plan", "verification", "audit"):
            _result_to_2(run)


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
    if kind == "plan":
        settings.setdefault("need", "answers")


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
