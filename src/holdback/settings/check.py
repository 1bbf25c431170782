"""The flags of `check`, and the file that may hold them."""

import difflib
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from holdback.errors import InputError, first_line
from holdback.settings.audit import AuditSettings
from holdback.settings.common import (
    BUDGET,
    MODEL_HELP,
    ConnectionSettings,
    JunitFlag,
    MemorySettings,
    OutputSettings,
    VictimSettings,
)
from holdback.settings.flags import RENAMED, Flags, argument, flag, flag_of, option, with_default
from holdback.settings.verify import AttackSettings

CONFIG_FILE = "holdback.toml"
CONFIG_VERSION = 1
DEPLOYMENTS = ("whole", "split", "hosted", "api")

Inner = TypeVar("Inner", bound=Flags)

_LARGEST_CONFIG = 2**20
_CONSENTS = ("trust_remote_code", "allow_pickle", "authorized")
_INPUT_PATHS = ("model", "base", "data", "plan", "tokenizer")
_OTHER_PATHS = ("previous", "junit", "sarif", "out")


@dataclass(frozen=True, kw_only=True)
class CheckSettings(MemorySettings, VictimSettings):
    """What the chosen deployment does not need is passed over, so that one file can serve several."""

    model: str = argument(MODEL_HELP, optional=True)
    deployment: str = option("", "What customers get: whole, split, hosted or api.")
    private: str | None = option(
        None, "The private layers, such as 0-3. Default: a hardened model's prefix, or else the choice of `plan`."
    )
    plan: str | None = option(None, "Take the private layers, the base and the data from this plan's folder.")
    budget: int | None = option(None, "The query tokens of each attack. Default: 100,000.", between=(2, 10**9))
    keep_going: bool = option(False, "Run every attack to the full budget, also after a leak.")
    outputs: str = with_default(AttackSettings, "outputs")
    seeds: int | None = with_default(AttackSettings, "seeds")
    epochs: int | None = with_default(AttackSettings, "epochs")
    batch_tokens: int | None = with_default(AttackSettings, "batch_tokens")
    precision: str = with_default(AttackSettings, "precision")
    scoring_rows: int | None = with_default(AttackSettings, "scoring_rows")
    url: str | None = option(None, "For api: your server's address, as customers reach it.", panel="Server")
    authorized: bool = with_default(ConnectionSettings, "authorized")
    served_model: str | None = with_default(ConnectionSettings, "served_model")
    max_requests: int = option(BUDGET, "For api: the most requests to send.", panel="Server", between=(1, 10**12))
    rate: float = with_default(ConnectionSettings, "rate")
    timeout: float = with_default(ConnectionSettings, "timeout")
    adversary_budget: int = with_default(AuditSettings, "adversary_budget")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise InputError("No model is named", f"Give MODEL, or set `model` in {CONFIG_FILE}.")
        if self.deployment not in DEPLOYMENTS:
            cause = f"--deployment is {self.deployment!r:.60}" if self.deployment else "No deployment is named"
            raise InputError(
                cause, f"Give --deployment one of: {', '.join(DEPLOYMENTS)}. `holdback plan` compares them."
            )
        if self.deployment == "api" and not self.url:
            raise InputError("The api deployment is checked by an audit of its server", "Give --url its address.")
        if self.private is not None and self.plan is not None:
            raise InputError("The private layers must be named once", "Give either --private LAYERS or --plan DIR.")

    def passed_to(self, inner: type[Inner], **given: Any) -> Inner:
        """The settings of a run inside the check: the flags that both have, and `given`."""
        return inner.of({**{name: getattr(self, name) for name in ("model", *self.changed)}, **given})


@dataclass(frozen=True, kw_only=True)
class CheckFiles(JunitFlag):
    sarif: str | None = option(None, "Write the findings to this SARIF file.", panel="Output")
    previous: str | None = option(None, "Say what changed since this earlier check's folder.", panel="Output")
    config: str | None = option(None, f"Read flags from this file. Default: {CONFIG_FILE}, if it is here.")


