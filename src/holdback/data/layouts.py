"""Which columns play which role in a row."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase, digits

from holdback.core.errors import InputError

# Shapes from most to least specific; for each role, the column names that are recognised without a flag.
_SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"messages": ("messages", "conversations", "conversation")},
    "choice": {
        "question": ("question", "question_stem", "prompt"),
        "choices": ("choices", "options"),
        "answer": ("answer", "answerkey", "answer_key", "answer_index", "correct_answer", "label"),
    },
    "alpaca": {
        "instruction": ("instruction",),
        "input": ("input", "context"),
        "output": ("output", "response", "completion", "answer"),
    },
    "completion": {
        "prompt": ("prompt", "question", "input"),
        "completion": ("completion", "answer", "response", "output", "target"),
    },
    "text": {"text": ("text", "content")},
}
# Only --columns can give these: they say how to read an answer that is not an index from 0.
_ANSWER_ROLES = ("answer_number", "answer_text", "answer_letter")
# Tried only when no shape fits: the better half of a preference pair, and Gemini's and chat tools' names for messages.
_LAST_RESORTS = (
    ("alpaca", "output", ("chosen",)),
    ("completion", "completion", ("chosen", "preferred_output")),
    ("chat", "messages", ("contents", "chat_messages", "chat", "mapping", "snapshot")),
    ("text", "text", ("chosen",)),
)
# Where logs keep the two bodies of an exchange, by preference.
REQUEST_COLUMNS = ("request_body", "requestbody", "proxy_server_request", "request", "inputs", "input")
RESPONSE_COLUMNS = ("response_body", "responsebody", "response", "outputs", "output", "completion")
KNOWN_NAMES = {name for roles in _SHAPES.values() for names in roles.values() for name in names}
# Whether a label judges the answer, or is only a class. These may be given several times.
_LABEL_ROLES = ("verdict", "class")
_ROLES = (*(role for roles in _SHAPES.values() for role in roles), *_ANSWER_ROLES, *_LABEL_ROLES)


@dataclass(frozen=True)
class ColumnRoles:
    shape: str
    columns: Mapping[str, str]
    """The column of each role, spelled as in the file."""
    choice_columns: tuple[str, ...] = ()
    """The columns A, B, C and so on, where each choice has its own."""
    paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a role that is nested in its column, the keys and positions that lead to it."""

    @property
    def used(self) -> set[str]:
        return {*self.columns.values(), *self.choice_columns}


def plain_name(column: str) -> str:
    # A cell of any length may be tried as a name, and must not stay in the cache.
    return _plain_name(column[:200])


@lru_cache(maxsize=256)
def _plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def list_names(columns: Iterable[str], limit: int = 8) -> str:
    names = [repr(column[:30]) for column in columns]
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def parse_columns(flag: str | None) -> dict[str, str]:
    """The value of --columns, as the column of each role."""
    if flag is None:
        return {}
    if "=" not in flag and "," not in flag and flag.strip():
        return {"text": flag.strip()}
    named: dict[str, str] = {}
    for pair in flag.split(","):
        role, _, column = pair.partition("=")
        role = plain_name(role)
        if role not in _ROLES or role in named or not column.strip():
            raise InputError(
                f"--columns cannot use {pair.strip()!r}",
                "Name one text column, or give each role once, as in prompt=q,completion=a. "
                f"The roles are: {', '.join(_ROLES)}.",
            )
        if role not in _LABEL_ROLES:
            named[role] = column.strip()
    if named.keys() == {"question", "answer"}:
        return named
    if named.keys() == {"messages", "completion"}:
        return {"prompt": named["messages"], "completion": named["completion"]}
    if not any(_roles_of(shape, named).keys() >= named.keys() for shape in _SHAPES):
        raise InputError(
            f"--columns {flag!r} mixes roles of different row shapes",
            f"Use the roles of one shape: {'; '.join(', '.join(roles) for roles in _SHAPES.values())}.",
        )
    return named


def columns_with_role(flag: str | None, role: str) -> set[str]:
    """The plain names of the columns that --columns calls a `verdict`, or a `class`."""
    pairs = (pair.partition("=") for pair in (flag or "").split(","))
    return {plain_name(column) for given, _, column in pairs if column and plain_name(given) == role}


