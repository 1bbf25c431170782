"""Labels and feedback that say an answer is not one to learn from."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from holdback.data.cells import UnusableRowError, decode_cell
from holdback.data.layouts import plain_name

# Names and words are compared without case, spaces, underscores or a leading "is".
_GOOD_IF_TRUE = {
    *("label", "ktotag", "desirable", "preferred", "accepted", "approved"),
    *("correct", "helpful", "good", "liked", "thumbsup"),
}
_BAD_IF_TRUE = {"rejected", "undesirable", "unwanted", "bad", "disliked", "downvoted", "thumbsdown"}
_FEEDBACK = {"feedback", "userfeedback", "rating", "userrating", "vote", "thumbs", "reaction"}
_STATUS = {"status", "statuscode", "responsestatus"}
_HOLDERS = {"annotation", "metadata", "meta", "data"}
"""Objects that may hold any of the above."""
_TRAINED_IF_TRUE = ("weight", "train", "loss")
"""Of one turn. In a row, these are more often a number or the name of a split."""

_YES = {"true", "yes", "1"}
_NO = {"false", "no", "0", "-1"}
_BAD = {*_BAD_IF_TRUE, "down", "dislike", "downvote", "incorrect", "wrong", "unhelpful", "👎"}
_FAILED = {"failure", "failed", "error", "rejected"}
_MAX_DEPTH = 2


class UnwantedRowError(UnusableRowError):
    def __init__(self) -> None:
        super().__init__("the answer is labelled as unwanted")


def is_label(column: str) -> bool:
    name = _name(column)
    return name in _GOOD_IF_TRUE or name in _BAD_IF_TRUE or name in _FEEDBACK


def numbers_a_class(row: Mapping[str, object]) -> bool:
    """Whether the row's label is 2 or more, so that another row's 0 is a class too, and no verdict."""
    words = (_word(value) for column, value in row.items() if _name(column) == "label")
    return any(word.isdecimal() and int(word) > 1 for word in words)


def is_unwanted(fields: Mapping[Any, object], depth: int = 0) -> bool:
    named = {_name(str(key)): value for key, value in fields.items()}
    # In a preference pair, `chosen` and `rejected` are the two answers, whatever they say.
    if "chosen" in named and "rejected" in named and not isinstance(named["chosen"], bool):
        del named["chosen"], named["rejected"]
    return any(_says_unwanted(name, value, depth) for name, value in named.items())


def is_unwanted_turn(turn: Mapping[str, object]) -> bool:
    untrained = any(_word(turn.get(key)) in _NO for key in _TRAINED_IF_TRUE)
    return untrained or bool(turn.get("error")) or is_unwanted(turn)


def _says_unwanted(name: str, value: object, depth: int) -> bool:
    if (name in _HOLDERS or name in _FEEDBACK) and isinstance(inner := decode_cell(value), dict):
        if name in _FEEDBACK and any(_is_bad_feedback(_word(inner.get(key))) for key in ("value", "type")):
            return True
        return depth < _MAX_DEPTH and is_unwanted(inner, depth + 1)
    if name in _GOOD_IF_TRUE:
        return _word(value) in _NO or _word(value) in _BAD
    if name in _BAD_IF_TRUE:
        return _word(value) in _YES
    if name in _FEEDBACK:
        return _is_bad_feedback(_word(value))
    if name in _STATUS:
        word = _word(value)
        return word in _FAILED or (word.isdecimal() and 400 <= int(word) < 600)
    return name == "chosen" and _word(value) == "false"


def _is_bad_feedback(word: str) -> bool:
    # Not 0, which many tools write for no feedback.
    return word in _BAD or word in ("false", "-1", "negative")


@lru_cache(maxsize=256)
def _short_name(column: str) -> str:
    return plain_name(column).replace("_", "").removeprefix("is")


def _name(column: str) -> str:
    return _short_name(column[:40])


def _word(value: object) -> str:
    """A short value, spelled alike whether JSON, a data frame or a spreadsheet held it."""
    if not isinstance(value, str | int | float):
        return ""
    word = str(value)[:40].strip().casefold().removesuffix(".0")
    return word if word == "-1" else plain_name(word).replace("_", "")
