"""`holdback.toml`, which may hold the options of `check` and the customers of a release."""

import codecs
import difflib
import re
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError, first_line
from holdback.core.migrations import migrate_config
from holdback.core.option_groups import OutputOptions
from holdback.core.options import Option, flag
from holdback.core.results import check_format
from holdback.decide.check.options import CONFIG_FILE, CheckOptions
from holdback.decide.release.options import Delivery, read_deliveries
from holdback.guarding.keys import DEFAULT_FILE as KEYS_FILE

_KEYS = {name: each for name, each in (CheckOptions.offered() | OutputOptions.offered()).items() if name != "config"}
_LARGEST_BYTES = 2**20
_CONSENTS = ("trust_remote_code", "allow_pickle", "authorized")
_ALTERNATIVES = {"private": "plan", "plan": "private", "base": "no_base", "no_base": "base"}
"""A flag also replaces the file's other way of saying the same thing."""
_OF_ONE_DEPLOYMENT = ("deployment", "url")
_OUTPUT_LINE = re.compile(r"""\s*(out|junit|sarif)\s*[=:]\s*["'“‘]?([^"'”’#\0]+)""")
"""Also matches one whose quotes are missing or curly."""
_WANTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


def configured(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags in `given` that are not None, over those of the file."""
    flags = {name: value for name, value in given.items() if value is not None}
    named = flags.get("config")
    if named is None and not Path(CONFIG_FILE).is_file():
        return flags
    path = Path(named or CONFIG_FILE).expanduser()
    stored, deliveries = _read(path)
    if deliveries and (path.parent / KEYS_FILE).is_file():
        stored.setdefault("keys", str(path.parent / KEYS_FILE))
    for consent in _CONSENTS:
        # A file that the user did not name may have come with someone else's model.
        if named is None and stored.get(consent):
            raise InputError(f"{path} sets {consent}, which needs your own word", f"Add --config {path}.")
    for name, alternative in _ALTERNATIVES.items():
        if flags.get(name, False) is not False:
            stored.pop(alternative, None)
    return {**stored, **flags, "config": str(path)}


def deliveries_in(config: str | None) -> tuple[Delivery, ...]:
    """What each customer in the file gets."""
    return _read(Path(config))[1] if config else ()


def outputs_in_file(config: Any) -> dict[str, str]:
    """Where the file sends a check's outputs. It is read line by line, since the rest of it may be what is wrong."""
    path = Path(config or CONFIG_FILE).expanduser()
    if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
        return {}
    outputs = {}
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    for line in content.decode(encoding, errors="replace").splitlines():
        if (loose := _OUTPUT_LINE.match(line)) and loose[2].strip():
            outputs[loose[1]] = _beside(path, _KEYS[loose[1]], loose[2].strip())
        with suppress(ValueError, RecursionError):
            for name, value in tomllib.loads(line).items():
                if name in ("out", "junit", "sarif", "plan") and isinstance(value, str):
                    outputs[name] = _beside(path, _KEYS[name], value)
    return outputs


def _read(path: Path) -> tuple[dict[str, Any], tuple[Delivery, ...]]:
    """The file's flags, and its customers."""
    if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is {'over 1 MiB' if path.is_file() else 'not a file'}", "Check --config.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be", "Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        fix = "Write one flag a line, such as deployment = \"split\", and Windows paths in 'single quotes'."
        raise InputError(f"{path} is not valid TOML ({first_line(error)})", fix) from error
    version = content.pop("format_version", 1)
    if type(version) is not int:
        raise InputError(f"{path} has a format_version that is not a number", "Write it without quotes.")
    check_format(path, version)
    table = content.pop("check") if isinstance(content.get("check"), dict) else {}
    deliveries = read_deliveries(content.pop("customers"), path) if "customers" in content else ()
    flags: dict[str, Any] = {}
    for key, value in migrate_config([*content.items(), *table.items()], version):
        name = key.replace("-", "_")
        if name == "customers":
            raise InputError(f"{path} has customers inside [check]", "Begin each table as [customers.NAME].")
        if name not in _KEYS:
            close = difflib.get_close_matches(name, [*_KEYS, "customers"], 1)
            fix = f"Did you mean {flag(close[0])[2:]}?" if close else "Its keys are the flags of `holdback check`."
            raise InputError(f"{path} sets {key!r:.60}, which is no flag of `holdback check`", fix)
        if name in flags:
            raise InputError(f"{path} sets {key} twice", "Leave one out.")
        _check_type(path, key, _KEYS[name], value)
        flags[name] = _beside(path, _KEYS[name], value)
    for name in _OF_ONE_DEPLOYMENT:
        if deliveries and name in flags:
            raise InputError(f"{path} sets {name} beside its customers", "Move it into each customer's table.")
    return flags, deliveries


def _check_type(path: Path, key: str, option: Option, value: Any) -> None:
    listed = value if isinstance(value, list) else [value]
    if option.takes == "LAYERS" and all(type(item) is int for item in listed):
        return
    # The first argument of `int | None` or of `tuple[str, ...]` is the type of one value.
    kind = next(iter(typing.get_args(option.type)), option.type)
    for item in listed if option.repeatable else [value]:
        if type(item) is not kind and not (kind is float and type(item) is int):
            raise InputError(f"{path} sets {key} to {value!r:.60}", f"Give {_WANTED[kind]}.")


def _beside(path: Path, option: Option, value: Any) -> Any:
    """A path in the file starts from the file's folder. An input that is not there may be a hub name."""
    if option.takes != "PATH":
        return value
    if isinstance(value, list):
        return [_beside(path, option, item) for item in value]
    near = path.parent / value
    is_output = not option.stored
    return str(near) if (is_output or near.exists()) and not value.startswith("~") else value
