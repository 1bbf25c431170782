"""The options that name the data, and those that settle an ambiguous file."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.options import Options, group, option
from holdback.data.layouts import parse_columns

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "xlsx", "parquet")

# Shells make a literal tab hard to type.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    format: str | None = option(
        None, "text, json, jsonl, csv, tsv, xlsx or parquet, if the name does not say.", panel="Data"
    )
    columns: str | None = option(None, "The text column, or a mapping such as `prompt=q,completion=a`.", panel="Data")
    delimiter: str | None = option(None, "The character between a table's cells, or the word tab.", panel="Data")
    encoding: str | None = option(None, "The files' text encoding.", panel="Data")
    split: str | None = option(None, "The part to read of a data set, a folder or a workbook.", panel="Data")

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


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    sources: tuple[str, ...] = option(
        (), "A file, folder or hub data set. Repeat to mix evenly.", name="data", panel="Data", takes="PATH"
    )
    max_tokens: int = option(512, "Cut rows to this many tokens.", panel="Data", between=(2, 2**20))
    reading: ReadOptions = group(ReadOptions)
