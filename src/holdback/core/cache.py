"""The work of a run that is already done, so that the same command goes on where it stopped.

Stored work must never stand in for other work. `keyed` gives each set of inputs its own folder, and one of those inputs
should be the revision of the code that does the work.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from holdback.core.codec import decode, encode
from holdback.core.errors import InputError
from holdback.core.files import write_text
from holdback.core.results import FORMAT_VERSION, check_format

Value = TypeVar("Value")


class Processes(Protocol):
    @property
    def is_main(self) -> bool: ...

    def broadcast(self, value: Any) -> Any: ...

    def barrier(self) -> None: ...


class _Alone:
    is_main = True

    def broadcast(self, value: Any) -> Any:
        return json.loads(json.dumps(value))

    def barrier(self) -> None:
        return


ALONE: Processes = _Alone()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(encode(parts)).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Cache:
    """Values are records, numbers, text, and lists, tuples and dictionaries of those. Tensors go in files under `path`.

    Under torchrun the folder must be one that every process sees.
    """

    path: Path
    run_folder: Path
    processes: Processes = ALONE

    def __truediv__(self, name: str) -> "Cache":
        return Cache(self.path / name, self.run_folder, self.processes)

    def keyed(self, *inputs: Any) -> "Cache":
        return self / digest(*inputs)

    def read(self, name: str, kind: type[Value]) -> Value | None:
        return self._decoded(name, kind, self._content(name))

    def write(self, name: str, value: Any) -> None:
        write_text(self._file(name), json.dumps({"format_version": FORMAT_VERSION, "content": encode(value)}))

    def once(self, name: str, kind: type[Value], compute: Callable[[], Value]) -> Value:
        """The stored value, or else the first process's. All processes compute, since that may need them all."""
        processes = self.processes
        content = processes.broadcast(self._content(name) if processes.is_main else None)
        if content is None:
            content = processes.broadcast(encode(compute()))
            if processes.is_main:
                self.write(name, content)
        return self._decoded(name, kind, content)  # type: ignore[return-value]

    def drop(self) -> None:
        self.processes.barrier()
        if self.processes.is_main:
            shutil.rmtree(self.path, ignore_errors=True)

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _content(self, name: str) -> Any:
        if not (path := self._file(name)).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format_version"])
            return stored["content"]
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path) from error

    def _decoded(self, name: str, kind: type[Value], content: Any) -> Value | None:
        try:
            return None if content is None else decode(kind, content, finite=False)
        except ValueError as error:
            raise damaged(self._file(name)) from error


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged", "Delete it; its work will be done again.")
