"""A file's bytes as text with plain line ends, whatever saved it."""

import codecs
import gzip
import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import charset_normalizer

from holdback.data.reading import MAX_ROW_CHARACTERS, Reading, row_too_long
from holdback.errors import InputError

_BLOCK_BYTES = 65_536
_MAX_CHAOS = 0.6
"""charset-normalizer's measure. Western text is mostly near 0, and other scripts read as Windows-1252 above 1."""
_ENCODING_FIX = "Name the file's encoding with --encoding, or save it as UTF-8."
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
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for piece in _decode(_read_blocks(path), reading):
        # Joined files have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
        text = line_ends.decode(piece.replace("\ufeff", "").replace("\x1a", ""))
        if "\x00" in text:
            line += text.partition("\x00")[0].count("\n")
            raise InputError(
                f"line {line} holds a zero byte, which is not text",
                "Remove it, or name the file's encoding with --encoding.",
            )
        line += text.count("\n")
        yield text
    yield line_ends.decode("", final=True)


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


def _read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while block := stream.read(_BLOCK_BYTES):
            yield block


def _decode(blocks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    head = next(blocks, b"")
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"this is {kind}, not text", "Export its rows as JSONL, CSV or UTF-8 text.")
    encoding = reading.options.encoding if reading.only_file else None
    decoder, settled, line = codecs.getincrementaldecoder(encoding or "ascii")(), False, 1
    for block in chain([head], blocks, [b""]):
        # ASCII reads the same in every candidate, so the choice waits for the first other byte.
        if not settled and (not block.isascii() or (block is head and b"\0" in block)):
            block += (more := next(blocks, b""))
            encoding, settled = (
                _encoding_of(_whole_characters(block) if len(more) == _BLOCK_BYTES else block, reading),
                True,
            )
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding or "ascii", "replace").count("\n")
            raise InputError(f"line {line} is not valid {encoding}", _ENCODING_FIX) from None
        line += text.count("\n")
        yield text


def _whole_characters(block: bytes) -> bytes:
    """Without the last character, which the block's end may have cut."""
    if b"\0" not in block:
        return block.rstrip(bytes(range(0x80, 0xC0)))[:-1]
    # UTF-16 has pairs, whose first half has one of these bytes. UTF-32 has none, and is cut by fours.
    end = len(block) // 4 * 4
    while end > 4 and any(0xD8 <= byte <= 0xDB for byte in block[end - 2 : end]):
        end -= 4
    return block[:end]


def _encoding_of(sample: bytes, reading: Reading) -> str:
    wide, flag = b"\0" in sample, reading.options.encoding
    candidates = ["utf_8", "utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if wide else ["cp1252"])]
    # With a threshold it would take odd but valid UTF-8, such as formulas, for Windows-1252.
    fits = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    best = next((fit for fit in fits if fit.bom or (fit.encoding == "utf_8" and not wide)), fits.best())
    # Among several files, the flag is for those that are not UTF-8.
    if flag and not (best and (best.bom or (best.encoding == "utf_8" and not wide and not reading.only_file))):
        return flag
    if best is None or (best.encoding == "cp1252" and best.chaos > _MAX_CHAOS):
        raise InputError("this is binary, or text in another encoding than UTF or Windows-1252", _ENCODING_FIX)
    if best.encoding == "cp1252":
        reading.note("not UTF-8, so read as Windows-1252 (--encoding overrides this)")
    return codecs.lookup(best.encoding).name
