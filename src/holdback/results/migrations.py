"""Stored results of earlier releases, rewritten as they are read, so that the rest of the code knows one shape."""

from pathlib import PurePath
from typing import Any

from holdback.results.bases import Ancestor
from holdback.results.codec import encode

_INNER_RUNS = ("plan", "verification", "audit")


def migrated(result: dict[str, Any]) -> dict[str, Any]:
    """Anything of the wrong type is left for decoding to refuse."""
    result = {**result, **{key: migrated(result[key]) for key in _INNER_RUNS if isinstance(result.get(key), dict)}}
    given = _given_bases(result.get("settings"))
    if result.get("kind") == "check" and not given and isinstance(result.get("plan"), dict):
        given = _given_bases(result["plan"].get("settings"))
    # Earlier releases never asked the hub, so a base is known to be public only if the owner named it.
    for key in ("base_equality", "equality"):
        equality = result.get(key)
        if isinstance(equality, dict) and "public" not in equality and equality.get("base") in given:
            result[key] = {**equality, "public": "yes", "ground": "owner"}
    if result.get("kind") in ("verify", "sweep") and "ancestry" not in result and result.get("relative"):
        ancestors = [Ancestor.of(name, "owner", "owner") for name in given]
        result["ancestry"] = {"ancestors": encode(ancestors or [Ancestor.of(result["relative"], "card", "unrecorded")])}
    findings = result.get("server_findings")
    if isinstance(findings, dict) and findings.get("head_is_public") and "public_base" not in result and given:
        weights = result["settings"].get("weights")
        is_itself = isinstance(weights, str) and PurePath(weights) == PurePath(given[0])
        result["public_base"] = None if is_itself else given[0]
    return result


def _given_bases(settings: object) -> list[str]:
    if not isinstance(settings, dict):
        return []
    values = [settings.get("base"), settings.get("other_bases")]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return [name for name in names if isinstance(name, str)]
