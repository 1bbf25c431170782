"""The owner's file of API keys. No message quotes a value from it."""

import hashlib
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError
from holdback.core.results import FORMAT_VERSION, check_format

_LARGEST_BYTES = 4 * 2**20
_LARGEST_QUOTA = 10**18
_KEY = re.compile(r"[!-~]{16,256}")
_LAYOUT = 'Give each customer a table: a line [name], then key = "..." and quota = 200_000 on lines of their own.'


@dataclass(frozen=True)
class Customer:
    name: str
    quota: int | None
    """In tokens, for all time."""
    adapters: frozenset[str] | None
    """Those that this customer may use. None is all."""
    requests_per_minute: int | None = None


ANYONE = Customer("", None, None)
"""The caller of a server without keys."""


class Keys:
    def __init__(self, path: Path) -> None:
        self._by_digest: dict[bytes, Customer] = {}
        entries = _read(path)
        for name, entry in entries.items():
            customer = _customer(path, name, entry)
            if other := self.owner_of(entry["key"].encode()):
                cause = f"{_shown(other.name)} and {_shown(name)} in {path} have the same key"
                raise InputError(cause, "Give each its own.")
            self._by_digest[hashlib.sha256(entry["key"].encode()).digest()] = customer
        if not self._by_digest:
            raise InputError(f"{path} holds no key", _LAYOUT)
        self.assigns_adapters = any("adapters" in entry for entry in entries.values())

    @property
    def customers(self) -> list[Customer]:
        return list(self._by_digest.values())

    def owner_of(self, key: bytes) -> Customer | None:
        """Looking up a digest takes a time that says nothing about the key."""
        return self._by_digest.get(hashlib.sha256(key).digest())


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file of keys at {path}", "Check --keys.")
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is over 4 MiB, too large for a file of keys", "Check --keys.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})", "Check --keys.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, as TOML must be", "Save it as UTF-8 text.") from None
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at (line \d+)", str(error))
        raise InputError(f"{path} is not valid TOML{f' at {place[1]}' if place else ''}", _LAYOUT) from None
    check_format(path, content.pop("format_version", FORMAT_VERSION))
    return content


def _customer(path: Path, name: str, entry: Any) -> Customer:
    if not name or not isinstance(entry, dict):
        raise InputError(f"{path} has an entry outside any named table", _LAYOUT)
    subject = f"[{_shown(name)}] in {path}"
    if not {"key", "quota"} <= set(entry) <= {"key", "quota", "adapters", "requests_per_minute"}:
        cause = f"{subject} must have a key and a quota, and nothing else but adapters and requests_per_minute"
        raise InputError(cause, _LAYOUT)
    if not isinstance(entry["key"], str) or not _KEY.fullmatch(entry["key"]):
        raise InputError(
            f"The key of {subject} is not 16 to 256 ASCII characters without spaces",
            "Make one with: openssl rand -hex 24",
        )
    if type(entry["quota"]) is not int or not 0 <= entry["quota"] <= _LARGEST_QUOTA:
        raise InputError(f"The quota of {subject} is not a whole number of tokens", "Write it as quota = 200_000.")
    adapters = entry.get("adapters", [])
    if not isinstance(adapters, list) or not all(isinstance(adapter, str) for adapter in adapters):
        raise InputError(f"The adapters of {subject} are not a list of names", 'Write them as adapters = ["support"].')
    rate = entry.get("requests_per_minute")
    if rate is not None and (type(rate) is not int or not 0 < rate <= _LARGEST_QUOTA):
        raise InputError(f"The rate of {subject} is not a whole number above 0", "Write requests_per_minute = 60.")
    return Customer(name, entry["quota"], frozenset(adapters), rate)


def _shown(name: str) -> str:
    return repr(name[:60])[1:-1]
