"""The owner's file of customers and their API keys. No message quotes a value from it."""

import datetime
import hashlib
import re
import tomllib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError
from holdback.core.results import FORMAT_VERSION, check_format

DEFAULT_FILE = "keys.toml"
LARGEST_QUOTA = 10**18
_LARGEST_BYTES = 4 * 2**20
_KEY = re.compile(r"[!-~]{16,256}")
_ADAPTER_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")
_FIELDS = ("key", "quota", "monthly_quota", "requests_per_minute", "adapters", "adapter", "revoked", "copies")
_LAYOUT = "Give each customer a table, as `holdback customer add NAME` does."


@dataclass(frozen=True)
class MarkedCopy:
    """A copy of the weights that `mark` made for a customer."""

    folder: str
    date: datetime.date
    secret_id: str
    """Tells which secret its mark was drawn from."""


@dataclass(frozen=True)
class SealedAdapter:
    """A customer's adapter, as it was admitted."""

    name: str
    """Of its folder, and on a server."""
    sha256: str
    model: str
    """The fingerprint of the model that it was admitted for."""
    date: datetime.date
    retrained: bool
    """Otherwise it is the customer's own weights, in which a hidden trigger could remove the text mark."""

    def fields(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Customer:
    name: str
    quota: int | None
    """In tokens, for all time. None is no limit."""
    adapters: frozenset[str] | None
    """Those that this customer may use. None is all."""
    requests_per_minute: int | None = None
    monthly_quota: int | None = None
    """In tokens, for each calendar month in UTC."""
    revoked: datetime.date | None = None
    copies: tuple[MarkedCopy, ...] = ()
    adapter: SealedAdapter | None = None
    """Its name is among `adapters`."""


ANYONE = Customer("", None, None)
"""The caller of a server without keys."""


class Keys:
    """A server calls `refresh` as it runs, so what this lists can change from one request to the next."""

    records: list[Customer]
    """Everyone in the file, also the revoked and those who only got a copy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)
        self._is_unread = False
        self.assigns_adapters = False
        """Whether the file has, at any time since it was first read."""
        self.grants: set[tuple[str, str]] = set()
        """Each customer's name with that of an adapter that they have had in that time."""
        self._load()

    @property
    def customers(self) -> list[Customer]:
        """Those with a key that works."""
        return list(self._by_digest.values())

    @property
    def tokens_allowed(self) -> int | None:
        """What all keys can ever get together, or None if that has no limit. A revoked key may have used its quota."""
        total = 0
        for customer in self.records:
            if customer.quota is not None:
                total += customer.quota
            elif customer.revoked or self.key_of(customer.name):
                return None
        return total

    def key_of(self, name: str) -> str | None:
        return self._by_name.get(name)

    def owner_of(self, key: bytes) -> Customer | None:
        """Looking up a digest takes a time that says nothing about the key."""
        return self._by_digest.get(hashlib.sha256(key).digest())

    def refresh(self) -> bool:
        """Reads the file again if it has changed, and says whether it had.

        A damaged file raises `InputError`, once for each change, and leaves the keys as they were. One that cannot be
        opened is tried again at each call, or a revocation would be lost whenever a server is out of file descriptors.
        """
        stamp = _stamp(self.path)
        is_changed = stamp != self._stamp
        if not is_changed and not self._is_unread:
            return False
        self._stamp = stamp
        try:
            self._load()
        except InputError as error:
            self._is_unread = isinstance(error.__cause__, OSError)
            if is_changed or not self._is_unread:
                raise
            return False
        self._is_unread = False
        return True

    def _load(self) -> None:
        entries = parse_entries(self.path, read_keys_text(self.path))
        records = customers_in(self.path, entries)
        by_name = {}
        by_digest = {}
        for customer in records:
            key = entries[customer.name].get("key")
            if key and not customer.revoked:
                by_name[customer.name] = key
                by_digest[hashlib.sha256(key.encode()).digest()] = customer
        self.records = records
        self.assigns_adapters |= any("adapters" in entry or "adapter" in entry for entry in entries.values())
        self.grants |= {(customer.name, name) for customer in records for name in customer.adapters or ()}
        self._by_name: dict[str, str] = by_name
        self._by_digest: dict[bytes, Customer] = by_digest


def keys_path(keys: str | Path | None) -> Path:
    return Path(keys or DEFAULT_FILE).expanduser()


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_keys_text(path: Path) -> str:
    try:
        if not path.is_file():
            fix = "Check --keys, or make one with `holdback customer add NAME`."
            raise InputError(f"There is no file of keys at {path}", fix)
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(f"{path} is over 4 MiB, too large for a file of keys", "Check --keys.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})", "Check --keys.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, as TOML must be", "Save it as UTF-8 text.") from None


def parse_entries(path: Path, text: str) -> dict[str, Any]:
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at (line \d+)", str(error))
        raise InputError(f"{path} is not valid TOML{f' at {place[1]}' if place else ''}", _LAYOUT) from None
    check_format(path, content.pop("format_version", FORMAT_VERSION))
    return content


def customers_in(path: Path, entries: dict[str, Any]) -> list[Customer]:
    if not entries:
        raise InputError(f"{path} holds no key", _LAYOUT)
    customers = [_customer(path, name, entry) for name, entry in entries.items()]
    owners: dict[str, str] = {}
    for name, entry in entries.items():
        if "key" in entry and (first := owners.setdefault(entry["key"], name)) != name:
            raise InputError(f"{shown(first)} and {shown(name)} in {path} have the same key", "Give each its own.")
    return customers


def _customer(path: Path, name: str, entry: Any) -> Customer:
    if not name or not isinstance(entry, dict):
        raise InputError(f"{path} has an entry outside any named table", _LAYOUT)
    subject = f"[{shown(name)}] in {path}"
    if not set(entry) <= set(_FIELDS):
        raise InputError(f"{subject} has an unknown field", f"Use only {', '.join(_FIELDS)}.")
    if not set(entry) & {"key", "revoked", "copies"}:
        raise InputError(f"{subject} has no key", _LAYOUT)
    if "key" in entry and not (isinstance(entry["key"], str) and _KEY.fullmatch(entry["key"])):
        raise InputError(
            f"The key of {subject} is not 16 to 256 ASCII characters without spaces",
            "Make a new one with `holdback customer rotate NAME`.",
        )
    for field in ("quota", "monthly_quota"):
        if field in entry and not _is_count(entry[field], least=0):
            fix = f"Write it as {field} = 200_000."
            raise InputError(f"The {field} of {subject} is not a whole number of tokens", fix)
    adapters = entry.get("adapters", [])
    if not isinstance(adapters, list) or not all(isinstance(adapter, str) for adapter in adapters):
        raise InputError(f"The adapters of {subject} are not a list of names", 'Write them as adapters = ["support"].')
    rate = entry.get("requests_per_minute")
    if rate is not None and not _is_count(rate, least=1):
        raise InputError(f"The rate of {subject} is not a whole number above 0", "Write requests_per_minute = 60.")
    revoked = entry.get("revoked")
    if revoked is not None and type(revoked) is not datetime.date:
        raise InputError(f"The field revoked of {subject} is not a date", "Write it as revoked = 2027-01-31.")
    copies = entry.get("copies", [])
    if not isinstance(copies, list) or not all(_is_record(MarkedCopy, copy) for copy in copies):
        fix = "Each has a folder, a date and a secret_id, as `holdback mark` wrote them."
        raise InputError(f"The copies of {subject} are damaged", fix)
    adapter = entry.get("adapter")
    if adapter is not None:
        if not _is_record(SealedAdapter, adapter) or not _ADAPTER_NAME.fullmatch(adapter["name"]):
            fix = "Remove it, and admit it again with `holdback customer set NAME --model MODEL --adapter DIR`."
            raise InputError(f"The field adapter of {subject} is damaged", fix)
        adapters = [*adapters, adapter["name"]]
    return Customer(
        name=name,
        quota=entry.get("quota"),
        adapters=frozenset(adapters),
        requests_per_minute=rate,
        monthly_quota=entry.get("monthly_quota"),
        revoked=revoked,
        copies=tuple(MarkedCopy(**copy) for copy in copies),
        adapter=SealedAdapter(**adapter) if adapter else None,
    )


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and least <= value <= LARGEST_QUOTA


def _is_record(kind: Any, table: Any) -> bool:
    if not isinstance(table, dict):
        return False
    return {name: type(value) for name, value in table.items()} == {field.name: field.type for field in fields(kind)}


def shown(name: str) -> str:
    return repr(name[:60])[1:-1]
