"""JSON read one value at a time, so that an array need not fit in memory.

ijson would refuse the NaN that Python writes, and gives neither line numbers nor a limit on one value.
"""

import json
import re
from collections.abc import Iterator

from holdback.data.reading import MAX_ROW_CHARACTERS, row_too_long
from holdback.errors import InputError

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
