"""A file's bytes as text, and plain text cut into passages of similar length."""

import codecs
import gzip
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer

from holdback.core.errors import InputError
from holdback.data.reading import MAX_ROW_CHARACTERS, Reading, Row, row_too_long

_BLOCK_BYTES = 65_536
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""By preference. UTF-16 and UTF-32 fit only a file with a byte-order mark."""
_MAX_CHAOS = 0.6
"""charset-normalizer's measure. Western text is mostly near 0, and other scripts read as Windows-1252 above 1."""
_ENCODING_FIX = "Name the file's encoding with --encoding, or save it as UTF-8."
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""A zero byte, or one that could not be decoded."""
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, or an Excel workbook under another name",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "a rich text file",
    b"PAR1\x15": "a Parquet file under another name",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


def read_text(path: Path, reading: Reading) -> Iterator[str]:
    """The file in pieces of bounded size, cut at arbitrary places."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        _refuse_other_kinds(stream.peek(8))
        encoding = _encoding_of(_sample(stream), reading)
        stream.seek(0)
        line = 1
        try:
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                while piece := text.read(_BLOCK_BYTES):
                    if odd := _NOT_TEXT.search(piece):
                        line += piece.count("\n", 0, odd.start())
                        cause = "holds a zero byte" if odd[0] == "\0" else f"does not fit the encoding {encoding}"
                        raise InputError(f"line {line} {cause}", _ENCODING_FIX)
                    line += piece.count("\n")
                    # Joined files have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
                    yield piece.replace("\ufeff", "").replace("\x1a", "")
        except UnicodeError:
            raise InputError(f"it does not fit the encoding {encoding}", _ENCODING_FIX) from None


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Lines with their line ends. Only a line feed ends one: JSON strings may hold U+2028."""
    pending, count = "", 0
    for piece in pieces:
        first, *others = piece.split("\n")
        pending += first
        if len(pending) > MAX_ROW_CHARACTERS:
            raise row_too_long(count + 1)
        for line in others:
            yield pending + "\n"
            pending = line
        count += len(others)
    if pending:
        yield pending


def _refuse_other_kinds(head: bytes) -> None:
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"this is {kind}, not text", "Export its rows as JSONL, CSV or UTF-8 text.")


def _sample(stream: io.BufferedIOBase) -> bytes:
    """The bytes around the first that is not ASCII, since ASCII reads the same in UTF-8 and Windows-1252."""
    while block := stream.read(_BLOCK_BYTES):
        if not block.isascii() or b"\0" in block:
            more = stream.read(_BLOCK_BYTES)
            return _whole_characters(block + more) if len(more) == _BLOCK_BYTES else block + more
    return b""


def _whole_characters(block: bytes) -> bytes:
    """Without the last character, which the block's end may have cut."""
    if not block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return block.rstrip(bytes(range(0x80, 0xC0)))[:-1]
    # UTF-16 has pairs, whose first half has one of these bytes. UTF-32 has none, and is cut by fours.
    end = len(block)
    while end > 4 and any(0xD8 <= byte <= 0xDB for byte in block[end - 2 : end]):
        end -= 4
    return block[:end]


def _encoding_of(sample: bytes, reading: Reading) -> str:
    # With a threshold, or by its own ranking, the library takes valid UTF-8 such as formulas for Windows-1252.
    fits = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    fit = min(fits, key=lambda fit: _ENCODINGS.index(fit.encoding), default=None)
    if flag := reading.options.encoding:
        # Among several files, the flag is for those that are not UTF-8.
        is_utf8 = fit is not None and fit.encoding == "utf_8" and b"\0" not in sample
        return fit.encoding if fit and (fit.bom or (is_utf8 and not reading.only_file)) else flag
    if fit is None or (fit.encoding == "cp1252" and fit.chaos > _MAX_CHAOS):
        raise InputError("this is binary, or text in another encoding than UTF or Windows-1252", _ENCODING_FIX)
    if fit.encoding == "cp1252":
        if _is_mostly_utf8(sample):
            raise InputError(
                "this is UTF-8 with a few bytes that are damaged or cut off", "Repair it, or save it again."
            )
        reading.note("not UTF-8, so read as Windows-1252 (--encoding overrides this)")
    return fit.encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    """Windows-1252 fits nearly any bytes, so one bad byte would otherwise garble every accent in the file."""
    others = [character for character in sample.decode("utf-8", "replace") if not character.isascii()]
    return 2 * others.count("\ufffd") < len(others)


PASSAGE_CHARACTERS = 600
_SHORTEST = 400
_LONGEST = 800
# In order of preference. The last serves scripts that put no spaces between words.
_BREAKS = tuple(map(re.compile, [r"\n", r"[.!?] ", r"[ \t\u3000]", r"[。！？；，、।။។་]"]))


def read_passages(path: Path, reading: Reading) -> Iterator[Row]:
    for number, passage in enumerate(_cut(_tidy(read_text(path, reading))), start=1):
        yield Row(f"passage {number}", passage)


def _tidy(pieces: Iterable[str]) -> Iterator[str]:
    """The text without blank lines and trailing white space, wherever the pieces happen to end."""
    held = "\n"
    for piece in pieces:
        text = held + piece
        body = text.rstrip()
        _, line_end, indentation = text[len(body) :].rpartition("\n")
        held = line_end + indentation[-_LONGEST:]
        first, *others = (line.rstrip() for line in body.split("\n"))
        yield "\n".join([first, *filter(None, others)])


def _cut(pieces: Iterable[str]) -> Iterator[str]:
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > _LONGEST:
            end = start + _passage_length(pending[start : start + _LONGEST])
            yield pending[start:end]
            start = end
        pending = pending[start:]
    yield pending


def _passage_length(window: str) -> int:
    for pattern in _BREAKS:
        if ends := [match.end() for match in pattern.finditer(window, _SHORTEST)]:
            return min(ends, key=lambda end: abs(end - PASSAGE_CHARACTERS))
    # An accent or vowel sign stays with its letter.
    letters = (end for end in range(PASSAGE_CHARACTERS, _LONGEST) if unicodedata.category(window[end])[0] != "M")
    return next(letters, PASSAGE_CHARACTERS)
