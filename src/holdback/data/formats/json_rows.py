"""Rows from JSON and JSONL, read a value at a time. People give either name to both, so the content decides.

ijson would refuse the NaN that Python writes, and gives neither line numbers nor a limit on one value.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from holdback.core.errors import InputError
from holdback.data.conversations import is_conversation
from holdback.data.formats.text import read_text, split_lines
from holdback.data.layouts import list_names
from holdback.data.logs import is_log_entry
from holdback.data.reading import MAX_ROW_CHARACTERS, Reading, Row, row_too_long

REMARK_STARTS = "`#/"
"""A code fence or a comment between rows runs to the end of its line."""
_NOT_SPACE, _LINE_END = re.compile(r"\S"), re.compile("\n")
_DECODER = json.JSONDecoder()
# Longer than any number or keyword: a value that ends or fails this near the buffer's end may go on.
_MARGIN = 64
TOO_LONG = object()


def broken_json(line: int, error: Exception | str) -> InputError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)[:80]
    return InputError(
        f"line {line} is not valid JSON ({reason})",
        "Repair or remove it, or pass --format if the file is not JSON.",
    )


class JsonScanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self.line = 1
        self._pieces = pieces
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not white space or in a remark, or "" at the end."""
        while (character := self._seek(_NOT_SPACE)) and character in REMARK_STARTS:
            self._seek(_LINE_END)
        return character

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise broken_json(self.line, f"Expecting '{character}'" if self.peek() else "The file is cut off")
        self._position += 1

    def expect_end(self) -> None:
        if self.peek():
            raise broken_json(self.line, "Extra data")

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of an array or object, for the caller to read it."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.expect(closing)

    def value(self) -> object:
        value = self.value_within_limit()
        if value is TOO_LONG:
            raise row_too_long(self.line)
        return value

    def value_within_limit(self) -> object:
        """The next value, or a placeholder that is no JSON value if it is longer than a row may be."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _MARGIN
                if unfinished and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    return TOO_LONG
                if not (unfinished and self._extend()):
                    self._advance(error.pos)
                    raise broken_json(self.line, error) from None
            except (ValueError, RecursionError) as error:
                raise broken_json(self.line, error) from None
            else:
                if end - self._position > MAX_ROW_CHARACTERS:
                    return TOO_LONG
                if end <= len(self._buffer) - _MARGIN or not self._extend():
                    self._advance(end)
                    return value

    def _seek(self, pattern: re.Pattern[str]) -> str:
        while not (match := pattern.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._extend():
                return ""
        self._advance(match.start())
        return match.group()

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        piece = next(filter(None, self._pieces), "")
        if piece:
            self._buffer = self._buffer[self._position :] + piece
            self._position = 0
        return bool(piece)


_MAX_COLUMNS = 64


def read_jsonl(path: Path, reading: Reading) -> Iterator[Row]:
    start = next(read_text(path, reading)).lstrip()
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        yield from read_json(path, reading)
        return
    for number, line in enumerate(split_lines(read_text(path, reading)), start=1):
        if line.lstrip()[:1] not in REMARK_STARTS:
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise broken_json(number, error) from None
            yield Row(f"line {number}", value)


def read_json(path: Path, reading: Reading) -> Iterator[Row]:
    def restart() -> JsonScanner:
        return JsonScanner(read_text(path, reading))

    scanner = restart()
    may_hold_rows = scanner.peek() == "{" and not _is_one_log_entry(restart())
    if may_hold_rows and (frame := _data_frame(restart, reading)):
        yield from frame
        return
    if may_hold_rows and _wraps_rows(restart(), reading):
        yield from _wrapped_rows(scanner, reading)
        scanner.expect_end()
    arrays = 0
    while start := scanner.peek():
        arrays += start == "["
        for row in _array_rows(scanner) if start == "[" else [_next_row(scanner)]:
            if arrays > 1 and start == "[" and not isinstance(row.value, dict | list):
                raise InputError(
                    f"{row.place} is another bare list, so the lists may be rows whose fields have no names",
                    'Save one object per row, such as {"prompt": ..., "completion": ...}.',
                )
            yield row


def _is_one_log_entry(scanner: JsonScanner) -> bool:
    first = scanner.value_within_limit()
    return isinstance(first, dict) and is_log_entry(first)


def _next_row(scanner: JsonScanner) -> Row:
    scanner.peek()
    return Row(f"line {scanner.line}", scanner.value())


def _array_rows(scanner: JsonScanner) -> Iterator[Row]:
    rows = (_next_row(scanner) for _ in scanner.items("[", "]"))
    for first in rows:
        if is_conversation([first.value]):
            turns, length = [first.value], 0
            for row in rows:
                turns.append(row.value)
                length += len(str(row.value))
                if length > MAX_ROW_CHARACTERS:
                    raise row_too_long(scanner.line)
            yield Row(first.place, turns)
        else:
            yield first
            yield from rows


def _members(scanner: JsonScanner) -> Iterator[str]:
    """The keys of an object, or the positions in an array. The caller reads each value."""
    is_object = scanner.peek() == "{"
    for position, _ in enumerate(scanner.items(*("{}" if is_object else "[]"))):
        key = scanner.value() if is_object else position
        if is_object:
            scanner.expect(":")
        yield str(key)


def _data_frame(restart: Callable[[], JsonScanner], reading: Reading) -> Iterator[Row] | None:
    """The rows of an object of columns, or of rows by their index, as pandas and datasets write them."""
    scanner, kinds, first_inner = restart(), set(), ""
    keys: list[str] = []
    for key in _members(scanner):
        kinds.add(scanner.peek())
        if kinds not in ({"{"}, {"["}) or (kinds == {"["} and reading.options.split):
            return None
        if len(keys) < _MAX_COLUMNS:
            keys.append(key)
        for inner in _members(scanner):
            if kinds == {"["} and scanner.peek() == "{" and len(keys) == 1:
                return None
            first_inner = first_inner or inner
            if scanner.value_within_limit() is TOO_LONG:
                return None
    if scanner.peek() or not first_inner:
        return None
    if kinds == {"["} and {*keys} - {"index"} == {"columns", "data"}:
        names = [str(name) for _, name in _column(restart(), "columns")]
        cells = ((index, row if isinstance(row, list) else []) for index, row in _column(restart(), "data"))
        return (Row(f"row {index}", dict(zip(names, row, strict=False))) for index, row in cells)
    layout = reading.layout_of(keys)
    if kinds == {"["} and not (layout and len(layout.used) > 1):
        return None
    if layout is None and not first_inner.isdecimal():
        scanner = restart()
        return (Row(f"the entry {key!r:.30}", scanner.value()) for key in _members(scanner))
    return _rows_of_columns({key: _column(restart(), key) for key in keys})


def _column(scanner: JsonScanner, name: str) -> Iterator[tuple[str, object]]:
    for key in _members(scanner):
        for index in _members(scanner):
            value = scanner.value()
            if key == name:
                yield index, value
        if key == name:
            return


def _rows_of_columns(columns: dict[str, Iterator[tuple[str, object]]]) -> Iterator[Row]:
    """Each column is a pass of its own over the file, so that none is held."""
    for cells in zip_longest(*columns.values(), fillvalue=(None, None)):
        if len(indices := {index for index, _ in cells}) > 1:
            raise InputError(
                "the JSON object holds columns that do not have the same rows",
                'Save one object per row, as to_json(orient="records") does.',
            )
        yield Row(f"row {indices.pop()}", dict(zip(columns, (value for _, value in cells), strict=True)))


def _wraps_rows(scanner: JsonScanner, reading: Reading) -> bool:
    """Whether the opening object is a wrapper around the rows, and not itself the first row."""
    first = scanner.value_within_limit()
    if not isinstance(first, dict):
        return True
    if scanner.peek():
        return False
    layout = reading.layout_of(list(first))
    lists = [key for key, value in first.items() if isinstance(value, list) and value]
    if not lists or any(is_conversation(first[key]) for key in lists):
        return False
    if layout and not layout.used <= set(lists):
        return False
    # The stream would find a second list only after the whole of the first.
    _check_lists(lists, reading)
    return True


def _wrapped_rows(scanner: JsonScanner, reading: Reading) -> Iterator[Row]:
    lists: list[str] = []
    for key in _members(scanner):
        if scanner.peek() != "[":
            scanner.value()
            continue
        for index, _ in enumerate(scanner.items("[", "]")):
            row = _next_row(scanner)
            if index == 0:
                lists.append(key)
                if reading.options.split is None:
                    _check_lists(lists, reading)
            if reading.options.split in (None, key):
                yield row
    _check_lists(lists, reading)


def _check_lists(names: Iterable[str], reading: Reading) -> None:
    names, split = list(names), reading.options.split
    if split is None and len(names) > 1:
        raise InputError(
            f"the JSON object holds several lists ({list_names(names)})",
            "Choose the list of rows with --split, or save one object per row.",
        )
    if split is not None and split not in names:
        raise InputError(f"the JSON object has no list named {split!r}", f"Give --split one of: {list_names(names)}.")
