"""Every server's replies in one form, and the ways in which a request can end without one."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from holdback.core.errors import RunError


class Refused(Exception):
    """The server understood the request and said no."""

    def __init__(self, status: int, message: str, body: bytes) -> None:
        super().__init__(f"status {status}, {message}" if message else f"status {status}")
        self.status, self.body = status, body

    @property
    def is_of_route(self) -> bool:
        """Whether the route itself is missing or shut, and not just something in this request."""
        return self.status in (403, 404, 405, 410, 501)


class Unanswered(Exception):
    """This request failed or its reply cannot be read, which shows nothing either way."""


class Failed(Unanswered):
    """The server's own error. llama.cpp fails on a sampled token that is part of a character, so try another."""


class Stopped(RunError):
    """No more requests can be sent. The answers so far still hold, so a later run can go on from them."""


class Cut(Stopped):
    """The connection fails."""


class BudgetSpent(Stopped):
    def __init__(self, budget: int) -> None:
        fix = "Raise --budget (for check, --max-requests), with the same --out."
        super().__init__(f"The budget of {budget:,} requests is spent", fix)


class Changed(Stopped):
    """The server is no longer the one that gave the earlier answers."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Run the command again while the server stays as it is.")


_SENTINEL = -9999
_MOST_TOKENS = 2**24
_FLOAT32_MINIMUM = -3e38
_LEAST_NORMAL_LOGPROB = -87.3
"""Below this a float32 probability has lost digits."""
_REPLACEMENT = "\ufffd".encode()
_LOOKS_LIKE_VALUES = re.compile(r"prob|logit|top_tokens")
_ECHOED_SETTINGS = ("generation_settings",)


class Entry(NamedTuple):
    id: int | None
    name: bytes | None
    """None where the text does not say which token it is."""
    logprob: float | None
    """None where the server gave a sentinel or nothing."""
    has_text: bool = True


@dataclass(frozen=True)
class Position:
    """The token that stands at one place of a text, and the others that are listed for it."""

    own: Entry
    listed: Sequence[Entry] = ()
    keyed_by_text: bool = False
    """Whether the list came as a map, in which tokens of the same text merge."""


@dataclass
class Reply:
    """The first answer, where there are several."""

    documents: Sequence[Any] = ()
    """The JSON as it came: one value, or one for each event of a stream."""
    text: str = ""
    positions: list[Position] = field(default_factory=list)
    prompt_positions: list[Position] = field(default_factory=list)
    answers: int = 0
    tokens: int | None = None
    """Those of the prompt and of the answer, as the server bills them."""
    model: str | None = None
    post_sampling: bool = False
    """Whether the values are llama.cpp's probabilities after its samplers."""
    fillers: int = 0
    """Positions that were dropped because their zeros were never computed."""

    @property
    def has_values(self) -> bool:
        return any(entry.logprob is not None for each in self.positions[:1] for entry in (each.own, *each.listed))

    def count_tokens(self, usage: Any, asked: str, made: str) -> None:
        if usage and type(usage.get(asked)) is int and 0 <= usage[asked] < 2**31:
            self.tokens = usage[asked] + int(usage.get(made) or 0)


def is_plain_text(text: str) -> bool:
    return bool(text) and "\ufffd" not in text


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError) as error:
        is_page = body.lstrip().startswith(b"<")
        raise Unanswered("the reply is a web page, not JSON" if is_page else "the reply is not JSON") from error


def read_documents(body: bytes) -> list[Any]:
    """Of a plain reply, of server-sent events, or of JSON lines."""
    lines = body.strip().splitlines()
    if body.lstrip().startswith((b"data:", b"event:", b":")):
        events = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        return [read_json(event) for event in events if event != b"[DONE]"]
    if len(lines) > 1 and all(line.startswith(b"{") for line in lines):
        return list(map(read_json, lines))
    document = read_json(body)
    return document if isinstance(document, list) else [document]


def said(message: dict[str, Any]) -> str:
    return "".join(message.get(key) or "" for key in ("reasoning_content", "reasoning", "thinking", "content"))


def read_positions(content: Any) -> list[Position]:
    """A list in the shape of OpenAI's chat route."""
    return [read_position(own, own.get("top_logprobs") or own.get("top_probs") or []) for own in content or []]


def read_position(own: dict[str, Any], listed: list[dict[str, Any]]) -> Position:
    # llama.cpp takes the logarithm of a float32 probability, and marks those that reach zero.
    underflowed = bool(listed) and (listed[-1].get("logprob") or 0) < _FLOAT32_MINIMUM
    least = _LEAST_NORMAL_LOGPROB if underflowed else _SENTINEL
    return Position(_item(own, least), [_item(item, least) for item in listed])


def _item(item: dict[str, Any], least: float) -> Entry:
    if "prob" in item:
        value, least = math.log(item["prob"]) if item["prob"] else None, _LEAST_NORMAL_LOGPROB
    else:
        value = item["logprob"]
    text = item["token"] if "token" in item else item.get("text")
    if (raw := item.get("bytes")) and not str(text).startswith("token_id:"):
        text = bytes(iter(raw))
    return read_entry(item.get("id"), text, value, least)


def read_entry(token: int | None, text: str | bytes | None, value: float | None, least: float = _SENTINEL) -> Entry:
    if isinstance(text, str):
        if text.startswith("token_id:"):
            token, text = int(text[9:]), None
        else:
            text = text.encode(errors="surrogatepass")
    if token is not None and (type(token) is not int or not 0 <= token < _MOST_TOKENS):
        raise ValueError("not a token id")
    name = text if text and _REPLACEMENT not in text else None
    return Entry(
        token, name, float(value) if value is not None and least < value < math.inf else None, text is not None
    )


def item_at(items: list[Any], index: int) -> Any:
    return (items[index] if index < len(items) else None) or []


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value or empty list, with the keys that lead to it."""
    if isinstance(node, dict):
        for key, value in node.items():
            if key not in _ECHOED_SETTINGS:
                yield from leaves(value, f"{path}/{key}")
    elif isinstance(node, list) and node:
        for value in node:
            yield from leaves(value, path)
    else:
        yield path, node


def holds_values(documents: list[Any]) -> bool:
    suspects = (value for path, value in leaves(documents) if _LOOKS_LIKE_VALUES.search(path))
    return any(isinstance(value, float | str) and value != "" for value in suspects)
