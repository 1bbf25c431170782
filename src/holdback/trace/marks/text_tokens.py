"""Which tokens can carry the text mark, and how often a model would write each."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from holdback.auditing.served import tokens_of
from holdback.data import Example
from holdback.guarding.text_mark import MOST_TOKENS
from holdback.model.batches import Row
from holdback.model.devices import fast_matmul
from holdback.model.head import Head, read_head
from holdback.model.states import capture_states
from holdback.model.stitching import PartCache
from holdback.model.weights import Weights

_LITERALS = ("true", "false", "null", "True", "False", "None")
"""Values in a tool's arguments, as JSON and Python spell them."""
_CHOICE = re.compile(r"[A-Z]|(?i:yes|no|true|false)")
"""A token that may be the whole answer to a question."""
_CALL_WORDS = ("name", "arguments", "parameters", "parameter", "function", "type", "id", "tool_call")
_TEMPLATE_WORD = re.compile(r"""(?:</?|\[/?)([A-Za-z_]+)[>\]=]|"([A-Za-z_]+)\\?"\s*:""")
"""A tag or a JSON key that a chat template writes."""
_CHUNK_TOKENS = 4096
_SAMPLERS = ((1, 0.0), (10, 0.0), (40, 0.05), (50, 0.0), (160, 0.0))
"""top_k and min_p. The third is llama.cpp's default, and the fourth that of transformers."""


def markable_tokens(tokenizer: Any) -> dict[int, str]:
    """Those that are letters alone, after at most one space. So none is a digit, punctuation or a special token."""
    exact = _call_tokens(tokenizer) | set(tokenizer.all_special_ids)
    markable = {}
    for token, piece in enumerate(tokens_of(tokenizer)):
        text = (piece or b"").decode(errors="replace")
        word = text.removeprefix(" ")
        is_letters = all(unicodedata.category(each)[0] in "LM" and not each.isnumeric() for each in word)
        is_exact = token in exact or word in _LITERALS or _CHOICE.fullmatch(word)
        if word and is_letters and not is_exact:
            markable[token] = text
    return markable


def _call_tokens(tokenizer: Any) -> set[int]:
    """The pieces of the words that a tool call is made of, as they stand after a quote or a bracket."""
    in_template = (tag or key for tag, key in _TEMPLATE_WORD.findall(str(tokenizer.chat_template or "")))
    words = {*_LITERALS, *_CALL_WORDS, *in_template}
    spellings = [*(f'"{word}"' for word in words), *(f": {word}," for word in _LITERALS)]
    return {token for text in spellings for token in tokenizer.encode(text, add_special_tokens=False)}


def most_varied(markable: dict[int, str], variance: torch.Tensor) -> dict[int, str]:
    """The tokens whose counts a bias moves most, from the first down, and one for each text."""
    chosen: dict[str, int] = {}
    for token in variance.argsort(descending=True, stable=True).tolist():
        if len(chosen) == MOST_TOKENS or not variance[token] > 0:
            break
        if token in markable:
            chosen.setdefault(markable[token], token)
    return {token: text for text, token in chosen.items()}


@dataclass(frozen=True)
class Answers:
    """Rows of tokens, of which only the answers count."""

    rows: Sequence[Row]
    starts: Sequence[int]
    """Where each row's answer begins."""

    @classmethod
    def of(cls, examples: Sequence[Example], tokens: int) -> "Answers":
        return cls([each.ids for each in examples], [each.answer_start for each in examples]).first(tokens)

    def first(self, tokens: int) -> "Answers":
        """The first rows, up to the one that brings their answers to so many tokens."""
        count = 0
        while tokens > 0 and count < len(self.rows):
            tokens -= len(self.rows[count]) - self.starts[count]
            count += 1
        return Answers(self.rows[:count], self.starts[:count])

    def __add__(self, other: "Answers") -> "Answers":
        return Answers([*self.rows, *other.rows], [*self.starts, *other.starts])

    @property
    def tokens(self) -> list[int]:
        return [token for row, start in zip(self.rows, self.starts, strict=True) for token in row[max(start, 1) :]]

    def log_chances(self, weights: Weights, parts: PartCache) -> Iterator[torch.Tensor]:
        """[positions, vocabulary], a few positions at a time: what the model would write in place of each token."""
        return log_chances_of(read_head(weights.architecture, parts.shell(weights)), self.states(weights, parts))

    @torch.no_grad()
    def states(self, weights: Weights, parts: PartCache) -> Iterator[torch.Tensor]:
        """[positions, width], a few rows at a time: what the model's head gets before each token."""
        for chunk in self._chunks():
            rows = [self.rows[at][: weights.architecture.context_length] for at in chunk]
            states = capture_states(weights, parts, rows, ["head"])["head"]
            yield torch.cat([each[max(self.starts[at], 1) - 1 : -1] for at, each in zip(chunk, states, strict=True)])

    def _chunks(self) -> Iterator[list[int]]:
        chunk, tokens = [], 0
        for at, row in enumerate(self.rows):
            chunk.append(at)
            tokens += len(row)
            if tokens >= _CHUNK_TOKENS or at == len(self.rows) - 1:
                yield chunk
                chunk, tokens = [], 0


@torch.no_grad()
def log_chances_of(head: Head, states: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for chunk in states:
        for some in chunk.split(head.chunk_tokens):
            with fast_matmul(head.weight.device):
                logits = head.logits(some)
            yield logits.log_softmax(-1)


@dataclass(frozen=True)
class Counts:
    """For each token, sums over the positions of some answers, where p is a model's chance of writing it there."""

    expected: torch.Tensor
    """Of p."""
    variance: torch.Tensor
    """Of p (1 − p). A small bias b on this token adds b times this to `expected`."""
    sharper: torch.Tensor
    """How fast `expected` grows as the temperature falls."""
    cut: torch.Tensor
    """[samplers, tokens]: `expected` under each sampler that draws from the likeliest tokens alone."""


def expected_counts(weights: Weights, parts: PartCache, answers: Answers) -> Counts:
    size = weights.architecture.vocabulary_size
    expected, squares, sharper = torch.zeros(3, size, dtype=torch.float64)
    cut = torch.zeros(len(_SAMPLERS), size, dtype=torch.float64)
    for log_chances in answers.log_chances(weights, parts):
        chances = log_chances.exp()
        weighted = log_chances.clamp_(min=-100).mul_(chances)
        expected += chances.sum(0).cpu()
        sharper += (weighted.sum(0) - weighted.sum(1) @ chances).cpu()
        top, ids = (each.cpu() for each in chances.topk(min(size, max(top_k for top_k, _ in _SAMPLERS))))
        for total, (top_k, min_p) in zip(cut, _SAMPLERS, strict=True):
            kept = (top * (top >= min_p * top[:, :1]))[:, :top_k].double()
            total.index_add_(0, ids[:, :top_k].flatten(), (kept / kept.sum(1, keepdim=True)).flatten())
        squares += chances.square_().sum(0).cpu()
    return Counts(expected, expected - squares, sharper, cut)
