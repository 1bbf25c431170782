"""Every answer of a server, so that no request is sent twice, in one run or after it was killed."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from holdback.errors import InputError, RunError, first_line
from holdback.results.common import FORMAT_VERSION, check_format


class Journal:
    """An SQLite file of answers by the hash of their request. Without a path it lasts until it is closed."""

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
