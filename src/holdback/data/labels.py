"""Labels and feedback that say an answer is not one to learn from, and how they are told from classes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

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
_OF_ANY_SUBJECT = {"accepted", "approved", "rejected", *_STATUS}
"""These may as well describe the loan or the ticket that a row is about."""
_TRAINED_IF_TRUE = ("weight", "train", "loss")
"""Of one turn. In a row, these are more often a number or the name of a split."""

_YES = {"true", "yes", "1"}
_NO = {"false", "no", "0", "-1"}
_BAD = {*_BAD_IF_TRUE, "down", "dislike", "downvote", "incorrect", "wrong", "unhelpful", "👎"}
_FAILED = {"failure", "failed", "error"}
_MAX_DEPTH = 2

_FEW_ANSWERS = 20
_SHORT_ANSWER_WORDS = 3
_MAX_PROMPTS = 10_000
_MOSTLY = 0.9


class UnwantedRowError(UnusableRowError):
    def __init__(self) -> None:
        super().__init__("the answer is labelled as unwanted")


class Label(NamedTuple):
    """One field of one row, read as if it were a verdict on the answer."""

    column: str
    """With dots, if it lies in an object."""
    name: str
    word: str
    unwanted: bool


class Meaning(Enum):
    VERDICT = auto()
    CLASS = auto()
    UNKNOWN = auto()


class LabelColumn:
    """What a file's rows show of one column: whether it judges the answers, or only sorts the rows into classes."""

    def __init__(self) -> None:
        self.unwanted = 0
        self._rows = 0
        self._has_booleans = False
        self._has_third_class = False
        self._may_be_of_any_subject = False
        self._answers: dict[str, Counter[bool]] = {}
        """How often each answer was unwanted or not. It stops growing once there are more than a few."""
        self._prompts: dict[int, set[bool]] = {}

    def add(self, label: Label, prompt: str, answer: str) -> None:
        self._rows += 1
        self.unwanted += label.unwanted
        is_boolean = label.word in ("true", "false")
        self._has_booleans |= is_boolean
        if label.name in _GOOD_IF_TRUE or label.name in _BAD_IF_TRUE:
            self._has_third_class |= label.word.isdecimal() and int(label.word) > 1
        if label.unwanted:
            # A `label` of true or false is how TRL marks answers. One of 0 or 1 is more often a class.
            is_bare_label = label.name == "label" and label.word in _NO and not is_boolean
            self._may_be_of_any_subject |= is_bare_label or label.name in _OF_ANY_SUBJECT
        if len(self._answers) <= _FEW_ANSWERS:
            self._answers.setdefault(_gist(answer), Counter())[label.unwanted] += 1
        if len(self._prompts) < _MAX_PROMPTS or hash(prompt) in self._prompts:
            self._prompts.setdefault(hash(prompt), set()).add(label.unwanted)

    def meaning(self) -> Meaning:
        if self._has_third_class and not self._has_booleans:
            return Meaning.CLASS
        prompts_with_both = sum(len(verdicts) == 2 for verdicts in self._prompts.values())
        if 2 * prompts_with_both > len(self._prompts):
            return Meaning.VERDICT
        if len(self._answers) <= _FEW_ANSWERS and self.unwanted < self._rows:
            told_by_answer = sum(max(counts.values()) for counts in self._answers.values())
            repeated = all(counts.total() > 1 for counts in self._answers.values())
            short = all(len(answer.split()) <= _SHORT_ANSWER_WORDS for answer in self._answers)
            if told_by_answer == self._rows and repeated:
                return Meaning.CLASS
            if told_by_answer >= _MOSTLY * self._rows and (repeated or short):
                return Meaning.UNKNOWN
        return Meaning.UNKNOWN if self._may_be_of_any_subject else Meaning.VERDICT


def is_label(column: str) -> bool:
    name = _name(column)
    return name in _GOOD_IF_TRUE or name in _BAD_IF_TRUE or name in _FEEDBACK


def labels_in(fields: Mapping[Any, object], verdicts: Collection[str] = (), within: str = "") -> Iterator[Label]:
    """`verdicts` are the columns that the user has called so, whatever their names."""
    names = {_name(str(key)): value for key, value in fields.items()}
    # In a preference pair, `chosen` and `rejected` are the two answers, whatever they say.
    is_pair = "chosen" in names and "rejected" in names and not isinstance(names["chosen"], bool)
    for key, value in fields.items():
        column, name = within + str(key).strip(), _name(str(key))
        if is_pair and name in ("chosen", "rejected"):
            continue
        if (name in _HOLDERS or name in _FEEDBACK) and isinstance(inner := decode_cell(value), dict):
            if name in _FEEDBACK:
                words = [word for part in ("value", "type") if (word := _word(inner.get(part)))]
                yield from (Label(column, name, word, _is_bad_feedback(word)) for word in words)
            if within.count(".") < _MAX_DEPTH:
                yield from labels_in(inner, verdicts, f"{column}.")
            continue
        word = _word(value)
        unwanted = _says_unwanted(name, word)
        if unwanted is None and plain_name(column) in verdicts:
            unwanted = _says_unwanted("label", word)
        if word and unwanted is not None:
            yield Label(column, name, word, unwanted)


def is_unwanted_turn(turn: Mapping[str, object]) -> bool:
    untrained = any(_word(turn.get(key)) in _NO for key in _TRAINED_IF_TRUE)
    return untrained or bool(turn.get("error")) or any(label.unwanted for label in labels_in(turn))


def reports_failure(entry: Mapping[str, object]) -> bool:
    """Whether a log's entry says, beside its bodies, that the request failed."""
    for column, value in entry.items():
        name, word = _name(str(column)), _word(value)
        if name in _STATUS and (_is_failure(word) or word == "rejected"):
            return True
        if name == "level" and word == "error":
            return True
        if name in ("error", "errormessage", "exception"):
            is_filled = bool(value) if isinstance(value, dict | list) else word not in ("", "{}", "[]")
            if is_filled and word not in (*_NO, "none", "null", "nan"):
                return True
    return False


def _says_unwanted(name: str, word: str) -> bool | None:
    """None for a field that is no label."""
    if name in _GOOD_IF_TRUE:
        return word in _NO or word in _BAD
    if name in _BAD_IF_TRUE:
        return word in _YES
    if name in _FEEDBACK:
        return _is_bad_feedback(word)
    if name in _STATUS:
        return _is_failure(word)
    if name == "chosen":
        return word == "false"
    return None


def _is_failure(word: str) -> bool:
    return word in _FAILED or (word.isdecimal() and 400 <= int(word) < 600)


def _is_bad_feedback(word: str) -> bool:
    # Not 0, which many tools write for no feedback.
    return word in _BAD or word in ("false", "-1", "negative")


def _gist(answer: str) -> str:
    """An answer that opens with "Yes," or "No." is that class, whatever explanation follows."""
    text = answer[:200].strip().casefold()
    for word in ("yes", "no", "true", "false"):
        if text.startswith((f"{word},", f"{word}.")):
            return word
    return text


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