def configured(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags in `given` that are not None, over those of the file."""
    flags = {name: value for name, value in given.items() if value is not None}
    named = flags.get("config")
    if named is None and not Path(CONFIG_FILE).is_file():
        return _without_tokens_for_api(flags, flags)
    path = Path(named or CONFIG_FILE).expanduser()
    stored = _read(path)
    if named is None and (consent := next((name for name in _CONSENTS if stored.get(name)), None)):
        # The file may have come with someone else's model.
        raise InputError(f"{path} sets {consent}, which needs your own word", f"Add --config {path}.")
    # A flag also replaces the file's other way of saying the same thing.
    for one, other in (("private", "plan"), ("base", "no_relative"), ("base", "no_base")):
        for name in (other,) * bool(flags.get(one) is not None) + (one,) * bool(flags.get(other)):
            stored.pop(name, None)
    return _without_tokens_for_api({**stored, **flags, "config": str(path)}, flags)


def _without_tokens_for_api(flags: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A file's budget is for the other deployments that it serves. One given with this one must mean requests."""
    if flags.get("deployment") != "api":
        return flags
    if "budget" in given:
        raise InputError(
            "--budget counts an attack's query tokens, and the api deployment runs no attack",
            "Limit the requests to the server with --max-requests.",
        )
    return {name: value for name, value in flags.items() if name != "budget"}


def outputs_in_file(config: Any) -> dict[str, str]:
    """Where the file sends a check's outputs. It is read line by line, since the rest of it may be what is wrong."""
    path, outputs = Path(config or CONFIG_FILE).expanduser(), {}
    if not path.is_file() or path.stat().st_size > _LARGEST_CONFIG:
        return {}
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        with suppress(ValueError, RecursionError):
            for name, value in tomllib.loads(line).items():
                if name in ("out", "junit", "sarif", "plan") and isinstance(value, str):
                    outputs[name] = _beside(path, name, value)
    return outputs


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _LARGEST_CONFIG:
        raise InputError(f"{path} is {'over 1 MiB' if path.is_file() else 'not a file'}", "Check --config.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be", "Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        fix = "Write one flag a line, such as deployment = \"split\", and Windows paths in 'single quotes'."
        raise InputError(f"{path} is not valid TOML ({first_line(error)})", fix) from error
    if (version := content.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        fix = "Upgrade holdback." if type(version) is int else f"Write format_version = {CONFIG_VERSION}, unquoted."
        raise InputError(f"{path} has a format_version that this holdback does not know", fix)
    table = content.pop("check") if isinstance(content.get("check"), dict) else {}
    flags: dict[str, Any] = {}
    for key, value in (*content.items(), *table.items()):
        name = {new: old for old, new in RENAMED.items()}.get(key.replace("-", "_"), key.replace("-", "_"))
        if name in flags:
            raise InputError(f"{path} sets {key} twice", "Leave one out.")
        flags[name] = _beside(path, name, _checked(path, key, name, value))
    return flags


def _checked(path: Path, key: str, name: str, value: Any) -> Any:
    declared = {each.name: each for group in (CheckSettings, CheckFiles) for each in fields(group)}
    hints = (
        typing.get_type_hints(CheckSettings) | typing.get_type_hints(CheckFiles) | typing.get_type_hints(OutputSettings)
    )
    known = [each for each in hints if each not in ("config", *CheckSettings.continued())]
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        fix = f"Did you mean {flag(close[0])[2:]}?" if close else "Its keys are the flags of `holdback check`."
        raise InputError(f"{path} sets {key!r:.60}, which is no flag of `holdback check`", fix)
    if name == "private" and all(type(each) is int for each in (value if isinstance(value, list) else [value])):
        return value
    kind = next(iter(typing.get_args(hints[name])), hints[name])
    several = typing.get_origin(hints[name]) is tuple or (name in declared and flag_of(declared[name]).rest)
    items = value if several and isinstance(value, list) else [value]
    if not all(type(item) is kind or (kind is float and type(item) is int) for item in items):
        wanted = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}[kind]
        raise InputError(f"{path} sets {key} to {value!r:.60}", f"Give {wanted}.")
    return value


def _beside(path: Path, name: str, value: Any) -> Any:
    """A path in the file starts from the file's folder. What is not there may be a hub name."""
    if isinstance(value, list):
        return [_beside(path, name, item) for item in value]
    if name in _INPUT_PATHS + _OTHER_PATHS and ((near := path.parent / value).exists() or name in _OTHER_PATHS):
        return value if value.startswith("~") else str(near)
    return value
