"""How many tokens each customer has spent, in all and by day, in an SQLite file that outlives the server."""

import contextlib
import datetime
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from holdback.core.errors import InputError, first_line
from holdback.core.results import FORMAT_VERSION, check_format
from holdback.core.words import printable
from holdback.guarding.asgi import Refusal
from holdback.guarding.keys import ANYONE, Customer, Keys, keys_path

_APPLICATION_ID = int.from_bytes(b"HBus")
_TABLES = (
    "spent (name TEXT PRIMARY KEY, tokens INTEGER NOT NULL)",
    "daily (name TEXT, day TEXT, tokens INTEGER NOT NULL, PRIMARY KEY (name, day)) WITHOUT ROWID",
    "alerts (name TEXT, code TEXT, occasion TEXT, day TEXT NOT NULL, PRIMARY KEY (name, code, occasion))",
    "grants (name TEXT, adapter TEXT, PRIMARY KEY (name, adapter))",
)


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


class Usage:
    """Counted by name, so a new key keeps its count. Several servers on one machine may share a file."""

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.RLock()
        self.stopped: set[str] = set()
        """Those who lost their key while the server ran. What they have in flight gets no more tokens."""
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
        return self._number("SELECT tokens FROM spent WHERE name = ?", name)

    def spent_by_name(self) -> dict[str, int]:
        """Also of names that the file of keys no longer has."""
        with self._lock:
            return dict(self._database.execute("SELECT name, tokens FROM spent").fetchall())

    def spent_in_month(self, name: str, day: datetime.date | None = None) -> int:
        """In the month of `day`, which is today by default."""
        month = (day or today()).strftime("%Y-%m")
        query = "SELECT sum(tokens) FROM daily WHERE name = ? AND day BETWEEN ? AND ?"
        return self._number(query, name, f"{month}-01", f"{month}-31")

    def by_day(self, name: str) -> dict[datetime.date, int]:
        with self._lock:
            rows = self._database.execute("SELECT day, tokens FROM daily WHERE name = ? ORDER BY day", (name,))
            return {datetime.date.fromisoformat(day): tokens for day, tokens in rows if tokens}

    def left(self, customer: Customer, day: datetime.date | None = None) -> int | None:
        """What both quotas still allow. None is no limit."""
        lefts = []
        if customer.quota is not None:
            lefts.append(customer.quota - self.spent(customer.name))
        if customer.monthly_quota is not None:
            lefts.append(customer.monthly_quota - self.spent_in_month(customer.name, day))
        return max(0, min(lefts)) if lefts else None

    def require_key(self, customer: Customer) -> None:
        if customer.name in self.stopped:
            raise Refusal(401, "wrong_key", "This key has been revoked.")

    def require(self, customer: Customer, tokens: int, day: datetime.date | None = None) -> None:
        self.require_key(customer)
        left = self.left(customer, day)
        if left is None or left >= tokens:
            return
        renews = customer.quota is None or customer.quota - self.spent(customer.name) >= tokens
        quota = "quota for this month" if renews else "quota"
        message = f"This key's {quota} has {left:,} tokens left, and the request needs {tokens:,}."
        raise Refusal(429, "insufficient_quota", f"{message} Ask the owner for more.")

    def charge(self, customer: Customer, tokens: int, day: datetime.date | None = None) -> None:
        """Before the answer goes out, so that no crash leaves one uncounted."""
        if customer == ANYONE:
            return
        day = day or today()
        with self._transaction():
            self.require(customer, tokens, day)
            self._add(customer.name, tokens, day)

    def settle(self, customer: Customer, charged: int, used: int, day: datetime.date) -> None:
        """Corrects a charge that was made in advance on `day`. What was used counts even past the quota."""
        if used != charged:
            with self._transaction():
                self._add(customer.name, used - charged, day)

    def note_alert(self, name: str, code: str, occasion: str) -> bool:
        """Whether the alert is new: each is raised once for an occasion, such as a day."""
        values = (name, code, occasion, today().isoformat())
        with self._lock:
            return bool(self._database.execute("INSERT OR IGNORE INTO alerts VALUES (?, ?, ?, ?)", values).rowcount)

    def alerts(self, name: str) -> dict[str, datetime.date]:
        """The day of the latest alert of each code."""
        with self._lock:
            rows = self._database.execute("SELECT code, max(day) FROM alerts WHERE name = ? GROUP BY code", (name,))
            return {code: datetime.date.fromisoformat(day) for code, day in rows}

    def note_grants(self, grants: Iterable[tuple[str, str]]) -> None:
        """Who has had which adapter. A server may still have it loaded when the file of keys no longer names it."""
        if new := set(grants) - self.grants():
            with self._transaction():
                self._database.executemany("INSERT OR IGNORE INTO grants VALUES (?, ?)", new)

    def grants(self) -> set[tuple[str, str]]:
        with self._lock:
            return set(self._database.execute("SELECT name, adapter FROM grants"))

    def _add(self, name: str, tokens: int, day: datetime.date) -> None:
        values = {"name": name, "tokens": tokens, "day": day.isoformat()}
        or_add = "ON CONFLICT DO UPDATE SET tokens = max(0, tokens + :tokens)"
        self._database.execute(f"INSERT INTO spent VALUES (:name, max(0, :tokens)) {or_add}", values)
        self._database.execute(f"INSERT INTO daily VALUES (:name, :day, max(0, :tokens)) {or_add}", values)

    def _number(self, query: str, *values: str) -> int:
        with self._lock:
            row = self._database.execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """No other thread or server writes between a check of the quota and its charge."""
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def _prepare(self, path: Path | None) -> None:
        """A file gains the tables that it lacks, and keeps what it has."""
        run = self._database.execute
        with self._transaction():
            if self._number("SELECT count(*) FROM sqlite_master"):
                if self._number("PRAGMA application_id") != _APPLICATION_ID:
                    raise InputError(f"{path} is another program's database", "Name a new file with --usage.")
                check_format(path, self._number("PRAGMA user_version"))
            run(f"PRAGMA application_id = {_APPLICATION_ID}")
            run(f"PRAGMA user_version = {FORMAT_VERSION}")
            for table in _TABLES:
                run(f"CREATE TABLE IF NOT EXISTS {table}")
        # A killed process loses nothing, and no token waits for the disk.
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = NORMAL")


def existing_usage(keys: str, usage_file: str | None) -> contextlib.closing[Usage]:
    """For reading. Before any server has run there is no file, and every count is 0."""
    path = Path(usage_file or f"{keys}.usage").expanduser()
    if usage_file and not path.exists():
        raise InputError(f"There is no usage file at {path}", "Check --usage.")
    return contextlib.closing(Usage(path if path.exists() else None))


def tokens_text(tokens: int | None) -> str:
    return "no limit" if tokens is None else f"{tokens:,}"


def print_usage(keys: str, usage_file: str | None) -> None:
    """Each key's quota, and what it has spent."""
    customers = Keys(keys_path(keys)).customers
    with existing_usage(keys, usage_file) as usage:
        rows = [(printable(each.name), each.quota, usage.spent(each.name), usage.left(each)) for each in customers]
    width = max([len("Key"), *(len(name) for name, *_ in rows)])
    print(f"{'Key':{width}}", *(f"{title:>15}" for title in ("Quota", "Spent", "Left")))
    for name, *counts in rows:
        print(f"{name:{width}}", *(f"{tokens_text(count):>15}" for count in counts))
