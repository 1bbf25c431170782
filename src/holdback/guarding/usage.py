"""How many tokens each customer has spent, in an SQLite file that outlives the server."""

import contextlib
import sqlite3
import threading
from pathlib import Path

from holdback.core.errors import InputError, first_line
from holdback.core.results import FORMAT_VERSION, check_format
from holdback.core.words import printable
from holdback.guarding.asgi import Refusal
from holdback.guarding.keys import Customer, Keys

_APPLICATION_ID = int.from_bytes(b"HBus")


class Usage:
    """Counted by name, so a new key keeps its count. Several servers on one machine may share a file."""

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
            self._prepare(path)
        except sqlite3.Error as error:
            raise InputError(
                f"The usage file {path} cannot be used ({first_line(error)})",
                "Restore it, or name another with --usage; a new one starts every count at 0.",
            ) from error

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def spent(self, name: str) -> int:
        with self._lock:
            row = self._database.execute("SELECT tokens FROM spent WHERE name = ?", (name,)).fetchone()
        return int(row[0]) if row else 0

    def left(self, customer: Customer) -> int | None:
        return None if customer.quota is None else max(0, customer.quota - self.spent(customer.name))

    def require(self, customer: Customer, tokens: int) -> None:
        if (left := self.left(customer)) is not None and left < tokens:
            raise _spent(left, tokens)

    def charge(self, customer: Customer, tokens: int) -> None:
        """Before the answer goes out, so that no crash leaves one uncounted."""
        if customer.quota is None:
            return
        values = {"name": customer.name, "tokens": tokens, "quota": customer.quota}
        with self._lock:
            changed = self._database.execute(
                "INSERT INTO spent SELECT :name, :tokens WHERE :tokens <= :quota "
                "ON CONFLICT (name) DO UPDATE SET tokens = tokens + :tokens WHERE tokens + :tokens <= :quota",
                values,
            ).rowcount
        if not changed:
            raise _spent(self.left(customer) or 0, tokens)

    def settle(self, customer: Customer, charged: int, used: int) -> None:
        """Corrects a charge that was made in advance. What was used counts even past the quota."""
        if customer.quota is not None and used != charged:
            with self._lock:
                self._database.execute(
                    "UPDATE spent SET tokens = max(0, tokens + ?) WHERE name = ?", (used - charged, customer.name)
                )

    def _prepare(self, path: Path | None) -> None:
        run = self._database.execute
        if not run("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            self._database.executescript(
                f"BEGIN IMMEDIATE; PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
                "CREATE TABLE IF NOT EXISTS spent (name TEXT PRIMARY KEY, tokens INTEGER NOT NULL); COMMIT;"
            )
        if run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise InputError(f"{path} is another program's database", "Name a new file with --usage.")
        check_format(path, run("PRAGMA user_version").fetchone()[0])
        # A killed process loses nothing, and no token waits for the disk.
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = NORMAL")


def _spent(left: int, wanted: int) -> Refusal:
    message = f"This key's quota has {left:,} tokens left, and the request needs {wanted:,}. Ask the owner for more."
    return Refusal(429, "insufficient_quota", message)


def print_usage(keys: str, usage_file: str | None) -> None:
    """Each key's quota, and what it has spent."""
    customers = Keys(Path(keys).expanduser()).customers
    path = Path(usage_file or f"{keys}.usage").expanduser()
    if usage_file and not path.exists():
        raise InputError(f"There is no usage file at {path}", "Check --usage.")
    with contextlib.closing(Usage(path if path.exists() else None)) as usage:
        rows = [(printable(each.name), each.quota, usage.spent(each.name), usage.left(each)) for each in customers]
    width = max(len("Key"), *(len(name) for name, *_ in rows))
    print(f"{'Key':{width}}", *(f"{title:>15}" for title in ("Quota", "Spent", "Left")))
    for name, *counts in rows:
        print(f"{name:{width}}", *(f"{count:>15,}" for count in counts))
