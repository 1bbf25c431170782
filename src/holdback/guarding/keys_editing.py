"""Changing the file of keys. Its comments and order stay, and a server never sees half of a change."""

import contextlib
import copy
import datetime
import logging
import os
import re
import shutil
import stat
import subprocess
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable, Table

from holdback.core.errors import InputError, RunError
from holdback.core.files import cannot_write, replacing
from holdback.core.results import FORMAT_VERSION
from holdback.guarding.keys import Keys, customers_in, keys_path, parse_entries, read_keys_text, shown
from holdback.guarding.secret_files import VARIABLES, secret_id

_NEW_FILE = f"""\
# Customers and their API keys. Keep this file secret.
format_version = {FORMAT_VERSION}
"""
_LOCK_SECONDS = 60
_NOT_IGNORED = 1
"""The exit code of `git check-ignore`. Outside a repository it is 128."""


class KeysDocument:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.entries = parse_entries(path, text)
        """The tables as they were before any change."""
        for name, entry in self.entries.items():
            if not isinstance(entry, dict):
                customers_in(path, {name: entry})
        self._document = tomlkit.parse(text)
        self._intended = copy.deepcopy(self.entries)

    def require(self, name: str) -> dict[str, Any]:
        if name not in self.entries:
            raise InputError(f"{self.path} has no customer {shown(name)}", "See `holdback customer list`.")
        entry: dict[str, Any] = self.entries[name]
        return entry

    def add(self, name: str) -> None:
        """An empty table, unless there is one."""
        if name in self.entries:
            return
        if name == "format_version":
            raise InputError("format_version is a field of the file, and cannot be a customer", "Choose another name.")
        for other in self.entries:
            # A mark is drawn from the name in this form, so the two would have the same.
            if unicodedata.normalize("NFC", other) == unicodedata.normalize("NFC", name):
                cause = f"{self.path} has {shown(other)} already, with its accents encoded in another way"
                raise InputError(cause, "Copy the name from `holdback customer list`.")
        self._document[name] = tomlkit.table()
        self._intended[name] = {}

    def set(self, name: str, field: str, value: Any) -> None:
        """None removes the field."""
        table: Any = self._document[name]
        if value is None:
            self._intended[name].pop(field, None)
        else:
            self._intended[name][field] = copy.copy(value)
        if type(value) is int:
            value = tomlkit.value(f"{value:_}")
        elif isinstance(value, dict):
            value = _inline(value)
        with _before_closing_comments(table):
            if value is not None:
                table[field] = value
            elif field in table:
                comment = table[field].trivia.comment
                del table[field]
                if comment and isinstance(table, Table):
                    table.add(tomlkit.comment(comment.lstrip("# ")))

    def append(self, name: str, field: str, record: dict[str, Any]) -> None:
        if field not in self._intended[name]:
            self.set(name, field, [])
        self._intended[name][field].append(record)
        table: Any = self._document[name]
        table[field].append(_inline(record))
        if isinstance(table, Table) and isinstance(table[field], Array):
            table[field].multiline(True)

    def check(self) -> None:
        """Raises `InputError` unless the text says what was meant, and a server could read it."""
        entries = parse_entries(self.path, self.text())
        if entries != self._intended:
            raise _odd_layout(self.path)
        customers_in(self.path, entries)

    def text(self) -> str:
        return tomlkit.dumps(self._document)


def _inline(record: dict[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(record)
    return table


@contextlib.contextmanager
def _before_closing_comments(table: Any) -> Iterator[None]:
    """tomlkit counts the comment above the next table as the end of this one, and would add a field below it."""
    body = table.value.body if isinstance(table, Table) else []
    closing = []
    while body and body[-1][0] is None and body[-1][1].as_string():
        closing.append(body.pop())
    yield
    body.extend(reversed(closing))


@contextlib.contextmanager
def editing(path: Path, *, create: bool = False) -> Iterator[KeysDocument]:
    """Saves the changes if the block ends without an error, and if a server could read the result."""
    target = path.resolve()
    if not create:
        read_keys_text(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_SECONDS):
            text = _NEW_FILE if create and not target.exists() else read_keys_text(path)
            document = KeysDocument(path, text)
            yield document
            document.check()
            if not target.exists():
                _hide_from_git(target)
            _save(target, document.text())
    except filelock.Timeout:
        raise RunError(f"Another command is changing {path}", "Try again when it has ended.") from None
    except TOMLKitError:
        raise _odd_layout(path) from None
    except OSError as error:
        raise cannot_write(path, error) from error


def _odd_layout(path: Path) -> InputError:
    return InputError(f"{path} is laid out in a way that cannot be kept", "Start each table with a line [NAME].")


def _save(path: Path, text: str) -> None:
    """For its owner alone, unless the owner had opened it to a group and no further, as for a server's account."""
    before = path.stat() if path.exists() else None
    with replacing(path) as partial:
        partial.unlink(missing_ok=True)
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text.encode())
        if before and hasattr(os, "chown"):
            with contextlib.suppress(PermissionError):
                os.chown(partial, before.st_uid, before.st_gid)
                if not before.st_mode & stat.S_IRWXO:
                    partial.chmod(0o600 | stat.S_IMODE(before.st_mode))
    if before and _has_lost_readers(before, path.stat()):
        logging.getLogger("holdback").warning(
            "%s is now for its owner alone. A server under another account cannot read it, and keeps the old keys, "
            "revoked ones too. Give the file that server's group and mode 640.",
            path,
        )


def _has_lost_readers(before: os.stat_result, after: os.stat_result) -> bool:
    lost_permissions = before.st_mode & ~after.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    return bool(lost_permissions) or before.st_uid != after.st_uid


def _hide_from_git(path: Path) -> None:
    """The keys lie beside holdback.toml, which is committed. So `git add .` must not take them, nor the usage."""
    if not shutil.which("git"):
        return
    asked = subprocess.run(
        ["git", "check-ignore", "--no-index", "--quiet", "--", f"./{path.name}"],
        cwd=path.parent,
        capture_output=True,
        check=False,
    )
    if asked.returncode == _NOT_IGNORED:
        name = re.sub(r"[\[\]*?\\]", r"\\\g<0>", path.name)
        with (path.parent / ".gitignore").open("a", encoding="utf-8") as file:
            file.write(f"\n# Customers' API keys\n/{name}\n/{name}.usage*\n/.{name}.lock\n")


def record_copy(keys: str | Path | None, name: str, folder: Path, secret: str) -> None:
    """Notes a marked copy under its customer. With None for `keys`, it does so only if `keys.toml` is here."""
    path = keys_path(keys)
    if keys is None and not path.is_file():
        return
    record = {"folder": str(folder.resolve()), "date": datetime.date.today(), "secret_id": secret_id(secret)}
    with editing(path, create=True) as document:
        if name not in document.entries:
            document.add(name)
            # They have no key, and so get no tokens.
            document.set(name, "quota", 0)
        if record not in document.entries.get(name, {}).get("copies", []):
            document.append(name, "copies", record)


def names_to_trace(keys: str | Path, secret: str) -> list[str]:
    """Everyone on record. A search with the wrong secret would clear a customer whose copy it is."""
    records = Keys(keys_path(keys)).records
    for customer in records:
        if customer.copies and all(copy.secret_id != secret_id(secret) for copy in customer.copies):
            raise InputError(
                f"The copy of {shown(customer.name)} was marked with another secret, so its mark would not be found",
                f"Set {VARIABLES['mark']} to that secret, or unset it to use the one beside {keys}. "
                "If you have several, name the customers of each with --customer.",
            )
    return [customer.name for customer in records]
