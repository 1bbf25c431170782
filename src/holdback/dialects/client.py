"""Requests and their answers, from the cache where it has them."""

import hashlib
import json
import shlex
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from holdback.core.errors import HoldbackError, InputError, RunError, first_line
from holdback.core.results import FORMAT_VERSION, check_format
from holdback.dialects.replies import Failed, Refused, Stopped, Unanswered
from holdback.dialects.transport import Address, Job, Transport

Fields = dict[str, Any]
_Origin = Literal["either", "cache", "server"]

_REFUSALS = (400, 403, 404, 405, 410, 413, 415, 422, 501)
_MOST_FAILURES_IN_A_ROW = 12


class ResponseCache:
    """An SQLite file of answers by the hash of their request, so that none is sent twice, even after a kill."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._explained():
            self._database = sqlite3.connect(path or "", isolation_level=None)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            check_format(path, version or FORMAT_VERSION)
            self._database.executescript(
                f"""PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS answers (request BLOB PRIMARY KEY, status INTEGER, body BLOB);"""
            )

    def get(self, request: bytes) -> tuple[int, bytes] | None:
        with self._explained():
            row = self._database.execute("SELECT status, body FROM answers WHERE request = ?", [request]).fetchone()
            return (row[0], zlib.decompress(row[1])) if row else None

    def put(self, request: bytes, status: int, body: bytes) -> None:
        with self._explained():
            self._database.execute("REPLACE INTO answers VALUES (?, ?, ?)", [request, status, zlib.compress(body, 1)])

    def clear(self) -> None:
        with self._explained():
            self._database.execute("DELETE FROM answers")

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise RunError(
                f"The journal cannot be written ({first_line(error)})", "Free some space and run the command again."
            ) from error
        except (sqlite3.DatabaseError, zlib.error) as error:
            raise InputError(f"{self._path} is damaged", "Delete it; its requests will be sent again.") from error


@dataclass(frozen=True)
class Request:
    path: str
    body: Fields | list[Any] | None = None


class _Unsent(Exception):
    """A job that may only read the cache needs this request."""

    def __init__(self, path: str, body: bytes | None, key: bytes) -> None:
        self.path, self.body, self.key = path, body, key


class Client:
    def __init__(self, address: Address, transport: Transport, cache: ResponseCache) -> None:
        self.address, self.transport, self._cache = address, transport, cache
        self.resumed = 0
        """How many answers came from an earlier run."""
        self.is_new = False
        """Whether the last answer was given out for the first time in this run."""
        self._counted: set[bytes] = set()
        self._given: set[bytes] = set()
        self._failed: dict[bytes, str] = {}
        self._source: _Origin = "either"
        self._failures = 0

    def answer(self, request: Request, *, repeat: int = 0, risky: bool = False) -> bytes:
        """The body of a good reply. The same request is sent again only under another `repeat` number."""
        body, key = self._encode(request, repeat)
        if self._source == "server":
            (status, content), self.is_new = self._exchange(request.path, body, risky=risky), True
        else:
            status, content = self._stored(key) or self._fetch(_Unsent(request.path, body, key), risky=risky)
            self.is_new = key not in self._given
            self._given.add(key)
        if status in _REFUSALS:
            raise Refused(status, error_message(content), content)
        return content

    def look(self, request: Request) -> tuple[int, bytes]:
        """The status and the body, whatever they are."""
        body, key = self._encode(request, 0)
        if not (answer := self._stored(key)):
            answer = self.transport.exchange(request.path, body)
            if answer[0] < 500:
                self._cache.put(key, *answer)
                self._counted.add(key)
        return answer

    def live(self) -> AbstractContextManager[None]:
        """Ask the server itself, to check that it still is what the cache says."""
        return self._only("server")

    def prepare(self, job: Job, meanwhile: Job) -> None:
        """Cache the first answer that `job` lacks, and do what `meanwhile` can while the server works on it.

        Neither job need finish, and their failures are dropped: both are to be run again.
        """

        def from_cache(work: Job) -> _Unsent | None:
            with self._only("cache"), suppress(Refused, Unanswered, HoldbackError):
                try:
                    work()
                except _Unsent as unsent:
                    return unsent
            return None

        if unsent := from_cache(job):
            with suppress(Unanswered):
                self._fetch(unsent, meanwhile=lambda: from_cache(meanwhile))

    def forget(self) -> None:
        """Drop every answer so far. Those of earlier runs no longer count against the budget."""
        self._cache.clear()
        self._counted.clear()
        self._given.clear()
        self._failed.clear()
        self.transport.spent -= self.resumed
        self.resumed = 0

    def curl(self, request: Request) -> str:
        words = ["curl", shlex.quote(self.address.origin + request.path)]
        if self.transport.has_key:
            words.append(f'-H "Authorization: Bearer ${self.transport.key_variable}"')
        if request.body is not None:
            words += ["-H 'Content-Type: application/json' -d", shlex.quote(json.dumps(request.body))]
        return " ".join(words)

    def _encode(self, request: Request, repeat: int) -> tuple[bytes | None, bytes]:
        body = None if request.body is None else json.dumps(request.body).encode()
        return body, hashlib.sha256(f"{self.address.origin}{request.path} {repeat} ".encode() + (body or b"")).digest()

    @contextmanager
    def _only(self, source: _Origin) -> Iterator[None]:
        before, self._source = self._source, source
        try:
            yield
        finally:
            self._source = before

    def _stored(self, key: bytes) -> tuple[int, bytes] | None:
        if (stored := self._cache.get(key)) and key not in self._counted:
            self.transport.spend()
            self._counted.add(key)
            self.resumed += 1
        return stored

    def _fetch(self, unsent: _Unsent, **options: Any) -> tuple[int, bytes]:
        if unsent.key in self._failed:
            raise Failed(self._failed[unsent.key])
        if self._source == "cache":
            raise unsent
        try:
            status, content = self._exchange(unsent.path, unsent.body, **options)
        except Failed as failure:
            # Kept for this run only, since a later one may find the server mended.
            self._failed[unsent.key] = str(failure)
            raise
        self._cache.put(unsent.key, status, content)
        self._counted.add(unsent.key)
        return status, content

    def _exchange(self, path: str, body: bytes | None, **options: Any) -> tuple[int, bytes]:
        status, content = self.transport.exchange(path, body, **options)
        if 200 <= status < 300 or status in _REFUSALS:
            self._failures = 0
            return status, content
        problem = f"status {status}, " + (
            f"set {self.transport.key_variable} to a valid key" if status == 401 else error_message(content)
        )
        self._failures += 1
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise Stopped(f"The server fails on every request ({problem})", "Check it, then run the command again.")
        raise (Failed if status == 500 else Unanswered)(problem.rstrip(", "))


def error_message(content: bytes) -> str:
    """A server's own words for an error, in one short line."""
    found: Any = content[:4096].decode(errors="replace")
    try:
        found = json.loads(found)
    except (ValueError, RecursionError):
        found = "a web page" if found.lstrip().startswith("<") else found
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return " ".join(str(found).encode(errors="replace").decode().split())[:160].rstrip(".")
