"""Rows from CSV, TSV and Excel workbooks, as people and spreadsheets save them."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.data.formats.text import read_text, split_lines
from holdback.data.layouts import KNOWN_NAMES, list_names, plain_name
from holdback.data.reading import MAX_ROW_CHARACTERS, Reading, Row, row_too_long

MAX_WORKBOOK_BYTES = 256 * 2**20
"""Of a workbook's text and styles, unpacked, which openpyxl holds whole."""
HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so commas in it are text. Decoding lets no NUL through.
_NO_DELIMITER = "\x00"
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_RULE = re.compile(r"[|+: ]*+[-=][-=|+: ]*+\n?")

Cells = tuple[int, list[str]]
"""A row's line and its cells."""


@dataclass(frozen=True)
class Header:
    line: int
    """The last line above the rows."""
    columns: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, as when a table is typed."""
    assumed: bool = False
    """Whether the table has no header, and the columns were told from its rows."""


def read_table(path: Path, reading: Reading) -> Iterator[Row]:
    # The limit is global, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, head, length = split_lines(read_text(path, reading)), [], 0
    for line in lines:
        head.append(line)
        if len(head) == HEADER_SEARCH_LINES or (length := length + len(line)) > 4 * MAX_ROW_CHARACTERS:
            break
    if not any(map(str.strip, chain(head, lines))):
        return
    if (header := _header_of(head, reading)) is None:
        raise _no_header(head, reading)
    below = chain(head[header.line :], lines)
    is_drawn = header.delimiter == "|" and any(map(_RULE.fullmatch, head[header.line : header.line + 1]))
    rows = _split_drawn_rows(below, header) if is_drawn else _split_rows(below, header, reading)
    yield from _name_cells(rows, header, head, reading)


def read_workbook(path: Path, reading: Reading) -> Iterator[Row]:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra("data", "Reading a workbook") from None
    try:
        with zipfile.ZipFile(path) as archive:
            held = sum(part.file_size for part in archive.infolist() if re.fullmatch(r"(xl/)?[^/]*", part.filename))
        if held > MAX_WORKBOOK_BYTES:
            raise InputError(f"the workbook's text is over {MAX_WORKBOOK_BYTES >> 20} MiB", "Export it as CSV.")
        with path.open("rb") as file:
            # It warns of styles and extensions that it leaves out.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield from _read_sheet(book.worksheets, reading)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own.
        raise InputError(
            f"this is not a readable .xlsx workbook ({first_line(error, 80)})",
            "Save it again as .xlsx with no password, or export it as CSV.",
        ) from None


def _read_sheet(sheets: Sequence[Any], reading: Reading) -> Iterator[Row]:
    """Sheets with no table of a known shape, such as a cover, are passed over."""
    heads, wanted = {}, reading.options.split
    named = [sheet for sheet in sheets if sheet.title == wanted]
    for sheet in named or [sheet for sheet in sheets if sheet.sheet_state == "visible"]:
        rows = (cells for _, cells in islice(_sheet_rows(sheet), HEADER_SEARCH_LINES))
        lines = ["\t".join(re.sub(r'[\s"]+', " ", cell[:200]) for cell in cells) + "\n" for cells in rows]
        heads[sheet.title] = sheet, lines, _header_of(["sep=\t\n", *lines], reading)
    if not (tables := [title for title, (_, _, header) in heads.items() if header]):
        if head := next((lines for _, lines, _ in heads.values() if any(map(str.strip, lines))), None):
            raise _no_header(["sep=\t\n", *head], reading)
        return
    # In a folder or among several sources, --split may be meant for another file.
    alone = len(tables) == 1 and (len(sheets) == 1 or (wanted and not named)) and not (wanted and reading.only_file)
    if len(tables) > 1 and not wanted and "train" not in tables:
        raise InputError("the workbook holds several tables", f"Give --split one of: {list_names(tables)}.")
    sheet, lines, header = heads[tables[0] if alone else reading.choose_split(tables, "sheet")]
    assert header is not None
    header = replace(header, line=header.line - 1)
    yield from _name_cells(islice(_sheet_rows(sheet), header.line, None), header, lines, reading, beside=True)


def _sheet_rows(sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    def text(cell: Any) -> str:
        value = None if cell.data_type == "e" else cell.value
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        return "" if value is None else unescape(str(value).removesuffix(".0") if type(value) is float else str(value))

    # Some writers state too small a range.
    sheet.reset_dimensions()
    return ((number, [text(cell) for cell in row]) for number, row in enumerate(sheet.iter_rows(), start=1))


def _name_cells(
    rows: Iterable[Cells], header: Header, head: Sequence[str], reading: Reading, *, beside: bool = False
) -> Iterator[Row]:
    """`beside` allows cells right of the table, which in a text file would mean a missing quote."""
    if header.assumed:
        reading.note("no header, so the columns were taken as the question, its choices and the answer's letter")
        reading.answers = "letter"
    elif any(line.strip(f'{_DELIMITERS}"-=+ \n') for line in head[: header.line - 1] if not _hint([line])):
        reading.note(f"the header is line {header.line}; the lines above it were ignored")
    columns, words = header.columns, KNOWN_NAMES | {name[:40].lower() for name in header.columns if name}
    for line, cells in rows:
        names = [cell.strip() for cell in cells]
        # Few rows have any cell that could be a name, and the full test is slow.
        if not words.isdisjoint([name[:40].lower() for name in names]) and _is_another_header(names, columns, reading):
            if names != columns:
                reading.note("a later header names other columns, and was followed from there")
            columns = names
        # A table pasted from a chat ends in a code fence.
        elif any(names) and names != ["```"]:
            if any(names[len(columns) :]) and not beside:
                raise InputError(
                    f"line {line} has {len(cells)} cells, but the header has {len(columns)}",
                    f"Put quotes around cells that contain {header.delimiter!r}, or pass --delimiter.",
                )
            yield Row(f"line {line}", dict(zip(columns, chain(cells, [""] * len(columns)), strict=False)))


def _is_another_header(names: list[str], columns: list[str], reading: Reading) -> bool:
    """Joined exports repeat their header, not always in the same order or words."""
    if names == columns:
        return True
    if not 1 < _filled(names) <= 64 or any(len(name) > 40 for name in names):
        return False
    if {*map(plain_name, names), ""} == {*map(plain_name, columns), ""}:
        return True
    if sum(plain_name(name) in KNOWN_NAMES for name in names) < 2:
        return False
    try:
        layout = reading.layout_of(names)
    except InputError:
        return False
    # A question's choices may well be "input" and "output".
    return layout is not None and 2 * len(layout.used) > _filled(names)


def _header_of(head: Sequence[str], reading: Reading) -> Header | None:
    return (None if reading.options.columns else _bare_questions(head, reading)) or find_header(head, reading)


def _bare_questions(head: Sequence[str], reading: Reading) -> Header | None:
    """MMLU and its translations have no header: each row is a question, its choices and a letter."""
    for delimiter in _delimiters(head, reading):
        reader, rows, above = csv.reader(head, delimiter=delimiter), list[list[str]](), 0
        try:
            for row in reader:
                while row and not row[-1].strip():
                    row.pop()
                if row and row != ["```"] and (rows or len(row) > 2):
                    rows.append(row)
                above = above if rows else reader.line_num
        except csv.Error:
            continue
        # The last may be cut, as a question can have many lines.
        rows = rows[:-1] if len(rows) > 1 and len(rows[-1]) < len(rows[0]) else rows
        letters = list(ascii_uppercase[: len(rows[0]) - 2]) if rows else []
        if len(letters) < 2 or any(
            len(row) != len(letters) + 2 or row[-1].strip().upper() not in letters for row in rows
        ):
            continue
        # A first column of numbers or subjects would pass the question off as a choice.
        worded = sum(not re.fullmatch(r"[\w.-]*", row[0].strip(), re.ASCII) for row in rows)
        distinct = 2 * len({row[0] for row in rows}) > min(len(rows), 3)
        if 2 * worded > len(rows) and distinct and not find_header(head[:above], reading):
            return Header(above, ["question", *letters, "answer"], delimiter, spaced=False, assumed=True)
    return None


def find_header(lines: Sequence[str], reading: Reading) -> Header | None:
    """The first line that names the columns of a known shape."""
    first = next(_possible_headers(lines, reading), None)
    if first and _filled(first.columns) == 1:
        # A title such as "Text" looks like a header too, until the real one follows.
        nearby = _possible_headers(lines[: first.line + 3], reading)
        return next(filter(names_several_columns, nearby), first)
    return first


def names_several_columns(header: Header) -> bool:
    # A sentence can have "text" between two commas, but it does not consist of single words.
    return _filled(header.columns) > 1 and not any(" " in column for column in header.columns)


def _possible_headers(lines: Sequence[str], reading: Reading) -> Iterator[Header]:
    widths_above: set[tuple[str, int]] = set()
    for number, line in enumerate(lines, start=1):
        headers = []
        for delimiter in _delimiters(lines, reading):
            columns = _header_cells(line, delimiter)
            layout = reading.layout_of(columns)
            width = (delimiter, _filled(columns))
            # Under a header that was not recognised, one cell that says "text" is data.
            under_header = _filled(columns) > 1 and width in widths_above and not reading.options.columns
            widths_above.add(width)
            if layout and not (under_header and len(layout.used) == 1):
                separator = delimiter if len(columns) > 1 else _NO_DELIMITER
                headers.append(Header(number, columns, separator, spaced=f"{separator} " in line))
        if headers:
            yield max(headers, key=lambda header: len(header.columns))


def _hint(lines: Sequence[str]) -> str | None:
    match = _DELIMITER_HINT.fullmatch(lines[0]) if lines else None
    return match[1] if match else None


def _delimiters(lines: Sequence[str], reading: Reading) -> str:
    return reading.options.delimiter_character or _hint(lines) or _DELIMITERS


def _header_cells(line: str, delimiter: str) -> list[str]:
    # No header is this long, and the csv module refuses a long field.
    cells = next(csv.reader([line[:20_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _no_header(lines: Sequence[str], reading: Reading) -> InputError:
    delimiters = _delimiters(lines, reading)
    splits = [_header_cells(line, delimiter) for line in lines for delimiter in delimiters]
    # The header and the rows below it share the commonest width.
    widths = [len(cells) for cells in splits if _filled(cells) > 1] or [1]
    width = max(widths, key=widths.count)
    columns = next((cells for cells in splits if len(cells) == width and _filled(cells) >= min(width, 2)), [])
    wanted = f"--columns {reading.options.columns}" if reading.options.columns else "a known row shape"
    return InputError(
        f"no header in the first {HEADER_SEARCH_LINES} lines fits {wanted} (found {list_names(columns)})",
        "Name the columns with --columns (body, or prompt=q,completion=a), pass --delimiter if they "
        "are split wrongly, or add a header row.",
    )


def _split_drawn_rows(lines: Iterator[str], header: Header) -> Iterator[Cells]:
    """Markdown and database shells rule their tables, and quote nothing."""
    for number, line in enumerate(lines, start=header.line + 1):
        if not _RULE.fullmatch(line):
            yield number, [cell.replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line.rstrip("\n"))]


def _split_rows(lines: Iterator[str], header: Header, reading: Reading) -> Iterator[Cells]:
    row_lines: list[str] = []
    start, length = header.line + 1, 0

    def watched_lines() -> Iterator[str]:
        nonlocal length
        while length <= MAX_ROW_CHARACTERS and (line := next(lines, None)) is not None:
            row_lines.append(line)
            length += len(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(watched_lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)

    reader = new_reader()
    while True:
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        if not row_lines:
            return
        if (cells is None or len(row_lines) > 1) and (rows := _unquoted_rows(row_lines, header)):
            if len(rows) > 1:
                reading.note("a cell opens a quote, but each line is a whole row, so quotes were read as text")
            yield from enumerate(rows, start)
            reader = new_reader()
        elif length > MAX_ROW_CHARACTERS:
            raise row_too_long(start)
        elif cells is None:
            raise InputError(
                f"the row at line {start} has a quote that is not closed, or text after a closing quote",
                'Put quotes around the whole cell, and write each quote inside it as "".',
            )
        else:
            yield start, cells
        start, length = start + len(row_lines), 0
        row_lines.clear()


def _unquoted_rows(row_lines: list[str], header: Header) -> list[list[str]] | None:
    """Scripts write tab-separated files with no quoting at all, so a cell may begin with a quotation."""
    rows = [line.rstrip("\n").split(header.delimiter) for line in row_lines]
    if header.delimiter not in ("\t", _NO_DELIMITER) or (len(rows) > 1 and header.delimiter != "\t"):
        return None
    # A quoted cell of code has tabs too, but at the start of its lines.
    whole = (len(row) == len(header.columns) and row[0].strip() for row in rows[1:] if row != [""])
    return rows if len(rows[0]) == len(header.columns) and all(whole) else None
