"""The `[customers.NAME]` tables of `holdback.toml`."""

import datetime
import difflib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from holdback.core.errors import InputError
from holdback.decide.assessment import Deployment

_KEYS: dict[Deployment, tuple[str, ...]] = {
    "whole": ("copy",),
    "api": ("url", "served_model"),
    "hosted": ("url", "served_model", "private"),
    "split": ("url", "copy"),
}
"""What each deployment takes, besides `deployment` and `accept`."""
_LAYOUT = (
    'Give each customer a table: a line [customers.acme], then deployment = "api" and the rest on their own lines.'
)
_ACCEPT = 'Write it as accept = { by = "Security", until = 2027-06-30 }.'


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """Someone's word that a customer may have a deployment that leaks."""

    by: str
    until: str
    """The last day on which it counts, as YYYY-MM-DD."""


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """What one customer gets, as the owner states it."""

    name: str
    deployment: Deployment
    copy: str | None = None
    """The marked weights or, for a split, the public bundle."""
    url: str | None = None
    served_model: str | None = None
    private: str | None = None
    accept: Acceptance | None = None


def read_deliveries(tables: object, path: Path) -> tuple[Delivery, ...]:
    """From the value of `customers` in the file at `path`."""
    if not isinstance(tables, dict) or not tables:
        raise InputError(f"`customers` in {path} holds no customer's table", _LAYOUT)
    deliveries = tuple(_delivery(name, table, path) for name, table in tables.items())
    # A mark is drawn from the name in this form.
    if len({unicodedata.normalize("NFC", name) for name in tables}) < len(tables):
        raise InputError(f"{path} has one customer's name twice, with its accents encoded differently", "Keep one.")
    return deliveries


def _delivery(name: str, table: object, path: Path) -> Delivery:
    subject = f"Customer {name!r:.60} in {path}"
    if not name or name != name.strip() or not name.isprintable():
        raise InputError(f"{subject} has no usable name", "Use printable characters, and no space at either end.")
    if not isinstance(table, dict):
        raise InputError(f"{subject} is not a table", _LAYOUT)
    table = {key.replace("-", "_"): value for key, value in table.items()}
    deployment = _deployment(table, subject)
    for key in table:
        _check_key(key, deployment, subject)
    if deployment != "whole" and not table.get("url"):
        raise InputError(f"{subject} has no url", 'Give the address that they call, as url = "http://..."')
    copy = _text(table, "copy", subject)
    if deployment == "split" and not copy:
        raise InputError(f"{subject} has no copy", 'Give the public bundle that they get, as copy = "halves/public".')
    return Delivery(
        name=name,
        deployment=deployment,
        copy=str(path.parent / Path(copy).expanduser()) if copy else None,
        url=_text(table, "url", subject),
        served_model=_text(table, "served_model", subject),
        private=_layers(table, subject),
        accept=_acceptance(table["accept"], subject) if "accept" in table else None,
    )


def _deployment(table: Mapping[str, Any], subject: str) -> Deployment:
    known: tuple[Deployment, ...] = get_args(Deployment)
    for each in known:
        if table.get("deployment") == each:
            return each
    stated = f"the deployment {table['deployment']!r:.40}" if "deployment" in table else "no deployment"
    # An unquoted dot in a name makes a table inside a table.
    has_dot = "deployment" not in table and any(isinstance(table[key], dict) for key in table if key != "accept")
    fix = f"Give one of: {', '.join(known)}."
    raise InputError(f"{subject} has {stated}", 'Quote a name with a dot: [customers."acme.com"].' if has_dot else fix)


def _check_key(key: str, deployment: Deployment, subject: str) -> None:
    allowed = ("deployment", *_KEYS[deployment], "accept")
    if key in allowed:
        return
    close = difflib.get_close_matches(key, allowed, 1)
    fix = f"It takes {', '.join(allowed)}. Flags of `holdback check` go above the first table."
    raise InputError(
        f"{subject} sets {key!r:.40}, which the {deployment} deployment does not take",
        f"Did you mean {close[0]}?" if close else fix,
    )


def _text(table: Mapping[str, Any], key: str, subject: str) -> str | None:
    value = table.get(key)
    if value is not None and (not isinstance(value, str) or not value.strip() or "\0" in value):
        raise InputError(f"{subject} has an unusable {key}", "Give text in quotes.")
    return value


def _layers(table: Mapping[str, Any], subject: str) -> str | None:
    value = table.get("private")
    listed = value if isinstance(value, list) else [value]
    if listed and all(type(item) is int for item in listed):
        return ",".join(map(str, listed))
    return _text(table, "private", subject)


def _acceptance(table: object, subject: str) -> Acceptance:
    if not isinstance(table, dict) or set(table) != {"by", "until"}:
        raise InputError(f"{subject} has an accept that is not just `by` and `until`", _ACCEPT)
    if not isinstance(table["by"], str) or not table["by"].strip():
        raise InputError(f"{subject} has an accept that names nobody", _ACCEPT)
    until = table["until"]
    try:
        day = until if type(until) is datetime.date else datetime.date.fromisoformat(until)
    except (TypeError, ValueError):
        raise InputError(f"{subject} has an accept whose `until` is not a day", _ACCEPT) from None
    return Acceptance(by=table["by"].strip(), until=day.isoformat())
