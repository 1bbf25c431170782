"""Requests and their answers, from the journal where it has them."""

import hashlib
import json
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from holdback.errors import HoldbackError
from holdback.servers.address import Address
from holdback.servers.failures import Failed, Refused, Stopped, Unanswered
from holdback.servers.journal import Journal
from holdback.servers.transport import Job, Transport
from holdback.settings.common import KEY_VARIABLE

Fields = dict[str, Any]
Source = Literal["either", "journal", "server"]

_REFUSALS = (400, 403, 404, 405, 410, 413, 415, 422, 501)
_MOST_FAILURES_IN_A_ROW = 12


@dataclass(frozen=True)
class Request:
    path: str
    body: Fields | None = None


class _Unsent(Exception):
    """A job that may only read the journal needs this request."""

    def __init__(self, path: str, body: bytes | None, key: bytes) -> None:
        self.path, self.body, self.key = path, body, key


class Client:
    def __init__(self, address: Address, transport: Transport, journal: Journal) -> None:
        self.address, self.transport, self._journal = address, transport, journal
        self.resumed = 0
        """How many answers came from an earlier run."""
        self.is_new = False
        """Whether the last answer was given out for the first time in this run."""
        self._counted: set[bytes] = set()
        self._given: set[bytes] = set()
        self._failed: dict[bytes, str] = {}
        self._source: Source = "either"
        self._failures = 0

    def answer(self, request: Request, *, repeat: int = 0, risky: bool = False) -> bytes:
        """The body of a good reply. The same request is sent again only under another `repeat` number."""
        body = None if request.body is None else json.dumps(request.body).encode()
        key = hashlib.sha256(f"{self.address.origin}{request.path} {repeat} ".encode() + (body or b"")).digest()
        if self._source == "server":
            (status, content), self.is_new = self._exchange(request.path, body, risky=risky), True
        else:
            status, content = self._stored(key) or self._fetch(_Unsent(request.path, body, key), risky=risky)
            self.is_new = key not in self._given
            self._given.add(key)
        if status in _REFUSALS:
            raise Refused(status, _message(content), content)
        return content

    def live(self) -> AbstractContextManager[None]:
        """Ask the server itself, to check that it still is what the journal says."""
        return self._only("server")

    def prepare(self, job: Job, meanwhile: Job) -> None:
        """Journal the first answer that `job` lacks, and do what `meanwhile` can while the server works on it.

        Neither job need finish, and their failures are dropped: both are to be run again.
        """

        def from_journal(work: Job) -> _Unsent | None:
            with self._only("journal"), suppress(Refused, Unanswered, HoldbackError):
                try:
                    work()
                except _Unsent as unsent:
                    return unsent
            return None

        if unsent := from_journal(job):
            with suppress(Unanswered):
                self._fetch(unsent, meanwhile=lambda: from_journal(meanwhile))

    def forget(self) -> None:
        """Drop every answer so far. Those of earlier runs no longer count against the budget."""
        self._journal.clear()
        self._counted.clear()
        self._given.clear()
        self._failed.clear()
        self.transport.spent -= self.resumed
        self.resumed = 0

    def curl(self, request: Request) -> str:
        words = ["curl", shlex.quote(self.address.origin + request.path)]
        if self.transport.has_key:
            words.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
        if request.body is not None:
            words += ["-H 'Content-Type: application/json' -d", shlex.quote(json.dumps(request.body))]
        return " ".join(words)

    @contextmanager
    def _only(self, source: Source) -> Iterator[None]:
        before, self._source = self._source, source
        try:
            yield
        finally:
            self._source = before

    def _stored(self, key: bytes) -> tuple[int, bytes] | None:
        if (stored := self._journal.get(key)) and key not in self._counted:
            self.transport.spend()
            self._counted.add(key)
            self.resumed += 1
        return stored

    def _fetch(self, unsent: _Unsent, **options: Any) -> tuple[int, bytes]:
        if unsent.key in self._failed:
            raise Failed(self._failed[unsent.key])
        if self._source == "journal":
            raise unsent
        try:
            status, content = self._exchange(unsent.path, unsent.body, **options)
        except Failed as failure:
            # Kept for this run only, since a later one may find the server mended.
            self._failed[unsent.key] = str(failure)
            raise
        self._journal.put(unsent.key, status, content)
        self._counted.add(unsent.key)
        return status, content

    def _exchange(self, path: str, body: bytes | None, **options: Any) -> tuple[int, bytes]:
        status, content = self.transport.exchange(path, body, **options)
        if 200 <= status < 300 or status in _REFUSALS:
            self._failures = 0
            return status, content
        problem = f"status {status}, " + (f"set {KEY_VARIABLE} to a valid key" if status == 401 else _message(content))
        self._failures += 1
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise Stopped(f"The server fails on every request ({problem})", "Check it, then run the command again.")
        raise (Failed if status == 500 else Unanswered)(problem.rstrip(", "))


def _message(content: bytes) -> str:
    """A server's own words for an error, in one short line."""
    found: Any = content[:4096].decode(errors="replace")
    try:
        found = json.loads(found)
    except (ValueError, RecursionError):
        found = "a web page" if found.lstrip().startswith("<") else found
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return " ".join(str(found).encode(errors="replace").decode().split())[:160].rstrip(".")
