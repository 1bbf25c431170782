"""What a --data value refers to, and the reader for each of its files."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from holdback.core.errors import InputError
from holdback.data.formats.arrow import is_saved_to_disk, read_hub, read_parquet, read_saved_to_disk
from holdback.data.formats.json_rows import read_json, read_jsonl
from holdback.data.formats.tables import find_header, names_several_columns, read_table, read_workbook
from holdback.data.formats.text import read_passages, read_text
from holdback.data.layouts import list_names
from holdback.data.options import FORMATS, ReadOptions
from holdback.data.reading import Reading, Row

_READERS = {
    "text": read_passages,
    "json": read_json,
    "jsonl": read_jsonl,
    "csv": read_table,
    "tsv": read_table,
    "xlsx": read_workbook,
    "parquet": read_parquet,
}
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".txt": "text",
    ".md": "text",
    ".ndjson": "jsonl",
    ".xlsm": "xlsx",
}
_REFUSED_SUFFIXES = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "a spreadsheet in another format than .xlsx"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".joblib"), "a pickle, which can run code"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "an archive"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".rtf"), "a formatted document"),
    **dict.fromkeys((".arrow", ".feather"), "an Arrow file"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(:[\w.-]+)?", re.ASCII)


def is_hub_name(source: str) -> bool:
    """Whether the source is owner/name and cannot be a mistyped path."""
    match = _HUB_NAME.fullmatch(source)
    if not match or os.path.lexists(match["owner"]):
        return False
    return not re.search(r"\.[A-Za-z][A-Za-z0-9]{1,6}$", match["name"])


def open_source(source: str, reading: Reading) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and rows of each file in the source."""
    if is_hub_name(source):
        yield source, read_hub(source, reading)
        return
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not source or not path.exists():
        raise InputError("no such file or folder", "Check the path; a hub data set is written owner/name.")
    if not path.is_dir() or is_saved_to_disk(path):
        yield source, _read_file(path, reading)
        return
    reading.in_folder = True
    for file in _folder_files(path, reading):
        yield str(Path(source) / file.relative_to(path)), _read_file(file, reading)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _folder_files(folder: Path, reading: Reading) -> list[Path]:
    options = reading.options
    files, others = [], []
    saved: list[Path] = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__", "~$")) for part in path.relative_to(folder).parts)
        if hidden or _ABOUT_THE_DATA.fullmatch(path.name) or (saved and path.is_relative_to(saved[-1])):
            continue
        if path.is_dir():
            if is_saved_to_disk(path):
                saved.append(path)
                files.append(path)
        elif _suffix(path) in _SUFFIXES or (options.format and _suffix(path) not in _REFUSED_SUFFIXES):
            files.append(path)
        else:
            others.append(path.name)
    if not files:
        raise InputError(
            "the folder holds no data files" + (f" of a known format ({list_names(others)})" if others else ""),
            "Add text, JSON, JSONL, CSV, TSV, XLSX or Parquet files"
            + (
                "."
                if all(_suffix(Path(n)) in _REFUSED_SUFFIXES for n in others)
                else ", or name the format with --format."
            ),
        )
    if others:
        reading.note(f"files of other formats were ignored: {list_names(others)}")
    if options.split:
        word = re.compile(rf"(?<![a-z]){re.escape(options.split)}(?![a-z])", re.IGNORECASE)
        chosen = [path for path in files if word.search(str(path.relative_to(folder)))]
        chosen = chosen or [path for path in saved if (path / "dataset_dict.json").is_file()]
        if not chosen and reading.only_source:
            raise InputError(f"no file is named after the split {options.split!r}", "Correct or drop --split.")
        files = chosen or files
    reading.note(f"files read: {list_names(str(path.relative_to(folder)) for path in files)}")
    return files


def _read_file(path: Path, reading: Reading) -> Iterator[Row]:
    if path.is_dir():
        yield from read_saved_to_disk(path, reading)
        return
    if kind := _REFUSED_SUFFIXES.get(_suffix(path)):
        fix = (
            "Give the folder around it."
            if is_saved_to_disk(path.parent)
            else "Export its rows as JSONL, CSV or Parquet."
        )
        raise InputError(f"this is {kind}, and is not read", fix)
    if not path.is_file():
        raise InputError("this is a pipe, device or broken link, not a file", "Save the data to a file first.")
    if path.stat().st_size:
        yield from _READERS[_choose_format(path, reading)](path, reading)


def _choose_format(path: Path, reading: Reading) -> str:
    flag, named = reading.options.format, _SUFFIXES.get(_suffix(path))
    if flag and (reading.only_file or named is None):
        return flag
    if named not in (None, "text"):
        return str(named)
    # Read even when the name says nothing, so that a binary file is refused as one.
    likely = _structured_format(next(read_text(path, reading)))
    if named is None:
        raise InputError("the file's name does not say its format", f"Pass --format with one of: {', '.join(FORMATS)}.")
    if likely and not flag:
        raise InputError(
            f"the file is named as plain text but looks like {likely.upper()}",
            f"Pass --format {likely} to read its rows, or --format text to read it as it stands.",
        )
    return flag if likely and flag else "text"


def _structured_format(start: str) -> str | None:
    lines = list(islice(filter(str.strip, start.split("\n")), 3))
    if re.match(r'\s*\[\s*\{\s*"|\s*\{\s*"', start):
        try:
            json.loads(lines[0])
        except (ValueError, RecursionError):
            return "json"
        return "jsonl" if len(lines) > 1 else "json"
    try:
        header = find_header(lines, Reading(ReadOptions()))
    except InputError:
        return None
    if header and names_several_columns(header):
        return "tsv" if header.delimiter == "\t" else "csv"
    return None
