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
from holdback.data.labels import LabelColumn, Meaning, UnwantedRowError, is_label, labels_in
from holdback.data.layouts import ColumnRoles, columns_with_role, list_names, plain_name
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
    """A later row has shown that earlier ones were misread: they lack a field, or their label is a class."""


class Scan:
    def __init__(self, source: str, reading: Reading) -> None:
        self.source = source
        self.reading = reading
        self._fuller: dict[tuple[str, frozenset[str]], ColumnRoles] = {}
        """By file and the columns that a simpler shape would use, the shape that such rows fail to fill."""
        self._classes: set[tuple[str, str]] = set()
        """The files and columns whose labels have turned out to be classes."""
        self._named_verdicts = columns_with_role(reading.options.columns, "verdict")
        self._named_classes = columns_with_role(reading.options.columns, "class")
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
        self._labels: dict[str, LabelColumn] = {}
        self.reading.answers = None

    def records(self) -> Iterator[Record]:
        """At least one record, or an InputError."""
        place = self.source
        known_classes = len(self._classes)
        try:
            for name, rows in open_source(self.source, self.reading):
                place = name
                self._begin_file(name)
                for row in rows:
                    if record := self._parse(row):
                        yield record
                    elif not self.shapes and self.rows - self._unwanted >= MAX_LEADING_SKIPS:
                        raise self._nothing_usable()
                self._settle_labels()
            place = self.source
            if len(self._classes) > known_classes:
                raise _MisreadError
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
            if record.shape != "text" and self._is_unwanted(value, layout, record):
                raise UnwantedRowError
            if not self._unused_noted:
                self._note_unused(list(value), layout, record)
            return record
        if isinstance(value, str):
            return build_record({"text": value}, _TEXT, self.reading)
        if is_conversation(value):
            return build_record({"messages": value}, _CHAT, self.reading)
        raise UnusableRowError("not an object, a string or a list of messages")

    def _is_unwanted(self, row: dict[str, object], layout: ColumnRoles, record: Record) -> bool:
        """Each label counts as a verdict until the end of the file shows otherwise."""
        used = layout.used - {layout.columns[role] for role in layout.paths}
        others = {str(column): None if column in used else value for column, value in row.items()}
        unwanted = False
        for label in labels_in(others, self._named_verdicts):
            if plain_name(label.column) in self._named_classes:
                continue
            if (self._file, label.column) in self._classes:
                self.reading.note(f"the column {label.column!r} was taken for a class, not a verdict on the answer")
                continue
            if plain_name(label.column) not in self._named_verdicts:
                if label.column not in self._labels:
                    self._labels[label.column] = LabelColumn()
                self._labels[label.column].add(label, *record.exchange())
            unwanted |= label.unwanted
        return unwanted

    def _settle_labels(self) -> None:
        for column, labels in self._labels.items():
            if not labels.unwanted:
                continue
            meaning = labels.meaning()
            if meaning is Meaning.UNKNOWN:
                raise InputError(
                    f"the column {column!r} may be a class, or may mean that {labels.unwanted:,} of the answers "
                    "are labelled as unwanted",
                    f"Pass --columns class={column} to read every row, or --columns verdict={column} to skip those.",
                )
            if meaning is Meaning.CLASS:
                self._classes.add((self._file, column))
            else:
                self.reading.note(
                    f"the column {column!r} was taken for a verdict (--columns class={column} reads every row)"
                )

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
        if self._unwanted == self.rows:
            return InputError(
                "every answer is labelled as unwanted", "If the label is a class, pass --columns class=COLUMN."
            )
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
