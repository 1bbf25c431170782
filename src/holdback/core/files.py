"""Writing files so that a crash or a full disk leaves the old content or the new, never half."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from holdback.core.errors import HoldbackError, InputError, RunError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def cannot_write(path: Path, error: OSError) -> HoldbackError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"The disk is full, so {path} was not written", "Free some space and run the same command again."
        )
    return InputError(f"Cannot write {path} ({error.strerror})", "Choose a place that you can write to.")


def ignore_in_git(folder: Path) -> None:
    """So that `git add .` in the project around it cannot publish what the folder holds."""
    if not (path := folder / ".gitignore").exists():
        write_text(path, "*\n")


def has_mark(path: Path, mark: bytes) -> bool:
    """Whether this is a file whose start has the mark of its kind."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(1024)


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def refuse_foreign(path: Path, mark: bytes, what: str, option: str) -> None:
    """A file may be replaced only if its start has the mark of its kind."""
    if path.is_dir():
        raise InputError(f"{option} {path} is a folder", f"Give {option} a file name.")
    if path.is_file() and path.stat().st_size and not has_mark(path, mark):
        raise InputError(f"{path} is not {what}, and would be overwritten", f"Choose another {option}.")