def find_layout(columns: Iterable[str], named: Mapping[str, str]) -> ColumnRoles | None:
    """The most specific shape that these columns fill, given the roles that the user has named."""
    columns = list(columns)
    places = {role: _column_and_path(name, columns) for role, name in named.items()}
    layout = _find_shape(columns, {role: column for role, (column, _) in places.items()})
    return layout and replace(layout, paths=_paths(places, layout))


def _column_and_path(name: str, columns: list[str]) -> tuple[str, tuple[str, ...]]:
    """Splits a name such as `response.choices[0].text`. A column's own name may have dots, so the longest wins."""
    if not _matching(columns, name):
        steps = re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")
        for length in range(len(steps) - 1, 0, -1):
            if _matching(columns, column := ".".join(steps[:length])):
                return column, tuple(steps[length:])
    return name, ()


def _paths(places: Mapping[str, tuple[str, tuple[str, ...]]], layout: ColumnRoles) -> dict[str, tuple[str, ...]]:
    # A question and an answer without choices have become a prompt and a completion.
    renamed = {"question": "prompt", "answer": "completion"} if layout.shape == "completion" else {}
    return {renamed.get(role, role): path for role, (_, path) in places.items() if path}


def _find_shape(columns: list[str], named: Mapping[str, str]) -> ColumnRoles | None:
    for shape in _SHAPES:
        if layout := _fill(shape, columns, named):
            return layout
    if named.keys() == {"question", "answer"}:
        return _fill("completion", columns, {"prompt": named["question"], "completion": named["answer"]})
    by_name = {plain_name(column): column.strip() for column in columns}
    request = named.get("prompt") or next((by_name[name] for name in REQUEST_COLUMNS if name in by_name), None)
    response = named.get("completion") or next((by_name[name] for name in RESPONSE_COLUMNS if name in by_name), None)
    exchange = {"prompt": request, "completion": response, **named} if request and response else None
    if exchange and (layout := _fill("completion", columns, exchange)):
        return layout
    for shape, role, names in _LAST_RESORTS:
        for column in columns:
            if plain_name(column) in names and (layout := _fill(shape, columns, {role: column.strip(), **named})):
                return layout
    return None


def _roles_of(shape: str, named: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    roles = dict(_SHAPES[shape])
    for role in _ANSWER_ROLES:
        if role in named and "answer" in roles:
            roles[role] = roles.pop("answer")
    return roles


def _fill(shape: str, columns: list[str], named: Mapping[str, str]) -> ColumnRoles | None:
    roles = _roles_of(shape, named)
    if not roles.keys() >= named.keys():
        return None
    taken = {plain_name(column) for column in named.values()}
    free = [column for column in columns if plain_name(column) not in taken]
    candidates = {
        role: _matching(columns, named[role])
        if role in named
        else [column for column in free if plain_name(column) in names]
        for role, names in roles.items()
    }
    lettered = _lettered_columns(free) if shape == "choice" and not candidates["choices"] else ()
    optional = {"input", "choices"} if lettered else {"input"}
    if any(not found and (role in named or role not in optional) for role, found in candidates.items()):
        return None
    for role, found in candidates.items():
        if len(found) > 1:
            raise InputError(
                f"the columns {list_names(found)} could each be the {role}",
                f"Choose one with --columns {role}={found[0].strip()}"
                if len(set(found)) > 1
                else "Rename all but one of them.",
            )
    return ColumnRoles(shape, {role: found[0] for role, found in candidates.items() if found}, lettered)


def _matching(columns: list[str], name: str) -> list[str]:
    exact = [column for column in columns if column.strip() == name]
    return exact or [column for column in columns if plain_name(column) == plain_name(name)]


def _lettered_columns(columns: list[str]) -> tuple[str, ...]:
    by_label = {re.sub(r"^(option|choice)_?", "", plain_name(column)): column for column in columns}
    labels = list(takewhile(by_label.__contains__, ascii_lowercase))
    if len(labels) < 2:
        # A bare number is too common a name to be a choice.
        labels = [label for label in digits if label in by_label and not by_label[label].strip().isdecimal()]
    return tuple(by_label[label] for label in labels) if len(labels) > 1 else ()
