"""One pass over a source: its usable records, and a count of the rest."""

import heapq
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from holdback.core.errors import InputError, first_line
from holdback.data.cells import UnusableRowError, is_empty
from holdback.data.conversations import BESIDE_MESSAGES, is_conversation
from holdback.data.labels import UnwantedRowError, is_label, is_unwanted, numbers_a_class
from holdback.data.layouts import ColumnRoles, list_names, plain_name
from holdback.data.reading import Reading, Row
from holdback.data.records import Record, build_record
from holdback.data.sources import open_source

MAX_LEADING_SKIPS = 10_000
_MAX_LAYOUTS = 16

_TEXT = ColumnRoles("text", {"text": "text"})
_CHAT = ColumnRoles("chat", {"messages": "messages"})


Item = TypeVar("Item")
Kept = TypeVar("Kept")


def draw(items: Iterable[Item], count: int, seed: str, keep: Callable[[Item], Kept]) -> list[Kept]:
    """A uniform sample: the items with the lowest random keys, in key order, so a smaller count gives a prefix.

    Only what `keep` makes of an item is held.
    """
    generator = random.Random(seed)
    heap: list[tuple[float, int, Kept]] = []
    for number, item in enumerate(items):
        key = generator.random()
        if len(heap) < count:
            heapq.heappush(heap, (-key, -number, keep(item)))
        elif key < -heap[0][0]:
            heapq.heapreplace(heap, (-key, -number, keep(item)))
    return [kept for _, _, kept in sorted(heap, reverse=True)]


class _MisreadError(Exception):
    """A later row has shown that earlier ones were misread: they lack a field, or their label 0 is a class."""


