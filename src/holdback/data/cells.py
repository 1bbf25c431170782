"""One field of a row as text, or as the list or object that a table wrote into it."""

import ast
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from holdback.data.layouts import plain_name
from holdback.data.reading import MAX_ROW_CHARACTERS

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_REPR_TOKEN = re.compile(
    r"""[\s,:]*+(?:(?P<string>u?(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"))|(?P<dtype>dtype=[\w'<>.]++)"""
    r"|(?P<open>[\[{]|(?:array|list|np\.\w++)?\()|(?P<close>[\]})])|(?P<word>[\w.+-]++))",
    re.DOTALL,
)
_WORDS = {"True": True, "False": False, "None": None, "nan": None}
_MAX_DEPTH = 100


class UnusableRowError(Exception):
    """The row is skipped. The message is the reason, and rows are counted by it."""


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)


def as_text(value: object, role: str) -> str:
    if is_empty(value):
        return ""
    if isinstance(value, list | dict | bytes):
        raise UnusableRowError(f"the {role} field is not text")
    # Data frames turn a column of whole numbers into floats as soon as one is missing.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    check_length(len(text))
    if not text.isascii() and _LONE_SURROGATE.search(text):
        raise UnusableRowError("half of a Unicode character")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def required_text(value: object, role: str) -> str:
    if text := as_text(value, role).strip():
        return text
    raise UnusableRowError(f"no {role}")


def as_json(value: object) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, default=str), "JSON")
    except (TypeError, RecursionError):
        raise UnusableRowError("a field that JSON cannot hold") from None


def check_length(characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UnusableRowError(f"longer than {MAX_ROW_CHARACTERS:,} characters")


def plain_keys(value: dict[Any, object]) -> dict[str, Any]:
    return {plain_name(str(key)): item for key, item in value.items() if item is not None}


def decode_cell(value: object) -> Any:
    """A list or object that a table holds as JSON, or as pandas writes it. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        check_length(len(value))
        for parse in (json.loads, _from_repr):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value


def field_at(value: object, path: Sequence[str]) -> Any:
    """What these keys and positions lead to, also through JSON that is held as text. None if there is nothing."""
    for step in path:
        value = decode_cell(value)
        if isinstance(value, dict):
            value = value[step] if step in value else plain_keys(value).get(plain_name(step))
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def _from_repr(text: str) -> object:
    """Not `literal_eval`, which joins the strings of a NumPy array and takes 500 bytes for each byte."""
    stack: list[tuple[str, list[Any]]] = [("", [])]
    position = 0
    while position < len(text):
        if not (token := _REPR_TOKEN.match(text, position)) or len(stack) > _MAX_DEPTH:
            raise ValueError(position)
        position, items = token.end(), stack[-1][1]
        if token["string"]:
            items.append(ast.literal_eval(token["string"].replace("\n", "\\n")))
        elif token["word"] in _WORDS:
            items.append(_WORDS[token["word"]])
        elif number := token["word"]:
            items.append(int(number) if number.lstrip("-").isdecimal() else float(number))
        elif token["open"]:
            stack.append((token["open"], []))
        elif token["close"]:
            if len(stack) == 1:
                raise ValueError(position)
            opening = stack.pop()[0]
            if opening == "{":
                stack[-1][1].append(dict(zip(items[::2], items[1::2], strict=True)))
            else:
                stack[-1][1].extend(items[:1] if len(opening) > 1 else [items])
    ((_, (value,)),) = stack
    return value
