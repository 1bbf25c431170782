"""What every reader shares: its limits, its settings and the rows that it yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from holdback.core.errors import InputError
from holdback.data.layouts import ColumnRoles, find_layout, list_names, parse_columns
from holdback.data.options import ReadOptions

MAX_ROW_CHARACTERS = 2_000_000


class Row(NamedTuple):
    place: str
    """Where a person would look for the row, such as "line 12"."""
    value: object


@dataclass
class Reading:
    """One pass over one source."""

    options: ReadOptions
    only_source: bool = True
    """With several sources, a flag may be meant for another one."""
    in_folder: bool = False
    notes: list[str] = field(default_factory=list)
    answers: Literal["letter", "text"] | None = None
    """How this file's earlier multiple-choice rows named their answers."""

    @property
    def only_file(self) -> bool:
        return self.only_source and not self.in_folder

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def choose_split(self, names: list[str], kind: str = "split") -> str:
        chosen = self.options.split or (names[0] if len(names) == 1 else "train")
        if chosen not in names:
            raise InputError(f"there is no {kind} named {chosen!r}", f"Give --split one of: {list_names(names)}.")
        self.note(f"the {kind} {chosen!r} was read")
        return chosen

    def layout_of(self, columns: Sequence[str]) -> ColumnRoles | None:
        named = parse_columns(self.options.columns)
        layout = find_layout(columns, named)
        if layout is None and named and not self.only_source:
            layout = find_layout(columns, {})
            if layout:
                self.note("--columns does not fit this source, so its own column names were used")
        return layout


def row_too_long(line: int) -> InputError:
    return InputError(
        f"the row at line {line} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters",
        "Split it into shorter rows, or check that --format matches the file.",
    )