class Scan:
    def __init__(self, source: str, reading: Reading) -> None:
        self.source = source
        self.reading = reading
        self._fuller: dict[tuple[str, frozenset[str]], ColumnRoles] = {}
        """By file and the columns that a simpler shape would use, the shape that such rows fail to fill."""
        self._files_with_classes: set[str] = set()
        self._begin()

    def check(self) -> None:
        """Reads up to the first usable row."""
        while True:
            try:
                next(self.records())
                return
            except _MisreadError:
                self._begin()

    def sample(self, count: int, seed: str, keep: Callable[[Record], Kept]) -> list[Kept]:
        while True:
            try:
                return draw(self.records(), count, seed, keep)
            except _MisreadError:
                self._begin()

    def _begin(self) -> None:
        self.rows = 0
        self._unwanted = 0
        self.shapes: set[str] = set()
        self.skips: Counter[str] = Counter()
        self.reading.notes.clear()
        self._unknown_columns: list[str] = []
        self._unused_noted = False
        self._begin_file(self.source)

    def _begin_file(self, name: str) -> None:
        self._file = name
        self._columns: set[str] = set()
        self._layout: ColumnRoles | None = None
        self._layouts: dict[frozenset[str], ColumnRoles] = {}
        self.reading.answers = None

    def records(self) -> Iterator[Record]:
        """At least one record, or an InputError."""
        place = self.source
        try:
            for name, rows in open_source(self.source, self.reading):
                place = name
                self._begin_file(name)
                for row in rows:
                    if record := self._parse(row):
                        yield record
                    elif not self.shapes and self.rows - self._unwanted >= MAX_LEADING_SKIPS:
                        raise self._nothing_usable()
            place = self.source
            if not self.shapes:
                raise self._nothing_usable()
        except InputError as error:
            raise InputError(f"{place}: {error.cause}", error.fix) from error.__cause__
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(
                f"{place}: cannot be read ({reason})", "Check its permissions, and that it was copied whole."
            ) from None

    def _parse(self, row: Row) -> Record | None:
        value = row.value
        if all(map(is_empty, value.values())) if isinstance(value, dict) else is_empty(value):
            return None
        self.rows += 1
        try:
            record = self._build(value)
        except UnusableRowError as reason:
            self.skips[str(reason)] += 1
            self._unwanted += isinstance(reason, UnwantedRowError)
            return None
        except InputError as error:
            raise InputError(f"at {row.place}, {error.cause}", error.fix) from None
        self.shapes.add(record.shape)
        return record

    def _build(self, value: object) -> Record:
        if isinstance(value, dict):
            record = build_record(value, layout := self._layout_of(list(value)), self.reading)
            if record.shape != "text" and self._is_unwanted(value, layout):
                raise UnwantedRowError
            if not self._unused_noted:
                self._note_unused(list(value), layout, record)
            return record
        if isinstance(value, str):
            return build_record({"text": value}, _TEXT, self.reading)
        if is_conversation(value):
            return build_record({"messages": value}, _CHAT, self.reading)
        raise UnusableRowError("not an object, a string or a list of messages")

    def _is_unwanted(self, row: dict[str, object], layout: ColumnRoles) -> bool:
        used = layout.used - {layout.columns[role] for role in layout.paths}
        others = {str(column): None if column in used else value for column, value in row.items()}
        if self._file not in self._files_with_classes and numbers_a_class(others):
            self._files_with_classes.add(self._file)
            if self._unwanted:
                raise _MisreadError
        # In data for a classifier, the label may repeat the answer.
        answer = row.get(layout.columns.get("completion") or layout.columns.get("output", ""))
        for column in [column for column in others if plain_name(column) == "label"]:
            if self._file in self._files_with_classes or _same_word(others[column], answer):
                del others[column]
        return is_unwanted(others)

    def _layout_of(self, columns: list[str]) -> ColumnRoles:
        # A row that only lacks fields keeps the shape: a question without its choices is no prompt.
        if self._layout and self._columns.issuperset(columns):
            return self._layout
        layout = self.reading.layout_of(columns)
        if layout is None:
            self._unknown_columns = self._unknown_columns or columns
            raise UnusableRowError("missing or unknown columns")
        if (used := frozenset(layout.used)) not in self._layouts:
            self._compare(used, layout)
        self._columns, self._layout = set(columns), self._fuller.get((self._file, used), layout)
        return self._layout

    def _compare(self, used: frozenset[str], layout: ColumnRoles) -> None:
        """So that the order of the rows does not decide their shape."""
        others = {columns: other for columns, other in self._layouts.items() if other.shape != layout.shape}
        if fuller := next((other for columns, other in others.items() if used < columns), None):
            self._fuller.setdefault((self._file, used), fuller)
        if misread := [columns for columns in others if columns < used and (self._file, columns) not in self._fuller]:
            self._fuller |= {(self._file, columns): layout for columns in misread}
            raise _MisreadError
        if len(self._layouts) < _MAX_LAYOUTS:
            self._layouts[used] = layout

    def _note_unused(self, columns: list[str], layout: ColumnRoles, record: Record) -> None:
        self._unused_noted = True
        beside = BESIDE_MESSAGES if record.shape == "chat" else ()
        unused = [name for name in columns if name and name not in layout.used and plain_name(name) not in beside]
        if unused := [name for name in unused if record.shape == "text" or not is_label(name)]:
            self.reading.note(f"columns not used: {list_names(unused)}")

    def _nothing_usable(self) -> InputError:
        if not self.rows:
            return InputError("it is empty", "Give a file with at least one row of data.")
        if self._unknown_columns and self._layout is None:
            flag = self.reading.options.columns
            wanted = f"--columns {flag}" if flag else "a known row shape"
            return InputError(
                f"its columns ({list_names(self._unknown_columns)}) do not fit {wanted}",
                "Name the text column with --columns body, or several with --columns prompt=q,completion=a. "
                "Dots reach nested fields, as in prompt=data.question.",
            )
        return InputError(
            f"no usable row among the first {self.rows:,} ({self.skips.most_common(1)[0][0]})",
            "Fill in the rows, or choose other columns with --columns.",
        )


def _same_word(first: object, second: object) -> bool:
    return isinstance(second, str | int) and str(first).strip().casefold() == str(second).strip().casefold()
