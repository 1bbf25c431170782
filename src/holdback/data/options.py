"""The flags that settle an ambiguous file."""

from dataclasses import dataclass

from holdback.data.layouts import parse_columns
from holdback.errors import InputError

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "xlsx", "parquet")

# Shells make a literal tab hard to type.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: str | None = None
    """One of FORMATS, for a file whose name does not say."""
    columns: str | None = None
    """One text column ("body"), or roles and their columns ("prompt=q,completion=a")."""
    delimiter: str | None = None
    """The character between the cells of a table, or "tab"."""
    encoding: str | None = None
    """The encoding of files that have no byte-order mark."""
    split: str | None = None
    """The part to read of a hub data set, a folder, a workbook, or a JSON object with several lists."""

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise InputError(f"--format {self.format!r} is not known", f"Use one of: {', '.join(FORMATS)}.")
        if self.columns is not None:
            parse_columns(self.columns)
        character = self.delimiter_character
        if character is not None and (len(character) != 1 or character in '"\r\n'):
            raise InputError(
                f"--delimiter {self.delimiter!r} cannot separate cells",
                "Give one character, such as ';', or the word tab.",
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(
                    f"--encoding {self.encoding!r} is not a text encoding",
                    "Use a name such as utf-8, utf-16-le, cp1252 or shift_jis.",
                ) from None
        if self.split is not None and not self.split.strip():
            raise InputError("--split is empty", "Give a name such as train or test.")

    @property
    def delimiter_character(self) -> str | None:
        return None if self.delimiter is None else _DELIMITER_NAMES.get(self.delimiter, self.delimiter)
